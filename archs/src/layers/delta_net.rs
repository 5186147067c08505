//! The gated delta net. Its state has the same size at every length.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Convolution, DeltaRule, DeltaShape};

use super::{Builder, Channels, LoadedLayer, Normalization, Update};
use crate::params::*;
use crate::pass::{Flow, Linear, Memory, Pass, State};
use crate::tensors::{Axis, Origin, Place, Role, Transposition};

/// For the lengths of queries and keys. transformers has no setting for it.
const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct DeltaNetConfig {
    pub shape: DeltaShape,
    taps: usize,
}

impl DeltaNetConfig {
    pub fn read(params: &mut Params) -> Result<Self> {
        let taps = params.get(SSM_TAPS.config(&["linear_conv_kernel_dim"]))?;
        let key_dim = params.get(SSM_STATE.config(&["linear_key_head_dim"]))?;
        let key_heads = params.get(SSM_GROUPS.config(&["linear_num_key_heads"]).default(16))?;
        let value_heads = params.get(SSM_HEADS.config(&["linear_num_value_heads"]).default(32))?;
        let values = params.derive(SSM_INNER, |params| {
            Ok(value_heads * params.config.size("linear_value_head_dim")?.unwrap_or(128))
        })?;
        let value_dim = values / value_heads;
        ensure!(
            values.is_multiple_of(value_heads),
            "{} does not divide into {value_heads} heads; correct it",
            params.keys.full(SSM_INNER.key)
        );
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "the delta net's {value_heads} value heads cannot share {key_heads} key heads evenly; correct their numbers"
        );
        ensure!(
            key_dim.max(value_dim) <= MAX_HEAD_DIM,
            "the delta net's heads have {key_dim} and {value_dim} values, over the limit of {MAX_HEAD_DIM}; correct them"
        );
        Ok(Self { shape: DeltaShape { key_heads, value_heads, key_dim, value_dim }, taps })
    }

    /// A checkpoint keeps each key head's value heads together; GGUF deals them out in turn.
    fn dealt(self, axis: Axis, run: usize) -> Option<Transposition> {
        let DeltaShape { key_heads, value_heads, .. } = self.shape;
        Transposition { axis, outer: key_heads, inner: value_heads / key_heads, run }.unless_trivial()
    }
}

pub struct DeltaNet<B: Backend> {
    qkv: Linear<B>,
    gate: Linear<B>,
    beta: Linear<B>,
    alpha: Linear<B>,
    convolution: Convolution<B::Buf>,
    rule: DeltaRule<B::Buf>,
    norm: Normalization<B>,
    output: Linear<B>,
}

impl<B: Backend> DeltaNet<B> {
    pub fn new(mut build: Builder<B>, config: DeltaNetConfig) -> Result<Self> {
        let DeltaNetConfig { shape, taps } = config;
        let DeltaShape { value_heads, key_dim, value_dim, .. } = shape;
        let width = build.outline.width;
        let by_head = config.dealt(Axis::Rows { first: 0 }, 1);
        let after_keys = config.dealt(Axis::Rows { first: 2 * shape.keys() }, value_dim);
        let reads = build.table.stage_input();
        let writes = build.last_input();
        build.table.memories.push(Memory::Recent { rows: taps, columns: shape.channels() });
        build.table.memories.push(Memory::Recent { rows: value_heads, columns: key_dim * value_dim });

        let qkv = build.linear("attn_qkv", "in_proj_qkv", [shape.channels(), width], reads)?;
        build.table.last().transposition = after_keys;
        let gate = build.linear("attn_gate", "in_proj_z", [shape.values(), width], reads)?;
        build.table.last().transposition = config.dealt(Axis::Rows { first: 0 }, value_dim);
        build.may_fuse("attn_qkv_gate", &[&qkv, &gate]);

        // These have a row for each head, and their errors stay in its state.
        let mut precise = |stem, source| -> Result<_> {
            let linear =
                build.linear(stem, source, [value_heads, width], Role::Precise.at(Place::ReadsStream))?;
            build.table.last().transposition = by_head;
            build.table.last().takes_scale = true;
            Ok(linear)
        };
        let beta = precise("ssm_beta", "in_proj_b")?;
        let alpha = precise("ssm_alpha", "in_proj_a")?;
        build.may_fuse("ssm_beta_alpha", &[&beta, &alpha]);

        let taps = build.taps(shape.channels(), taps)?;
        build.table.last().transposition = after_keys;
        let step_bias = build.vector("ssm_dt.bias", "dt_bias", &[value_heads], Origin::Copied)?;
        build.table.last().transposition = by_head;
        let decay = build.vector("ssm_a", "A_log", &[value_heads], Origin::NegatedExp)?;
        build.table.last().transposition = by_head;
        let norm = build.norm_of_runs("ssm_norm", "norm", value_heads, value_dim)?;
        // It is stored as it is even where the model's other norms are not.
        build.table.last().origin = Origin::Copied;
        let output = build.linear("ssm_out", "out_proj", [width, shape.values()], writes)?;
        build.table.last().transposition = config.dealt(Axis::Columns, value_dim);

        let convolution = Convolution { first_column: 0, taps, bias: build.zeros(shape.channels())? };
        let rule = DeltaRule { shape, epsilon: LENGTH_EPSILON, step_bias, decay };
        Ok(Self { qkv, gate, beta, alpha, convolution, rule, norm, output })
    }
}

impl<B: Backend> LoadedLayer<B> for DeltaNet<B> {
    fn inner_channels(&self) -> Option<Channels> {
        let DeltaShape { value_heads, value_dim, .. } = self.rule.shape;
        Some(Channels {
            run: value_dim,
            repeats: value_heads,
            ..Channels::new(&self.norm.name, &[&self.output.name])
        })
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Pass { backend, batch, .. } = *pass;
        let [qkv, mut gate] = pass.project(x, [&self.qkv, &self.gate])?;
        let [alpha, beta] = pass.project(x, [&self.alpha, &self.beta])?;
        let qkv = backend.convolve(&qkv, &self.convolution, batch, &mut State::recent_of(states, 0))?;
        let y =
            backend.delta_rule([&qkv, &alpha, &beta], &self.rule, batch, &mut State::recent_of(states, 1))?;
        backend.swiglu(&mut gate, &self.norm.apply(backend, &y)?, f32::INFINITY)?;
        Ok(Update::Projection { input: gate, output: &self.output })
    }
}
