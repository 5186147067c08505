//! The gated delta net. Its state has the same size at every length.

use std::ops::Range;

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Convolution, DeltaRule, DeltaShape, Gate, Swiglu};

use super::{Builder, Channels, LoadedLayer, Normalization, Update};
use crate::params::*;
use crate::pass::{Flow, Linear, Memory, Pass, State};
use crate::tensors::{Axis, Origin, Place, Role, SourceRows, Transposition};

/// For the lengths of queries and keys. transformers has no setting for it.
pub(super) const LENGTH_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct DeltaNetConfig {
    pub shape: DeltaShape,
    taps: usize,
    /// Whether a checkpoint has the projections in two matrices, which go by key heads, as Qwen3-Next does.
    pub by_key_heads: bool,
    /// Whether the output's gate is a sigmoid, as opposed to SiLU.
    pub sigmoid_gate: bool,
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
        Ok(Self {
            shape: DeltaShape { key_heads, value_heads, key_dim, value_dim },
            taps,
            by_key_heads: false,
            sigmoid_gate: false,
        })
    }

    /// A checkpoint keeps each key head's value heads together; GGUF deals them out in turn.
    fn dealt(self, axis: Axis, run: usize) -> Option<Transposition> {
        let DeltaShape { key_heads, value_heads, .. } = self.shape;
        Transposition { axis, outer: key_heads, inner: value_heads / key_heads, run }
            .unless_trivial()
            .filter(|_| !self.by_key_heads)
    }

    /// Of a matrix in which each key head has its query, key, values and gates in turn, these four's rows.
    fn rows_by_key_heads(self, parts: Range<usize>) -> Origin {
        let DeltaShape { key_heads, key_dim, .. } = self.shape;
        let values = self.shape.values() / key_heads;
        let starts = [0, key_dim, 2 * key_dim, 2 * key_dim + values, 2 * (key_dim + values)];
        let each = starts[4];
        let of_part = |part: usize| {
            (0..key_heads).map(move |head| head * each + starts[part]..head * each + starts[part + 1])
        };
        Origin::Rows(SourceRows { all: key_heads * each, own: parts.flat_map(of_part).collect() })
    }
}

/// The convolution and the rule, with what they remember.
pub(super) struct DeltaMixer<B: Backend> {
    convolution: Convolution<B::Buf>,
    pub rule: DeltaRule<B::Buf>,
    /// Places among a state's recent rows.
    ring: usize,
    state: usize,
}

impl<B: Backend> DeltaMixer<B> {
    /// `weights` has a row for each of the `taps`.
    pub fn new(
        build: &mut Builder<B>,
        weights: B::Buf,
        taps: usize,
        rule: DeltaRule<B::Buf>,
    ) -> Result<Self> {
        let shape = rule.shape;
        let state = Memory::Recent { rows: shape.value_heads, columns: shape.key_dim * shape.value_dim };
        Ok(Self {
            convolution: Convolution { first_column: 0, taps: weights, bias: build.zeros(shape.channels())? },
            rule,
            ring: build.table.remember(Memory::Recent { rows: taps, columns: shape.channels() }),
            state: build.table.remember(state),
        })
    }

    /// Takes rows of `[q | k | v]`, of `α` and of `β`.
    pub fn mix(
        &self,
        pass: &Pass<B>,
        [qkv, alpha, beta]: [&B::Buf; 3],
        states: &mut [&mut State<B>],
    ) -> Result<B::Buf> {
        let Pass { backend, batch, .. } = *pass;
        let qkv =
            backend.convolve(qkv, &self.convolution, batch, &mut State::recent_of(states, self.ring))?;
        backend.delta_rule([&qkv, alpha, beta], &self.rule, batch, &mut State::recent_of(states, self.state))
    }

    /// Those of the last matrix's input, which a norm of each head gives.
    pub fn output_channels(&self, norm: &str, output: &str) -> Channels {
        let DeltaShape { value_heads, value_dim, .. } = self.rule.shape;
        Channels { run: value_dim, repeats: value_heads, ..Channels::new(norm, &[output]) }
    }
}

/// These have rows for each head, and their errors stay in its state.
enum Rates<B: Backend> {
    Apart {
        beta: Linear<B>,
        alpha: Linear<B>,
    },
    /// Each key head has `β` for its value heads, and then `α`.
    Together(Linear<B>),
}

impl<B: Backend> Rates<B> {
    fn new(build: &mut Builder<B>, config: DeltaNetConfig) -> Result<Self> {
        let [heads, width] = [config.shape.value_heads, build.outline.width];
        let reads = Role::Precise.at(Place::ReadsStream);
        if config.by_key_heads {
            return build.linear("ssm_ba", "in_proj_ba", [2 * heads, width], reads).map(Self::Together);
        }
        let mut precise = |stem, source| -> Result<_> {
            let linear = build.linear(stem, source, [heads, width], reads)?;
            build.table.last().transposition = config.dealt(Axis::Rows { first: 0 }, 1);
            build.table.last().takes_scale = true;
            Ok(linear)
        };
        Ok(Self::Apart { beta: precise("ssm_beta", "in_proj_b")?, alpha: precise("ssm_alpha", "in_proj_a")? })
    }

    /// `α` and `β`, where `run` value heads share a key head.
    fn project(&self, pass: &mut Pass<B>, x: &B::Buf, run: usize) -> Flow<[B::Buf; 2]> {
        match self {
            Self::Apart { beta, alpha } => pass.project(x, [alpha, beta]),
            Self::Together(both) => {
                let [both] = pass.project(x, [both])?;
                let part = |first: usize| pass.backend.select_columns(&both, first..first + run, 2 * run);
                Ok([part(run)?, part(0)?])
            }
        }
    }
}

pub struct DeltaNet<B: Backend> {
    qkv: Linear<B>,
    gate: Linear<B>,
    rates: Rates<B>,
    mixer: DeltaMixer<B>,
    sigmoid_gate: bool,
    norm: Normalization<B>,
    output: Linear<B>,
}

impl<B: Backend> DeltaNet<B> {
    pub fn new(mut build: Builder<B>, config: DeltaNetConfig) -> Result<Self> {
        let DeltaNetConfig { shape, taps, by_key_heads, sigmoid_gate } = config;
        let DeltaShape { key_heads, value_heads, value_dim, .. } = shape;
        let width = build.outline.width;
        let by_head = config.dealt(Axis::Rows { first: 0 }, 1);
        let after_keys = config.dealt(Axis::Rows { first: 2 * shape.keys() }, value_dim);
        let reads = build.table.stage_input();
        let writes = build.last_input();

        let mut projection = |stem, source, rows, parts, transposition| -> Result<_> {
            let source = if by_key_heads { "in_proj_qkvz" } else { source };
            let linear = build.linear(stem, source, [rows, width], reads)?;
            build.table.last().transposition = transposition;
            if by_key_heads {
                build.table.last().origin = config.rows_by_key_heads(parts);
            }
            Ok(linear)
        };
        let qkv = projection("attn_qkv", "in_proj_qkv", shape.channels(), 0..3, after_keys)?;
        let by_values = config.dealt(Axis::Rows { first: 0 }, value_dim);
        let gate = projection("attn_gate", "in_proj_z", shape.values(), 3..4, by_values)?;
        let rates = Rates::new(&mut build, config)?;
        let weights = build.taps(shape.channels(), taps)?;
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

        let key_run = if by_key_heads { value_heads / key_heads } else { 1 };
        let rule = DeltaRule { shape, key_run, epsilon: LENGTH_EPSILON, step_bias, decay, lower_bound: None };
        let mixer = DeltaMixer::new(&mut build, weights, taps, rule)?;
        Ok(Self { qkv, gate, rates, mixer, sigmoid_gate, norm, output })
    }
}

impl<B: Backend> LoadedLayer<B> for DeltaNet<B> {
    fn inner_channels(&self) -> Option<Channels> {
        Some(self.mixer.output_channels(&self.norm.name, &self.output.name))
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let backend = pass.backend;
        let [qkv, mut gate] = pass.project(x, [&self.qkv, &self.gate])?;
        let [alpha, beta] = self.rates.project(pass, x, self.mixer.rule.key_run)?;
        let mut y = self.norm.apply(backend, &self.mixer.mix(pass, [&qkv, &alpha, &beta], states)?)?;
        let input = match self.sigmoid_gate {
            true => backend.gate(&mut y, &gate, Gate::Sigmoid).map(|()| y)?,
            false => backend.swiglu(&mut gate, &y, Swiglu::PLAIN).map(|()| gate)?,
        };
        Ok(Update::Projection { input, output: &self.output })
    }
}
