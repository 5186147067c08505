//! The hyperparameters of latent attention.

use denforge_formats::{Context, Result, ensure};
use denforge_kernels::Rope;

use super::{Version, indexer};
use crate::layers::{LatentConfig, Selection};
use crate::params::*;

const LATENT_RANK: Param<usize> = size("attention.kv_lora_rank").config(&["kv_lora_rank"]).default(512);
const KEY_DIM: Param<usize> = size("attention.key_length_mla");
const HEAD_VALUE_DIM: Param<usize> = size("attention.value_length_mla").config(&["v_head_dim"]);

/// Of a head's keys and of its values.
fn head_sizes(params: &mut Params, version: &Version, rope_dim: usize) -> Result<[usize; 2]> {
    // A file from before llama.cpp cached the latent has `attn_kv_b` whole, and the keys of ordinary attention.
    if params.is_file() && version.indexer.is_none() && params.find(KEY_DIM)?.is_none() {
        let heads = params.require(HEADS)?;
        ensure!(
            params.find(KV_HEADS)?.unwrap_or(heads) == heads,
            "{} is missing; convert the model again",
            params.keys.full(KEY_DIM.key)
        );
        params.not_for_gguf(
            true,
            "it has attn_kv_b in one piece, and llama.cpp would look for that in the new file",
        );
        let [key_dim, value_dim] = [params.require(HEAD_DIM)?, params.require(VALUE_DIM)?];
        return Ok([params.set(KEY_DIM, key_dim), params.set(HEAD_VALUE_DIM, value_dim)]);
    }
    let plain_dim = params.config.size("qk_nope_head_dim")?.unwrap_or(version.plain_dim);
    Ok([
        params.derive(KEY_DIM, |_| Ok(plain_dim + rope_dim))?,
        params.get(HEAD_VALUE_DIM.default(version.value_dim))?,
    ])
}

/// For each layer, and then for any draft block.
pub fn read(params: &mut Params, version: &Version) -> Result<Vec<LatentConfig>> {
    let config = params.config;
    let heads = params.get(HEADS)?;
    config.only("num_key_value_heads", [heads])?;
    params.set(KV_HEADS, 1);
    // An absent rank is the default, and `null` is none.
    let absent_rank = if config.mentions("q_lora_rank") { 0 } else { version.query_rank };
    let query_rank = params.get(QUERY_RANK.default(absent_rank).file_default(0))?;
    let latent_rank = params.get(LATENT_RANK)?;
    let rope_dim = match version.rotates {
        true => params.get(ROPE_DIM.config(&["qk_rope_head_dim"]).default(64))?,
        false => params.fixed(count(ROPE_DIM.key).config(&["qk_rope_head_dim"]), 0)?,
    };
    let [key_dim, value_dim] = head_sizes(params, version, rope_dim)?;
    let row = params.set(HEAD_DIM, latent_rank + rope_dim);
    params.set(VALUE_DIM, latent_rank);
    check_limit("the number of heads", heads, 4096)?;
    check_limit("the head size", row.max(key_dim).max(value_dim), MAX_HEAD_DIM)?;
    ensure!(
        rope_dim < key_dim && rope_dim.is_multiple_of(2),
        "{rope_dim} of a head's {key_dim} values cannot be rotated in pairs; correct qk_rope_head_dim"
    );
    let Outline { layers, drafts, vocabulary, .. } = params.outline;
    let is_taken_for_lite = matches!((layers, vocabulary), (26 | 27, _) | (48, 128_256));
    params.not_for_gguf(
        version.indexer.is_none() && query_rank > 0 && is_taken_for_lite,
        "it has q_lora_rank, which llama.cpp ignores in a model with this number of layers",
    );
    params.not_for_gguf(
        query_rank == 0 && drafts > 0,
        "its draft block has no q_lora_rank, which llama.cpp needs",
    );

    let (rope, yarn_gain) =
        if version.rotates { rotation(params, rope_dim, version)? } else { (Rope::none(row), 1.0) };
    let selections = indexer::read(params, version.indexer)?;
    let fits = |selection: &Selection| !matches!(selection, Selection::Own(own) if query_rank == 0 || own.head_dim < rope_dim);
    ensure!(
        selections.iter().all(fits),
        "the indexer needs a q_lora_rank, and an index_head_dim of at least qk_rope_head_dim; correct them"
    );
    let of_layer = |selection| LatentConfig {
        heads,
        query_rank: (query_rank > 0).then_some(query_rank),
        latent_rank,
        plain_dim: key_dim - rope_dim,
        value_dim,
        rope: Rope { head_dim: row, ..rope.clone() },
        scale: yarn_gain * yarn_gain / (key_dim as f32).sqrt(),
        selection,
        output_takes_scale: true,
    };
    Ok(selections.into_iter().map(of_layer).collect())
}

/// With the factor by which YaRN lengthens whole queries and keys, and not only their rotated values.
fn rotation(params: &mut Params, dimensions: usize, version: &Version) -> Result<(Rope, f32)> {
    let (key, section) = scaling_section(params.config)?;
    section.only(SHARE, [1]).within(key)?;
    let plain = RopeConfig::read_plain(params, dimensions, ROPE_BASE)?;
    let Some(yarn) = Yarn::read(params, section, &["mscale", "mscale_all_dim"]).within(key)? else {
        return Ok((plain.rotation(&[]), 1.0));
    };
    yarn.write_with_ramp(params);
    // Here the key has a tenth of it.
    let weight = params.derive(YARN_WEIGHT, |_| {
        let all = section.required_positive("mscale_all_dim").within(key)?;
        ensure!(
            section.positive("mscale")? == Some(all),
            "{key}: an mscale other than mscale_all_dim is not implemented; use a model without it"
        );
        Ok(0.1 * all)
    })?;
    params.not_for_gguf(
        version.indexer.is_some() && weight != 0.1,
        "mscale_all_dim is not 1, and llama.cpp would silently scale the rotated values",
    );
    Ok((plain.rotation(&plain.yarn_divisors(yarn)), 1.0 + weight * yarn.factor.ln()))
}
