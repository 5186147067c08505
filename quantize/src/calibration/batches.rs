//! Cuts the calibration's windows into the batches that suit a device.

use denforge_archs::Batch;
use denforge_kernels::Backend;
use denforge_runtime::sweep;

use crate::tuning::Tuning;

/// A card takes so many of the CPU's batches at once. With fewer, its sums would wait for its memory.
const CHUNKS_ON_CARD: usize = 4;

pub struct Batches {
    pub all: Vec<Batch>,
    /// The tokens that probes are made of. They are the same on any device.
    pub probed: Vec<Chunk>,
}

/// Some whole windows of a batch.
pub struct Chunk {
    pub tokens: Batch,
    pub batch: usize,
    pub rows: Vec<usize>,
}

fn chunks_per_batch<B: Backend>() -> usize {
    if B::HAS_OWN_MEMORY { CHUNKS_ON_CARD } else { 1 }
}

/// The most tokens in a batch.
pub fn batch_tokens<B: Backend>() -> usize {
    chunks_per_batch::<B>() * sweep::CHUNK_TOKENS
}

impl Batches {
    pub fn of<B: Backend>(windows: &[Vec<u32>]) -> Self {
        let chunks = sweep::batches(windows);
        let step = chunks.len().div_ceil(Tuning::PROBED_BATCHES).max(1);
        let mut all = vec![Batch::default(); chunks.len().div_ceil(chunks_per_batch::<B>())];
        let mut probed = Vec::new();
        for (number, chunk) in chunks.into_iter().enumerate() {
            let batch = number / chunks_per_batch::<B>();
            let first = all[batch].tokens.len();
            chunk.runs().for_each(|run| all[batch].push(&chunk.tokens[run.rows], 0));
            if number.is_multiple_of(step) {
                let rows = (first..first + chunk.tokens.len()).collect();
                probed.push(Chunk { tokens: chunk, batch, rows });
            }
        }
        Self { all, probed }
    }
}
