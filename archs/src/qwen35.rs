//! Qwen3-Next and Qwen3.5 to 3.8: most layers mix tokens by a gated delta rule, and the rest by gated attention.

use denforge_formats::{Result, ValueType};

use crate::config::SILU;
use crate::family::Family;
use crate::layers::{
    AttentionConfig, Block, DeltaNetConfig, ExpertsConfig, Layer, OutputGates, QkNorms, Residual,
};
use crate::multimodal;
use crate::params::*;
use crate::tensors::{DraftEnds, DraftNames, Fusion, TensorSpec};

const FUSIONS: &[Fusion] = &[Fusion::ATTENTION, Fusion::EXPERTS, Fusion::DELTA_INPUTS, Fusion::DELTA_RATES];

pub const DENSE: Family = Family {
    respell: |name| multimodal::text_name(name).replace("model.mtp.", "mtp."),
    ties_head: multimodal::ties_head_if_told,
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
pub const NEXT: Family =
    Family { gguf_name: "qwen3next", config_names: &["Qwen3NextForCausalLM", "qwen3_next"], ..DENSE };

const INTERVAL: Param<usize> = size("full_attention_interval").config(&["full_attention_interval"]).or(4);
const RECURRENT_KEY: &str = "attention.recurrent_layers";
pub const LAYER_KINDS: [(&str, bool); 3] =
    [("linear_attention", true), ("full_attention", false), ("indexed_attention", false)];
const ROPE: SectionedRope = SectionedRope { base: 1e4, share: 0.25, sections: [11, 11, 10] };

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    multimodal::enter_text_model(params)?;
    params.config.only("output_gate_type", SILU)?;
    let hybrid = Hybrid::read(params, params.family.gguf_name != DENSE.gguf_name)?;
    let block = |layer: usize| {
        vec![
            hybrid.add_mixer(Residual::normed("attn_norm", "input_layernorm"), layer),
            hybrid.add_network(Residual::normed("post_attention_norm", "post_attention_layernorm")),
        ]
    };
    Ok((0..params.outline.layers + params.outline.drafts).map(block).collect())
}

/// The layers, which Qwen 4 has too.
pub struct Hybrid {
    /// For each layer, whether it has a delta net in place of attention.
    pub recurrent: Vec<bool>,
    pub delta_net: DeltaNetConfig,
    pub attention: AttentionConfig,
    ffn_width: usize,
    experts: Option<ExpertsConfig>,
}

impl Hybrid {
    pub fn read(params: &mut Params, is_sparse: bool) -> Result<Self> {
        let config = params.config;
        config.only("hidden_act", SILU)?;
        config.only("attention_bias", [false])?;
        config.only("attn_output_gate", [true])?;
        config.only("norm_topk_prob", [true])?;
        let is_next = params.family.gguf_name == NEXT.gguf_name;
        let layers = params.read_layers_before_drafts()?;
        let may_have_draft = !params.is_file() || params.require(DRAFT_LAYERS)? > 0;
        let has = |projection| params.has_draft(layers, projection);
        let drafts = usize::from(may_have_draft && (has("mtp.fc") || has("mtp.fc_embedding")));
        params.outline.drafts = drafts;
        params.extras.leave_out("mtp.*", "only one draft block is carried, and only with its mtp.fc");
        params.extras.first_free_block = Some(layers);
        params.outline.context = params.get(CONTEXT.default(32_768))?;
        params.outline.width = params.get(WIDTH)?;
        let ffn_width = params.set(FEED_FORWARD, ffn_width(params, is_sparse)?);
        params.outline.vocabulary = params.vocabulary()?;
        let mut delta_net = DeltaNetConfig::read(params)?;
        delta_net.by_key_heads = is_next;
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
        let rope = Some(if is_next {
            unsectioned_rope(params, heads.head_dim)?
        } else {
            ROPE.read(params, heads.head_dim)?
        });
        if recurrent != at_interval(layers, interval) {
            params.write_list(RECURRENT_KEY, ValueType::Bool, &recurrent, &vec![false; drafts]);
        }
        params.write_drafts();
        let experts = is_sparse.then(|| ExpertsConfig::read(params, EXPERTS_USED)).transpose()?;
        if is_sparse {
            params.set(SHARED_WIDTH, ffn_width);
        }
        let attention = AttentionConfig {
            rope,
            norms: QkNorms::EachHead,
            gates: OutputGates::InQueries,
            ..AttentionConfig::new(heads)
        };
        Ok(Self { recurrent, delta_net, attention, ffn_width, experts })
    }

    pub fn add_mixer(&self, stage: Residual, layer: usize) -> Residual {
        // A draft block is past the list, and has attention.
        match self.recurrent.get(layer) {
            Some(true) => stage.plus("linear_attn", Layer::DeltaNet(self.delta_net)),
            _ => stage.plus("self_attn", Layer::Attention(self.attention.clone())),
        }
    }

    pub fn add_network(&self, stage: Residual) -> Residual {
        let Some(experts) = self.experts else {
            return stage.plus("mlp", Layer::FeedForward(self.ffn_width));
        };
        stage.plus("mlp", Layer::Experts(experts)).plus("mlp", Layer::GatedSharedExpert(self.ffn_width))
    }
}

fn unsectioned_rope(params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
    let rotated = rotated_dimensions(params, head_dim, ROPE.share)?;
    let rope = RopeConfig::read_scaled(params, rotated, RopeSettings::USUAL)?.in_halves(head_dim)?;
    params.store_rope(&rope, false);
    Ok(rope)
}

/// Of the dense network, or else of the shared expert.
fn ffn_width(params: &Params, is_sparse: bool) -> Result<usize> {
    let shared = SHARED_WIDTH.config(&["shared_expert_intermediate_size"]);
    // A file may give the shared expert's width under the dense network's key.
    let is_shared = is_sparse && (!params.is_file() || params.find(shared)?.is_some());
    params.require(if is_shared { shared } else { FEED_FORWARD })
}

fn recurrent_layers(params: &Params, layers: usize) -> Result<Vec<bool>> {
    let regular = at_interval(layers, params.require(INTERVAL)?);
    let in_config = params.config.per_layer("layer_types", layers, &LAYER_KINDS)?;
    Ok(in_config.or(params.keys.per_layer(RECURRENT_KEY, layers)?).unwrap_or(regular))
}

/// Every `interval`th layer has attention.
pub fn at_interval(layers: usize, interval: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(interval)).collect()
}

/// Den's batched CUDA kernels take these tensors' scales from a table that no `.den` fills, and not from the tile.
pub fn loses_scale_in_den(spec: &TensorSpec) -> bool {
    let name = &spec.name;
    name.ends_with(".ffn_down.weight") || name.contains(".ssm_") || name.contains("_shexp.")
}
