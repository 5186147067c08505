//! Gemma 3: sliding and full attention, each with its own rotation, and a norm on both sides of every layer.

use denforge_formats::Result;

use crate::family::Family;
use crate::layers::{Activation, AttentionConfig, Block, Layer, QkNorms, Residual};
use crate::multimodal;
use crate::params::*;

pub const FAMILY: Family = Family {
    respell: multimodal::text_name,
    ties_head: |config| Ok(multimodal::tie_flag(config)?.unwrap_or(true)),
    prefers_sentencepiece: true,
    ..Family::new("gemma3", &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "gemma3", "gemma3_text"])
};

const FULL_BASE: Param<f32> = ROPE_BASE.default(1e6);
const SLIDING_BASE: Param<f32> = SLIDING_ROPE_BASE.config(&["rope_local_base_freq"]);
/// Scores are divided by its root.
const QUERY_SCALAR: Param<usize> =
    size("denforge.query_pre_attn_scalar").config(&["query_pre_attn_scalar"]).default(256);
/// llama.cpp knows the 27B release by this depth.
const LAYERS_OF_27B: usize = 62;
/// The last of so many layers has no window.
const PERIOD: usize = 6;

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    multimodal::enter_text_model(params)?;
    refuse_other_models(params)?;
    let layers = params.read_layers(LAYERS.default(26))?;
    let width = params.get(WIDTH.default(2304))?;
    params.outline.width = width;
    params.outline.context = params.get(CONTEXT.default(131_072))?;
    params.outline.vocabulary = params.get(VOCABULARY.default(262_208).or(params.embedding_rows()))?;
    params.outline.epsilon = params.get(EPSILON.default(1e-6))?;
    params.outline.embedding_scale = (width as f32).sqrt();
    params.outline.offset_norms = true;
    params.outline.activation = Activation::Geglu;
    let ffn_width = params.get(FEED_FORWARD.default(9216))?;
    let head_count = params.get(HEADS.default(8))?;
    let kv_heads = params.get(KV_HEADS.default(4).or(head_count))?;
    let heads = params.head_shape_of(head_count, kv_heads, HEAD_DIM.default(256))?;
    let windows = periodic_windows(params, WINDOW.default(4096), PERIOD)?;
    let ropes = RopesByKind::read(params, heads.head_dim, FULL_BASE, SLIDING_BASE)?;

    // llama.cpp has no key for it, and goes by the model's shape.
    let assumed = if layers == LAYERS_OF_27B { (width / head_count).max(1) } else { heads.head_dim };
    let query_scalar = params.get(QUERY_SCALAR.usually(assumed))?;
    params.not_for_gguf(
        query_scalar != assumed,
        &format!("query_pre_attn_scalar is {query_scalar}, and llama.cpp would silently take {assumed}"),
    );

    let block = |window: Option<usize>| {
        let rope = if window.is_some() { &ropes.sliding } else { &ropes.full };
        let attention = AttentionConfig {
            rope: Some(rope.clone()),
            window,
            scale: 1.0 / (query_scalar as f32).sqrt(),
            norms: QkNorms::EachHead,
            ..AttentionConfig::new(heads)
        };
        let mixer = Residual::normed("attn_norm", "input_layernorm")
            .plus("self_attn", Layer::Attention(attention))
            .post_normed("post_attention_norm", "post_attention_layernorm");
        let network = Residual::normed("ffn_norm", "pre_feedforward_layernorm")
            .plus("mlp", Layer::FeedForward(ffn_width))
            .post_normed("post_ffw_norm", "post_feedforward_layernorm");
        vec![mixer, network]
    };
    Ok(windows.into_iter().map(block).collect())
}

fn refuse_other_models(params: &Params) -> Result<()> {
    let config = params.config;
    config.only("hidden_activation", ["gelu_pytorch_tanh"])?;
    config.only("attention_bias", [false])?;
    config.only("use_bidirectional_attention", [false])?;
    config.refuse("attn_logit_softcapping")?;
    config.refuse("final_logit_softcapping")?;
    params.keys.only("final_logit_softcapping", 0.0)
}
