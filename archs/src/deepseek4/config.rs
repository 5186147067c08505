//! DeepSeek V4's hyperparameters, from the released config.json or the one that `save_pretrained` writes.

use denforge_formats::{Context, Result, bail, ensure, invalid};
use denforge_kernels::{Gating, STREAMS};
use serde_json::json;

use super::{DeepSeek4, Draft, HEAVY_RATIO, Layer, Mixer, SPARSE_RATIO, Yarn};
use crate::Checkpoint;
use crate::config::{Config, layer_count};
use crate::rope::{Ramp, STANDARD_RAMP};

const LAYER_KINDS: [(&str, usize); 3] = [
    ("sliding_attention", 0),
    ("compressed_sparse_attention", SPARSE_RATIO),
    ("heavily_compressed_attention", HEAVY_RATIO),
];

fn refuse_other_models(config: Config) -> Result<()> {
    config.only("hidden_act", &["silu".into(), "swish".into()])?;
    // transformers ignores the last three, and llama.cpp does not, so other values have no agreed meaning.
    for (key, value) in [
        ("hc_mult", json!(STREAMS)),
        ("num_key_value_heads", json!(1)),
        ("attention_bias", json!(false)),
        ("mlp_bias", json!(false)),
        ("tie_word_embeddings", json!(false)),
        ("compress_rate_csa", json!(SPARSE_RATIO)),
        ("compress_rate_hca", json!(HEAVY_RATIO)),
        ("topk_method", json!("noaux_tc")),
        ("norm_topk_prob", json!(true)),
        ("n_shared_experts", json!(1)),
    ] {
        config.only(key, &[value])?;
    }
    let rates = config.section("compress_rates")?.unwrap_or(Config::EMPTY);
    LAYER_KINDS
        .iter()
        .try_for_each(|&(kind, ratio)| rates.only(kind, &[ratio.into()]))
        .within("compress_rates")
}

fn ratios(config: Config, layers: usize) -> Result<Vec<usize>> {
    if let Some(ratios) = config.per_layer("layer_types", layers, &LAYER_KINDS)? {
        return Ok(ratios);
    }
    // Entries past the layers belong to the draft blocks.
    let listed = config.list("compress_ratios")?.and_then(|list| list.get(..layers));
    let whole =
        |ratio: &serde_json::Value| ratio.as_f64().filter(|ratio| *ratio >= 0.0 && ratio.fract() == 0.0);
    let ratios = listed.and_then(|list| list.iter().map(|ratio| Some(whole(ratio)? as usize)).collect());
    ratios.ok_or_else(|| {
        invalid!("compress_ratios must have a whole number for each of the {layers} layers; correct it")
    })
}

fn hash_layers(config: Config, layers: usize) -> Result<usize> {
    let Some(hashed) = config.per_layer("mlp_layer_types", layers, &[("hash_moe", true), ("moe", false)])?
    else {
        return Ok(config.count("num_hash_layers")?.unwrap_or(3));
    };
    let leading = hashed.iter().take_while(|&&hashed| hashed).count();
    ensure!(
        !hashed[leading..].contains(&true),
        "mlp_layer_types has a hash layer after a routed one, which GGUF's keys cannot express; use a model whose \
         hash layers come first"
    );
    Ok(leading)
}

fn yarn(section: Config, context: usize) -> Result<Option<Yarn>> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    section.only("attention_factor", &[1.into()])?;
    section.only("truncate", &[true.into()])?;
    let common = ["rope_type", "type", "rope_theta", "partial_rotary_factor", "attention_factor", "truncate"];
    section.only_keys(&[&common[..], &["factor", ORIGINAL, "beta_fast", "beta_slow"]].concat())?;
    match section.text("rope_type")?.or(section.text("type")?).unwrap_or("default") {
        "default" => section.only("factor", &[1.into()]).map(|()| None),
        "yarn" => Ok(Some(Yarn {
            factor: section.required_positive("factor")?,
            original_context: section.size(ORIGINAL)?.unwrap_or(context),
            ramp: Ramp {
                beta_fast: section.positive("beta_fast")?.unwrap_or(STANDARD_RAMP.beta_fast),
                beta_slow: section.positive("beta_slow")?.unwrap_or(STANDARD_RAMP.beta_slow),
                truncate: true,
            },
        })),
        other => bail!("the type {other} is not implemented; use a model with yarn or no scaling"),
    }
}

/// The bases of plain and of compressing layers, and the latter's scaling.
fn rope(config: Config, context: usize) -> Result<(f32, f32, Option<Yarn>)> {
    let key = if config.section("rope_scaling")?.is_some() { "rope_scaling" } else { "rope_parameters" };
    let section = config.section(key)?.unwrap_or(Config::EMPTY);
    let plain = config.positive("rope_theta")?.unwrap_or(10_000.0);
    let compressed = config.positive("compress_rope_theta")?.unwrap_or(160_000.0);
    let Some((main, compress)) = section.section("main")?.zip(section.section("compress")?) else {
        return Ok((
            section.positive("rope_theta")?.unwrap_or(plain),
            compressed,
            yarn(section, context).within(key)?,
        ));
    };
    ensure!(yarn(main, context).within(key)?.is_none(), "{key}: scaling in `main` is not implemented");
    let [plain, compressed] = [(main, plain), (compress, compressed)]
        .map(|(section, base)| Ok(section.positive("rope_theta")?.unwrap_or(base)));
    Ok((plain?, compressed?, yarn(compress, context).within(key)?))
}

pub fn from_checkpoint(config: Config, checkpoint: &Checkpoint) -> Result<DeepSeek4> {
    refuse_other_models(config)?;
    let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
    let positive = |key, default| config.positive(key).map(|number| number.unwrap_or(default));
    let layers = layer_count(config.required_size("num_hidden_layers")?)?;
    let (context, head_dim) = (size("max_position_embeddings", 1 << 20)?, size("head_dim", 512)?);
    let (rope_base, compressed_rope_base, yarn) = rope(config, context)?;
    let rotated = config.number("partial_rotary_factor")?.map(|share| (share * head_dim as f64) as usize);
    let limits = [positive("swiglu_limit", 10.0)?; 2];
    let gatings =
        [("sqrtsoftplus", Gating::SqrtSoftplus), ("sigmoid", Gating::Sigmoid), ("softmax", Gating::Softmax)];
    let width = config.required_size("hidden_size")?;
    // Later releases have another kind of drafter under the same prefix.
    let drafts = checkpoint.has("mtp.0.e_proj.weight") && !checkpoint.has("mtp.0.attn.compressor.ape");
    let mixer = drafts.then(|| Mixer::from_checkpoint(checkpoint, width)).transpose()?;
    Ok(DeepSeek4 {
        layers: ratios(config, layers)?.into_iter().map(|ratio| Layer { ratio, limits }).collect(),
        draft: drafts.then_some(Draft { layer: Layer { ratio: 0, limits }, mixer }),
        width,
        vocabulary: config.required_size("vocab_size")?,
        context,
        epsilon: positive("rms_norm_eps", 1e-6)?,
        heads: config.required_size("num_attention_heads")?,
        head_dim,
        rope_dim: rotated.or(config.size("qk_rope_head_dim")?).unwrap_or(head_dim / 8),
        query_rank: size("q_lora_rank", 1024)?,
        output_groups: size("o_groups", 8)?,
        output_rank: size("o_lora_rank", 1024)?,
        window: size("sliding_window", 128)?,
        rope_base,
        compressed_rope_base,
        yarn,
        index_heads: size("index_n_heads", 64)?,
        index_head_dim: size("index_head_dim", 128)?,
        index_top_k: size("index_topk", 512)?,
        experts: config.required_first_size(&["n_routed_experts", "num_local_experts"])?,
        experts_used: size("num_experts_per_tok", 6)?,
        expert_width: config.required_first_size(&["moe_intermediate_size", "intermediate_size"])?,
        shared_experts: 1,
        hash_layers: hash_layers(config, layers)?,
        gating: config.choice("scoring_func", &gatings)?.unwrap_or(Gating::SqrtSoftplus),
        normalised: true,
        routed_scale: positive("routed_scaling_factor", 1.5)?,
        sinkhorn_iterations: size("hc_sinkhorn_iters", 20)?,
        sinkhorn_epsilon: config.number("hc_eps")?.unwrap_or(1e-6) as f32,
    })
}
