//! DeepSeek V4: four residual streams, attention over a window and compressed entries, and experts.

pub mod attention;
mod blocks;
mod compression;
mod draft_mixer;
pub mod experts;
mod names;
mod rope;
pub mod sizes;
mod streams;
pub mod template;

use denforge_formats::Result;
use denforge_kernels::{Backend, Gating, STREAMS};

use crate::config::{Config, SILU};
use crate::family::{Family, Part};
use crate::layers::{Builder, ConnectionConfig, ExpertsConfig, Head, Reader, Weights};
use crate::multimodal;
use crate::params::*;
use crate::pass::BoxedStage;
use crate::stages::Stages;
use crate::tensors::{DraftEnds, DraftNames, SourceNames};
use crate::vllm::VllmNeeds;
use attention::Attention;
use blocks::{Block, HEAVY_RATIO, SPARSE_RATIO};
use compression::Compressed;
use draft_mixer::DraftMixer;
use experts::AllExperts;
use rope::Rotations;
use sizes::AttentionSizes;
use streams::{Connected, Output};

pub const FAMILY: Family = Family {
    respell: names::released_name,
    names: SourceNames {
        embedding: "embed",
        block: "layers.*.",
        projections: ["w1", "w3", "w2"],
        final_norm: "norm",
        head: "head",
    },
    draft_names: Some(DraftNames {
        block: "mtp.0.",
        around: "mtp.0.",
        projection: &["e_proj", "h_proj"],
        embedding_norm: "enorm",
        seed_norm: "hnorm",
        ends: DraftEnds::Norm("norm"),
    }),
    chat_template: Some(template::for_release),
    vllm: VllmNeeds { runs_only_the_release: Some("DeepSeek V4 or V4.1"), ..VllmNeeds::NONE },
    ..Family::new("deepseek4", &["DeepseekV4ForCausalLM", "deepseek_v4"])
};

const HASH_LAYERS: Param<usize> = count("hash_layer_count").config(&["num_hash_layers"]);
const GATINGS: [(&str, Gating); 3] =
    [("sqrtsoftplus", Gating::SqrtSoftplus), ("sigmoid", Gating::Sigmoid), ("softmax", Gating::Softmax)];
const SCORING: Param<Gating> =
    GATING.config(&["scoring_func"]).parsed_by(|config, key| config.choice(key, &GATINGS));

/// What V4.1 changes in the parts that it shares.
#[derive(Clone, Copy)]
pub struct Version {
    /// The compression ratios besides zero.
    pub ratios: [usize; 2],
    /// Where the config gives no number.
    pub hash_layers: usize,
    pub normalises_queries: bool,
    pub has_drafts: bool,
}

const VERSION: Version = Version {
    ratios: [SPARSE_RATIO, HEAVY_RATIO],
    hash_layers: 3,
    normalises_queries: true,
    has_drafts: true,
};

pub struct DeepSeek4 {
    version: Version,
    /// The layers, and then the draft block if there is one.
    pub blocks: Vec<Block>,
    /// The leading layers, whose experts follow from the token's id.
    pub hash_layers: usize,
    pub attention: AttentionSizes,
    rotations: Rotations,
    pub experts: ExpertsConfig,
    shared_experts: usize,
    pub connections: ConnectionConfig,
    /// Without one, the model's serves, as in llama.cpp.
    draft_mixer: Option<DraftMixer>,
}

impl DeepSeek4 {
    pub fn read(params: &mut Params) -> Result<Self> {
        let model = Self::read_as(params, VERSION)?;
        let AttentionSizes { head_dim, index_head_dim, .. } = model.attention;
        params.not_for_gguf(
            index_head_dim == head_dim || !index_head_dim.is_multiple_of(64),
            "index_head_dim must be a multiple of 64 and differ from head_dim, or llama.cpp's rotation of the \
             indexer's keys fails",
        );
        Ok(model)
    }

    pub fn read_as(params: &mut Params, version: Version) -> Result<Self> {
        refuse_other_models(params.config)?;
        let blocks = blocks::read(params, version)?;
        let Outline { layers, drafts, .. } = params.outline;
        params.outline.context = params.get(CONTEXT.default(1 << 20))?;
        params.outline.width = params.get(WIDTH)?;
        if version.has_drafts {
            params.set(size("embedding_length_out"), STREAMS * params.outline.width);
        }
        params.outline.head_takes_scale = false;
        params.outline.vocabulary = params.vocabulary()?;
        let listed = params.config.leading_layers("mlp_layer_types", layers, "hash_moe", "moe")?;
        let counted = params.require(HASH_LAYERS.default(version.hash_layers))?;
        let hash_layers = params.set(HASH_LAYERS, listed.unwrap_or(counted).min(layers));

        let attention = AttentionSizes::read(params, &blocks)?;
        let count = params.get(EXPERTS.config(&["n_routed_experts", "num_local_experts"]))?;
        let used = params.get(EXPERTS_USED.default(6))?;
        let shared_experts = params.get(SHARED_EXPERTS.default(1))?;
        let expert_width =
            params.get(EXPERT_WIDTH.config(&["moe_intermediate_size", "intermediate_size"]))?;
        let mut experts = ExpertsConfig::new(count, used, expert_width)?;
        let connections = ConnectionConfig::read(params)?;
        attention.write_heads(params)?;

        experts.gating = params.get(SCORING.or(Gating::SqrtSoftplus))?;
        params.not_for_gguf(
            experts.gating != Gating::SqrtSoftplus,
            "scoring_func is not sqrtsoftplus, the only one that llama.cpp loads",
        );
        experts.normalised = params.get(NORMALISED.or(true))?;
        experts.scale =
            params.get(ROUTED_SCALE.config(&["routed_scaling_factor"]).default(1.5).file_default(1.0))?;
        params.outline.epsilon = params.get(EPSILON.default(1e-6))?;
        connections.write_epsilon(params);

        let rotations = Rotations::read(params)?;
        blocks::write(params, &blocks);
        rotations.write_scaling(params);
        params.write_drafts();
        let draft_mixer = if drafts > 0 { DraftMixer::read(params)? } else { None };
        allow_extras(params, hash_layers);
        Ok(Self {
            version,
            blocks,
            hash_layers,
            attention,
            rotations,
            experts,
            shared_experts,
            connections,
            draft_mixer,
        })
    }
}

fn refuse_other_models(config: Config) -> Result<()> {
    config.only("hidden_act", SILU)?;
    config.only("attention_bias", [false])?;
    config.only("mlp_bias", [false])?;
    config.only("tie_word_embeddings", [false])?;
    // transformers ignores these three, and llama.cpp does not, so other values have no agreed meaning.
    config.only("topk_method", ["noaux_tc"])?;
    config.only("norm_topk_prob", [true])?;
    config.only("n_shared_experts", [1])
}

fn allow_extras(params: &mut Params, hash_layers: usize) {
    let extras = &mut params.extras;
    if params.outline.drafts > 0 {
        let reason = "llama.cpp has no tensor for the draft block's mixer, so the metadata holds it";
        extras.leave_out(&format!("{}*", draft_mixer::SOURCE_PREFIX), reason);
    }
    extras.leave_out("mtp.*", "only one draft block is carried, of the kind that has e_proj and h_proj");
    extras.leave_out("*.ffn.gate.bias_vl", "only image tokens use this router bias");
    for pattern in ["vision.*", "aligner.*", "image_*"] {
        extras.leave_out(pattern, multimodal::VISION_RULE);
    }
    for layer in 0..hash_layers {
        extras.leave_out(&format!("layers.{layer}.ffn.gate.bias"), "hash layers use no router bias");
    }
    extras.tolerated.push("*.exp_probs_b_vl.bias".to_owned());
    extras.first_free_block = Some(params.outline.layers);
}

impl<B: Backend> Stages<B> for DeepSeek4 {
    fn block(&self, build: &mut Builder<B>, layer: usize, part: Part) -> Result<BoxedStage<B>> {
        let connected = match part {
            Part::FeedForward => Connected {
                reader: Reader::of_layer(build, self.connections, "hc_ffn")?,
                norm: build.norm("ffn_norm", "ffn_norm")?,
                layer: Box::new(AllExperts::new(build.within("ffn"), self, layer)?),
            },
            _ => Connected {
                reader: Reader::of_layer(build, self.connections, "hc_attn")?,
                norm: build.norm("attn_norm", "attn_norm")?,
                layer: Box::new(Attention::new(build.within("attn"), self, layer, Compressed::new)?),
            },
        };
        build.table.declare_channels(&connected.norm.name, &[&*connected.layer]);
        Ok(Box::new(connected))
    }

    fn head(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(Output { reader: Reader::of_head(build, self.connections)?, head: Head::new(build)? }))
    }

    fn draft_output(&self, build: &mut Builder<B>, head: Head<B>) -> Result<BoxedStage<B>> {
        let mut build = build.borrowing();
        if let Some(mixer) = &self.draft_mixer {
            build.weights = Weights::Loaded(mixer);
        }
        Ok(Box::new(Output { reader: Reader::of_head(&mut build, self.connections)?, head }))
    }
}
