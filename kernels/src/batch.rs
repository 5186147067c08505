//! The rows of a forward pass.

use std::ops::Range;

/// Runs of tokens from one or more sequences, one after another.
#[derive(Clone, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// How many rows each sequence has; never zero.
    pub lengths: Vec<usize>,
}

/// One sequence's part of a batch.
#[derive(Clone, Debug)]
pub struct Run {
    pub rows: Range<usize>,
    pub positions: Range<usize>,
}

impl Batch {
    pub fn push(&mut self, tokens: &[u32], first_position: usize) {
        self.tokens.extend(tokens);
        self.positions.extend((first_position as u32..).take(tokens.len()));
        self.lengths.push(tokens.len());
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.lengths.clear();
    }

    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.lengths.iter().scan(0, |end, &length| {
            let start = *end;
            let first = self.positions[start] as usize;
            *end += length;
            Some(Run { rows: start..*end, positions: first..first + length })
        })
    }
}
