//! Qwen3.5, dense or with experts: most layers mix tokens by a gated delta rule, and the rest by gated attention.

mod rope;

use denforge_formats::{Result, ValueType};

use crate::config::{Config, SILU};
use crate::family::Family;
use crate::layers::{
    AttentionConfig, Block, DeltaNetConfig, DraftEnds, DraftNames, ExpertsConfig, Layer, Residual,
};
use crate::multimodal;
use crate::params::*;
use crate::tensors::{Fusion, TensorSpec};

const FUSIONS: &[Fusion] = &[
    Fusion::ATTENTION,
    Fusion::EXPERTS,
    Fusion { stem: "attn_qkv_gate", parts: &["attn_qkv", "attn_gate"] },
    Fusion { stem: "ssm_beta_alpha", parts: &["ssm_beta", "ssm_alpha"] },
];

pub const DENSE: Family = Family {
    respell: |name| multimodal::text_name(name).replace("model.mtp.", "mtp."),
    ties_head: |config| Ok(multimodal::tie_flag(config)?.unwrap_or(false)),
    fusions: FUSIONS,
    draft_names: Some(DraftNames {
        block: "mtp.layers.0.",
        around: "mtp.",
        projection: &["fc"],
        embedding_norm: "pre_fc_norm_embedding",
        seed_norm: "pre_fc_norm_hidden",
        ends: DraftEnds::Norm("norm"),
    }),
    ..Family::new(
        "qwen35",
        &["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM", "qwen3_5", "qwen3_5_text"],
    )
};
pub const SPARSE: Family = Family {
    gguf_name: "qwen35moe",
    config_names: &[
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
    ],
    ..DENSE
};

const INTERVAL: Param<usize> = size("full_attention_interval").config(&["full_attention_interval"]).or(4);
const RECURRENT_KEY: &str = "attention.recurrent_layers";
const LAYER_KINDS: [(&str, bool); 2] = [("linear_attention", true), ("full_attention", false)];

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    multimodal::enter_text_model(params, &DENSE)?;
    refuse_other_models(params.config)?;
    let is_sparse = params.keys.architecture == SPARSE.gguf_name;
    let layers = params.read_layers_before_drafts()?;
    let may_have_draft = !params.is_file() || params.require(DRAFT_LAYERS)? > 0;
    let drafts = usize::from(may_have_draft && params.has_draft(layers, "mtp.fc"));
    params.outline.drafts = drafts;
    params.extras.leave_out("mtp.*", "only one draft block is carried, and only with its mtp.fc");
    params.extras.first_free_block = Some(layers);
    params.outline.context = params.get(CONTEXT.default(32_768))?;
    params.outline.width = params.get(WIDTH)?;
    let ffn_width = params.set(FEED_FORWARD, ffn_width(params, is_sparse)?);
    params.outline.vocabulary = params.vocabulary()?;
    let delta_net = DeltaNetConfig::read(params)?;
    params.not_for_gguf(
        delta_net.shape.key_dim != delta_net.shape.value_dim,
        "linear_value_head_dim differs from linear_key_head_dim, and llama.cpp would refuse to load it",
    );
    let recurrent = recurrent_layers(params, layers)?;
    let interval = params.set(INTERVAL, 1 + recurrent.iter().take_while(|&&recurrent| recurrent).count());
    // transformers' default for it is not the number of heads, so a config must give it.
    params.require(KV_HEADS.file_default(1))?;
    let heads = params.head_shape(HEAD_DIM.default(256))?;
    params.outline.epsilon = params.get(EPSILON.default(1e-6))?;
    params.outline.offset_norms = true;
    let rope = Some(rope::read(params, heads.head_dim)?);
    if recurrent != at_interval(layers, interval) {
        params.write_list(RECURRENT_KEY, ValueType::Bool, &recurrent, &vec![false; drafts]);
    }
    params.write_drafts();
    let experts = is_sparse.then(|| ExpertsConfig::read(params, EXPERTS_USED)).transpose()?;
    if is_sparse {
        params.set(SHARED_WIDTH, ffn_width);
    }

    let attention = AttentionConfig { rope, head_norms: true, gated: true, ..AttentionConfig::new(heads) };
    let block = |layer: usize| {
        let mixer = Residual::normed("attn_norm", "input_layernorm");
        // A draft block is past the list, and has attention.
        let mixer = match recurrent.get(layer) {
            Some(true) => mixer.plus("linear_attn", Layer::DeltaNet(delta_net)),
            _ => mixer.plus("self_attn", Layer::Attention(attention.clone())),
        };
        let network = Residual::normed("post_attention_norm", "post_attention_layernorm");
        let network = match experts {
            Some(experts) => {
                network.plus("mlp", Layer::Experts(experts)).plus("mlp", Layer::GatedSharedExpert(ffn_width))
            }
            None => network.plus("mlp", Layer::FeedForward(ffn_width)),
        };
        vec![mixer, network]
    };
    Ok((0..layers + drafts).map(block).collect())
}

fn refuse_other_models(config: Config) -> Result<()> {
    config.only("hidden_act", SILU)?;
    config.only("output_gate_type", SILU)?;
    config.only("attention_bias", [false])?;
    config.only("attn_output_gate", [true])?;
    config.only("norm_topk_prob", [true])
}

/// Of the dense network, or else of the shared expert.
fn ffn_width(params: &Params, is_sparse: bool) -> Result<usize> {
    let shared = SHARED_WIDTH.config(&["shared_expert_intermediate_size"]);
    // A file may give the shared expert's width under the dense network's key.
    let is_shared = is_sparse && (!params.is_file() || params.find(shared)?.is_some());
    params.require(if is_shared { shared } else { FEED_FORWARD })
}

/// For each layer, whether it has a delta net in place of attention.
fn recurrent_layers(params: &Params, layers: usize) -> Result<Vec<bool>> {
    let regular = at_interval(layers, params.require(INTERVAL)?);
    let in_config = params.config.per_layer("layer_types", layers, &LAYER_KINDS)?;
    Ok(in_config.or(params.keys.per_layer(RECURRENT_KEY, layers)?).unwrap_or(regular))
}

/// Every `interval`th layer has attention.
fn at_interval(layers: usize, interval: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(interval)).collect()
}

/// Den's batched CUDA kernels take these tensors' scales from a table that no `.den` fills, and not from the tile.
pub fn loses_scale_in_den(spec: &TensorSpec) -> bool {
    let name = &spec.name;
    name.ends_with(".ffn_down.weight") || name.contains(".ssm_") || name.contains("_shexp.")
}
