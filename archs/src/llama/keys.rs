//! The hyperparameters of Llama and its variations, to and from GGUF keys.

use denforge_formats::{Container, Metadata, Result, Tensor, Value, ValueType, ensure};
use denforge_kernels::Pairing;

use super::tensors::FFN_STEMS;
use super::{Decoder, Variation};
use crate::config::layer_count;
use crate::experts::Experts;
use crate::keys::{KeyWriter, Keys};
use crate::loader::ATTENTION_STEMS;
use crate::rope::{DIVISORS_TENSOR, RopeConfig};

/// What llama.cpp cannot compute has keys of our own, which only a `.den` gets. Zero means no window.
const WINDOWS_KEY: &str = "denforge.sliding_windows";
const NORMALISED_KEY: &str = "denforge.expert_weights_norm";

fn experts(keys: Keys, is_sparse: bool) -> Result<Option<Experts>> {
    if !is_sparse {
        let key = keys.full("expert_count");
        ensure!(
            keys.size("expert_count")?.is_none(),
            "{} with experts ({key}) is not implemented",
            keys.architecture
        );
        return Ok(None);
    }
    let mut experts = Experts::from_keys(keys)?;
    experts.normalised = keys.get(NORMALISED_KEY)?.unwrap_or(true);
    Ok(Some(experts))
}

pub fn from_container<V: Variation>(container: &Container) -> Result<Decoder> {
    let keys = Keys { metadata: &container.metadata, architecture: V::GGUF_NAME };
    let (tensor, experts) = (|name: &str| container.tensors.get(name), experts(keys, V::SPARSE)?);
    let (width, context) = (keys.required_size("embedding_length")?, keys.required_size("context_length")?);
    let (heads, layers) = (keys.head_shape(width)?, layer_count(keys.required_size("block_count")?)?);
    let windows = keys.per_layer::<u32>(WINDOWS_KEY, layers)?.unwrap_or_else(|| vec![0; layers]);
    let rope =
        RopeConfig::from_keys(keys, heads.head_dim, context, tensor(DIVISORS_TENSOR).map(Tensor::to_f32))?;
    let stems = ATTENTION_STEMS.into_iter().chain(FFN_STEMS);
    Ok(Decoder {
        width,
        heads,
        biased: stems.filter(|stem| tensor(&format!("blk.0.{stem}.bias")).is_some()).collect(),
        windows: windows.into_iter().map(|window| (window > 0).then_some(window as usize)).collect(),
        head_norms: V::HEAD_NORMS,
        ffn_width: experts
            .map_or_else(|| keys.required_size("feed_forward_length"), |experts| Ok(experts.width))?,
        experts,
        vocabulary: keys.size("vocab_size")?.or(tensor("token_embd.weight").map(Tensor::rows)).unwrap_or(1),
        context,
        epsilon: container.metadata.require(&keys.full("attention.layer_norm_rms_epsilon"))?,
        rope: if V::PAIRING == Pairing::Halves { rope.in_halves(heads.head_dim)? } else { rope },
        tied: tensor("output.weight").is_none(),
    })
}

pub fn to_metadata(model: &Decoder, architecture: &'static str) -> Metadata {
    let sizes = [
        ("block_count", model.layers()),
        ("context_length", model.context),
        ("embedding_length", model.width),
        ("feed_forward_length", model.ffn_width),
        ("vocab_size", model.vocabulary),
    ];
    let mut keys = KeyWriter::new(architecture, &sizes);
    keys.head_shape(model.heads);
    keys.set("attention.layer_norm_rms_epsilon", model.epsilon);
    model.rope.write_keys(architecture, &mut keys.metadata);
    if model.windows.iter().any(Option::is_some) {
        let windows = model.windows.iter().map(|window| window.unwrap_or(0) as u32);
        keys.set(WINDOWS_KEY, Value::array(ValueType::U32, windows));
    }
    if let Some(experts) = model.experts {
        experts.write_keys(&mut keys);
        if !experts.normalised {
            keys.set(NORMALISED_KEY, false);
        }
    }
    keys.metadata
}
