//! llama-bench's two default shapes of work.

use std::time::Instant;

use denforge_formats::Result;
use denforge_kernels::{Backend, ExpertHits};
use serde::{Deserialize, Serialize};

use super::Subject;
use crate::Progress;

pub const PREFILL_TOKENS: usize = 512;
pub const DECODE_TOKENS: usize = 64;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Speed {
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

/// Each timed run follows `depth` tokens. Also returns where experts were in prefill, and in decoding.
pub fn measure<B: Backend>(
    subject: &Subject<B>,
    depth: usize,
    repetitions: usize,
    progress: &dyn Progress,
) -> Result<(Speed, [ExpertHits; 2])> {
    let backend = &subject.backend;
    let session = subject.load()?;
    let vocabulary = subject.model.arch.dimensions().vocabulary;
    // Each run has tokens of its own, so that none finds the last one's experts waiting.
    let mut drawn = (1..).map(|index: usize| (index * 7919 % vocabulary) as u32);
    progress.begin("measuring speed", 2 * (repetitions as u64 + 1));
    let mut sequence = session.sequence(depth + PREFILL_TOKENS)?;
    for piece in Vec::from_iter(drawn.by_ref().take(depth)).chunks(PREFILL_TOKENS) {
        session.read(&mut sequence, piece)?;
    }
    let mark = session.mark(&sequence)?;

    // Feeds `count` tokens, `step` at a time.
    let mut seconds = |count: usize, step: usize| -> Result<f64> {
        session.rewind(&mut sequence, &mark)?;
        let tokens = Vec::from_iter(drawn.by_ref().take(count));
        let started = Instant::now();
        for tokens in tokens.chunks(step) {
            backend.download(&session.feed(&mut sequence, tokens)?)?;
        }
        progress.advance(1);
        Ok(started.elapsed().as_secs_f64())
    };
    let mut rate = |count, step| -> Result<(f64, ExpertHits)> {
        seconds(step, step)?;
        let before = backend.usage()?.experts;
        let total: f64 = (0..repetitions).map(|_| seconds(count, step)).sum::<Result<f64>>()?;
        Ok(((count * repetitions) as f64 / total, backend.usage()?.experts.since(before)))
    };
    let (prefill_tokens_per_second, prefill_hits) = rate(PREFILL_TOKENS, PREFILL_TOKENS)?;
    let (decode_tokens_per_second, decode_hits) = rate(DECODE_TOKENS, 1)?;
    Ok((Speed { prefill_tokens_per_second, decode_tokens_per_second }, [prefill_hits, decode_hits]))
}
