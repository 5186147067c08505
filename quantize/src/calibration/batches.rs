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

/// Has the last few tokens of each window stand alone, so that calibration sees sequences begin with tokens of
/// all sorts.
fn with_lone_tokens(chunk: &Batch, most: usize) -> Batch {
    let mut cut = Batch::default();
    for run in chunk.runs() {
        let window = &chunk.tokens[run.rows];
        let count = most.min(window.len() / Tuning::LONE_ONE_IN);
        let (kept, lone) = window.split_at(window.len() - count);
        cut.push(kept, 0);
        lone.iter().for_each(|&token| cut.push(&[token], 0));
    }
    cut
}

impl Batches {
    pub fn of<B: Backend>(windows: &[Vec<u32>]) -> Self {
        // A model that always begins with the same token needs no others.
        let begin_alike = windows.iter().all(|window| window.first() == windows[0].first());
        let lone = if begin_alike { 0 } else { Tuning::MOST_LONE_TOKENS.div_ceil(windows.len()) };
        let chunks =
            Vec::from_iter(sweep::batches(windows).iter().map(|chunk| with_lone_tokens(chunk, lone)));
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

#[cfg(test)]
mod tests {
    use denforge_kernels::Cpu;

    use super::*;

    #[test]
    fn tokens_stand_alone_unless_every_sequence_begins_alike() {
        let lengths = |starts: [u32; 2]| {
            let windows = starts.map(|start| Vec::from_iter(start..start + 128));
            let batches = Batches::of::<Cpu>(&windows).all;
            assert_eq!(
                Vec::from_iter(batches.iter().flat_map(|batch| batch.tokens.clone())),
                windows.concat()
            );
            Vec::from_iter(batches.iter().flat_map(|batch| batch.runs().map(|run| run.rows.len())))
        };
        assert_eq!(lengths([5, 9]), [126, 1, 1, 126, 1, 1]);
        assert_eq!(lengths([5, 5]), [128, 128]);
    }
}
