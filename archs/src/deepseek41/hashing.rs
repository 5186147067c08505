//! Which rows of Engram's table the last few tokens name. Each head of each length of n-gram has a run of
//! rows of its own, whose number is a prime.

use std::iter::{repeat, repeat_n};
use std::sync::Arc;

use denforge_formats::{Result, ValueType, ensure, invalid};

use super::multipliers::multipliers;
use super::sharing::read_layers;
use crate::params::*;

pub const LAYERS_IN_CONFIG: &str = "engram_layer_ids";
const LONGEST: Param<usize> = size("ple.ngram_size").config(&["engram_max_ngram_size"]);
const HEADS_PER_LENGTH: Param<usize> = size("ple.heads_per_ngram").config(&["engram_n_heads"]);
const ROW_WIDTH: Param<usize> = size("embedding_length_per_layer_input").config(&["engram_head_dim"]);
const PAD_TOKEN: Param<usize> = count("engram.pad_token_id").config(&["engram_pad_token_id"]);
const LEAST_ROWS: Param<usize> = size("").config(&["engram_vocab_size"]);
const CLASSES: Param<usize> = size("").config(&["engram_compressed_vocab_size"]);
const MULTIPLIERS_KEY: &str = "ple.layer_multipliers";
const OFFSETS_KEY: &str = "ple.head_offsets";
const SIZES_KEY: &str = "ple.head_vocab_sizes";
const TOKEN_MAP_KEY: &str = "engram.token_map";

/// The limits of llama.cpp, over all layers.
const MAX_MULTIPLIERS: usize = 8;
const MAX_HEADS: usize = 64;

/// The lists have each layer's items in turn.
pub struct Hashing {
    pub layers: Vec<usize>,
    pub row_width: usize,
    longest: usize,
    pad_token: usize,
    constants: Constants,
}

struct Constants {
    multipliers: Vec<u64>,
    offsets: Vec<u64>,
    sizes: Vec<u64>,
    /// Tokens that differ only in case, accents or spaces have one class.
    classes: Arc<[u32]>,
}

impl Hashing {
    pub fn read(params: &mut Params) -> Result<Option<Self>> {
        let layers = read_layers(params, "ple.layers", LAYERS_IN_CONFIG)?;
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

        let constants = match params.is_file() {
            true => Constants::from_keys(params)?,
            false => Constants::from_checkpoint(params, &layers, longest, heads)?,
        };
        let Constants { multipliers, offsets, sizes, classes } = &constants;
        let pad_token = params.get(PAD_TOKEN)?;
        let fits =
            |(&offset, &size): (&u64, &u64)| size >= 2 && offset.saturating_add(size) <= i32::MAX as u64;
        ensure!(
            multipliers.len() == layers.len() * longest
                && [offsets.len(), sizes.len()] == [heads; 2]
                && offsets.iter().zip(sizes).all(fits)
                && classes.len() == params.outline.vocabulary
                && pad_token < classes.len(),
            "Engram's hyperparameters disagree with each other or with the vocabulary; get an intact copy"
        );
        params.write_list(MULTIPLIERS_KEY, ValueType::U64, multipliers, &[]);
        params.write_list(OFFSETS_KEY, ValueType::U64, offsets, &[]);
        params.write_list(SIZES_KEY, ValueType::U64, sizes, &[]);
        params.write_list(
            TOKEN_MAP_KEY,
            ValueType::I32,
            &Vec::from_iter(classes.iter().map(|&class| class as i32)),
            &[],
        );
        Ok(Some(Self { layers, row_width, longest, pad_token, constants }))
    }

    /// Of the whole table.
    pub fn rows(&self) -> usize {
        let Constants { offsets, sizes, .. } = &self.constants;
        offsets.iter().zip(sizes).map(|(offset, size)| offset + size).max().unwrap_or(0) as usize
    }

    pub fn of_layer(&self, layer: usize) -> Hasher {
        let place = self.layers.partition_point(|&other| other < layer);
        let own = |all: &[u64]| {
            let each = all.len() / self.layers.len();
            all[place * each..][..each].to_vec()
        };
        let Constants { multipliers, offsets, sizes, classes } = &self.constants;
        let constants = Constants {
            multipliers: own(multipliers),
            offsets: own(offsets),
            sizes: own(sizes),
            classes: classes.clone(),
        };
        Hasher {
            heads_per_length: constants.sizes.len() / (self.longest - 1),
            pad_token: self.pad_token,
            constants,
        }
    }
}

impl Constants {
    fn from_keys(params: &Params) -> Result<Self> {
        let list = |key| params.keys.get::<Vec<u64>>(key)?.ok_or_else(|| params.keys.missing(key));
        let classes =
            params.keys.get::<Vec<u32>>(TOKEN_MAP_KEY)?.ok_or_else(|| params.keys.missing(TOKEN_MAP_KEY))?;
        Ok(Self {
            multipliers: list(MULTIPLIERS_KEY)?,
            offsets: list(OFFSETS_KEY)?,
            sizes: list(SIZES_KEY)?,
            classes: classes.into(),
        })
    }

    fn from_checkpoint(params: &Params, layers: &[usize], longest: usize, heads: usize) -> Result<Self> {
        let classes = params.checkpoint().and_then(|checkpoint| checkpoint.token_map.clone());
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
        let sizes: Vec<_> = (params.require(LEAST_ROWS)? as u64..).filter(is_prime).take(heads).collect();
        let offsets = (0..heads).map(|head| sizes[..head].iter().sum()).collect();
        let multipliers =
            layers.iter().flat_map(|&layer| multipliers(layer, declared).take(longest)).collect();
        Ok(Self { multipliers, offsets, sizes, classes: classes.into() })
    }
}

fn is_prime(&number: &u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// One layer's.
pub struct Hasher {
    constants: Constants,
    heads_per_length: usize,
    /// Stands for what lies before a sequence.
    pad_token: usize,
}

impl Hasher {
    pub fn heads(&self) -> usize {
        self.constants.sizes.len()
    }

    pub fn rows(&self) -> usize {
        self.constants.sizes.iter().sum::<u64>() as usize
    }

    /// A row for each head, for the n-grams that end with the last of these tokens.
    pub fn rows_for(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let Constants { multipliers, offsets, sizes, classes } = &self.constants;
        let backwards = tokens.iter().rev().map(|&token| token as usize).chain(repeat(self.pad_token));
        let hashes = multipliers.iter().zip(backwards).scan(0, |hash, (multiplier, token)| {
            *hash ^= multiplier.wrapping_mul(classes[token].into());
            Some(*hash)
        });
        // One token is no n-gram.
        let by_head = hashes.skip(1).flat_map(|hash| repeat_n(hash, self.heads_per_length));
        by_head.zip(offsets).zip(sizes).map(|((hash, offset), size)| (offset + hash % size) as usize)
    }
}
