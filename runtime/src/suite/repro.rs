//! Checksums of everything that a run computes.

use denforge_formats::Result;
use denforge_kernels::Backend;

use super::Subject;
use crate::session::PREFILL_TOKENS;
use crate::{Sampler, sweep};

const DRAWN_TOKENS: usize = 32;

/// The CRC-32 of the logits of every token, and then of some that are drawn one by one.
pub fn logits_checksum<B: Backend>(subject: &Subject<B>, tokens: &[u32]) -> Result<u32> {
    let backend = &subject.backend;
    let session = subject.load()?;
    let mut checksum = crc32fast::Hasher::new();
    let mut sequence = session.sequence(tokens.len() + DRAWN_TOKENS)?;
    for piece in tokens[..tokens.len() - 1].chunks(PREFILL_TOKENS) {
        let hidden = session.read(&mut sequence, piece)?;
        for rows in Vec::from_iter(0..piece.len()).chunks(sweep::rows_per_head_call(subject.model)) {
            checksum.update(bytemuck::cast_slice(&backend.download(&session.head.logits(&hidden, rows)?)?));
        }
    }
    let mut sampler = Sampler::new(1.0, 1.0, 0);
    let mut token = tokens[tokens.len() - 1];
    for _ in 0..DRAWN_TOKENS {
        let logits = session.feed(&mut sequence, &[token])?;
        let logits = backend.download(&logits)?;
        checksum.update(bytemuck::cast_slice(&logits));
        token = sampler.sample(&logits)?;
    }
    Ok(checksum.finalize())
}
