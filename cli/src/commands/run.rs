//! `run`.

use std::time::Instant;

use denforge_convert::Located;
use denforge_formats::{Context, Result, ensure};
use denforge_kernels::Backend;
use denforge_runtime::{Drafter, Generator, Model, Progress, Sampler, Sampling, Tally, generation};
use serde_json::json;

use super::Report;
use super::placement::{HitRates, kv_json};
use crate::arguments::{MAX_CONTEXT, Run};
use crate::terminal::{self, Terminal};

const DEFAULT_GUESSES: usize = 4;

/// What the user asks for, or else what the model's makers do.
fn sampling(model: &Model, options: &Run, terminal: &Terminal) -> Result<Sampling> {
    let keys = model.generation_keys()?;
    for name in generation::unsupported(&keys) {
        terminal
            .warn(&format!("the model asks for the sampler setting {name}, which denforge does not apply"));
    }
    let own = generation::sampling(&keys, Sampling::nucleus(0.6, 0.9)).within(model.path.display())?;
    let chosen = |option: Option<f64>, own: f32| option.map_or(own, |value| value as f32);
    Ok(Sampling {
        temperature: chosen(options.temp, own.temperature),
        top_k: options.top_k.unwrap_or(own.top_k),
        top_p: chosen(options.top_p, own.top_p),
        min_p: chosen(options.min_p, own.min_p),
        repeat_penalty: chosen(options.repeat_penalty, own.repeat_penalty),
        ..own
    })
}

/// With `stream`, text is printed as it comes.
pub fn run(backend: &impl Backend, options: &Run, stream: bool, terminal: &Terminal) -> Result<Report> {
    let model = Located::find(&options.file, terminal)?.open_with(options.tokenizer.as_deref(), terminal)?;
    let open = |path| Located::find(path, terminal)?.open_beside(options.tokenizer.as_deref(), terminal);
    let other = options.draft_model.as_deref().map(open).transpose()?;
    terminal.finish();
    let tokenizer = model.tokenizer()?;
    let trained = model.arch.dimensions().context;
    let name = options.file.display();
    let context = options.ctx.unwrap_or(trained);
    if context > trained {
        terminal.warn(&format!("{context} tokens are past the model's context of {trained}"));
    }
    let prompt = if options.chat {
        tokenizer.encode_chat(&options.prompt)
    } else {
        tokenizer.encode_prompt(&options.prompt)
    }
    .within(&name)?;
    ensure!(
        prompt.len() <= context,
        "the prompt has {} tokens and {name} takes {context}; shorten it, or raise --ctx",
        prompt.len()
    );
    let depth = options.draft.unwrap_or(if other.is_some() { DEFAULT_GUESSES } else { 0 });
    ensure!(
        depth == 0 || other.is_some() || model.has_draft_head(),
        "{name}: has no draft head; add --draft-model FILE, or leave out --draft"
    );
    let models: Vec<&Model> = [&model].into_iter().chain(&other).collect();
    let planned = options
        .ctx
        .unwrap_or(prompt.len().saturating_add(options.tokens).min(context).min(MAX_CONTEXT as usize));
    let backend =
        &options.placement.place(backend, &models, planned, depth > 0 && other.is_none(), terminal)?;
    models.iter().try_for_each(|model| model.check_values())?;

    let drafter = (depth > 0).then(|| Drafter::load(backend, &model, other.as_ref(), depth, planned));
    let sampler = Sampler::with(sampling(&model, options, terminal)?, options.seed);
    let mut generator = Generator::new(backend, &model, drafter.transpose()?, sampler, &prompt, planned)?;
    let mut generated = Vec::with_capacity(planned);
    let mut bytes = Vec::with_capacity(8 * planned);
    let mut printed = 0;
    // The last token is drawn and never fed.
    let most = options.tokens.min(context + 1 - prompt.len());
    let mut started = Instant::now();
    let stop = loop {
        if generated.len() == options.tokens {
            break "length";
        }
        if generated.len() == most {
            terminal.warn(&format!("stopped at the context of {context} tokens"));
            break "context";
        }
        let token = generator.next_token(most - generated.len())?;
        if generated.is_empty() {
            started = Instant::now();
        }
        if tokenizer.ends_answer(token) {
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
    let seconds = started.elapsed().as_secs_f64();
    let Tally { rounds, drafted, accepted } = generator.tally();
    let draft = json!({ "rounds": rounds, "drafted": drafted, "accepted": accepted, "seconds": seconds });
    let usage = backend.usage()?;
    let rates = options.placement.hit_rates(usage.experts);
    let json = json!({
        "text": String::from_utf8_lossy(&bytes),
        "prompt_ids": prompt,
        "generated_ids": generated,
        "stop": stop,
        "draft": (options.draft.is_some() || other.is_some()).then_some(draft),
        "kv": kv_json(backend.placement().kv),
        "quantized_entries_read": usage.packed_entries_read,
        "experts": rates.map(HitRates::json),
        "device": backend.name(),
        "activations": backend.activations().to_string(),
    });
    let mut text = format!("{}\n", String::from_utf8_lossy(&bytes[printed..]));
    if stream && drafted > 0 {
        terminal::print(&std::mem::take(&mut text))?;
        let share = 100.0 * accepted as f64 / drafted as f64;
        let each = 1.0 + accepted as f64 / rounds as f64;
        terminal.note(&format!(
            "{accepted} of {drafted} guesses were right ({share:.0}%): {each:.2} tokens for each pass"
        ));
    }
    if let Some(rates) = rates.filter(|_| stream) {
        terminal::print(&std::mem::take(&mut text))?;
        terminal.note(&format!("experts: {}", rates.text()));
    }
    Ok(Report::passing(text, json))
}
