//! Gemma 4's hyperparameters, from config.json. Defaults are transformers'.

use denforge_formats::{Context, Result, ensure};
use denforge_kernels::HeadShape;

use super::{Gemma4, Kind, Layer};
use crate::config::{Config, SLIDING_KINDS, head_shape, layer_count};
use crate::experts::Experts;
use crate::rope::RopeConfig;
use crate::{Checkpoint, multimodal};

/// Divides a frequency so far that its pair never turns. llama.cpp's files have this value.
const NO_TURNING: f32 = 1e30;

fn refuse_other_models(config: Config) -> Result<()> {
    config.only("hidden_activation", &["gelu_pytorch_tanh".into()])?;
    config.only("attention_bias", &[false.into()])?;
    config.only("use_bidirectional_attention", &["vision".into()])?;
    config.only("attn_logit_softcapping", &[])?;
    config.only("rope_scaling", &[])
}

fn sliding_layers(config: Config, layers: usize) -> Result<Vec<bool>> {
    let given = config.per_layer("layer_types", layers, &SLIDING_KINDS)?;
    let mut slides = given.unwrap_or_else(|| (1..=layers).map(|number| !number.is_multiple_of(6)).collect());
    // transformers does this whatever the config says.
    slides[layers - 1] = false;
    Ok(slides)
}

/// The key-value heads and head size that full layers have instead, as `save_pretrained` writes them.
fn overrides(per_layer: Config, slides: &[bool]) -> Result<[Option<usize>; 2]> {
    const KEYS: [&str; 2] = ["num_key_value_heads", "head_dim"];
    let mut all = vec![[None; 2]; slides.len()];
    for key in per_layer.keys() {
        let section = per_layer.section(key)?.unwrap_or(Config::EMPTY);
        section.only_keys(&KEYS)?;
        match key.parse().ok().and_then(|layer: usize| all.get_mut(layer)) {
            Some(sizes) => *sizes = [section.size(KEYS[0])?, section.size(KEYS[1])?],
            None => denforge_formats::bail!("{key} is not the number of a layer; correct it"),
        }
    }
    let full = all[slides.len() - 1];
    ensure!(
        all.iter().zip(slides).all(|(&sizes, &slides)| sizes == if slides { [None; 2] } else { full }),
        "only one change for all full-attention layers is implemented; use a model with no other"
    );
    Ok(full)
}

fn full_heads(
    config: Config,
    sliding: HeadShape,
    slides: &[bool],
    keys_are_values: bool,
) -> Result<HeadShape> {
    let [kv_heads, head_dim] = match config.section("per_layer_config")? {
        Some(per_layer) => overrides(per_layer, slides).within("per_layer_config")?,
        None => [
            config.size("num_global_key_value_heads")?.filter(|_| keys_are_values),
            config.size("global_head_dim")?.or(Some(512)),
        ],
    };
    head_shape(0, sliding.heads, kv_heads.or(Some(sliding.kv_heads)), head_dim.or(Some(sliding.head_dim)))
}

fn rope(config: Config, slides: bool, head_dim: usize) -> Result<RopeConfig> {
    let (kind, base, share) =
        if slides { ("sliding_attention", 1e4, 1.0) } else { ("full_attention", 1e6, 0.25) };
    let read = |section: Option<Config>| {
        let (share, section) = section.map_or((share, Config::EMPTY), |section| (1.0, section));
        let is_proportional = !slides && section.text("rope_type")? == Some("proportional");
        if !is_proportional {
            section.only("rope_type", &["default".into()])?;
            section.only("partial_rotary_factor", &[1.into()])?;
        }
        section.only_keys(&["rope_type", "rope_theta", "partial_rotary_factor"])?;
        let turning =
            (section.number("partial_rotary_factor")?.unwrap_or(share) * head_dim as f64 / 2.0) as usize;
        let divisor = |pair| if pair < turning { 1.0 } else { NO_TURNING };
        let mut rope = RopeConfig::plain(head_dim, section.positive("rope_theta")?.unwrap_or(base));
        rope.divisors = (!slides).then(|| (0..head_dim / 2).map(divisor).collect());
        rope.in_halves(head_dim)
    };
    let parameters = config.section("rope_parameters")?.unwrap_or(Config::EMPTY);
    parameters.only_keys(&SLIDING_KINDS.map(|kind| kind.0)).within("rope_parameters")?;
    parameters.section(kind).and_then(read).within(format!("rope_parameters.{kind}"))
}

pub fn from_checkpoint(outer: Config, checkpoint: &Checkpoint) -> Result<Gemma4> {
    let config = multimodal::text_config(outer)?;
    refuse_other_models(config)?;
    let is_unified = outer.architecture_name()?.is_some_and(|name| name.to_lowercase().contains("unified"));
    let [context, window, layer_input] = if is_unified { [262_144, 1024, 0] } else { [131_072, 512, 256] };
    let is_set = |key| config.flag(key).map(|flag| flag == Some(true));

    let (width, vocabulary) = (config.required_size("hidden_size")?, config.required_size("vocab_size")?);
    let slides = sliding_layers(config, layer_count(config.required_size("num_hidden_layers")?)?)?;
    let heads = head_shape(
        width,
        config.required_size("num_attention_heads")?,
        Some(config.required_size("num_key_value_heads")?),
        config.size("head_dim")?.or(Some(256)),
    )?;
    let keys_are_values = is_set("attention_k_eq_v")?;
    let full_heads = full_heads(config, heads, &slides, keys_are_values)?;
    let first_sharer = slides.len().saturating_sub(config.count("num_kv_shared_layers")?.unwrap_or(0));
    let (ffn_width, doubles) = (config.required_size("intermediate_size")?, is_set("use_double_wide_mlp")?);
    let layer = |(index, &slides)| Layer {
        slides,
        ffn_width: ffn_width << usize::from(doubles && index >= first_sharer),
    };
    let layer_input = config.count("hidden_size_per_layer_input")?.unwrap_or(layer_input);
    if layer_input > 0 {
        config.only("vocab_size_per_layer_input", &[vocabulary.into()])?;
    }
    Ok(Gemma4 {
        width,
        layers: slides.iter().enumerate().map(layer).collect(),
        full: Kind {
            heads: full_heads,
            rope: rope(config, false, full_heads.head_dim)?,
            window: None,
            keys_are_values,
        },
        sliding: Kind {
            heads,
            rope: rope(config, true, heads.head_dim)?,
            window: config.size("sliding_window")?.or(Some(window)),
            keys_are_values: false,
        },
        first_sharer,
        layer_input,
        experts: is_set("enable_moe_block")?
            .then(|| Experts::from_config(config, "top_k_experts"))
            .transpose()?,
        vocabulary,
        context: config.size("max_position_embeddings")?.unwrap_or(context),
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6),
        logit_cap: config.positive("final_logit_softcapping")?,
        tied: multimodal::is_tied(outer, checkpoint, true)?,
    })
}
