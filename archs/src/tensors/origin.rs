//! How a tensor is made from a checkpoint's.

use std::ops::Range;

#[derive(Clone, Debug)]
pub enum Origin {
    Copied,
    /// transformers rotates the two halves of each head; GGUF interleaves them as adjacent pairs.
    InterleavedHeads {
        head_dim: usize,
    },
    /// The same values, stored under this other shape.
    Reshaped(Vec<usize>),
    /// `-exp` of a vector.
    NegatedExp,
    /// A norm's weight, stored as its difference from one.
    PlusOne,
    /// The source has the left half of each row, and this other tensor the right.
    SideBySide(String),
    /// The source times this other tensor, value by value.
    Product(String),
    /// These matrices, each with its number of rows, one below the other.
    Stacked(Vec<(String, usize)>),
    /// A matrix for each head, from a source that has each head's keys above its values.
    HeadRows(HeadRows),
    /// Derived from the config.
    Computed(Vec<f32>),
    Zeros,
}

#[derive(Clone, Debug)]
pub struct HeadRows {
    pub per_head: usize,
    pub own: Range<usize>,
    pub is_transposed: bool,
}

impl HeadRows {
    pub(super) fn of_head(&self, head: usize) -> Range<usize> {
        head * self.per_head + self.own.start..head * self.per_head + self.own.end
    }
}
