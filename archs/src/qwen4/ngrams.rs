//! The hyperparameters of Qwen 4's table of n-grams, and where a checkpoint has its rows.

use denforge_formats::{Encoding, Result, Tensor, ensure};

use crate::config::{Config, missing, whole_number};
use crate::layers::ngrams::NgramConfig;
use crate::layers::ngrams::hasher::{self, HashConstants, Hasher, MAX_HEADS, MAX_MULTIPLIERS};
use crate::layers::ngrams::lookup::TABLE;
use crate::params::*;
use crate::tensors::Checkpoint;

const LAYERS_IN_CONFIG: &str = "ple_layer_ids";
const LONGEST: Param<usize> = hasher::LONGEST.config(&["ngram_size"]).default(3);
const HEADS_PER_LENGTH: Param<usize> = hasher::HEADS_PER_LENGTH.config(&["heads_per_ngram"]).default(8);
const TAPS: Param<usize> = size("ple.conv_kernel").config(&["ple_conv_kernel_size"]).default(4);
const END_TOKEN: Param<usize> = count("ple.eos_token_id");
/// llama.cpp hashes it in place of an image's embeddings.
const IMAGE_TOKEN: Param<usize> = count("ple.image_token_id").usually(0);
/// A checkpoint's multipliers, offsets and sizes.
pub const BUFFERS: [&str; 3] = [".layer_multipliers", ".ngram_heads_offsets", ".ngram_heads_vocab_sizes"];

/// With the layer that has it. `outer` is the whole config.
pub fn read(params: &mut Params, outer: Config, recurrent: &[bool]) -> Result<Option<(usize, NgramConfig)>> {
    // A config counts from one.
    let listed =
        params.config.numbers(LAYERS_IN_CONFIG)?.into_iter().map(|number| number.wrapping_sub(1)).collect();
    let layers = params.layer_numbers(hasher::LAYERS_KEY, LAYERS_IN_CONFIG, listed)?;
    let Some(&layer) = layers.first() else { return Ok(None) };
    ensure!(
        layers.len() == 1 && recurrent[layer],
        "n-grams are implemented for one linear_attention layer alone; correct {LAYERS_IN_CONFIG}"
    );
    let longest = params.get(LONGEST)?;
    ensure!(
        (2..=MAX_MULTIPLIERS).contains(&longest),
        "an n-gram has 2 to {MAX_MULTIPLIERS} tokens; correct ngram_size"
    );
    let heads = (longest - 1) * params.get(HEADS_PER_LENGTH)?;
    check_limit("the number of the n-grams' heads", heads, MAX_HEADS)?;
    let taps = params.get(TAPS)?;
    check_limit("the n-grams' convolution", taps, 16)?;
    let end_token = params.derive(END_TOKEN, |params| first_end_token(params.config))?;
    params.derive(IMAGE_TOKEN, |_| {
        let usual = if outer.mentions("vision_config") { 248_056 } else { 0 };
        Ok(outer.count("image_token_id")?.unwrap_or(usual))
    })?;
    let width = params.outline.width;
    let row_width = params.derive(hasher::ROW_WIDTH, |params| {
        let all = params.config.size("ple_embed_dim")?.unwrap_or(width);
        ensure!(all.is_multiple_of(heads), "ple_embed_dim does not divide into {heads} heads; correct it");
        Ok(all / heads)
    })?;
    params.not_for_gguf(
        heads * row_width != width,
        "ple_embed_dim is not hidden_size, and llama.cpp would refuse to load it",
    );

    let module = format!("model.layers.{layer}.ple.ple_embedding");
    let (constants, pieces) = match params.checkpoint() {
        Some(checkpoint) => {
            (constants(params, checkpoint, &module, longest, heads)?, pieces(checkpoint, &module)?)
        }
        None => {
            let rows = params.file_tensor(TABLE).map_or(usize::MAX, Tensor::rows);
            (HashConstants::from_keys(params)?, vec![(TABLE.to_owned(), rows)])
        }
    };
    ensure!(
        constants.has_sizes(longest, heads) && constants.rows() <= pieces.iter().map(|(_, rows)| rows).sum(),
        "the n-grams' hash does not fit their heads or their table; get an intact copy"
    );
    constants.write(params);
    for buffer in BUFFERS {
        params.extras.leave_out(&format!("{module}{buffer}"), "the metadata holds it");
    }
    let hasher = Hasher { constants, classes: None, pad_token: end_token as u32, restarts: true };
    Ok(Some((layer, NgramConfig { hasher, row_width, pieces, taps })))
}

fn first_end_token(config: Config) -> Result<usize> {
    const KEY: &str = "eos_token_id";
    let first = match config.list(KEY) {
        Ok(Some(tokens)) => tokens.first().and_then(whole_number),
        _ => config.count(KEY)?,
    };
    first.ok_or_else(|| missing(KEY))
}

/// transformers derives them from the config, and then loads any that are stored over them.
fn constants(
    params: &Params,
    checkpoint: &Checkpoint,
    module: &str,
    longest: usize,
    heads: usize,
) -> Result<HashConstants> {
    let config = params.config;
    let seed = config.count("seed")?.unwrap_or(1234) as u64;
    let bound = (i64::MAX as u64 / params.outline.vocabulary as u64 / 2).max(1);
    let multipliers = split_mix(seed).take(longest).map(|drawn| 2 * (drawn % bound) + 1).collect();
    let least_rows = config.size("ngram_vocab_size_base")?.unwrap_or(20_000_000);
    let mut constants = HashConstants::new(multipliers, heads, least_rows);
    let lists = [&mut constants.multipliers, &mut constants.offsets, &mut constants.sizes];
    for (list, buffer) in lists.into_iter().zip(BUFFERS) {
        let name = format!("{module}{buffer}");
        if !checkpoint.has(&name) {
            continue;
        }
        let stored = checkpoint.raw(&name)?;
        ensure!(
            stored.encoding() == Encoding::I64,
            "{} is {}, which has lost bits of the hash; get a copy in which it is I64",
            checkpoint.stored_name(&name),
            stored.encoding()
        );
        *list = stored.data().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    }
    Ok(constants)
}

/// The generator SplitMix64.
fn split_mix(seed: u64) -> impl Iterator<Item = u64> {
    (1u64..).map(move |step| {
        let state = seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    })
}

/// The table whole, or its numbered shards.
fn pieces(checkpoint: &Checkpoint, module: &str) -> Result<Vec<(String, usize)>> {
    let shards = (0..).map(|shard| format!("{module}.ngram_embedding.shard_{shard}.weight"));
    let mut names = Vec::from_iter(shards.take_while(|name| checkpoint.has(name)));
    if names.is_empty() {
        names.push(format!("{module}.ngram_embedding.weight"));
    }
    names.into_iter().map(|name| checkpoint.raw(&name).map(|piece| (name, piece.rows()))).collect()
}
