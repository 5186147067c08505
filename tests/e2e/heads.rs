//! Variants of the small checkpoints for drafting: sure of themselves, or with a head made of one of their blocks.

use std::collections::BTreeMap;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::json;

use crate::fixture::Scratch;
use crate::models::text_config;

pub const WITH_HEADS: [&str; 4] = ["deepseek4", "cohere2moe", "qwen35", "qwen35moe"];
/// Only these tokens are likely, so that a random head often guesses right.
const LIKELY: std::ops::Range<usize> = 70..74;

struct Tensors(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Tensors {
    fn copy(&mut self, from: &str, to: &str) {
        let copies = self
            .0
            .iter()
            .filter_map(|(name, tensor)| Some((to.to_owned() + name.strip_prefix(from)?, tensor.clone())));
        let copies: Vec<_> = copies.collect();
        assert!(!copies.is_empty(), "{from}");
        self.0.extend(copies);
    }

    fn random(&mut self, name: &str, shape: &[usize]) {
        let mut random = fastrand::Rng::with_seed(self.0.len() as u64);
        let mean = if shape.len() == 1 { 0.8 } else { 0.0 };
        let values =
            (0..shape.iter().product()).flat_map(|_| (mean + 0.3 * (random.f32() - 0.5)).to_le_bytes());
        self.0.insert(name.to_owned(), (Dtype::F32, shape.to_vec(), values.collect()));
    }

    /// Returns the model's width.
    fn narrow(&mut self, head: &str) -> usize {
        let (_, shape, data) = self.0.get_mut(head).unwrap();
        for (index, bytes) in data.as_chunks_mut().0.iter_mut().enumerate() {
            let gain = if LIKELY.contains(&(index / shape[1])) { 6.0 } else { 0.05 };
            *bytes = (gain * f32::from_le_bytes(*bytes)).to_le_bytes();
        }
        shape[1]
    }
}

impl Scratch {
    fn edit_tensors(&self, edit: impl FnOnce(&mut Tensors)) {
        let bytes = self.read("tiny/model.safetensors");
        let stored = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let owned = |(name, view): (_, TensorView)| {
            (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
        };
        let mut tensors = Tensors(stored.map(owned).collect());
        edit(&mut tensors);
        let views = tensors.0.iter().map(|(name, (dtype, shape, data))| {
            (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
        });
        self.write("tiny/model.safetensors", safetensors::serialize(views, None).unwrap());
    }

    /// With logits eight times as wide, a drafter is often sure enough to go on guessing.
    pub fn confident(architecture: &str) -> Self {
        let scratch = Self::of(architecture);
        scratch.edit_json("tiny/config.json", |config| {
            text_config(config)
                .get_mut("final_logit_softcapping")
                .into_iter()
                .for_each(|cap| *cap = json!(50));
        });
        scratch.edit_tensors(|tensors| {
            // Where the head is tied, the final norm stands in for it.
            let names =
                ["lm_head", "head", "model.norm", "model.language_model.norm", "language_model.model.norm"]
                    .map(|stem| format!("{stem}.weight"));
            let name = names.iter().find(|name| tensors.0.contains_key(*name)).unwrap();
            let (dtype, _, data) = tensors.0.get_mut(name).unwrap();
            for value in data.chunks_exact_mut(dtype.bitsize() / 8) {
                // F32 and BF16 both end in the same sign and exponent.
                let top = value.last_chunk_mut().unwrap();
                *top = (u16::from_le_bytes(*top) + (3 << 7)).to_le_bytes();
            }
        });
        scratch
    }

    /// The checkpoint is in the folder `tiny`.
    pub fn with_head(architecture: &str) -> Self {
        let scratch = Self::of(architecture);
        scratch.edit_tensors(|tensors| {
            if architecture == "deepseek4" {
                let width = tensors.narrow("head.weight");
                tensors.copy("layers.0.", "mtp.0.");
                tensors.copy("layers.1.ffn.gate.", "mtp.0.ffn.gate.");
                tensors.0.remove("mtp.0.ffn.gate.tid2eid");
                for (name, shape) in [("fn", &[4, 4 * width][..]), ("base", &[4]), ("scale", &[1])] {
                    tensors.random(&format!("mtp.0.hc_head_{name}"), shape);
                }
                ["e_proj", "h_proj"]
                    .iter()
                    .for_each(|stem| tensors.random(&format!("mtp.0.{stem}.weight"), &[width; 2]));
                ["hnorm", "norm"]
                    .iter()
                    .for_each(|stem| tensors.random(&format!("mtp.0.{stem}.weight"), &[width]));
            } else if architecture.starts_with("qwen35") {
                let width = tensors.narrow("lm_head.weight");
                tensors.copy("model.language_model.layers.1.", "mtp.layers.0.");
                tensors.random("mtp.fc.weight", &[width, 2 * width]);
                for stem in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] {
                    tensors.random(&format!("mtp.{stem}.weight"), &[width]);
                }
            } else {
                tensors.random("lm_head.weight", &tensors.0["model.embed_tokens.weight"].1.clone());
                let width = tensors.narrow("lm_head.weight");
                tensors.copy("model.layers.2.", "model.layers.3.");
                tensors.random("model.layers.3.eh_proj.weight", &[width, 2 * width]);
                ["enorm", "hnorm"]
                    .iter()
                    .for_each(|stem| tensors.random(&format!("model.layers.3.{stem}.weight"), &[width]));
                scratch.edit_json("tiny/config.json", |config| config["num_nextn_predict_layers"] = json!(1));
            }
        });
        scratch
    }
}
