//! Which rows of a table the last few tokens name. Each head of each length of n-gram has a run of rows of its
//! own, whose number is a prime.

use std::iter::{repeat, repeat_n};
use std::sync::Arc;

use denforge_formats::{Result, ValueType};

use crate::params::*;

pub const LAYERS_KEY: &str = "ple.layers";
pub const LONGEST: Param<usize> = size("ple.ngram_size");
pub const HEADS_PER_LENGTH: Param<usize> = size("ple.heads_per_ngram");
pub const ROW_WIDTH: Param<usize> = size("embedding_length_per_layer_input");
/// The limits of llama.cpp, over all layers.
pub const MAX_MULTIPLIERS: usize = 8;
pub const MAX_HEADS: usize = 64;
const KEYS: [&str; 3] = ["ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"];

#[derive(Clone)]
pub struct HashConstants {
    /// One for each token of the longest n-gram.
    pub multipliers: Vec<u64>,
    /// Where each head's rows start, and how many they are.
    pub offsets: Vec<u64>,
    pub sizes: Vec<u64>,
}

impl HashConstants {
    /// Gives the heads the first primes from `least_rows` on.
    pub fn new(multipliers: Vec<u64>, heads: usize, least_rows: usize) -> Self {
        let sizes: Vec<_> = (least_rows as u64..).filter(is_prime).take(heads).collect();
        let offsets = (0..heads).map(|head| sizes[..head].iter().sum()).collect();
        Self { multipliers, offsets, sizes }
    }

    pub fn from_keys(params: &Params) -> Result<Self> {
        let list = |key| params.keys.get::<Vec<u64>>(key)?.ok_or_else(|| params.keys.missing(key));
        Ok(Self { multipliers: list(KEYS[0])?, offsets: list(KEYS[1])?, sizes: list(KEYS[2])? })
    }

    pub fn write(&self, params: &mut Params) {
        for (key, list) in KEYS.into_iter().zip([&self.multipliers, &self.offsets, &self.sizes]) {
            params.write_list(key, ValueType::U64, list, &[]);
        }
    }

    /// Whether it has so many of each, and rows that llama.cpp can number.
    pub fn has_sizes(&self, multipliers: usize, heads: usize) -> bool {
        let fits =
            |(&offset, &size): (&u64, &u64)| size >= 2 && offset.saturating_add(size) <= i32::MAX as u64;
        [self.multipliers.len(), self.offsets.len(), self.sizes.len()] == [multipliers, heads, heads]
            && self.offsets.iter().zip(&self.sizes).all(fits)
    }

    /// One past the last row that any head names.
    pub fn rows(&self) -> usize {
        self.offsets.iter().zip(&self.sizes).map(|(offset, size)| offset + size).max().unwrap_or(0) as usize
    }
}

fn is_prime(&number: &u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// One layer's.
#[derive(Clone)]
pub struct Hasher {
    pub constants: HashConstants,
    /// What is hashed in place of each token.
    pub classes: Option<Arc<[u32]>>,
    /// Stands for what lies before a sequence.
    pub pad_token: u32,
    /// Whether that token also hides all before it, where the text has it.
    pub restarts: bool,
}

impl Hasher {
    pub fn heads(&self) -> usize {
        self.constants.sizes.len()
    }

    /// A row for each head, for the n-grams that end with the last of these tokens.
    pub fn rows_for(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let HashConstants { multipliers, offsets, sizes } = &self.constants;
        let is_seen =
            |&(distance, &token): &(usize, &u32)| distance == 0 || !self.restarts || token != self.pad_token;
        let seen = tokens.iter().rev().enumerate().take_while(is_seen).map(|(_, &token)| token);
        let class = |token: u32| self.classes.as_ref().map_or(token, |classes| classes[token as usize]);
        let backwards = seen.chain(repeat(self.pad_token)).map(class);
        let hashes = multipliers.iter().zip(backwards).scan(0, |hash, (multiplier, class)| {
            *hash ^= multiplier.wrapping_mul(class.into());
            Some(*hash)
        });
        // One token is no n-gram.
        let heads_per_length = sizes.len() / (multipliers.len() - 1);
        let by_head = hashes.skip(1).flat_map(move |hash| repeat_n(hash, heads_per_length));
        by_head.zip(offsets).zip(sizes).map(|((hash, offset), size)| (offset + hash % size) as usize)
    }
}
