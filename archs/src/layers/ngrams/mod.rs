//! Qwen 4's layer of n-grams: rows of a hashed table, gated for each stream and then smoothed by a convolution.

pub mod hasher;
pub mod lookup;

use denforge_formats::Result;
use denforge_kernels::{Backend, Convolution};

use super::{Builder, Normalization, Scope};
use crate::params::Outline;
use crate::pass::{Flow, Linear, Memory, Pass, State};
use crate::tensors::{Origin, Role};
use hasher::Hasher;
use lookup::{Lookup, TABLE};

#[derive(Clone)]
pub struct NgramConfig {
    pub hasher: Hasher,
    pub row_width: usize,
    /// A checkpoint's tensors, each with its number of rows. There may be more rows than any hash names.
    pub pieces: Vec<(String, usize)>,
    pub taps: usize,
}

pub struct NgramLayer<B: Backend> {
    lookup: Lookup<B>,
    keys: Linear<B>,
    value: Linear<B>,
    key_norm: Normalization<B>,
    query_norm: Normalization<B>,
    convolution_norm: Normalization<B>,
    convolution: Convolution<B::Buf>,
    /// Its place among a state's recent rows.
    ring: usize,
}

impl<B: Backend> NgramLayer<B> {
    pub fn new(mut build: Builder<B>, config: &NgramConfig) -> Result<Self> {
        let NgramConfig { ref hasher, row_width, ref pieces, taps } = *config;
        let Outline { width, streams, .. } = *build.outline;
        let all = streams * width;
        let shape = [pieces.iter().map(|(_, rows)| rows).sum(), row_width];
        let origin = Origin::Stacked(pieces.clone());
        build.with_scope(Scope::default()).declare(TABLE, &pieces[0].0, &shape, Role::Table, origin);
        build.table.last().takes_scale = true;
        let lookup = Lookup::new(&mut build, hasher.clone(), row_width)?;

        let reads = build.table.new_input();
        let keys = build.unscaled("ple_key", "key_proj", [all, lookup.width()], reads)?;
        let value = build.unscaled("ple_value", "value_proj", [width, lookup.width()], reads)?;
        let origin = Origin::Reshaped(vec![all, 1, taps]);
        let weights = build.values("ple_conv1d.weight", "conv1d.weight", &[all, taps], origin)?;
        // Its taps lie one n-gram apart.
        let dilation = hasher.constants.multipliers.len();
        let span = (taps - 1) * dilation + 1;
        let spread = |own: &[f32]| {
            Vec::from_iter((0..span).map(|at| if at % dilation == 0 { own[at / dilation] } else { 0.0 }))
        };
        let weights = Vec::from_iter(weights.chunks_exact(taps).flat_map(spread));
        Ok(Self {
            lookup,
            keys,
            value,
            key_norm: build.norm_of_streams("ple_norm_key", "norm_key")?,
            query_norm: build.norm_of_streams("ple_norm_query", "norm_query")?,
            convolution_norm: build.norm_of_streams("ple_norm_conv", "norm_conv")?,
            convolution: Convolution {
                first_column: 0,
                taps: build.upload_taps(&weights, span)?,
                bias: build.zeros(all)?,
            },
            ring: build.table.remember(Memory::Recent { rows: span, columns: all }),
        })
    }

    pub fn add_to(&self, pass: &mut Pass<B>, streams: &mut B::Buf, states: &mut [&mut State<B>]) -> Flow<()> {
        let Pass { backend, batch, .. } = *pass;
        let [keys, value] = pass.project(&self.lookup.look_up(pass, states)?, [&self.keys, &self.value])?;
        let queries = self.query_norm.apply(backend, streams)?;
        let values = self.lookup.gated(backend, queries, &self.key_norm.apply(backend, &keys)?, &value)?;
        let normed = self.convolution_norm.apply(backend, &values)?;
        let convolved =
            backend.convolve(&normed, &self.convolution, batch, &mut State::recent_of(states, self.ring))?;
        backend.add(streams, &values, 1.0)?;
        Ok(backend.add(streams, &convolved, 1.0)?)
    }
}
