//! Products in bytes that are within about one percent, for calibration.
//!
//! Each side is a set of *lines* that run along the inner dimension: tokens, rows of a weight, or channels.
//! Both sides are cut into *runs* of 64, rotated alike and rounded to bytes. The rotation leaves the product
//! as it is, and spreads an outlier over its whole run. Within a run the sums are integers.
//!
//! A *strip* has as many lines as a vector has lanes. The left side is rounded whole, and each task rounds
//! a block of the right side as it needs it, so no copy of a weight outlives its product.

mod lines;
mod rounding;
mod sums;
mod tile;

use std::ops::Range;

use rayon::prelude::*;

use crate::cpu::primitives::buffer::{Buffer, Window};
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::Isa;
use lines::Lines;
pub use lines::StoredRows;
use rounding::{RUN_VECTORS, RoundStrip, Side, Signs, signs_of};
pub use sums::add_sums;
use tile::{Block, PANEL_STRIPS};

const RUN: usize = 64;
/// Runs in a block: a strip of them stays in the level 1 cache, and a task's right side in level 2.
const BLOCK_RUNS: usize = 16;

/// Whether an instruction set can multiply stored rows of this length.
pub fn takes(isa: Isa, columns: usize) -> bool {
    isa.has_int_kernels() && columns.is_multiple_of(isa.lanes())
}

/// The rounded left side.
pub struct Input {
    /// A row for each.
    strips: Buffer,
    runs: usize,
    signs: Signs,
}

/// The part of a product that one task takes.
pub struct Task<'a> {
    pub left_lines: Range<usize>,
    pub right_lines: Range<usize>,
    pub write: Write,
    /// A row for each left line and a column for each right one.
    pub out: Window<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Replace,
    Add,
    /// May leave out what lies below the diagonal.
    AddUpper,
}

impl Input {
    pub fn of_rows(isa: Isa, x: &Buffer, seed: u64) -> Self {
        Self::new(isa, &StoredRows::of(x), seed)
    }

    fn new(isa: Isa, lines: &impl Lines, seed: u64) -> Self {
        let signs = signs_of(seed);
        let lanes = isa.lanes();
        let runs = lines.length().div_ceil(RUN);
        let strip_floats = runs * RUN_VECTORS * lanes;
        let mut strips = Buffer::new(lines.count().div_ceil(lanes), strip_floats);
        strips.par_chunks_mut(strip_floats).enumerate().for_each(|(strip, out)| {
            isa.run_int(RoundStrip {
                lines,
                first_line: strip * lanes,
                runs: 0..runs,
                side: Side::Left,
                signs: &signs,
                out,
            });
        });
        Self { strips, runs, signs }
    }

    pub fn multiply(&self, isa: Isa, right: &impl Lines, mut task: Task) {
        assert_eq!(right.length().div_ceil(RUN), self.runs);
        let lanes = isa.lanes();
        let block_runs = self.runs.div_ceil(self.runs.div_ceil(BLOCK_RUNS));
        let strip_count = task.right_lines.len().div_ceil(lanes).next_multiple_of(PANEL_STRIPS);
        let mut strips = Buffer::new(strip_count, block_runs * RUN_VECTORS * lanes);
        for runs in spans(0..self.runs, block_runs) {
            let strip_floats = runs.len() * RUN_VECTORS * lanes;
            let strips = &mut strips[..strip_count * strip_floats];
            for (strip, out) in strips.chunks_exact_mut(strip_floats).enumerate() {
                let first_line = task.right_lines.start + strip * lanes;
                isa.run_int(RoundStrip {
                    lines: right,
                    first_line,
                    runs: runs.clone(),
                    side: Side::Right,
                    signs: &self.signs,
                    out,
                });
            }
            isa.run_int(Block { left: &self.strips, right: strips, runs, task: &mut task });
        }
    }
}
