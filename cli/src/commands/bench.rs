//! `bench`.

use denforge_convert::Located;
use denforge_formats::Result;
use denforge_kernels::{Backend, Isa};
use denforge_runtime::suite::Subject;
use denforge_runtime::suite::speed::{self, DECODE_TOKENS, PREFILL_TOKENS};
use serde_json::json;

use super::Report;
use super::placement::{HitRates, kv_json, kv_text};
use crate::arguments::Bench;
use crate::terminal::Terminal;
use crate::text::{activations_text, line, one_line, size};

/// `isa` is the CPU's, if that is the device.
pub fn bench(
    backend: &impl Backend,
    isa: Option<Isa>,
    options: &Bench,
    terminal: &Terminal,
) -> Result<Report> {
    let model = Located::find(&options.file, terminal)?.open()?;
    let placed =
        options.placement.place(backend, &[&model], options.depth + PREFILL_TOKENS, false, terminal)?;
    let subject = Subject::new(placed, &model);
    let (speed, hits) = speed::measure(&subject, options.depth, options.repetitions, terminal)?;
    let prefill = speed.prefill_tokens_per_second;
    let decode = speed.decode_tokens_per_second;
    let rates = hits.map(|hits| options.placement.hit_rates(hits));

    // The largest resident set, mapped weights included.
    let threads = rayon::current_num_threads();
    let memory = denforge_platform::memory::peak();
    let after = if options.depth > 0 { format!(", after {}", options.depth) } else { String::new() };
    let mut text = one_line(&options.file.to_string_lossy()) + "\n";
    for ((label, rate, tokens), rates) in
        [("prefill", prefill, PREFILL_TOKENS), ("decode", decode, DECODE_TOKENS)].into_iter().zip(rates)
    {
        text += &line(label, format!("{rate:.1} tokens/s over {tokens}{after}"));
        text.extend(rates.map(|rates| line("  experts", rates.text())));
    }
    text += &line("cache", kv_text(subject.kv()));
    text.extend(memory.map(|bytes| line("peak memory", size(bytes))));
    let kernels = isa.map(|isa| format!(" ({isa}), {threads} threads")).unwrap_or_default();
    let activations =
        activations_text(&backend.activations().to_string(), model.fp4_share(backend.input_rules())?);
    text += &line("measured on", format!("{}{kernels}, {activations}", backend.name()));
    let json = json!({
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "prefill_experts": rates[0].map(HitRates::json),
        "decode_experts": rates[1].map(HitRates::json),
        "kv": kv_json(subject.kv()),
        "peak_memory_bytes": memory,
        "device": backend.name(),
        "isa": isa.map(|isa| isa.to_string()),
        "threads": threads,
        "activations": backend.activations().to_string(),
    });
    Ok(Report::passing(text, json))
}
