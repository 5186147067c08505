//! A file's hyperparameters: the metadata keys under its architecture's name.

use denforge_formats::{FromValue, Metadata, Result, Value, ensure, invalid};

use denforge_kernels::{Gating, HeadShape};

use crate::config::{MAX_SIZE, head_shape, is_positive};

const GATING_KEY: &str = "expert_gating_func";
const GATINGS: [(usize, Gating); 3] = [(1, Gating::Softmax), (2, Gating::Sigmoid), (4, Gating::SqrtSoftplus)];

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn full(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get<T: FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    /// Zero means absent, here and in [`Self::positive`], as in llama.cpp.
    pub fn size(self, key: &str) -> Result<Option<usize>> {
        let size = self.get::<u32>(key)?.unwrap_or(0) as usize;
        ensure!(size <= MAX_SIZE, "{} is {size}, which is impossibly large", self.full(key));
        Ok((size > 0).then_some(size))
    }

    pub fn required_size(self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        let number = self.get::<f32>(key)?.filter(|&number| number != 0.0);
        ensure!(number.as_ref().is_none_or(is_positive), "{} is not a positive number", self.full(key));
        Ok(number)
    }

    pub fn required_positive(self, key: &str) -> Result<f32> {
        self.positive(key)?.ok_or_else(|| self.missing(key))
    }

    /// Refuses a number that is set to anything but the one that the code implements.
    pub fn only(self, key: &str, implemented: f32) -> Result<()> {
        let number = self.positive(key)?.unwrap_or(implemented);
        ensure!(number == implemented, "{} = {number} is not implemented", self.full(key));
        Ok(())
    }

    /// A list with at least one item for each layer, or one value for all.
    pub fn per_layer<T: FromValue<'a> + Clone>(self, key: &str, layers: usize) -> Result<Option<Vec<T>>> {
        let Some(Value::Array(_, items)) = self.metadata.value(&self.full(key)) else {
            return Ok(self.get::<T>(key)?.map(|value| vec![value; layers]));
        };
        ensure!(items.len() >= layers, "{} has {} items for {layers} layers", self.full(key), items.len());
        Ok(self.get::<Vec<T>>(key)?.map(|items| items[..layers].to_vec()))
    }

    pub fn head_shape(self, width: usize) -> Result<HeadShape> {
        let (heads, kv_heads) =
            (self.required_size("attention.head_count")?, self.size("attention.head_count_kv")?);
        let shape = head_shape(width, heads, kv_heads, self.size("attention.key_length")?)?;
        let same = self.size("attention.value_length")?.is_none_or(|length| length == shape.head_dim);
        ensure!(same, "{} differs from the key length", self.full("attention.value_length"));
        Ok(shape)
    }

    pub fn gating(self) -> Result<Option<Gating>> {
        let known = |number| GATINGS.iter().find(|known| known.0 == number).map(|known| known.1);
        let unknown = |number| invalid!("{} = {number} is not implemented", self.full(GATING_KEY));
        self.size(GATING_KEY)?.map(|number| known(number).ok_or_else(|| unknown(number))).transpose()
    }

    pub fn missing(self, key: &str) -> denforge_formats::Error {
        invalid!("{} is missing or zero", self.full(key))
    }
}

pub struct KeyWriter {
    architecture: &'static str,
    pub metadata: Metadata,
}

impl KeyWriter {
    pub fn new(architecture: &'static str, sizes: &[(&str, usize)]) -> Self {
        let mut writer = Self { architecture, metadata: Metadata::default() };
        writer.metadata.set("general.architecture", architecture);
        sizes.iter().for_each(|&(key, size)| writer.set(key, size as u32));
        writer
    }

    pub fn head_shape(&mut self, shape: HeadShape) {
        self.set("attention.head_count", shape.heads as u32);
        self.set("attention.head_count_kv", shape.kv_heads as u32);
        self.set("attention.key_length", shape.head_dim as u32);
        self.set("attention.value_length", shape.head_dim as u32);
    }

    pub fn gating(&mut self, gating: Gating) {
        if let Some(&(number, _)) = GATINGS.iter().find(|known| known.1 == gating) {
            self.set(GATING_KEY, number as u32);
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }
}
