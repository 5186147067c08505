//! A `.den` with no extension. As in Den's loader, it is a Qwen3.5 model whose keys come from the header,
//! then from the tensors' shapes, and then from the GGUF beside it.

use std::path::{Path, PathBuf};

use super::{COUNT_FIELDS, FLOAT_FIELDS};
use crate::wire::Reader;
use crate::{Container, Context, Result, Value, ValueType, file, gguf};

const ARCHITECTURE_KEY: &str = "general.architecture";

/// Where Den looks for a file's tokenizer and further keys.
pub fn companion_path(path: &Path) -> PathBuf {
    path.with_extension("vocab.gguf")
}

/// The container has its tensors already.
pub fn derive_metadata(file: &[u8], container: &mut Container) -> Result<()> {
    let count = |offset| Reader::at(file, offset).u32();
    // Den ignores the header's architecture field.
    let architecture = if count(48)? > 0 { "qwen35moe" } else { "qwen35" };
    let Container { metadata, tensors, .. } = container;
    let full = |key: &str| format!("{architecture}.{key}");
    metadata.set(ARCHITECTURE_KEY, architecture);
    // Den has no slots for a draft block, and ignores their number.
    for (offset, key) in COUNT_FIELDS.into_iter().filter(|field| field.1 != "nextn_predict_layers") {
        match count(offset)? {
            0 => {}
            value => metadata.set(full(key), value),
        }
    }
    for (offset, key) in FLOAT_FIELDS {
        metadata.set(full(key), Reader::at(file, offset).f32()?);
    }
    metadata.set(full("rope.dimension_sections"), Value::array(ValueType::I32, [11, 11, 10, 0]));

    // Writers disagree on these fields, or the header has none.
    let first = |name: &str| tensors.iter().find(|(key, _)| key.ends_with(name)).map(|(_, tensor)| tensor);
    for (name, key) in [
        (".ssm_out.weight", "ssm.inner_size"),
        (".ssm_a", "ssm.time_step_rank"),
        (".ffn_down.weight", "feed_forward_length"),
        (".ffn_down_exps.weight", "expert_feed_forward_length"),
        (".ffn_down_shexp.weight", "expert_shared_feed_forward_length"),
    ] {
        if let Some(tensor) = first(name) {
            metadata.set(full(key), tensor.columns() as u32);
        }
    }
    let heads = count(20)?;
    let rotated = count(44)?;
    if let Some(head_dim) = first(".attn_q.weight").and_then(|q| (q.rows() as u32 / 2).checked_div(heads)) {
        metadata.set(full("attention.key_length"), head_dim);
        metadata.set(full("attention.value_length"), head_dim);
        if rotated > head_dim {
            metadata.set(full("rope.dimension_count"), head_dim / 4);
        }
    }
    Ok(())
}

/// Lays the companion's keys over the container's, if the `.den` at `path` has one.
pub fn merge_companion(path: &Path, container: &mut Container) -> Result<()> {
    let path = companion_path(path);
    if !file::is_present(&path) {
        return Ok(());
    }
    let bytes = file::map(&path)?;
    let mut merge = || {
        let mut keys = gguf::read_metadata(&bytes)?;
        keys.remove(ARCHITECTURE_KEY);
        container.metadata.extend(keys);
        gguf::take_checksums(container)
    };
    merge().within(path.display()).remedy("download or convert the model again")?;
    container.bytes += bytes.len() as u64;
    Ok(())
}
