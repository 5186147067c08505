//! A checkpoint's tensors under the one spelling that its architecture's table uses.

use std::collections::BTreeMap;

use denforge_formats::safetensors::Shards;
use denforge_formats::split::{Split, TensorScale};
use denforge_formats::{Context, Result, Tensor, TensorInfo, bail, ensure, invalid};

use serde_json::json;

use crate::config::{Config, MAX_EXPERTS};

const FACTOR: &str = ".weight_scale_2";
const DIVISOR: &str = ".weight_global_scale";
const ACTIVATION_SCALES: [&str; 5] =
    [".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".q_scale"];

struct Entry {
    /// The name in the file.
    stored: String,
    /// Which matrix and rows, for a part of a fused stack of experts.
    part: Option<(usize, std::ops::Range<usize>)>,
}

pub struct Checkpoint {
    pub shards: Shards,
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    pub(crate) fn new(shards: Shards, respell: fn(&str) -> String) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for stored in shards.names() {
            ensure!(
                !stored.ends_with(".pre_quant_scale"),
                "{stored} rescales a layer's input, which no GGUF runtime does; use a checkpoint made without AWQ"
            );
            for (name, part) in unfuse(stored, &shards)? {
                if let Some(other) =
                    entries.insert(respell(&plain_name(name)), Entry { stored: stored.to_owned(), part })
                {
                    bail!("{} and {stored} are the same tensor; remove one of them", other.stored);
                }
            }
        }
        Ok(Self { shards, entries })
    }

    /// Each tensor's usual name and its name in the file.
    pub fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), entry.stored.as_str()))
    }

    pub fn stored_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.entries.get(name).map_or(name, |entry| &entry.stored)
    }

    /// Why a tensor that any quantized checkpoint may have is left out.
    pub fn drop_rule(name: &str) -> Option<&'static str> {
        ACTIVATION_SCALES
            .iter()
            .any(|suffix| name.ends_with(suffix))
            .then_some("runtimes find the scales of activations themselves")
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// A tensor exactly as it lies in the file.
    pub fn raw(&self, name: &str) -> Result<Tensor> {
        let missing = || invalid!("the tensor {name} is missing");
        let entry = self.entries.get(name).ok_or_else(missing)?;
        let tensor = self.shards.get(&entry.stored)?.ok_or_else(missing)?;
        Ok(entry
            .part
            .clone()
            .map_or_else(|| tensor.clone(), |(index, rows)| tensor.matrix(index).slice(rows)))
    }

    /// Where a tensor of codes has its scales, and then its tensor scale if it has one.
    pub(crate) fn scale_names(&self, name: &str) -> Vec<String> {
        let (Ok(codes), stem) = (self.raw(name), name.strip_suffix(".weight").unwrap_or(name)) else {
            return Vec::new();
        };
        let tensor_scale = || {
            [FACTOR, DIVISOR].map(|suffix| format!("{stem}{suffix}")).into_iter().find(|name| self.has(name))
        };
        if Split::needs_scales(&codes) {
            [format!("{stem}.scale")].into_iter().chain(tensor_scale()).collect()
        } else {
            Vec::new()
        }
    }

    fn read<T>(
        &self,
        name: &str,
        plain: impl FnOnce(Tensor) -> T,
        split: impl FnOnce(Split) -> Result<T>,
    ) -> Result<T> {
        let tensor = self.raw(name)?;
        match &self.scale_names(name)[..] {
            [] => Ok(plain(tensor)),
            [scales, tensor_scale @ ..] => self
                .raw(scales)
                .and_then(|scales| {
                    let tensor_scale = match tensor_scale {
                        [name] if name.ends_with(DIVISOR) => Some(TensorScale::Divisor(self.raw(name)?)),
                        [name] => Some(TensorScale::Factor(self.raw(name)?)),
                        _ => None,
                    };
                    split(Split::new(&tensor, &scales, tensor_scale)?)
                })
                .within(self.stored_name(name)),
        }
    }

    /// The type and shape of what [`Self::load`] gives. No value is read.
    pub(crate) fn info(&self, name: &str) -> Result<TensorInfo> {
        let stored = self.stored_name(name);
        self.read(name, |tensor| tensor.info(stored), |split| Ok(split.info(stored)))
    }

    /// A view of a plain tensor, or a copy of one whose scales lie apart.
    pub(crate) fn load(&self, name: &str) -> Result<Tensor> {
        self.read(name, |tensor| tensor, |split| split.join(None))
    }

    /// As [`Self::load`], for some rows of a matrix.
    pub(crate) fn load_rows(&self, name: &str, rows: std::ops::Range<usize>) -> Result<Tensor> {
        self.read(name, |tensor| tensor.slice(rows.clone()), |split| split.join(Some(rows.clone())))
    }

    /// Whether a head that the config ties is really the embedding. As in transformers, a stored head
    /// that differs outranks the config.
    pub(crate) fn repeats(&self, head: &str, embedding: &str) -> bool {
        match (self.raw(head), self.raw(embedding)) {
            (Ok(head), Ok(embedding)) => {
                let is_equal = |((_, left), (_, right)): ((_, Tensor), (_, Tensor))| {
                    let is_equal = left.data() == right.data();
                    [left, right].iter().for_each(Tensor::release);
                    is_equal
                };
                std::ptr::eq(head.data(), embedding.data())
                    || (head.shape() == embedding.shape() && head.runs().zip(embedding.runs()).all(is_equal))
            }
            _ => !self.has(head),
        }
    }
}

/// One spelling for the codes and the scales of every quantizer.
fn plain_name(name: String) -> String {
    let spellings =
        [(".weight_packed", ".weight"), (".weight_scale", ".scale"), (".weight_scale_inv", ".scale")];
    spellings.iter().find_map(|(from, to)| Some(name.strip_suffix(from)?.to_owned() + to)).unwrap_or(name)
}

/// Refuses a quantization whose tensors would be read but mean something else.
pub(crate) fn check_storage(config: Config) -> Result<()> {
    let storage = config.section("quantization_config")?.unwrap_or(Config::EMPTY);
    let check = || {
        storage
            .only("quant_method", &["fp8", "fbgemm_fp8", "modelopt", "compressed-tensors"].map(Into::into))?;
        storage.only("weight_block_size", &[json!([128, 128])])?;
        storage.only("transform_config", &[json!({})])?;
        storage.section("sparsity_config")?.unwrap_or(Config::EMPTY).only("format", &["dense".into()])
    };
    check().within("quantization_config")
}

type Part = (String, Option<(usize, std::ops::Range<usize>)>);

/// transformers can save a layer's experts as two stacks, with gate and up in one.
fn unfuse(name: &str, shards: &Shards) -> Result<Vec<Part>> {
    let (stem, projections): (_, &[&str]) = match name.trim_end_matches(".weight").rsplit_once(".experts.") {
        Some((stem, "gate_up_proj")) => (stem, &["gate", "up"]),
        Some((stem, "down_proj")) => (stem, &["down"]),
        _ => return Ok(vec![(name.to_owned(), None)]),
    };
    let shape = shards.get(name)?.map(Tensor::shape).unwrap_or_default();
    let &[experts, rows, _] = shape else { bail!("{name} has the shape {shape:?}, not that of a stack") };
    ensure!(
        experts <= MAX_EXPERTS && rows.is_multiple_of(projections.len()),
        "{name} has the impossible shape {shape:?}"
    );
    let rows = rows / projections.len();
    let parts = |expert| {
        projections.iter().enumerate().map(move |(index, projection)| {
            let name = format!("{stem}.experts.{expert}.{projection}_proj.weight");
            (name, Some((expert, index * rows..(index + 1) * rows)))
        })
    };
    Ok((0..experts).flat_map(parts).collect())
}
