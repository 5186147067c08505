//! Rows of a vast table, found by hashing the last few tokens, and the gate through which they join the streams.

use denforge_formats::{Result, RowTable, Tensor};
use denforge_kernels::{Backend, Gate};
use rayon::prelude::*;

use super::hasher::Hasher;
use crate::layers::{Builder, Weights};
use crate::params::Outline;
use crate::pass::{Few, Memory, Pass, State};

/// All layers' tables, one below the other.
pub const TABLE: &str = "per_layer_token_embd.weight";

pub struct Lookup<B: Backend> {
    hasher: Hasher,
    /// It stays on the host, and only the rows that are asked for are read.
    table: RowTable,
    row_width: usize,
    /// Sums each stream's channels, over the root of their number. With a row for each token, and not for each
    /// stream, a few tokens get the bits that each would get alone.
    sums: B::Stack,
}

impl<B: Backend> Lookup<B> {
    /// The caller declares the table.
    pub fn new(build: &mut Builder<B>, hasher: Hasher, row_width: usize) -> Result<Self> {
        let Outline { width, streams, .. } = *build.outline;
        build.table.memories.push(Memory::Tokens);
        let summed = if build.is_listing() { 1 } else { width };
        let sum = Tensor::from_f32(vec![1, summed], &vec![1.0 / (width as f32).sqrt(); summed])?;
        let table = match build.weights {
            Weights::Listed(_) => RowTable::default(),
            Weights::Loaded(source) => source.table(TABLE)?,
        };
        Ok(Self { hasher, table, row_width, sums: build.backend.stack(vec![sum; streams])? })
    }

    /// Of what [`Self::look_up`] gives.
    pub fn width(&self) -> usize {
        self.hasher.heads() * self.row_width
    }

    /// Each token's rows, side by side.
    pub fn look_up(&self, pass: &Pass<B>, states: &mut [&mut State<B>]) -> Result<B::Buf> {
        let columns = self.width();
        let mut values = std::mem::take(&mut states[0].spare_values);
        values.resize(pass.batch.tokens.len() * columns, 0.0);
        for (run, state) in pass.batch.runs().zip(&mut *states) {
            state.tokens.resize(run.positions.start, 0);
            state.tokens.extend(&pass.batch.tokens[run.rows.clone()]);
            let tokens = &state.tokens;
            // Each row may have to come from the disk, and threads wait side by side.
            let outputs = values[run.rows.start * columns..run.rows.end * columns].par_chunks_mut(columns);
            outputs.zip(run.positions).for_each(|(out, position)| {
                let rows = self.hasher.rows_for(&tokens[..=position]);
                rows.zip(out.chunks_mut(self.row_width))
                    .for_each(|(row, out)| self.table.decode_row(row, out));
            });
        }
        let rows = pass.backend.upload(&values, columns);
        // A prompt's are too many to keep.
        if pass.batch.tokens.len() == 1 {
            states[0].spare_values = values;
        }
        rows
    }

    /// The value for each stream, gated by how well that stream's query agrees with its key.
    pub fn gated(&self, backend: &B, mut queries: B::Buf, keys: &B::Buf, value: &B::Buf) -> Result<B::Buf> {
        let [all, width] = [keys, value].map(|rows| backend.shape(rows).1);
        backend.gate(&mut queries, keys, Gate::Linear)?;
        let gates = backend.reshape(backend.grouped_matmul(&queries, &self.sums)?, 1);
        let copies = Few::from_elem(value, all / width);
        let mut values = backend.reshape(backend.join_columns(&copies)?, width);
        backend.gate(&mut values, &gates, Gate::RootSigmoid)?;
        Ok(backend.reshape(values, all))
    }
}
