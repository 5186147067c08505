//! Models with Mamba-2 in most layers and attention in a few.

pub mod granite;
pub mod nemotron;

use denforge_formats::{Result, ValueType, ensure};
use denforge_kernels::HeadShape;

use crate::config::MAX_SIZE;
use crate::params::*;

/// A file marks the layers that have some part by giving its size, and zero for the others.
fn marked_layers(params: &Params, size: Param<usize>) -> Result<Vec<bool>> {
    let sizes = params.keys.required_per_layer::<u32>(size.key, params.outline.layers)?;
    Ok(sizes.into_iter().map(|size| size > 0).collect())
}

/// The one size of the layers that are marked so.
fn size_where(params: &mut Params, size: Param<usize>, marked: &[bool]) -> Result<usize> {
    let mut sizes = params.keys.per_layer::<u32>(size.key, marked.len())?.unwrap_or_default();
    sizes.retain(|&size| size > 0);
    sizes.dedup();
    ensure!(
        sizes.len() <= 1 && sizes.iter().all(|&size| size as usize <= MAX_SIZE),
        "{} is {sizes:?} by turns, which is not implemented; use a model with one size",
        params.keys.full(size.key)
    );
    let value = if params.is_file() {
        sizes.first().map_or(1, |&size| size as usize)
    } else {
        params.require(size)?
    };
    let list: Vec<_> = marked.iter().map(|&is_marked| if is_marked { value as i32 } else { 0 }).collect();
    params.write_list(size.key, ValueType::I32, &list, &[]);
    Ok(value)
}

/// As [`Params::head_shape`], with the layers that attend. `kv_heads` is transformers' default, if it has one.
fn head_shape(
    params: &mut Params,
    attends: &[bool],
    kv_heads: Option<usize>,
    head_dim: Param<usize>,
) -> Result<HeadShape> {
    let heads = params.get(HEADS)?;
    // A `null` means as many as there are heads.
    let absent = kv_heads.filter(|_| !params.config.mentions("num_key_value_heads")).unwrap_or(heads);
    let kv_heads = size_where(params, KV_HEADS.default(absent), attends)?;
    params.head_shape_of(heads, kv_heads, head_dim)
}

fn check_both_kinds(params: &mut Params, has_mamba: bool, has_attention: bool) {
    let reason = "it lacks either Mamba-2 or attention layers, and llama.cpp would crash on such a hybrid";
    params.not_for_gguf(!has_mamba || !has_attention, reason);
}
