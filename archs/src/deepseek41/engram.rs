//! Engram: rows of a table of n-grams, added to each stream through a gate.

use denforge_formats::Result;
use denforge_kernels::{Backend, Norm, STREAMS};

use super::hashing::Hashing;
use crate::layers::ngrams::lookup::{Lookup, TABLE};
use crate::layers::{Builder, Scope};
use crate::pass::{Flow, Linear, Pass, State};
use crate::tensors::{Origin, Role};

pub struct Engram<B: Backend> {
    lookup: Lookup<B>,
    /// Gives a key for each stream, and then one value for all.
    keys_and_value: Linear<B>,
    gate_weight: B::Buf,
    norm: Norm,
}

impl<B: Backend> Engram<B> {
    pub fn new(build: &mut Builder<B>, hashing: &Hashing, layer: usize) -> Result<Self> {
        let width = build.outline.width;
        if hashing.layers[0] == layer {
            declare_table(build.with_scope(Scope::default()), hashing);
        }
        let lookup = Lookup::new(build, hashing.of_layer(layer), hashing.row_width)?;
        let reads = build.table.new_input();
        let shape = [(STREAMS + 1) * width, lookup.width()];
        let keys_and_value = build.unscaled("engram_kv", "engram.wkv", shape, reads)?;
        let origin = Origin::Product(build.scope.source("engram.k_weight"));
        let gate_weight = build.vector("engram_gate.weight", "engram.q_weight", &[STREAMS, width], origin)?;
        Ok(Self { lookup, keys_and_value, gate_weight, norm: build.norm_over(width) })
    }

    pub fn add_to(&self, pass: &mut Pass<B>, streams: &mut B::Buf, states: &mut [&mut State<B>]) -> Flow<()> {
        let backend = pass.backend;
        let width = self.norm.width;
        let all = STREAMS * width;
        let [projected] = pass.project(&self.lookup.look_up(pass, states)?, [&self.keys_and_value])?;
        let keys = backend.select_columns(&projected, 0..all, all + width)?;
        let value = backend.select_columns(&projected, all..all + width, all + width)?;

        let queries = backend.norm(streams, Some(&self.gate_weight), self.norm)?;
        let values = self.lookup.gated(backend, queries, &backend.norm(&keys, None, self.norm)?, &value)?;
        Ok(backend.add(streams, &values, 1.0)?)
    }
}

fn declare_table<B: Backend>(mut build: Builder<B>, hashing: &Hashing) {
    let piece = |&layer: &usize| {
        let rows: u64 = hashing.of_layer(layer).constants.sizes.iter().sum();
        (format!("layers.{layer}.engram.embed.weight"), rows as usize)
    };
    let pieces: Vec<_> = hashing.layers.iter().map(piece).collect();
    let first = pieces[0].0.clone();
    let shape = [hashing.constants.rows(), hashing.row_width];
    build.declare(TABLE, &first, &shape, Role::Table, Origin::Stacked(pieces));
}
