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
    /// Some of the rows of a source that holds other matrices too.
    Rows(SourceRows),
    /// Every other column of the source, from this one on.
    EveryOtherColumn(usize),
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

#[derive(Clone, Debug)]
pub struct SourceRows {
    pub all: usize,
    pub own: Vec<Range<usize>>,
}

impl SourceRows {
    /// The `index`th of matrices with these numbers of rows, one below the other.
    pub fn of_part(sizes: &[usize], index: usize) -> Self {
        let first = sizes[..index].iter().sum();
        Self { all: sizes.iter().sum(), own: std::iter::once(first..first + sizes[index]).collect() }
    }
}
