//! Mamba-2's hyperparameters, from transformers' and mamba_ssm's configs, and to and from GGUF keys.

use denforge_formats::{Container, Context, Metadata, Result, Tensor, Value, ValueType, bail, ensure};
use serde_json::json;

use super::tensors::{SOURCE_EMBEDDING, SOURCE_HEAD};
use super::{CONTEXT, Mamba2, NO_STEP_LIMITS};
use crate::Checkpoint;
use crate::config::{Config, layer_count};
use crate::keys::{KeyWriter, Keys};
use crate::registry::Build;

const STEP_LIMITS_KEY: &str = "denforge.time_step_limit";

fn refuse_other_models(config: Config, mixer: Config) -> Result<()> {
    config.only("attn_layer_idx", &[json!([])])?;
    config.only("d_intermediate", &[0.into()])?;
    config.only("rms_norm", &[true.into()])?;
    config.only("hidden_act", &["silu".into(), "swish".into()])?;

    let fixed = [
        ("layer", json!("Mamba2")),
        ("D_has_hdim", json!(false)),
        ("rmsnorm", json!(true)),
        ("norm_before_gate", json!(false)),
    ];
    fixed.into_iter().try_for_each(|(key, value)| mixer.only(key, &[value])).within("ssm_cfg")
}

/// Every spelling that is given is a candidate, and the weights pick among them.
fn inner_size(config: Config, mixer: Config, width: usize, stored: Option<usize>) -> Result<usize> {
    let mut sizes = Vec::new();
    for (section, key) in [(config, "mamba_expand"), (config, "expand"), (mixer, "expand")] {
        sizes.extend(section.number(key)?.map(|expand| (expand * width as f64) as usize));
    }
    sizes.extend(config.first_size(&["intermediate_size", "mamba_d_ssm", "d_inner"])?);
    let inner =
        sizes.iter().find(|&&size| Some(size) == stored).or(sizes.first()).copied().unwrap_or(2 * width);
    ensure!(
        stored.is_none_or(|stored| stored == inner) && inner > 0,
        "expand gives an inner size of {inner}, but the weights have {}; correct it",
        stored.unwrap_or(0)
    );
    mixer.only("d_ssm", &[inner.into()]).within("ssm_cfg")?;
    Ok(inner)
}

fn step_limits(config: Config, mixer: Config) -> Result<[f32; 2]> {
    let Some(limits) = config.list("time_step_limit")?.or(mixer.list("dt_limit")?) else {
        return Ok(NO_STEP_LIMITS);
    };
    let read = |value: &serde_json::Value| match value.get("__float__").unwrap_or(value) {
        serde_json::Value::String(text) => text.parse().ok(),
        // JSON writers that lack infinity put null.
        serde_json::Value::Null => Some(f32::INFINITY),
        other => other.as_f64().map(|number| number as f32),
    };
    match limits.iter().map(read).collect::<Vec<_>>()[..] {
        [Some(low), Some(high)] => Ok([low.max(0.0), high]),
        _ => bail!("time_step_limit must be two numbers, such as [0.0, Infinity]; correct it"),
    }
}

pub fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<Mamba2> {
    let mixer = config.section("ssm_cfg")?.unwrap_or(Config::EMPTY);
    refuse_other_models(config, mixer)?;
    let size = |keys: &[&str], own: &str| {
        Ok::<_, denforge_formats::Error>(config.first_size(keys)?.or(mixer.size(own)?))
    };
    let rows = |name: &str| checkpoint.info(name).ok().map(|info| info.shape[0]);

    let width = config.required_first_size(&["hidden_size", "d_model", "dim"])?;
    let inner = inner_size(config, mixer, width, rows("backbone.layers.0.mixer.norm.weight"))?;
    let given_heads = config.first_size(&["num_heads", "mamba_n_heads"])?;
    let head_dim = size(&["head_dim", "mamba_d_head"], "headdim")?;
    let head_dim = head_dim.or(given_heads.map(|heads| (inner / heads).max(1))).unwrap_or(64);
    ensure!(
        inner.is_multiple_of(head_dim) && given_heads.is_none_or(|heads| heads * head_dim == inner),
        "num_heads times head_dim ({head_dim}) must be the inner size, {inner}; correct them"
    );
    let state_size = size(&["state_size", "d_state", "mamba_d_state"], "d_state")?.unwrap_or(128);
    // The libraries' defaults differ, so the weights decide.
    let stored_groups =
        rows("backbone.layers.0.mixer.conv1d.weight").map(|rows| rows.saturating_sub(inner) / 2 / state_size);
    let groups = size(&["n_groups", "mamba_n_groups"], "ngroups")?.or(stored_groups).unwrap_or(1).max(1);

    let declared = config.required_size("vocab_size")?;
    let padded =
        declared..=declared.next_multiple_of(config.size("pad_vocab_size_multiple")?.unwrap_or(1).max(16));
    let tie = config.flag("tie_word_embeddings")?.or(config.flag("tie_embeddings")?);
    let tied_by_default = config.section("ssm_cfg")?.is_some() || !checkpoint.has(SOURCE_HEAD);
    validated(Mamba2 {
        layers: layer_count(config.required_first_size(&[
            "num_hidden_layers",
            "n_layer",
            "n_layers",
            "num_layers",
        ])?)?,
        width,
        inner,
        heads: inner / head_dim,
        groups,
        state_size,
        taps: size(&["conv_kernel", "d_conv", "mamba_d_conv"], "d_conv")?.unwrap_or(4),
        vocabulary: rows(SOURCE_EMBEDDING).filter(|rows| padded.contains(rows)).unwrap_or(declared),
        epsilon: config.positive("layer_norm_epsilon")?.or(config.positive("rms_norm_eps")?).unwrap_or(1e-5),
        step_limits: step_limits(config, mixer)?,
        tied: tie.unwrap_or(tied_by_default) && checkpoint.repeats(SOURCE_HEAD, SOURCE_EMBEDDING),
        biased: config.flag("use_bias")?.or(mixer.flag("bias")?).unwrap_or(false),
        convolution_bias: config.flag("use_conv_bias")?.or(mixer.flag("conv_bias")?).unwrap_or(true),
    })
}

fn validated(mamba: Mamba2) -> Result<Mamba2> {
    let Mamba2 { inner, heads, groups, step_limits: [low, high], .. } = mamba;
    ensure!(inner.is_multiple_of(heads), "the inner size {inner} does not divide into {heads} heads");
    ensure!(
        heads.is_multiple_of(groups),
        "{heads} heads cannot share {groups} groups evenly; correct n_groups"
    );
    ensure!(low <= high, "time_step_limit is [{low}, {high}], which is no range; correct it");
    Ok(mamba)
}

pub fn from_container(container: &Container) -> Result<Mamba2> {
    let keys = Keys { metadata: &container.metadata, architecture: Mamba2::GGUF_NAME };
    let tensor = |name: &str| container.tensors.get(name);
    let step_limits = match keys.get::<Vec<f32>>(STEP_LIMITS_KEY)?.as_deref() {
        None => NO_STEP_LIMITS,
        Some(&[low, high]) => [low, high],
        Some(_) => bail!("{} is not two numbers", keys.full(STEP_LIMITS_KEY)),
    };
    validated(Mamba2 {
        layers: layer_count(keys.required_size("block_count")?)?,
        width: keys.required_size("embedding_length")?,
        inner: keys.required_size("ssm.inner_size")?,
        heads: keys.required_size("ssm.time_step_rank")?,
        groups: keys.required_size("ssm.group_count")?,
        state_size: keys.required_size("ssm.state_size")?,
        taps: keys.required_size("ssm.conv_kernel")?,
        vocabulary: tensor("token_embd.weight").map_or(1, Tensor::rows),
        epsilon: keys.required_positive("attention.layer_norm_rms_epsilon")?,
        step_limits,
        tied: tensor("output.weight").is_none(),
        biased: tensor("blk.0.ssm_in.bias").is_some(),
        convolution_bias: true,
    })
}

pub fn to_metadata(mamba: &Mamba2) -> Metadata {
    let sizes = [
        ("block_count", mamba.layers),
        ("context_length", CONTEXT),
        ("embedding_length", mamba.width),
        ("feed_forward_length", 0),
        ("vocab_size", mamba.vocabulary),
        ("attention.head_count", 0),
        ("ssm.conv_kernel", mamba.taps),
        ("ssm.inner_size", mamba.inner),
        ("ssm.state_size", mamba.state_size),
        ("ssm.time_step_rank", mamba.heads),
        ("ssm.group_count", mamba.groups),
    ];
    let mut keys = KeyWriter::new(Mamba2::GGUF_NAME, &sizes);
    keys.set("attention.layer_norm_rms_epsilon", mamba.epsilon);
    if mamba.step_limits != NO_STEP_LIMITS {
        keys.set(STEP_LIMITS_KEY, Value::array(ValueType::F32, mamba.step_limits));
    }
    keys.metadata
}
