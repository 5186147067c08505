//! What a transform does to one tensor, as it is read.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use denforge_archs::Side;
use denforge_formats::{Encoding, Result, Tensor, decode_row};
use half::bf16;
use rayon::prelude::*;

use super::rotation::Rotation;

/// The rows that one task takes, if none of them needs another.
const TASK_ROWS: usize = 64;

/// The kinds of change, for a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Scales,
    Order,
    HeadRotation,
    StreamRotation,
}

/// Scales and orders have a list for each part, or one for all.
#[derive(Clone)]
pub enum Step {
    Scale(Vec<Arc<[f32]>>),
    /// For each place, where its values come from.
    Order(Vec<Arc<[usize]>>),
    /// The runs take these in turn.
    Rotate(Vec<Rotation>),
    Ones,
}

#[derive(Clone, Default)]
pub struct Edit {
    pub steps: Vec<(Side, Step)>,
    pub kinds: BTreeSet<Kind>,
    pub uncertainty: f32,
    /// Whether BF16 will do for the result.
    pub is_coarse: bool,
}

/// Some rows of one part.
struct Rows {
    values: Vec<f32>,
    width: usize,
    /// Within the part.
    first: usize,
    part: usize,
}

impl Rows {
    fn own<'a, T>(&self, lists: &'a [Arc<[T]>]) -> &'a [T] {
        &lists[self.part % lists.len()]
    }

    fn change(&mut self, side: Side, step: &Step) {
        let width = self.width;
        match (side, step) {
            (Side::Parts, _) => {}
            (_, Step::Ones) => self.values.fill(1.0),
            (Side::Rows, Step::Scale(scales)) => {
                let scales = &self.own(scales)[self.first..];
                for (row, scale) in self.values.chunks_mut(width).zip(scales) {
                    row.iter_mut().for_each(|value| *value *= scale);
                }
            }
            (Side::Columns, Step::Scale(scales)) => {
                let scales = self.own(scales);
                for (row, index) in self.values.chunks_mut(width).zip(self.first..) {
                    // A norm that is stored as several rows has a scale for each of its values.
                    let scales = &scales[index * width % scales.len()..];
                    row.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
                }
            }
            (Side::Rows, Step::Order(origins)) => {
                let rows = self.own(origins).iter().map(|origin| &self.values[origin * width..][..width]);
                self.values = rows.collect::<Vec<_>>().concat();
            }
            (Side::Columns, Step::Order(origins)) => {
                let origins = self.own(origins);
                let rows = self.values.chunks(width);
                self.values = rows.flat_map(|row| origins.iter().map(|&origin| row[origin])).collect();
            }
            (Side::Rows, Step::Rotate(rotations)) => {
                self.values = Rotation::of_rows(rotations, &self.values, width)
            }
            (Side::Columns, Step::Rotate(rotations)) => {
                self.values = Rotation::of_columns(rotations, &self.values, width);
            }
        }
    }
}

impl Edit {
    /// A part of a tensor that may have an edit, or a run of its rows. `read` gives the same of the source.
    pub fn read(
        edit: Option<&Self>,
        part: usize,
        run: Option<Range<usize>>,
        read: impl FnOnce(usize, Option<Range<usize>>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Some(edit) = edit else { return read(part, run) };
        let origin = edit.origin_of(part);
        match run {
            Some(rows) if edit.mixes_rows() => Ok(edit.apply(&read(origin, None)?, part, 0)?.slice(rows)),
            Some(rows) => edit.apply(&read(origin, Some(rows.clone()))?, part, rows.start),
            None => edit.apply(&read(origin, None)?, part, 0),
        }
    }

    pub fn mixes_rows(&self) -> bool {
        self.steps.iter().any(|(side, step)| *side == Side::Rows && !matches!(step, Step::Scale(_)))
    }

    /// The source's part that this one is made from.
    fn origin_of(&self, part: usize) -> usize {
        self.steps.iter().rev().fold(part, |part, step| match step {
            (Side::Parts, Step::Order(origins)) => origins[0][part],
            _ => part,
        })
    }

    /// Takes one part's rows from `first` on. Their tensor scale stays apart.
    fn apply(&self, source: &Tensor, part: usize, first: usize) -> Result<Tensor> {
        if self.steps.iter().all(|(side, _)| *side == Side::Parts) {
            return Ok(source.clone());
        }
        let encoding = if self.is_coarse { Encoding::Bf16 } else { Encoding::F32 };
        let width = source.columns();
        let row_bytes = width * encoding.bits() as usize / 8;
        let task_rows = if self.mixes_rows() { source.rows() } else { TASK_ROWS };
        let mut data = vec![0; source.rows() * row_bytes];
        data.par_chunks_mut(task_rows * row_bytes).enumerate().for_each(|(task, out)| {
            let start = task * task_rows;
            let mut rows =
                Rows { values: vec![0.0; out.len() / row_bytes * width], width, first: first + start, part };
            for (row, index) in rows.values.chunks_mut(width).zip(start..) {
                decode_row(source.encoding(), source.row(index), row);
            }
            self.steps.iter().for_each(|(side, step)| rows.change(*side, step));
            if self.is_coarse {
                store(&rows.values, out, |value| bf16::from_f32(value).to_le_bytes());
            } else {
                store(&rows.values, out, f32::to_le_bytes);
            }
        });
        source.release();
        Tensor::new(encoding, source.shape().to_vec(), data)?.with_scales(source.scales().to_vec())
    }
}

fn store<const N: usize>(values: &[f32], out: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &value)| *out = encode(value));
}
