//! DeepSeek V4: four residual streams, attention over a window and compressed entries, and experts.

mod attention;
mod blocks;
mod draft_mixer;
mod experts;
mod names;
mod rope;
mod sizes;
mod streams;

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Gating, STREAMS};

use crate::config::{Config, SILU};
use crate::family::{Family, Part};
use crate::layers::{Builder, DraftEnds, DraftNames, ExpertsConfig, Head, Weights};
use crate::multimodal;
use crate::params::*;
use crate::pass::BoxedStage;
use crate::stages::Stages;
use crate::tensors::SourceNames;
use attention::Attention;
use blocks::Block;
use draft_mixer::DraftMixer;
use experts::AllExperts;
use rope::Rotations;
use sizes::AttentionSizes;
use streams::{Connected, Output, Reader};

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
    chat_template: Some(include_str!("chat_template.jinja")),
    ..Family::new("deepseek4", &["DeepseekV4ForCausalLM", "deepseek_v4"])
};

const HASH_LAYERS: Param<usize> = count("hash_layer_count").config(&["num_hash_layers"]).default(3);
const ITERATIONS: Param<usize> =
    size("hyper_connection.sinkhorn_iterations").config(&["hc_sinkhorn_iters"]).default(20);
const SINKHORN_EPSILON: Param<f32> = positive("hyper_connection.epsilon")
    .config(&["hc_eps"])
    .parsed_by(|config, key| Ok(config.number(key)?.map(|number| number as f32)));
const GATINGS: [(&str, Gating); 3] =
    [("sqrtsoftplus", Gating::SqrtSoftplus), ("sigmoid", Gating::Sigmoid), ("softmax", Gating::Softmax)];
const SCORING: Param<Gating> =
    GATING.config(&["scoring_func"]).parsed_by(|config, key| config.choice(key, &GATINGS));

pub struct DeepSeek4 {
    /// The layers, and then the draft block if there is one.
    blocks: Vec<Block>,
    /// The leading layers, whose experts follow from the token's id.
    hash_layers: usize,
    attention: AttentionSizes,
    rotations: Rotations,
    experts: ExpertsConfig,
    shared_experts: usize,
    sinkhorn_iterations: usize,
    sinkhorn_epsilon: f32,
    /// Without one, the model's serves, as in llama.cpp.
    draft_mixer: Option<DraftMixer>,
}

impl DeepSeek4 {
    pub fn read(params: &mut Params) -> Result<Self> {
        refuse_other_models(params.config)?;
        let blocks = blocks::read(params)?;
        let Outline { layers, drafts, .. } = params.outline;
        params.outline.context = params.get(CONTEXT.default(1 << 20))?;
        params.outline.width = params.get(WIDTH)?;
        params.set(size("embedding_length_out"), STREAMS * params.outline.width);
        params.outline.vocabulary = params.vocabulary()?;
        let listed = params.config.leading_layers("mlp_layer_types", layers, "hash_moe", "moe")?;
        let hash_layers = params.set(HASH_LAYERS, listed.unwrap_or(params.require(HASH_LAYERS)?).min(layers));

        let attention = AttentionSizes::read(params, &blocks)?;
        let count = params.get(EXPERTS.config(&["n_routed_experts", "num_local_experts"]))?;
        let used = params.get(EXPERTS_USED.default(6))?;
        let shared_experts = params.get(SHARED_EXPERTS.default(1))?;
        let expert_width =
            params.get(EXPERT_WIDTH.config(&["moe_intermediate_size", "intermediate_size"]))?;
        let mut experts = ExpertsConfig::new(count, used, expert_width)?;
        params.outline.streams =
            params.fixed(size("hyper_connection.count").config(&["hc_mult"]), STREAMS)?;
        let sinkhorn_iterations = params.get(ITERATIONS)?;
        check_limit("the number of Sinkhorn iterations", sinkhorn_iterations, 1000)?;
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
        let sinkhorn_epsilon = params.get(SINKHORN_EPSILON.default(1e-6).file_default(0.0))?;

        let rotations = Rotations::read(params)?;
        blocks::write(params, &blocks);
        rotations.write_scaling(params);
        params.not_for_gguf(
            attention.index_head_dim == attention.head_dim || !attention.index_head_dim.is_multiple_of(64),
            "index_head_dim must be a multiple of 64 and differ from head_dim, or llama.cpp's rotation of the \
             indexer's keys fails",
        );
        params.write_drafts();
        let draft_mixer = if drafts > 0 { DraftMixer::read(params)? } else { None };
        allow_extras(params, hash_layers);
        Ok(Self {
            blocks,
            hash_layers,
            attention,
            rotations,
            experts,
            shared_experts,
            sinkhorn_iterations,
            sinkhorn_epsilon,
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

fn check_limit(what: &str, size: usize, limit: usize) -> Result<()> {
    ensure!(size <= limit, "{what} is {size}, over the limit of {limit}; correct it");
    Ok(())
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
        if part == Part::FeedForward {
            return Ok(Box::new(Connected {
                reader: Reader::of_layer(build, self, "hc_ffn")?,
                norm: build.norm("ffn_norm", "ffn_norm")?,
                layer: Box::new(AllExperts::new(build.within("ffn"), self, layer)?),
            }));
        }
        Ok(Box::new(Connected {
            reader: Reader::of_layer(build, self, "hc_attn")?,
            norm: build.norm("attn_norm", "attn_norm")?,
            layer: Box::new(Attention::new(build.within("attn"), self, self.blocks[layer].ratio)?),
        }))
    }

    fn head(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        let output = Output { reader: Reader::of_head(build, self)?, head: Head::new(build)? };
        // llama.cpp would load a scale here and silently ignore it.
        build.table.last().takes_scale = false;
        Ok(Box::new(output))
    }

    fn draft_output(&self, build: &mut Builder<B>, head: Head<B>) -> Result<BoxedStage<B>> {
        let mut build = build.borrowing();
        if let Some(mixer) = &self.draft_mixer {
            build.weights = Weights::Loaded(mixer);
        }
        Ok(Box::new(Output { reader: Reader::of_head(&mut build, self)?, head }))
    }
}
