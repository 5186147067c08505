//! `logits`.

use std::io::Write;
use std::path::Path;

use denforge_convert::{Claims, Located, files_of, write_large};
use denforge_formats::{Context, Error, Result, ensure, file};
use denforge_kernels::Backend;
use denforge_runtime::{Session, sweep};
use serde_json::json;

use super::Report;
use super::placement::{HitRates, kv_json};
use crate::arguments::Logits;
use crate::terminal::Terminal;
use crate::text::{line, one_line};

fn read_tokens(path: &Path) -> Result<Vec<u32>> {
    let bytes = file::read(path)?;
    let (ids, rest) = bytes.as_chunks();
    ensure!(
        !ids.is_empty() && rest.is_empty(),
        "{}: its {} bytes are not a list of int32; write the ids as raw binary",
        path.display(),
        bytes.len()
    );
    Ok(ids.iter().copied().map(u32::from_le_bytes).collect())
}

pub fn logits(backend: &impl Backend, options: &Logits, terminal: &Terminal) -> Result<Report> {
    let tokens = read_tokens(&options.tokens)?;
    let model = Located::find(&options.source, terminal)?.open()?;
    sweep::check_tokens(&model, &tokens).within(options.tokens.display())?;
    ensure!(
        !options.draft_head || model.has_draft_head(),
        "{}: has no draft head; leave out --draft-head",
        options.source.display()
    );
    let mut claims = Claims::new(options.force);
    claims.read(files_of(&model).iter().chain([&options.tokens]))?;
    claims.clone().write(&options.output)?;
    let longest = options.ctx.min(tokens.len());
    let backend = &options.placement.place(backend, &[&model], longest, options.draft_head, terminal)?;
    model.check_values()?;

    let vocabulary = model.arch.dimensions().vocabulary;
    let rows = tokens.len() - if options.draft_head { tokens.len().div_ceil(options.ctx) } else { 0 };
    let windows: Vec<Vec<u32>> = tokens.chunks(options.ctx).map(<[u32]>::to_vec).collect();
    write_large(&options.output, claims, (4 * rows * vocabulary) as u64, terminal, |mut file| {
        let mut write = |logits: &[f32]| {
            let bytes: Vec<u8> = logits.iter().flat_map(|logit| logit.to_le_bytes()).collect();
            file.write_all(&bytes).map_err(|error| Error::writing(&options.output, &error))
        };
        if !options.token_by_token {
            return sweep::all_logits(backend, &model, &windows, options.draft_head, terminal, write);
        }
        let session = Session::load(backend, &model)?;
        windows.iter().try_for_each(|window| {
            let mut sequence = session.sequence(window.len())?;
            window
                .chunks(1)
                .try_for_each(|token| write(&backend.download(&session.feed(&mut sequence, token)?)?))
        })
    })?;
    let usage = backend.usage()?;
    let mut text =
        format!("{}: {rows} rows of {vocabulary} logits\n", one_line(&options.output.to_string_lossy()));
    let rates = options.placement.hit_rates(usage.experts);
    text.extend(rates.map(|rates| line("experts", rates.text())));
    let json = json!({
        "tokens": rows,
        "vocabulary": vocabulary,
        "kv": kv_json(backend.placement().kv),
        "quantized_entries_read": usage.packed_entries_read,
        "experts": rates.map(HitRates::json),
        "device": backend.name(),
        "activations": backend.activations().to_string(),
    });
    Ok(Report::passing(text, json))
}
