//! `run`.

use denforge_convert::Located;
use denforge_formats::{Context, Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::{Progress, Sampler, Session};
use serde_json::json;

use crate::arguments::Run;
use crate::report::Report;
use crate::terminal::{self, Terminal};

/// Most answers stop long before a large `-n`, so caches past this are made when they are needed.
const MAX_PLANNED_TOKENS: usize = 2048;

/// With `stream`, text is printed as it comes.
pub fn run(backend: &impl Backend, options: &Run, stream: bool, terminal: &Terminal) -> Result<Report> {
    let model = Located::find(&options.file, terminal)?.open_with(options.tokenizer.as_deref(), terminal)?;
    terminal.finish();
    let (tokenizer, context, name) =
        (model.tokenizer()?, model.arch.dimensions().context, options.file.display());
    let prompt = if options.chat {
        tokenizer.encode_chat(&options.prompt)
    } else {
        tokenizer.encode_prompt(&options.prompt)
    }
    .within(&name)?;
    ensure!(
        prompt.len() <= context,
        "the prompt has {} tokens and {name} takes {context}; shorten it",
        prompt.len()
    );
    model.check_values()?;

    let planned = options.tokens.min(MAX_PLANNED_TOKENS);
    let session = Session::load(backend, &model)?;
    let (mut sequence, mut sampler) = (
        session.sequence(prompt.len() + planned)?,
        Sampler::new(options.temp as f32, options.top_p as f32, options.seed),
    );
    let (mut generated, mut bytes, mut printed) =
        (Vec::with_capacity(planned), Vec::with_capacity(8 * planned), 0);
    let stop = loop {
        if generated.len() == options.tokens {
            break "length";
        }
        if sequence.length() == context {
            terminal.warn(&format!("stopped at the model's context of {context} tokens"));
            break "context";
        }
        let logits = session.feed(&mut sequence, generated.last().map_or(&prompt, std::slice::from_ref))?;
        let token = sampler.sample(&backend.download(&logits)?).within(&name)?;
        if tokenizer.is_stop(token) {
            break "stop_token";
        }
        generated.push(token);
        bytes.extend(tokenizer.bytes_of(token));
        if stream {
            // A token may end inside a character, whose bytes then wait for the next.
            let waiting = bytes[printed..].utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            terminal::print(&String::from_utf8_lossy(&bytes[printed..bytes.len() - waiting]))?;
            printed = bytes.len() - waiting;
        }
    };
    let json = json!({ "text": String::from_utf8_lossy(&bytes), "prompt_ids": prompt, "generated_ids": generated, "stop": stop, "device": backend.name(), "activations": backend.activations().to_string() });
    Ok(Report::passing(format!("{}\n", String::from_utf8_lossy(&bytes[printed..])), json))
}
