//! Engram: rows of a vast table, found by hashing the last few tokens, and added to each stream through a gate.

use denforge_formats::{Result, RowTable, Tensor};
use denforge_kernels::{Backend, Gate, Norm, STREAMS};
use rayon::prelude::*;

use super::hashing::{Hasher, Hashing};
use crate::layers::{Builder, Scope, Weights};
use crate::pass::{Flow, Linear, Memory, Pass, State};
use crate::tensors::{Origin, Role};

/// All layers' tables, one below the other.
const TABLE: &str = "per_layer_token_embd.weight";

pub struct Engram<B: Backend> {
    hasher: Hasher,
    /// It stays on the host, and only the rows that are asked for are read.
    table: RowTable,
    row_width: usize,
    /// Gives a key for each stream, and then one value for all.
    keys_and_value: Linear<B>,
    gate_weight: B::Buf,
    /// Sums each stream's channels, over the root of their number. With a row for each token, and not for each
    /// stream, a few tokens get the bits that each would get alone.
    sums: B::Stack,
    norm: Norm,
}

impl<B: Backend> Engram<B> {
    pub fn new(build: &mut Builder<B>, hashing: &Hashing, layer: usize) -> Result<Self> {
        let width = build.outline.width;
        if hashing.layers[0] == layer {
            declare_table(build.with_scope(Scope::default()), hashing);
        }
        let hasher = hashing.of_layer(layer);
        build.table.memories.push(Memory::Tokens);
        let reads = build.table.new_input();
        let shape = [(STREAMS + 1) * width, hasher.heads() * hashing.row_width];
        let keys_and_value = build.unscaled("engram_kv", "engram.wkv", shape, reads)?;
        let origin = Origin::Product(build.scope.source("engram.k_weight"));
        let summed = if build.is_listing() { 1 } else { width };
        let sum = Tensor::from_f32(vec![1, summed], &vec![1.0 / (width as f32).sqrt(); summed])?;
        Ok(Self {
            hasher,
            table: match build.weights {
                Weights::Listed(_) => RowTable::default(),
                Weights::Loaded(source) => source.table(TABLE)?,
            },
            row_width: hashing.row_width,
            keys_and_value,
            gate_weight: build.vector("engram_gate.weight", "engram.q_weight", &[STREAMS, width], origin)?,
            sums: build.backend.stack(vec![sum; STREAMS])?,
            norm: build.norm_over(width),
        })
    }

    /// Each token's rows, side by side.
    fn look_up(&self, pass: &Pass<B>, states: &mut [&mut State<B>]) -> Result<B::Buf> {
        let columns = self.hasher.heads() * self.row_width;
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

    pub fn add_to(&self, pass: &mut Pass<B>, streams: &mut B::Buf, states: &mut [&mut State<B>]) -> Flow<()> {
        let backend = pass.backend;
        let width = self.norm.width;
        let all = STREAMS * width;
        let [projected] = pass.project(&self.look_up(pass, states)?, [&self.keys_and_value])?;
        let keys = backend.select_columns(&projected, 0..all, all + width)?;
        let value = backend.select_columns(&projected, all..all + width, all + width)?;

        let mut products = backend.norm(streams, Some(&self.gate_weight), self.norm)?;
        backend.gate(&mut products, &backend.norm(&keys, None, self.norm)?, Gate::Linear)?;
        let gates = backend.reshape(backend.grouped_matmul(&products, &self.sums)?, 1);
        let mut values = backend.reshape(backend.join_columns(&[&value; STREAMS])?, width);
        backend.gate(&mut values, &gates, Gate::RootSigmoid)?;
        Ok(backend.add(streams, &backend.reshape(values, all), 1.0)?)
    }
}

fn declare_table<B: Backend>(mut build: Builder<B>, hashing: &Hashing) {
    let piece =
        |&layer: &usize| (format!("layers.{layer}.engram.embed.weight"), hashing.of_layer(layer).rows());
    let pieces: Vec<_> = hashing.layers.iter().map(piece).collect();
    let first = pieces[0].0.clone();
    build.declare(TABLE, &first, &[hashing.rows(), hashing.row_width], Role::Table, Origin::Stacked(pieces));
}
