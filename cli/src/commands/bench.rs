//! `bench`, with llama-bench's two default shapes of work.

use std::time::Instant;

use denforge_convert::Located;
use denforge_formats::Result;
use denforge_kernels::{Backend, Isa};
use denforge_runtime::{Progress, Session};
use serde_json::json;

use crate::arguments::Bench;
use crate::report::{Report, line, size};
use crate::terminal::Terminal;

const PREFILL_TOKENS: usize = 512;
const DECODE_TOKENS: usize = 64;

/// `isa` is the CPU's, if that is the device.
pub fn bench(
    backend: &impl Backend,
    isa: Option<Isa>,
    options: &Bench,
    terminal: &Terminal,
) -> Result<Report> {
    let model = Located::find(&options.file, terminal)?.open()?;
    let session = Session::load(backend, &model)?;
    let vocabulary = model.arch.dimensions().vocabulary;
    let tokens: Vec<u32> = (1..=PREFILL_TOKENS).map(|index| (index * 7919 % vocabulary) as u32).collect();

    // Feeds `count` tokens to a new sequence, `step` at a time.
    let seconds = |count: usize, step: usize| {
        let (mut sequence, started) = (session.sequence(count)?, Instant::now());
        for tokens in tokens[..count].chunks(step) {
            backend.download(&session.feed(&mut sequence, tokens)?)?;
        }
        terminal.advance(1);
        Ok(started.elapsed().as_secs_f64())
    };
    let rate = |count, step| -> Result<f64> {
        seconds(step, step)?;
        let total: f64 = (0..options.repetitions).map(|_| seconds(count, step)).sum::<Result<f64>>()?;
        Ok((count * options.repetitions) as f64 / total)
    };
    terminal.begin("measuring speed", 2 * (options.repetitions as u64 + 1));
    let (prefill, decode) = (rate(PREFILL_TOKENS, PREFILL_TOKENS)?, rate(DECODE_TOKENS, 1)?);

    let (threads, memory) = (rayon::current_num_threads(), peak_memory());
    let mut text = format!("{}\n", options.file.display());
    text += &line("prefill", format!("{prefill:.1} tokens/s over {PREFILL_TOKENS}"));
    text += &line("decode", format!("{decode:.1} tokens/s over {DECODE_TOKENS}"));
    text.extend(memory.map(|bytes| line("peak memory", size(bytes))));
    let kernels = isa.map(|isa| format!(" ({isa}), {threads} threads")).unwrap_or_default();
    text +=
        &line("measured on", format!("{}{kernels}, {} activations", backend.name(), backend.activations()));
    let json = json!({
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "peak_memory_bytes": memory,
        "device": backend.name(),
        "isa": isa.map(|isa| isa.to_string()),
        "threads": threads,
        "activations": backend.activations().to_string(),
    });
    Ok(Report::passing(text, json))
}

/// The largest resident set, mapped weights included. Only Linux reports it.
fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}
