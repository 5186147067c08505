//! Mamba-2, from transformers' and mamba_ssm's configs: a state-space mixer in every block, and nothing else.

use denforge_formats::{Context, Result, ValueType, bail, ensure};
use serde_json::{Value, json};

use crate::config::{Config, MAX_SIZE, SILU};
use crate::family::{Family, Part};
use crate::layers::{Block, Layer, MambaConfig, Residual};
use crate::params::*;
use crate::tensors::SourceNames;

pub const FAMILY: Family = Family {
    // mamba_ssm's configs name no architecture.
    claims_unnamed: |config| matches!(config.first(&["ssm_cfg.layer"], Config::text), Ok(Some("Mamba2"))),
    base_prefix: "backbone.",
    respell: |name| name.strip_prefix("model.").unwrap_or(name).replace(".embedding.", ".embeddings."),
    ties_head: |config| Ok(tie_flag(config)?.unwrap_or(config.section("ssm_cfg")?.is_some())),
    names: SourceNames {
        embedding: "backbone.embeddings",
        block: "backbone.layers.*.",
        final_norm: "backbone.norm_f",
        ..SourceNames::USUAL
    },
    parts: &[Part::Whole],
    ..Family::new("mamba2", &["Mamba2ForCausalLM", "mamba2"])
};

const BLOCKS: Param<usize> = LAYERS.config(&["num_hidden_layers", "n_layer", "n_layers", "num_layers"]);
const TAPS: Param<usize> = SSM_TAPS.config(&["conv_kernel", "d_conv", "mamba_d_conv", "ssm_cfg.d_conv"]);
const STATE: Param<usize> = SSM_STATE.config(&["state_size", "d_state", "mamba_d_state", "ssm_cfg.d_state"]);
const GROUPS: Param<usize> = SSM_GROUPS.config(&["n_groups", "mamba_n_groups", "ssm_cfg.ngroups"]);
const STEP_LIMITS_KEY: &str = "denforge.time_step_limit";
const NO_STEP_LIMITS: [f32; 2] = [0.0, f32::INFINITY];

fn tie_flag(config: Config) -> Result<Option<bool>> {
    config.first(&["tie_word_embeddings", "tie_embeddings"], Config::flag)
}

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let config = params.config;
    refuse_other_models(config)?;
    let layers = params.read_layers(BLOCKS)?;
    // The recurrence has no limit of its own; this is what llama.cpp's files say.
    params.outline.context = params.set(CONTEXT, 1 << 20);
    params.outline.width = params.get(WIDTH.config(&["hidden_size", "d_model", "dim"]))?;
    params.set(FEED_FORWARD, 0);
    params.outline.vocabulary = params.set(VOCABULARY, padded_vocabulary(params)?);
    params.set(HEADS, 0);
    let taps = params.get(TAPS)?;
    let inner = params.derive(SSM_INNER, inner_size)?;
    let state_size = params.get(STATE)?;
    let heads = params.derive(SSM_HEADS, |_| head_count(config, inner))?;
    // The libraries' defaults differ, so the weights decide.
    let channels = stored_rows(params, "backbone.layers.0.mixer.conv1d.weight").unwrap_or(0);
    let groups = params.get(GROUPS.default((channels.saturating_sub(inner) / 2 / state_size).max(1)))?;
    params.outline.epsilon =
        params.get(EPSILON.config(&["layer_norm_epsilon", "rms_norm_eps"]).default(1e-5))?;
    let step_limits = step_limits(params, &["time_step_limit", "ssm_cfg.dt_limit"])?;
    let use_bias = config.first(&["use_bias", "ssm_cfg.bias"], Config::flag)? == Some(true);
    projection_biases(params, use_bias, "use_bias");
    let convolution_bias =
        config.first(&["use_conv_bias", "ssm_cfg.conv_bias"], Config::flag)? != Some(false);
    params.tie_head(params.is_tied_in_config || (tie_flag(config)?.is_none() && !params.has_head()));

    let mixer =
        MambaConfig { taps, inner, state_size, heads, groups, step_limits, convolution_bias }.checked()?;
    let block = |_| vec![Residual::normed("attn_norm", "norm").plus("mixer", Layer::Mamba(mixer))];
    Ok((0..layers).map(block).collect())
}

fn refuse_other_models(config: Config) -> Result<()> {
    config.only("attn_layer_idx", [json!([])])?;
    config.only("d_intermediate", [0])?;
    config.only("rms_norm", [true])?;
    config.only("hidden_act", SILU)?;
    let mixer = config.section_or_empty("ssm_cfg")?;
    mixer.only("layer", ["Mamba2"]).within("ssm_cfg")?;
    mixer.only("D_has_hdim", [false]).within("ssm_cfg")?;
    mixer.only("rmsnorm", [true]).within("ssm_cfg")?;
    mixer.only("norm_before_gate", [false]).within("ssm_cfg")
}

fn stored_rows(params: &Params, name: &str) -> Option<usize> {
    params.checkpoint()?.info(name).ok()?.shape.first().copied()
}

/// mamba_ssm pads the embedding, and its config gives the size before that.
fn padded_vocabulary(params: &Params) -> Result<usize> {
    if params.is_file() {
        return Ok(params.embedding_rows());
    }
    let declared = params.require(VOCABULARY)?;
    let multiple = params.config.size("pad_vocab_size_multiple")?.unwrap_or(1).max(16);
    let possible = declared..=declared.next_multiple_of(multiple);
    let stored = stored_rows(params, "backbone.embeddings.weight");
    Ok(stored.filter(|rows| possible.contains(rows)).unwrap_or(declared))
}

/// Every spelling that is given is a candidate, and the weights pick among them.
fn inner_size(params: &Params) -> Result<usize> {
    let width = params.outline.width;
    let config = params.config;
    let mut sizes = Vec::new();
    for spelling in ["mamba_expand", "expand", "ssm_cfg.expand"] {
        sizes.extend(
            config.first(&[spelling], Config::number)?.map(|expand| (expand * width as f64) as usize),
        );
    }
    sizes.extend(config.first(&["intermediate_size", "mamba_d_ssm", "d_inner"], Config::size)?);
    let stored = stored_rows(params, "backbone.layers.0.mixer.norm.weight");
    let inner = stored.filter(|size| sizes.contains(size)).or(sizes.first().copied()).unwrap_or(2 * width);
    ensure!(
        stored.is_none_or(|stored| stored == inner) && (1..=MAX_SIZE).contains(&inner),
        "expand gives an inner size of {inner}, but the weights have {}; correct it",
        stored.unwrap_or(0)
    );
    config.section_or_empty("ssm_cfg")?.only("d_ssm", [inner]).within("ssm_cfg")?;
    Ok(inner)
}

fn head_count(config: Config, inner: usize) -> Result<usize> {
    let heads = config.first(&["num_heads", "mamba_n_heads"], Config::size)?;
    let head_dim = config.first(&["head_dim", "mamba_d_head", "ssm_cfg.headdim"], Config::size)?;
    let head_dim = head_dim.or(heads.map(|heads| (inner / heads).max(1))).unwrap_or(64);
    ensure!(
        inner.is_multiple_of(head_dim) && heads.is_none_or(|heads| heads * head_dim == inner),
        "num_heads times head_dim ({head_dim}) must be the inner size, {inner}; correct them"
    );
    Ok(inner / head_dim)
}

/// Notes the biases of the mixer's two projections, which a config asks for by this flag.
pub fn projection_biases(params: &mut Params, in_config: bool, flag: &str) {
    if in_config || !params.stored_biases(&["ssm_in"]).is_empty() {
        params.outline.biased.extend(["ssm_in", "ssm_out"]);
        params.not_for_gguf(true, &format!("{flag} is true, and llama.cpp has no place for those biases"));
    }
}

pub fn step_limits(params: &mut Params, spellings: &[&str]) -> Result<[f32; 2]> {
    let limits = find_step_limits(params, spellings)?;
    if limits != NO_STEP_LIMITS {
        params.write_list(STEP_LIMITS_KEY, ValueType::F32, &limits, &[]);
        let [low, high] = limits;
        let reason = format!("time_step_limit is [{low}, {high}], which llama.cpp would silently ignore");
        params.not_for_gguf(true, &reason);
    }
    Ok(limits)
}

fn find_step_limits(params: &Params, spellings: &[&str]) -> Result<[f32; 2]> {
    match params.keys.get::<Vec<f32>>(STEP_LIMITS_KEY)?.as_deref() {
        Some(&[low, high]) => return Ok([low, high]),
        Some(_) => bail!("{} is not two numbers", params.keys.full(STEP_LIMITS_KEY)),
        None => {}
    }
    let Some(limits) = params.config.first(spellings, Config::list)? else {
        return Ok(NO_STEP_LIMITS);
    };
    let read = |value: &Value| match value.get("__float__").unwrap_or(value) {
        Value::String(text) => text.parse().ok(),
        // JSON writers that lack infinity put null.
        Value::Null => Some(f32::INFINITY),
        other => other.as_f64().map(|number| number as f32),
    };
    match limits.iter().map(read).collect::<Vec<_>>()[..] {
        [Some(low), Some(high)] => Ok([low.max(0.0), high]),
        _ => bail!("time_step_limit must be two numbers, such as [0.0, Infinity]; correct it"),
    }
}
