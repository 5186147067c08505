//! Kimi's delta attention: a gated delta net in which each row of a head's state has a decay of its own.

use denforge_formats::{Context, Result, ensure};
use denforge_kernels::{Backend, DeltaRule, DeltaShape, Gate};

use super::delta_net::{DeltaMixer, LENGTH_EPSILON};
use super::{Builder, Channels, LoadedLayer, Normalization, Update};
use crate::params::*;
use crate::pass::{Flow, Linear, Pass, State};
use crate::tensors::{Origin, Place, Role};

const SECTION: &str = "linear_attn_config";
const TAPS: Param<usize> =
    SSM_TAPS.config(&["linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"]);
const KIMI_HEAD_DIM: Param<usize> =
    size("kda.head_dim").config(&["linear_attn_config.head_dim", "linear_head_dim"]).default(128);
const LOWER_BOUND_KEY: &str = "kda.gate_lower_bound";
const USUAL_LOWER_BOUND: f32 = -5.0;

#[derive(Clone, Copy)]
pub struct KimiDeltaConfig {
    heads: usize,
    head_dim: usize,
    taps: usize,
    /// Of the logarithm of each decay.
    lower_bound: Option<f32>,
}

impl KimiDeltaConfig {
    /// llama.cpp gives it as many heads as attention has.
    pub fn read(params: &mut Params, heads: usize) -> Result<Self> {
        let in_config = params
            .config
            .first(&["linear_attn_config.num_heads", "linear_num_heads"], |config, key| config.size(key))?;
        let own_heads = if params.is_file() { heads } else { in_config.unwrap_or(64) };
        ensure!(
            own_heads == heads,
            "{own_heads} linear heads beside {heads} attention heads are not implemented; use a model with as many of each"
        );
        let taps = params.get(TAPS)?;
        let head_dim = params.get(KIMI_HEAD_DIM)?;
        check_limit("the linear heads' size", head_dim, MAX_HEAD_DIM)?;
        let lower_bound =
            if params.is_file() { params.keys.get(LOWER_BOUND_KEY)? } else { lower_bound(params)? };
        if let Some(bound) = lower_bound {
            ensure!(
                bound < 0.0 && bound.is_finite(),
                "the decay's lower bound is {bound}, but must be negative; correct it"
            );
            params.write(LOWER_BOUND_KEY, bound);
        }
        Ok(Self { heads, head_dim, taps, lower_bound })
    }
}

/// As transformers has it: the section outranks the key beside it, and `null` is none only without `safe_gate`.
fn lower_bound(params: &Params) -> Result<Option<f32>> {
    let config = params.config;
    let beside = if config.mentions("linear_lower_bound") {
        config.signed("linear_lower_bound")?
    } else {
        Some(USUAL_LOWER_BOUND)
    };
    let Some(section) = config.section(SECTION)? else { return Ok(beside) };
    let bound = if section.mentions("gate_lower_bound") {
        section.signed("gate_lower_bound").within(SECTION)?
    } else {
        beside
    };
    let is_safe = section.flag("safe_gate")?.unwrap_or(true);
    Ok(bound.or(is_safe.then_some(USUAL_LOWER_BOUND)))
}

pub struct KimiDelta<B: Backend> {
    qkv: [Linear<B>; 3],
    beta: Linear<B>,
    /// Low-rank projections, for the decays and for the output's gates.
    downs: [Linear<B>; 2],
    ups: [Linear<B>; 2],
    mixer: DeltaMixer<B>,
    norm: Normalization<B>,
    output: Linear<B>,
}

impl<B: Backend> KimiDelta<B> {
    pub fn new(mut build: Builder<B>, config: KimiDeltaConfig) -> Result<Self> {
        let KimiDeltaConfig { heads, head_dim, taps, lower_bound } = config;
        let width = build.outline.width;
        let inner = heads * head_dim;
        let reads = build.table.stage_input();
        let writes = build.last_input();

        let mut weights = Vec::new();
        let mut projection = |part: &str| {
            let [name, source] = [format!("ssm_conv1d_{part}.weight"), format!("{part}_conv1d.weight")];
            weights.extend(build.values(&name, &source, &[inner, 1, taps], Origin::Copied)?);
            build.unscaled(&format!("attn_{part}"), &format!("{part}_proj"), [inner, width], reads)
        };
        let qkv = [projection("q")?, projection("k")?, projection("v")?];
        // These are small, and errors in the first three stay in the state.
        let precise = Role::Precise.at(Place::ReadsStream);
        let beta = build.linear("ssm_beta", "b_proj", [heads, width], precise)?;
        let downs = [
            build.linear("ssm_f_a", "f_a_proj", [head_dim, width], precise)?,
            build.linear("ssm_g_a", "g_a_proj", [head_dim, width], precise)?,
        ];
        let ups = [
            build.linear("ssm_f_b", "f_b_proj", [inner, head_dim], Role::Precise)?,
            build.linear("ssm_g_b", "g_b_proj", [inner, head_dim], Role::Precise)?,
        ];
        let rule = DeltaRule {
            shape: DeltaShape {
                key_heads: heads,
                value_heads: heads,
                key_dim: head_dim,
                value_dim: head_dim,
            },
            key_run: 1,
            epsilon: LENGTH_EPSILON,
            step_bias: build.vector("ssm_dt.bias", "dt_bias", &[inner], Origin::Copied)?,
            decay: build.vector("ssm_a", "A_log", &[heads], Origin::NegatedExp)?,
            lower_bound,
        };
        let weights = build.upload_taps(&weights, taps)?;
        Ok(Self {
            qkv,
            beta,
            downs,
            ups,
            mixer: DeltaMixer::new(&mut build, weights, taps, rule)?,
            norm: build.norm_of_runs("ssm_norm", "o_norm", heads, head_dim)?,
            output: build.unscaled("attn_output", "o_proj", [width, inner], writes)?,
        })
    }
}

impl<B: Backend> LoadedLayer<B> for KimiDelta<B> {
    fn is_smoothed(&self) -> bool {
        false
    }

    fn inner_channels(&self) -> Option<Channels> {
        Some(self.mixer.output_channels(&self.norm.name, &self.output.name))
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let backend = pass.backend;
        let qkv = backend.join_columns(&pass.project(x, self.qkv.each_ref())?.each_ref())?;
        let [beta, decays, gates] = pass.project(x, [&self.beta, &self.downs[0], &self.downs[1]])?;
        let [alpha] = pass.project(&decays, [&self.ups[0]])?;
        let [gates] = pass.project(&gates, [&self.ups[1]])?;
        let mut input = self.norm.apply(backend, &self.mixer.mix(pass, [&qkv, &alpha, &beta], states)?)?;
        backend.gate(&mut input, &gates, Gate::Sigmoid)?;
        Ok(Update::Projection { input, output: &self.output })
    }
}
