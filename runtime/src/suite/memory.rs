//! What the weights and the cache take, as the system reports it, while a sequence grows.

use std::hint::black_box;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Fault, Result};
use denforge_kernels::Backend;
use serde::Serialize;

use super::{SHORTEST_CONTEXT, Subject, doublings};
use crate::placement::cache_bytes;
use crate::session::PREFILL_TOKENS;
use crate::{Model, Progress, sweep};

const SYSTEM_PAGE: usize = 4096;
/// Each of a layer's three tiers may end in a large page that is nearly empty.
const SLACK_PER_STAGE: usize = 3 * (2 << 20);

#[derive(Clone, Copy, Serialize)]
pub struct Reading {
    pub context: usize,
    pub cache_bytes: usize,
    /// All that the process has resident, or that is in use on the card.
    pub device_bytes: Option<u64>,
    /// A cache over this has taken memory for positions that it has not seen.
    #[serde(skip)]
    plausible_bytes: usize,
}

#[derive(Serialize)]
pub struct Memory {
    /// How much more is in use once the weights are loaded and read.
    pub weight_bytes: Option<u64>,
    /// What each token added to the cache between the last two readings.
    pub bytes_per_token: f64,
    /// The same for a cache of nothing but F16, from the model's shapes.
    pub f16_bytes_per_token: f64,
    /// From an empty sequence that is planned for the whole context.
    pub rows: Vec<Reading>,
}

/// Mapped weights count only once they have been read.
fn touch_weights(model: &Model) -> Result<()> {
    for spec in model.specs.iter().filter(|spec| spec.stage != TensorSpec::DRAFT && spec.role != Role::Table)
    {
        for part in 0..spec.parts() {
            let stored = model.stored_run(spec, part, None)?;
            black_box(stored.data().iter().step_by(SYSTEM_PAGE).fold(0, |all, byte| all ^ byte));
        }
    }
    Ok(())
}

pub fn measure<B: Backend>(subject: &Subject<B>, tokens: &[u32], progress: &dyn Progress) -> Result<Memory> {
    progress.begin("measuring memory", tokens.len() as u64);
    let backend = &subject.backend;
    let model = subject.model;
    model.specs.iter().for_each(|spec| model.release(spec));
    let before = backend.usage()?.bytes;
    let session = subject.load()?;
    if !B::HAS_OWN_MEMORY {
        touch_weights(model)?;
    }
    let weight_bytes = backend.usage()?.bytes.zip(before).map(|(after, before)| after.saturating_sub(before));

    let mut sequence = session.sequence(tokens.len())?;
    let mut rows = Vec::new();
    let slack = SLACK_PER_STAGE * sweep::steps_per_token(model) as usize;
    for context in [0].into_iter().chain(doublings(tokens.len())) {
        for piece in tokens[sequence.length()..context].chunks(PREFILL_TOKENS) {
            // One piece brings in the working buffers. Attention over the rest would take quadratic time.
            if sequence.length() == 0 {
                session.read(&mut sequence, piece)?;
            } else {
                sequence.fill(backend, piece.len())?;
            }
            progress.advance(piece.len() as u64);
        }
        rows.push(Reading {
            context,
            cache_bytes: sequence.resident_bytes(backend),
            device_bytes: backend.usage()?.bytes,
            plausible_bytes: 2 * cache_bytes(model, subject.kv(), context + SHORTEST_CONTEXT) + slack,
        });
    }
    let earlier = rows[rows.len() - 2];
    let last = rows[rows.len() - 1];
    let per_token = |bytes: &dyn Fn(Reading) -> usize| {
        bytes(last).saturating_sub(bytes(earlier)) as f64 / (last.context - earlier.context) as f64
    };
    Ok(Memory {
        weight_bytes,
        bytes_per_token: per_token(&|reading| reading.cache_bytes),
        f16_bytes_per_token: per_token(&|reading| 2 * model.arch.state_floats(reading.context)),
        rows,
    })
}

impl Memory {
    /// `limit` is on the weights and the cache together.
    pub fn faults(&self, limit: Option<u64>) -> Vec<Fault> {
        let fault = |reading: &Reading| {
            let cache = reading.cache_bytes;
            let total = self.weight_bytes.unwrap_or(0) + cache as u64;
            let problem = match limit.filter(|&limit| total > limit) {
                Some(limit) => format!("weights and cache take {total} bytes, over the limit of {limit}"),
                None if cache > reading.plausible_bytes => {
                    format!("the cache takes {cache} bytes, far more than those tokens need")
                }
                None => return None,
            };
            Some(Fault::new(format!("memory at {} tokens", reading.context), problem))
        };
        self.rows.iter().filter_map(fault).collect()
    }
}
