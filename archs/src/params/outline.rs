//! What every model has, whatever its layers, and how that is read.

use denforge_formats::{Result, Tensor, ensure};
use denforge_kernels::HeadShape;

use super::*;
use crate::layers::Activation;
use crate::tensors::{Stored, weight_of};

pub const MAX_HEAD_DIM: usize = 4096;
const MAX_LAYERS: usize = 4096;
/// Checked even where no layer reads them, since a wrong length shows that the config was left behind.
const PER_LAYER_LISTS: [&str; 4] = ["layer_types", "layers_block_type", "mlp_layer_types", "indexer_types"];

#[derive(Clone, Default)]
pub struct Outline {
    pub layers: usize,
    /// Multi-token prediction blocks, which are numbered after the layers.
    pub drafts: usize,
    pub context: usize,
    pub width: usize,
    /// Copies of the residual, each of which starts as the embedding.
    pub streams: usize,
    /// Set if low-rank mixers take the place of every norm of the streams.
    pub mixer_rank: Option<usize>,
    /// Whether a draft block has one stream, whatever the layers have.
    pub drafts_have_one_stream: bool,
    /// Further values for each token that pass from stage to stage.
    pub carried: usize,
    pub vocabulary: usize,
    pub epsilon: f32,
    /// For the norms after layers, if they have their own.
    pub post_norm_epsilon: Option<f32>,
    /// Whether norms are LayerNorm, as opposed to RMSNorm.
    pub centred_norms: bool,
    /// Whether a checkpoint stores a norm's weight as its difference from one.
    pub offset_norms: bool,
    /// Whether the final norm is an exception to that.
    pub plain_final_norm: bool,
    /// Of the feed-forward networks and the experts.
    pub activation: Activation,
    /// The GGUF stems of the linear layers that have a bias.
    pub biased: Vec<&'static str>,
    /// The rotation whose divisors, if it has any, are stored as a tensor.
    pub stored_rope: Option<RopeConfig>,
    pub embedding_scale: f32,
    /// Whether an embedding is normalised, with no weight.
    pub normed_embedding: bool,
    pub logit_scale: f32,
    /// Bounds the scaled logits softly, unless it is zero.
    pub logit_cap: f32,
    /// Whether llama.cpp applies a tensor scale to the head. Where it does not, it ignores one silently.
    pub head_takes_scale: bool,
    /// Whether the embedding serves as the head.
    pub tied: bool,
}

impl Outline {
    /// With none of the options, and sizes that are yet to be read.
    pub fn plain() -> Self {
        Self { streams: 1, embedding_scale: 1.0, logit_scale: 1.0, head_takes_scale: true, ..Self::default() }
    }

    pub fn of_drafts(&self) -> Self {
        Self { streams: if self.drafts_have_one_stream { 1 } else { self.streams }, ..self.clone() }
    }
}

impl Params<'_> {
    pub fn read_layers(&mut self, param: Param<usize>) -> Result<usize> {
        self.outline.layers = check_layers(self.get(param)?)?;
        PER_LAYER_LISTS.iter().try_for_each(|key| self.config.check_length(key, self.outline.layers))?;
        Ok(self.outline.layers)
    }

    /// A file counts its draft blocks among its blocks, and a config does not.
    pub fn read_layers_before_drafts(&mut self) -> Result<usize> {
        let declared = self.keys.size(DRAFT_LAYERS.key)?.unwrap_or(0);
        let layers = self.read_layers(LAYERS)?.saturating_sub(declared);
        ensure!(layers > 0, "{} leaves no other layers; correct it", self.keys.full(DRAFT_LAYERS.key));
        self.outline.layers = self.set(LAYERS, layers);
        Ok(layers)
    }

    /// Whether the block is a draft block. `source` is a weight by which a checkpoint shows that.
    pub fn has_draft(&self, block: usize, source: &str) -> bool {
        self.stored.has(&format!("blk.{block}.nextn.eh_proj.weight"), &weight_of(source))
    }

    pub fn write_drafts(&mut self) {
        let Outline { layers, drafts, .. } = self.outline;
        if drafts > 0 {
            self.write_for_drafts(LAYERS.key, (layers + drafts) as u32);
            self.write_for_drafts(DRAFT_LAYERS.key, drafts as u32);
        }
    }

    pub fn file_tensor(&self, name: &str) -> Option<&Tensor> {
        let Stored::File(file) = self.stored else { return None };
        file.tensors.get(name)
    }

    /// Those of these GGUF stems for which a file has a bias in any block.
    pub fn stored_biases(&self, stems: &[&'static str]) -> Vec<&'static str> {
        let has_bias = |stem: &&str| {
            let fusion = self.family.fusions.iter().find(|fusion| fusion.parts.contains(stem));
            let holders = [*stem, fusion.map_or(*stem, |fusion| fusion.stem)];
            let has = |layer, holder| self.file_tensor(&format!("blk.{layer}.{holder}.bias")).is_some();
            (0..self.outline.layers).any(|layer| holders.iter().any(|holder| has(layer, holder)))
        };
        stems.iter().copied().filter(has_bias).collect()
    }

    /// How many of the declared draft blocks are really there, as layers after the last.
    pub fn trailing_drafts(&self) -> Result<usize> {
        let layers = self.outline.layers;
        let blocks = check_layers(layers + self.require(DRAFT_LAYERS)?)?;
        let has = |block, stem| self.has_draft(block, &format!("model.layers.{block}.{stem}"));
        Ok((layers..blocks)
            .take_while(|&block| has(block, "eh_proj") || has(block, "input_layernorm"))
            .count())
    }

    /// Files need not have the key, so their embedding decides.
    pub fn vocabulary(&mut self) -> Result<usize> {
        let rows = if self.is_file() { self.embedding_rows() } else { self.require(VOCABULARY)? };
        Ok(self.set(VOCABULARY, rows))
    }

    pub fn embedding_rows(&self) -> usize {
        self.file_tensor("token_embd.weight").map_or(1, Tensor::rows)
    }

    pub fn has_head(&self) -> bool {
        self.stored.has("output.weight", &weight_of(self.family.names.head))
    }

    /// Decides whether the embedding serves as the head, given what the config says.
    pub fn tie_head(&mut self, in_config: bool) {
        let head = weight_of(self.family.names.head);
        self.outline.tied = match self.checkpoint() {
            Some(checkpoint) => {
                in_config && checkpoint.repeats(&head, &weight_of(self.family.names.embedding))
            }
            None => !self.has_head(),
        };
        if self.outline.tied {
            self.extras.leave_out(&head, "the head equals the embedding");
        }
    }

    /// For the rotation that all layers share. `has_divisors` says whether llama.cpp loads their table.
    pub fn store_rope(&mut self, rope: &RopeConfig, has_divisors: bool) {
        self.outline.stored_rope = Some(rope.clone());
        self.not_for_gguf(
            rope.divisors.is_some() && !has_divisors,
            "its rope scaling needs a table of frequencies, which llama.cpp would refuse to load",
        );
    }

    /// `head_dim` is the architecture's [`HEAD_DIM`], with its default if it has one.
    pub fn head_shape(&mut self, head_dim: Param<usize>) -> Result<HeadShape> {
        let heads = self.get(HEADS)?;
        let kv_heads = self.get(KV_HEADS.or(heads))?;
        self.head_shape_of(heads, kv_heads, head_dim)
    }

    /// The same, where the numbers of heads have been read in another way.
    pub fn head_shape_of(
        &mut self,
        heads: usize,
        kv_heads: usize,
        head_dim: Param<usize>,
    ) -> Result<HeadShape> {
        let head_dim = self.get(head_dim.or(self.outline.width / heads))?;
        self.fixed(VALUE_DIM, head_dim)?;
        check_heads(HeadShape { heads, kv_heads, head_dim })
    }
}

pub fn check_layers(layers: usize) -> Result<usize> {
    ensure!(layers <= MAX_LAYERS, "{layers} layers are over the limit of {MAX_LAYERS}; correct their number");
    Ok(layers)
}

pub fn check_limit(what: &str, size: usize, limit: usize) -> Result<()> {
    ensure!(size <= limit, "{what} is {size}, over the limit of {limit}; correct it");
    Ok(())
}

pub fn check_heads(shape: HeadShape) -> Result<HeadShape> {
    let HeadShape { heads, kv_heads, head_dim } = shape;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} attention heads cannot share {kv_heads} key-value heads evenly; correct their numbers"
    );
    ensure!(
        (2..=MAX_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(2),
        "the head size is {head_dim}, but must be even and at most {MAX_HEAD_DIM}; correct it"
    );
    Ok(shape)
}
