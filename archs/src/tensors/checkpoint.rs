//! A checkpoint's tensors under the one spelling that its architecture's layers use.

use std::collections::BTreeMap;
use std::ops::Range;

use denforge_formats::integers::{IntegerTensors, Integers, Scheme, Width};
use denforge_formats::safetensors::Shards;
use denforge_formats::scaled::FP8_BLOCK;
use denforge_formats::split::{Split, TensorScale};
use denforge_formats::{Context, Encoding, Error, Result, Tensor, TensorInfo, bail, ensure, invalid};

use super::stacks::{Part, Picked, Stacking, unfuse};
use super::storage::read_storage;
use crate::adapter::{Adapter, Update};
use crate::config::Config;
use crate::family::Family;

const FACTOR: &str = ".weight_scale_2";
const DIVISOR: &str = ".weight_global_scale";
const INPUT_FACTOR: &str = ".input_scale";
const INPUT_DIVISOR: &str = ".input_global_scale";
const ACTIVATION_SCALES: [&str; 7] = [
    INPUT_FACTOR,
    INPUT_DIVISOR,
    ".input_zero_point",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".q_scale",
];
/// What a matrix of integers may have beside its codes and scales.
const ZERO_POINTS: &str = ".weight_zero_point";
const GROUPS: &str = ".weight_g_idx";
const SHAPE: &str = ".weight_shape";
/// Some versions of transformers saved these, and none loads them.
const BUFFERS: [&str; 5] = [
    ".rotary_emb.inv_freq",
    ".rotary_emb.original_inv_freq",
    ".rotary_emb.cos_cached",
    ".rotary_emb.sin_cached",
    ".position_ids",
];

#[derive(Clone)]
pub(super) struct Entry {
    /// The name in the file.
    pub stored: String,
    pub part: Option<Part>,
    /// What an adapter has in its place.
    pub replacement: Option<Tensor>,
}

pub struct Checkpoint {
    pub shards: Shards,
    pub adapter: Option<Box<Adapter>>,
    /// Each token's class, if the architecture asks for it.
    pub token_map: Option<Vec<u32>>,
    pub(crate) family: &'static Family,
    pub(super) stacking: Stacking,
    integers: Option<Scheme>,
    pub(super) entries: BTreeMap<String, Entry>,
    /// The tensors that are merged as they are read, which makes them F32.
    pub(super) updates: BTreeMap<String, Vec<Update>>,
}

fn usual_name(family: &Family, name: &str) -> String {
    (family.respell)(&with_prefix(plain_name(name.to_owned()), family.base_prefix))
}

impl Checkpoint {
    pub(crate) fn new(shards: Shards, family: &'static Family, config: Config) -> Result<Self> {
        let stacking = (family.stacking)(config)?;
        let mut entries = BTreeMap::new();
        for stored in shards.names() {
            ensure!(
                !stored.ends_with(".pre_quant_scale"),
                "{stored} rescales a layer's input, which no GGUF runtime does; use a checkpoint made without AWQ"
            );
            let tensor = || shards.get(stored)?.ok_or_else(|| invalid!("the tensor {stored} is missing"));
            for (name, part) in unfuse(stored, stacking, tensor)? {
                let entry = Entry { stored: stored.to_owned(), part, replacement: None };
                if let Some(other) = entries.insert(usual_name(family, &name), entry) {
                    bail!("{} and {stored} are the same tensor; remove one of them", other.stored);
                }
            }
        }
        share_scales_among_shards(&mut entries);
        let integers = read_storage(config)?;
        Ok(Self {
            shards,
            adapter: None,
            token_map: None,
            family,
            stacking,
            integers,
            entries,
            updates: BTreeMap::new(),
        })
    }

    /// The layers' name for what a file, or transformers in memory, calls so.
    pub(crate) fn usual_name(&self, name: &str) -> String {
        usual_name(self.family, name)
    }

    /// Each tensor's usual name and its name in the file.
    pub fn names(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), entry.stored.as_str()))
    }

    pub fn stored_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.entries.get(name).map_or(name, |entry| &entry.stored)
    }

    /// Why a tensor that any checkpoint may have is left out.
    pub fn drop_rule(name: &str) -> Option<&'static str> {
        let ends_with_any = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
        if ends_with_any(&ACTIVATION_SCALES) {
            Some("runtimes find the scales of activations themselves")
        } else if ends_with_any(&BUFFERS) {
            Some("it follows from the config")
        } else if name.ends_with("._extra_state") || name.split('.').any(|module| module == "v_head") {
            Some("only training uses it")
        } else {
            None
        }
    }

    /// Whether it is one of the biases of zeros that AutoGPTQ gives every layer.
    pub fn is_empty_bias(&self, name: &str) -> bool {
        let is_zero = |bias: Tensor| bias.to_f32().iter().all(|&value| value == 0.0);
        self.integers.is_some() && name.ends_with(".bias") && self.raw(name).is_ok_and(is_zero)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// A tensor exactly as it lies in the file.
    pub fn raw(&self, name: &str) -> Result<Tensor> {
        let tensor = self.whole(name)?;
        self.part(name).map_or_else(|| Ok(tensor.clone()), |part| part.of(tensor))
    }

    pub(super) fn part(&self, name: &str) -> Option<&Part> {
        self.entries.get(name)?.part.as_ref()
    }

    /// Set if its rows must be picked out of what [`Self::raw`] gives.
    pub(super) fn picked(&self, name: &str) -> Option<Picked> {
        self.part(name)?.picked
    }

    /// The stored tensor that holds it, perhaps among others.
    pub(super) fn whole(&self, name: &str) -> Result<&Tensor> {
        let missing = || self.missing(name);
        let entry = self.entries.get(name).ok_or_else(missing)?;
        match &entry.replacement {
            Some(tensor) => Ok(tensor),
            None => self.shards.get(&entry.stored)?.ok_or_else(missing),
        }
    }

    /// Shows a name that ends alike, or else the first, since the names may all be of another kind.
    fn missing(&self, name: &str) -> Error {
        let shared_end =
            |other: &str| other.bytes().rev().zip(name.bytes().rev()).take_while(|(a, b)| a == b).count();
        let nearest = self.entries.values().rev().max_by_key(|entry| shared_end(&entry.stored));
        let found = nearest.map(|entry| format!(" (the nearest name there is {})", entry.stored));
        invalid!("the tensor {name} is missing{}", found.unwrap_or_default())
    }

    /// Where a tensor of codes has its scales, and then its tensor scale if it has one.
    pub fn scale_names(&self, name: &str) -> Vec<String> {
        let Some(Ok(codes)) = self.has(name).then(|| self.raw(name)) else { return Vec::new() };
        let stem = name.strip_suffix(".weight").unwrap_or(name);
        let tensor_scale = || {
            [FACTOR, DIVISOR].map(|suffix| format!("{stem}{suffix}")).into_iter().find(|name| self.has(name))
        };
        if self.integer_scheme(name).is_some() {
            let others = [ZERO_POINTS, GROUPS, SHAPE].map(|suffix| format!("{stem}{suffix}"));
            [format!("{stem}.scale")]
                .into_iter()
                .chain(others.into_iter().filter(|name| self.has(name)))
                .collect()
        } else if Split::needs_scales(&codes) {
            [format!("{stem}.scale")].into_iter().chain(tensor_scale()).collect()
        } else {
            Vec::new()
        }
    }

    /// `None` unless it is a weight of small integers.
    fn integer_scheme(&self, name: &str) -> Option<&Scheme> {
        let holds_integers =
            || self.raw(name).is_ok_and(|codes| [Encoding::I32, Encoding::I8].contains(&codes.encoding()));
        self.integers.as_ref().filter(|_| name.ends_with(".weight") && holds_integers())
    }

    fn integers(&self, name: &str) -> Result<Option<Integers<'_>>> {
        let Some(scheme) = self.integer_scheme(name) else { return Ok(None) };
        let beside = |suffix: &str| format!("{}{suffix}", name.trim_end_matches(".weight"));
        let optional = |suffix| self.has(&beside(suffix)).then(|| self.raw(&beside(suffix))).transpose();
        let tensors = IntegerTensors {
            codes: self.raw(name)?,
            scales: self.raw(&beside(".scale"))?,
            zeros: optional(ZERO_POINTS)?,
            groups: optional(GROUPS)?,
            shape: optional(SHAPE)?,
        };
        Integers::new(tensors, scheme).map(Some).within(self.stored_name(name))
    }

    /// `None` unless it is a weight of small integers.
    pub(super) fn integer_width(&self, name: &str) -> Option<Width> {
        let integers = self.integers(name).ok()??;
        Some(Width { bits: integers.bits, group: Some(integers.group) })
    }

    /// Whether it is FP8 with one scale in floating point, as opposed to a matrix of one block.
    pub(super) fn has_one_fp8_scale(&self, name: &str) -> bool {
        let [scale] = &self.scale_names(name)[..] else { return false };
        let (Ok(codes), Ok(scale)) = (self.raw(name), self.raw(scale)) else { return false };
        let is_block = scale.shape().len() == 2 && codes.rows().max(codes.columns()) <= FP8_BLOCK;
        scale.encoding().is_float() && scale.rows() * scale.columns() == 1 && !is_block
    }

    pub(super) fn input_scale(&self, weight: &str) -> Result<Option<f32>> {
        let stem = weight.strip_suffix(".weight").unwrap_or(weight);
        let mut names = [INPUT_FACTOR, INPUT_DIVISOR].into_iter().map(|suffix| format!("{stem}{suffix}"));
        let Some(name) = names.find(|name| self.has(name)) else { return Ok(None) };
        let tensor = self.raw(&name)?;
        let values = if tensor.encoding().is_float() { tensor.to_f32() } else { Vec::new() };
        match values[..] {
            [value] if value.is_normal() && value > 0.0 => {
                Ok(Some(if name.ends_with(INPUT_DIVISOR) { value.recip() } else { value }))
            }
            _ => bail!("{} is not one positive number; get an intact copy", self.stored_name(&name)),
        }
    }

    fn read<T>(
        &self,
        name: &str,
        plain: impl FnOnce(Tensor) -> T,
        split: impl FnOnce(Split) -> Result<T>,
    ) -> Result<T> {
        let tensor = self.raw(name)?;
        let [scales, tensor_scale @ ..] = &self.scale_names(name)[..] else { return Ok(plain(tensor)) };
        let read_split = || {
            let tensor_scale = match tensor_scale {
                [name] if name.ends_with(DIVISOR) => Some(TensorScale::Divisor(self.raw(name)?)),
                [name] => Some(TensorScale::Factor(self.raw(name)?)),
                _ => None,
            };
            split(Split::new(&tensor, &self.raw(scales)?, tensor_scale)?)
        };
        read_split().within(self.stored_name(name))
    }

    /// The type and shape before any merging. No value is read.
    pub(crate) fn stored_info(&self, name: &str) -> Result<TensorInfo> {
        let stored = self.stored_name(name);
        if let Some(integers) = self.integers(name)? {
            return Ok(integers.info(stored));
        }
        let info = self.read(name, |tensor| tensor.info(stored), |split| Ok(split.info(stored)))?;
        Ok(self.picked(name).into_iter().fold(info, |info, picked| picked.info(info)))
    }

    /// The type and shape of what [`Self::load`] gives.
    pub(crate) fn info(&self, name: &str) -> Result<TensorInfo> {
        let info = self.stored_info(name)?;
        Ok(if self.is_merged(name) {
            TensorInfo { encoding: Encoding::F32, scaled: false, ..info }
        } else {
            info
        })
    }

    /// A view of a plain tensor, or a copy of one that is merged or whose scales lie apart.
    pub fn load(&self, name: &str) -> Result<Tensor> {
        self.load_rows(name, None)
    }

    /// As [`Self::load`], for some rows of a matrix, or else all.
    pub(crate) fn load_rows(&self, name: &str, rows: Option<Range<usize>>) -> Result<Tensor> {
        if self.is_merged(name) { self.merged_rows(name, rows) } else { self.stored_rows(name, rows) }
    }

    pub(super) fn stored_rows(&self, name: &str, rows: Option<Range<usize>>) -> Result<Tensor> {
        if let Some(integers) = self.integers(name)? {
            return integers.join(rows).within(self.stored_name(name));
        }
        if let Some(picked) = self.picked(name) {
            let whole = self.read(name, |tensor| tensor, |split| split.join(None))?;
            return picked.rows_of(&whole, rows).inspect(|_| whole.release());
        }
        let view = |tensor: Tensor| rows.clone().map(|rows| tensor.slice(rows)).unwrap_or(tensor);
        self.read(name, view, |split| split.join(rows.clone()))
    }
}

/// The shards of a table in FP8 have one scale for all, under the table's name.
fn share_scales_among_shards(entries: &mut BTreeMap<String, Entry>) {
    let shards = entries.keys().filter_map(|name| name.strip_suffix(".weight")?.rsplit_once(".shard_"));
    let names =
        shards.map(|(table, shard)| [format!("{table}.scale"), format!("{table}.shard_{shard}.scale")]);
    let names: Vec<_> = names.filter(|[shared, _]| entries.contains_key(shared)).collect();
    for [shared, own] in &names {
        entries.insert(own.clone(), entries[shared].clone());
    }
    for [shared, _] in &names {
        entries.remove(shared);
    }
}

/// As transformers does when it loads, adds the prefix where it lacks and drops it where it is doubled.
pub(super) fn with_prefix(name: String, prefix: &str) -> String {
    // Gemma 3's releases nest a whole language model, with its head, beside the towers.
    match name.strip_prefix("language_model.").and_then(|rest| rest.split_once('.')) {
        Some(("model", rest)) => return format!("model.language_model.{rest}"),
        Some(("lm_head", rest)) => return format!("lm_head.{rest}"),
        _ => {}
    }
    let is_outside = |name: &str| ["lm_head.", "mtp."].iter().any(|start| name.starts_with(start));
    match name.strip_prefix(prefix) {
        Some(rest) if rest.starts_with(prefix) || rest.starts_with("lm_head.") => rest.to_owned(),
        None if !is_outside(&name) && !name.starts_with("model.") => format!("{prefix}{name}"),
        _ => name,
    }
}

/// One spelling for the codes and the scales of every quantizer.
pub(super) fn plain_name(name: String) -> String {
    let spellings = [
        (".weight_packed", ".weight"),
        (".weight_scale", ".scale"),
        (".weight_scale_inv", ".scale"),
        (".qweight", ".weight"),
        (".scales", ".scale"),
        (".qzeros", ZERO_POINTS),
        (".g_idx", GROUPS),
    ];
    spellings.iter().find_map(|(from, to)| Some(name.strip_suffix(from)?.to_owned() + to)).unwrap_or(name)
}
