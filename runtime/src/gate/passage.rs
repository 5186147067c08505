//! What the KLD is measured on: windows of a text, and conversations.

use denforge_archs::Batch;
use serde::{Deserialize, Serialize};

use crate::sweep;

/// The most positions of a window's first half that a report plots.
const PROBES: usize = 256;
/// They add no more than this share to the work of the heads.
const PROBES_ONE_IN: usize = 8;

/// Tokens that start from an empty state. Positions stand for the predictions that are made there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// In rising order.
    pub scored: Vec<usize>,
    /// Earlier positions, which count only for the plot against the position.
    pub probed: Vec<usize>,
}

impl Passage {
    /// Its second half is scored, less the last token, which has no successor.
    pub fn window(tokens: Vec<u32>) -> Self {
        Self { scored: (tokens.len() / 2..tokens.len() - 1).collect(), probed: Vec::new(), tokens }
    }

    pub(super) fn with_probes(self) -> Self {
        let half = self.tokens.len() / 2;
        let stride = half.div_ceil(PROBES).max(PROBES_ONE_IN);
        Self { probed: (stride / 2..half).step_by(stride).collect(), ..self }
    }

    /// Only the answer's tokens are scored. Neither part may be empty.
    pub(super) fn exchange(prompt: &[u32], answer: &[u32]) -> Self {
        let tokens = [prompt, answer].concat();
        Self { scored: (prompt.len() - 1..tokens.len() - 1).collect(), probed: Vec::new(), tokens }
    }

    /// The probed ones, and then the scored ones.
    pub(super) fn positions(&self) -> impl Iterator<Item = usize> {
        self.probed.iter().chain(&self.scored).copied()
    }

    /// As a draft head sees it: without its first token.
    pub(super) fn shifted(&self) -> Self {
        let scored = self.scored.iter().filter_map(|position| position.checked_sub(1)).collect();
        Self { tokens: self.tokens[1..].to_vec(), scored, probed: Vec::new() }
    }
}

/// Passages that go through a model together.
pub(super) struct Sweep {
    pub batches: Vec<Batch>,
    /// For each batch, the rows of its passages' positions.
    pub rows: Vec<Vec<usize>>,
}

impl Sweep {
    pub fn of(passages: &[Passage]) -> Self {
        Self::in_batches(sweep::batches(&token_lists(passages)), passages)
    }

    pub fn in_batches(batches: Vec<Batch>, passages: &[Passage]) -> Self {
        let mut passages = passages.iter();
        let mut rows = Vec::new();
        for batch in &batches {
            let mut own = Vec::new();
            for (run, passage) in batch.runs().zip(&mut passages) {
                own.extend(passage.positions().map(|position| run.rows.start + position));
            }
            rows.push(own);
        }
        Self { batches, rows }
    }
}

pub(super) fn token_lists(passages: &[Passage]) -> Vec<Vec<u32>> {
    passages.iter().map(|passage| passage.tokens.clone()).collect()
}

/// Cuts a list into runs whose sizes add up to `most` or less, and that have at least one item.
pub(super) fn runs_within<T>(items: &[T], most: usize, size: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut runs = Vec::new();
    let mut start = 0;
    let mut held = 0;
    for (index, item) in items.iter().enumerate() {
        if index > start && held + size(item) > most {
            runs.push(&items[start..index]);
            start = index;
            held = 0;
        }
        held += size(item);
    }
    runs.extend((start < items.len()).then(|| &items[start..]));
    runs
}
