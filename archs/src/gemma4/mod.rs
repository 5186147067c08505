//! Gemma 4, dense or with experts: sliding and full attention, with a norm on both sides of every layer.
//!
//! The small models also give each layer an embedding of its own, and their last layers reuse keys and values.

mod attention;
mod ends;
mod kind;
mod network;
mod stream;

use std::ops::Range;

use denforge_formats::{Result, ValueType, ensure};
use denforge_kernels::Backend;

use crate::config::SLIDING_KINDS;
use crate::family::{Family, Part};
use crate::layers::{Builder, ExpertsConfig};
use crate::multimodal;
use crate::params::*;
use crate::pass::BoxedStage;
use crate::stages::Stages;
use kind::Kind;

const CONFIG_NAMES: &[&str] = &[
    "Gemma4ForConditionalGeneration",
    "Gemma4ForCausalLM",
    "gemma4",
    "gemma4_text",
    "Gemma4UnifiedForConditionalGeneration",
    "Gemma4UnifiedForCausalLM",
    "gemma4_unified",
    "gemma4_unified_text",
];
pub const FAMILY: Family = Family {
    respell: |name| {
        let name = multimodal::text_name(name).replace(".vision_embedder.", ".embed_vision.");
        name.replace(".multimodal_embedder.", ".")
    },
    ties_head: |config| Ok(multimodal::tie_flag(config)?.unwrap_or(true)),
    ..Family::new("gemma4", CONFIG_NAMES)
};

const LAYER_INPUT: Param<usize> =
    count("embedding_length_per_layer_input").config(&["hidden_size_per_layer_input"]);
const SHARERS: Param<usize> = count("attention.shared_kv_layers").config(&["num_kv_shared_layers"]).or(0);
const TOP_K: Param<usize> = EXPERTS_USED.config(&["top_k_experts"]);

pub struct Gemma4 {
    width: usize,
    /// The size of each layer's own embedding; may be zero.
    layer_input: usize,
    window: usize,
    /// The layers from this one on have no keys and values of their own.
    first_sharer: usize,
    ffn_widths: Vec<usize>,
    slides: Vec<bool>,
    full: Kind,
    sliding: Kind,
    experts: Option<ExpertsConfig>,
}

impl Gemma4 {
    pub fn read(params: &mut Params) -> Result<Self> {
        let outer = multimodal::enter_text_model(params)?;
        refuse_other_models(params)?;
        let is_unified =
            outer.architecture_name()?.is_some_and(|name| name.to_lowercase().contains("unified"));
        let layers = params.read_layers(LAYERS)?;
        params.outline.context = params.get(CONTEXT.default(if is_unified { 262_144 } else { 131_072 }))?;
        let width = params.get(WIDTH)?;
        params.outline.width = width;
        params.outline.embedding_scale = (width as f32).sqrt();
        let layer_input = params.get(LAYER_INPUT.default(if is_unified { 0 } else { 256 }))?;
        params.outline.vocabulary = params.vocabulary()?;
        if layer_input > 0 {
            params.config.only("vocab_size_per_layer_input", [params.outline.vocabulary])?;
        }
        let heads = params.get(HEADS)?;
        let window = params.get(WINDOW.default(if is_unified { 1024 } else { 512 }))?;
        let first_sharer = layers.saturating_sub(params.get(SHARERS)?);
        let ffn_widths = ffn_widths(params, layers, first_sharer)?;
        params.write_sizes(FEED_FORWARD.key, &ffn_widths);

        let slides = sliding_layers(params, layers)?;
        let full = Kind::read(params, heads, &slides, false)?;
        let sliding = Kind::read(params, heads, &slides, true)?;
        let kv_heads = slides.iter().map(|&slides| if slides { &sliding } else { &full }.heads.kv_heads);
        params.write_sizes(KV_HEADS.key, &kv_heads.collect::<Vec<_>>());
        params.write_list(WINDOW_PATTERN_KEY, ValueType::Bool, &slides, &[]);
        full.write(params)?;
        sliding.write(params)?;

        params.outline.stored_rope = Some(full.rope.clone());
        params.outline.epsilon = params.get(EPSILON.default(1e-6))?;
        params.outline.logit_cap = params.get(LOGIT_CAP.default(0.0).file_default(30.0))?;
        let has_router = params.file_tensor("blk.0.ffn_gate_inp.weight").is_some();
        let is_sparse = params.config.is_set("enable_moe_block")? || has_router;
        let experts = is_sparse.then(|| ExpertsConfig::read(params, TOP_K)).transpose()?;
        let model =
            Self { width, layer_input, window, first_sharer, ffn_widths, slides, full, sliding, experts };
        model.settle_sharing(params)?;
        params.outline.carried = stream::width_before(&model, layers) - width;
        Ok(model)
    }

    /// Checks that the last layers can share, and lets their unused weights go.
    fn settle_sharing(&self, params: &mut Params) -> Result<()> {
        ensure!(
            self.sharers().all(|sharer| self.lender(sharer).is_some()),
            "{} layers share keys and values, which leaves some no layer of their kind to take them from; correct \
             the number of shared layers",
            params.require(SHARERS)?
        );
        params.not_for_gguf(
            self.first_sharer < 2,
            "only one layer has keys and values of its own, and llama.cpp would refuse to load it",
        );
        let assumed = |sharer: usize| self.first_sharer.checked_sub(if self.slides[sharer] { 2 } else { 1 });
        params.not_for_gguf(
            self.sharers().any(|sharer| self.lender(sharer) != assumed(sharer)),
            "num_kv_shared_layers does not start after a sliding and a full layer, as llama.cpp assumes",
        );
        for sharer in self.sharers() {
            for part in ["k", "v"] {
                let reason = "its layer takes keys and values from an earlier one";
                params.extras.leave_out(&format!("model.layers.{sharer}.self_attn.{part}_*"), reason);
                params.extras.tolerated.push(format!("blk.{sharer}.attn_{part}*"));
            }
        }
        Ok(())
    }

    fn kind(&self, layer: usize) -> &Kind {
        if self.slides[layer] { &self.sliding } else { &self.full }
    }

    fn sharers(&self) -> Range<usize> {
        self.first_sharer..self.slides.len()
    }

    /// The last layer of the same kind that has keys and values of its own.
    fn lender(&self, sharer: usize) -> Option<usize> {
        self.slides[..self.first_sharer].iter().rposition(|&slides| slides == self.slides[sharer])
    }
}

fn refuse_other_models(params: &Params) -> Result<()> {
    let config = params.config;
    config.only("hidden_activation", ["gelu_pytorch_tanh"])?;
    config.only("attention_bias", [false])?;
    config.only("use_bidirectional_attention", ["vision"])?;
    config.refuse("attn_logit_softcapping")?;
    config.refuse("rope_scaling")?;
    params.keys.only(SCALING_FACTOR.key, 1.0)
}

fn ffn_widths(params: &Params, layers: usize, first_sharer: usize) -> Result<Vec<usize>> {
    if params.is_file() {
        return params.keys.sizes(FEED_FORWARD.key, layers);
    }
    let width = params.require(FEED_FORWARD)?;
    let doubles = params.config.is_set("use_double_wide_mlp")?;
    Ok((0..layers).map(|layer| if doubles && layer >= first_sharer { 2 * width } else { width }).collect())
}

fn sliding_layers(params: &Params, layers: usize) -> Result<Vec<bool>> {
    if params.is_file() {
        return params.keys.required_per_layer(WINDOW_PATTERN_KEY, layers);
    }
    let listed = params.config.per_layer("layer_types", layers, &SLIDING_KINDS)?;
    let mut slides = listed.unwrap_or_else(|| (1..=layers).map(|number| !number.is_multiple_of(6)).collect());
    // transformers does this whatever the config says.
    slides[layers - 1] = false;
    Ok(slides)
}

impl<B: Backend> Stages<B> for Gemma4 {
    fn embedding(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(ends::Input::new(build, self)?))
    }

    fn block(&self, build: &mut Builder<B>, layer: usize, part: Part) -> Result<BoxedStage<B>> {
        if part == Part::FeedForward {
            return Ok(Box::new(network::Network::new(build, self, layer)?));
        }
        Ok(Box::new(attention::Mixer::new(build, self, layer)?))
    }

    fn head(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(ends::Output::new(build)?))
    }
}
