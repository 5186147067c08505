//! Qwen3.5's hyperparameters, to and from GGUF keys. Defaults are llama.cpp's.

use denforge_formats::{Container, Metadata, Result, Tensor, Value, ValueType, ensure};
use denforge_kernels::DeltaShape;

use super::{Qwen35, Sections, recurrent_layers};
use crate::config::layer_count;
use crate::experts::Experts;
use crate::keys::{KeyWriter, Keys};
use crate::registry::Build;
use crate::rope::RopeConfig;

const RECURRENT_KEY: &str = "attention.recurrent_layers";
const SECTIONS_KEY: &str = "rope.dimension_sections";
const SHARED_WIDTH_KEY: &str = "expert_shared_feed_forward_length";

fn delta_shape(keys: Keys) -> Result<DeltaShape> {
    let (values, value_heads) =
        (keys.required_size("ssm.inner_size")?, keys.required_size("ssm.time_step_rank")?);
    ensure!(
        values.is_multiple_of(value_heads),
        "{} does not divide into {value_heads} heads",
        keys.full("ssm.inner_size")
    );
    Ok(DeltaShape {
        key_heads: keys.required_size("ssm.group_count")?,
        value_heads,
        key_dim: keys.required_size("ssm.state_size")?,
        value_dim: values / value_heads,
    })
}

pub fn from_container(container: &Container) -> Result<Qwen35> {
    let metadata = &container.metadata;
    let keys = Keys { metadata, architecture: metadata.require("general.architecture")? };
    let is_sparse = keys.architecture == Qwen35::SPARSE_GGUF_NAME;
    let drafts = keys.size("nextn_predict_layers")?.unwrap_or(0);
    let layers = layer_count(keys.required_size("block_count")?)?.saturating_sub(drafts);
    ensure!(layers > 0, "{} leaves no other layers", keys.full("nextn_predict_layers"));

    let (width, context) = (keys.required_size("embedding_length")?, keys.required_size("context_length")?);
    let heads = keys.head_shape(width)?;
    let rotated = keys.size("rope.dimension_count")?.unwrap_or(heads.head_dim);
    let regular = recurrent_layers(layers, keys.size("full_attention_interval")?.unwrap_or(4));
    let sections = keys.get::<Vec<u32>>(SECTIONS_KEY)?.unwrap_or_default();
    let shared_width = keys.size(SHARED_WIDTH_KEY)?.filter(|_| is_sparse);
    Ok(Qwen35 {
        width,
        heads,
        delta: delta_shape(keys)?,
        taps: keys.required_size("ssm.conv_kernel")?,
        recurrent: keys.per_layer(RECURRENT_KEY, layers)?.unwrap_or(regular),
        ffn_width: shared_width.map_or_else(|| keys.required_size("feed_forward_length"), Ok)?,
        experts: is_sparse.then(|| Experts::from_keys(keys)).transpose()?,
        vocabulary: container.tensors.get("token_embd.weight").map_or(1, Tensor::rows),
        context,
        epsilon: keys.required_positive("attention.layer_norm_rms_epsilon")?,
        rope: RopeConfig::from_keys(keys, rotated, context, None)?.in_halves(heads.head_dim)?,
        sections: Sections::from_list(sections.into_iter().map(|count| Some(count as usize)))
            .unwrap_or(Sections::DEFAULT),
        tied: !container.tensors.contains_key("output.weight"),
        drafts: drafts > 0 && container.tensors.contains_key(&format!("blk.{layers}.nextn.eh_proj.weight")),
    })
}

pub fn to_metadata(model: &Qwen35, drafts: bool) -> Metadata {
    let name = if model.experts.is_some() { Qwen35::SPARSE_GGUF_NAME } else { Qwen35::GGUF_NAME };
    let interval = 1 + model.recurrent.iter().take_while(|&&recurrent| recurrent).count();
    let sizes = [
        ("block_count", model.layers() + usize::from(drafts)),
        ("context_length", model.context),
        ("embedding_length", model.width),
        ("feed_forward_length", model.ffn_width),
        ("vocab_size", model.vocabulary),
        ("ssm.conv_kernel", model.taps),
        ("ssm.state_size", model.delta.key_dim),
        ("ssm.group_count", model.delta.key_heads),
        ("ssm.time_step_rank", model.delta.value_heads),
        ("ssm.inner_size", model.delta.values()),
        ("full_attention_interval", interval),
    ];
    let mut keys = KeyWriter::new(name, &sizes);
    keys.head_shape(model.heads);
    keys.set("attention.layer_norm_rms_epsilon", model.epsilon);
    model.rope.write_keys(name, &mut keys.metadata);
    let sections = model.sections.0.into_iter().chain([0]).map(|count| count as i32);
    keys.set(SECTIONS_KEY, Value::array(ValueType::I32, sections));
    if model.recurrent != recurrent_layers(model.layers(), interval) {
        let blocks = model.recurrent.iter().copied().chain(drafts.then_some(false));
        keys.set(RECURRENT_KEY, Value::array(ValueType::Bool, blocks));
    }
    if drafts {
        keys.set("nextn_predict_layers", 1_u32);
    }
    if let Some(experts) = model.experts {
        experts.write_keys(&mut keys);
        keys.set(SHARED_WIDTH_KEY, model.ffn_width as u32);
    }
    keys.metadata
}
