//! Calibration's sums over tokens. Each channel is a line, so the rotation mixes tokens.

use std::ops::Range;

use rayon::prelude::*;

use super::lines::Columns;
use super::{BLOCK_RUNS, Input, Task, Write};
use crate::CrossSum;
use crate::cpu::matmul::{ROW_UNIT, ROWS_PER_BATCH_TASK};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::primitives::tile::spans;
use crate::cpu::simd::Isa;

/// Both sides of the gram get the same codes, so it is that of rounded inputs: positive semi-definite.
pub fn add_sums(isa: Isa, x: &Buffer, gram: Option<&mut Buffer>, cross: Option<CrossSum<Buffer>>) {
    let left = Input::new(isa, &Columns(x), 0);
    let add_cross = || {
        if let Some(CrossSum { errors, sum }) = cross {
            add_product(isa, &left, errors, sum, Write::Add);
        }
    };
    rayon::join(add_cross, || gram.map(|gram| add_product(isa, &left, x, gram, Write::AddUpper)));
}

fn add_product(isa: Isa, left: &Input, right: &Buffer, sum: &mut Buffer, write: Write) {
    let rectangles = rectangles(sum, left.runs, write);
    let sum = sum.share();
    rectangles.into_par_iter().with_max_len(1).for_each(|[left_lines, right_lines]| {
        // SAFETY: the rectangles are disjoint.
        let out = unsafe { sum.window(left_lines.clone(), right_lines.clone()) };
        left.multiply(isa, &Columns(right), Task { left_lines, right_lines, write, out });
    });
}

/// The rows and the columns of each task. The tallest come first, which evens out the finish.
fn rectangles(sum: &Buffer, runs: usize, write: Write) -> Vec<[Range<usize>; 2]> {
    // With few tokens the time goes into reading and writing the sum, which is faster in long pieces.
    let width = ROWS_PER_BATCH_TASK * (BLOCK_RUNS / runs.max(1)).clamp(1, 8);
    // Each cut of the rows rounds the right side again, so cut only to keep the threads even.
    let cuts = (4 * rayon::current_num_threads() - 3).div_ceil(sum.columns().div_ceil(width));
    let height = sum.rows().div_ceil(cuts).next_multiple_of(ROW_UNIT);
    let mut rectangles = Vec::new();
    for columns in spans(0..sum.columns(), width) {
        let end = if write == Write::AddUpper { columns.end } else { sum.rows() };
        rectangles.extend(spans(0..end, height).map(|rows| [rows, columns.clone()]));
    }
    rectangles.reverse();
    rectangles
}
