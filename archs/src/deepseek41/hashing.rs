//! The hyperparameters of Engram's hash.

use std::sync::Arc;

use denforge_formats::{Result, ValueType, ensure, invalid};

use super::multipliers::multipliers;
use super::sharing::read_layers;
use crate::layers::ngrams::hasher::{self, HashConstants, Hasher, MAX_HEADS, MAX_MULTIPLIERS};
use crate::params::*;

pub const LAYERS_IN_CONFIG: &str = "engram_layer_ids";
const LONGEST: Param<usize> = hasher::LONGEST.config(&["engram_max_ngram_size"]);
const HEADS_PER_LENGTH: Param<usize> = hasher::HEADS_PER_LENGTH.config(&["engram_n_heads"]);
const ROW_WIDTH: Param<usize> = hasher::ROW_WIDTH.config(&["engram_head_dim"]);
const PAD_TOKEN: Param<usize> = count("engram.pad_token_id").config(&["engram_pad_token_id"]);
const LEAST_ROWS: Param<usize> = size("").config(&["engram_vocab_size"]);
const CLASSES: Param<usize> = size("").config(&["engram_compressed_vocab_size"]);
const TOKEN_MAP_KEY: &str = "engram.token_map";

pub struct Hashing {
    pub layers: Vec<usize>,
    pub row_width: usize,
    pad_token: usize,
    /// The lists have each layer's items in turn.
    pub constants: HashConstants,
    /// Tokens that differ only in case, accents or spaces have one class.
    classes: Arc<[u32]>,
}

impl Hashing {
    pub fn read(params: &mut Params) -> Result<Option<Self>> {
        let layers = read_layers(params, hasher::LAYERS_KEY, LAYERS_IN_CONFIG)?;
        if layers.is_empty() {
            return Ok(None);
        }
        let longest = params.get(LONGEST)?;
        let heads = layers.len() * (longest - 1) * params.get(HEADS_PER_LENGTH)?.min(MAX_HEADS + 1);
        let row_width = params.get(ROW_WIDTH)?;
        ensure!(longest >= 2, "an n-gram has at least two tokens; correct engram_max_ngram_size");
        check_limit("the n-gram size times the Engram layers", layers.len() * longest, MAX_MULTIPLIERS)?;
        check_limit("the number of Engram's heads", heads, MAX_HEADS)?;
        check_limit("the size of Engram's heads", row_width, MAX_HEAD_DIM)?;

        let classes = classes(params)?;
        let constants = if params.is_file() {
            HashConstants::from_keys(params)?
        } else {
            let count = params.require(CLASSES)?;
            let drawn = layers.iter().flat_map(|&layer| multipliers(layer, count).take(longest));
            HashConstants::new(drawn.collect(), heads, params.require(LEAST_ROWS)?)
        };
        let pad_token = params.get(PAD_TOKEN)?;
        ensure!(
            constants.has_sizes(layers.len() * longest, heads)
                && classes.len() == params.outline.vocabulary
                && pad_token < classes.len(),
            "Engram's hyperparameters disagree with each other or with the vocabulary; get an intact copy"
        );
        constants.write(params);
        let stored = Vec::from_iter(classes.iter().map(|&class| class as i32));
        params.write_list(TOKEN_MAP_KEY, ValueType::I32, &stored, &[]);
        Ok(Some(Self { layers, row_width, pad_token, constants, classes: classes.into() }))
    }

    pub fn of_layer(&self, layer: usize) -> Hasher {
        let place = self.layers.partition_point(|&other| other < layer);
        let own = |all: &[u64]| {
            let each = all.len() / self.layers.len();
            all[place * each..][..each].to_vec()
        };
        let HashConstants { multipliers, offsets, sizes } = &self.constants;
        Hasher {
            constants: HashConstants {
                multipliers: own(multipliers),
                offsets: own(offsets),
                sizes: own(sizes),
            },
            classes: Some(self.classes.clone()),
            pad_token: self.pad_token as u32,
            restarts: false,
        }
    }
}

fn classes(params: &Params) -> Result<Vec<u32>> {
    let Some(checkpoint) = params.checkpoint() else {
        return params.keys.get(TOKEN_MAP_KEY)?.ok_or_else(|| params.keys.missing(TOKEN_MAP_KEY));
    };
    let classes = checkpoint.token_map.clone();
    let classes =
        classes.ok_or_else(|| invalid!("Engram needs the model's tokenizer; add tokenizer.json"))?;
    let found = classes.iter().max().map_or(0, |&last| last as usize + 1);
    let declared = params.require(CLASSES)?;
    ensure!(
        found == declared && classes.len() == params.outline.vocabulary,
        "the tokenizer has {} tokens in {found} classes, but vocab_size is {} and \
             engram_compressed_vocab_size is {declared}; use the tokenizer of these weights",
        classes.len(),
        params.outline.vocabulary
    );
    Ok(classes)
}
