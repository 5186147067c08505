//! One block of a product, which the F32 and the 16-bit kernels each run in their own way.

use std::ops::Range;

use crate::cpu::primitives::buffer::Window;

/// Runs every token past the unpacked panels.
pub struct Tiles<'a, 'b, X> {
    pub x: X,
    pub tokens: Range<usize>,
    pub columns: Range<usize>,
    /// Of no use afterwards.
    pub panels: &'a mut [f32],
    /// Outputs that the panels hold, and `out` has for each token.
    pub width: usize,
    pub accumulate: bool,
    pub out: &'a mut Window<'b>,
}
