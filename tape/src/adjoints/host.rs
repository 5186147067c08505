//! Buffers on the host, and what the adjoints that run there share.

use std::borrow::Cow;
use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::cpu::lanes;
use denforge_kernels::{Backend, Batch, Isa};
use rayon::prelude::*;

pub struct Host<'a> {
    pub values: Cow<'a, [f32]>,
    pub columns: usize,
}

/// What one task adds to a gradient: some columns of some rows.
pub struct Patch {
    rows: Range<usize>,
    columns: Range<usize>,
    pub values: Vec<f32>,
}

impl<'a> Host<'a> {
    pub fn of<B: Backend>(backend: &B, x: &'a B::Buf) -> Result<Self> {
        Ok(Self { values: backend.download(x)?, columns: backend.shape(x).1 })
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { values: vec![0.0; rows * columns].into(), columns }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values.to_mut()[row * self.columns..][..self.columns]
    }

    /// A buffer of this one's shape. `fill` gets each row's number, and its zeros.
    pub fn each_row(&self, fill: impl Fn(usize, &mut [f32]) + Sync) -> Host<'static> {
        let isa = Isa::best();
        let mut out = Host::zeros(self.rows(), self.columns);
        out.values.to_mut().par_chunks_mut(self.columns).enumerate().for_each(|(row, out)| {
            isa.vectorize(
                #[inline(always)]
                || fill(row, out),
            );
        });
        out
    }

    /// A buffer of this one's shape, with the sum of the patches.
    pub fn patched<'p>(&self, patches: impl IntoIterator<Item = &'p Patch>) -> Host<'static> {
        let patches = Vec::from_iter(patches);
        self.each_row(|row, out| {
            for Patch { rows, columns, values } in patches.iter().filter(|patch| patch.rows.contains(&row)) {
                lanes::add_scaled(
                    &mut out[columns.clone()],
                    1.0,
                    &values[(row - rows.start) * columns.len()..],
                );
            }
        })
    }
}

impl Patch {
    pub fn zeros(rows: &Range<usize>, first_column: usize, width: usize) -> Self {
        let values = vec![0.0; rows.len() * width];
        Self { rows: rows.clone(), columns: first_column..first_column + width, values }
    }

    /// `row` counts from the start of the whole buffer.
    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let width = self.columns.len();
        &mut self.values[(row - self.rows.start) * width..][..width]
    }
}

pub fn upload_all<'a, B: Backend>(
    backend: &B,
    all: impl IntoIterator<Item = Host<'a>>,
) -> Result<Vec<B::Buf>> {
    all.into_iter().map(|host| backend.upload(&host.values, host.columns)).collect()
}

/// Has `work` take the rows of each sequence with each head, in parallel.
pub fn for_each_head<T: Send>(
    batch: &Batch,
    heads: usize,
    work: impl Fn(&Range<usize>, usize) -> T + Sync,
) -> Vec<T> {
    let isa = Isa::best();
    let runs = Vec::from_iter(batch.runs());
    let tasks = (0..runs.len() * heads).into_par_iter().with_max_len(1);
    let run = |task: usize| {
        isa.vectorize(
            #[inline(always)]
            || work(&runs[task / heads].rows, task % heads),
        )
    };
    tasks.map(run).collect()
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_chunks, a_rest) = a.as_chunks::<{ lanes::LANES }>();
    let (b_chunks, b_rest) = b[..a.len()].as_chunks::<{ lanes::LANES }>();
    let mut sums = [0.0; lanes::LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    lanes::sum_of(&sums, |sum| sum) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

#[inline(always)]
pub fn sigmoid_slope(x: f32) -> f32 {
    let sigmoid = lanes::sigmoid(x);
    sigmoid * (1.0 - sigmoid)
}

#[inline(always)]
pub fn silu_slope(x: f32) -> f32 {
    let sigmoid = lanes::sigmoid(x);
    sigmoid * (1.0 + x * (1.0 - sigmoid))
}
