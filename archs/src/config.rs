//! Typed access to config.json and to a file's hyperparameters, with errors that name the key.

use denforge_formats::{Metadata, Result, bail, ensure, invalid};
use serde_json::Value;

/// Far above any real size, and small enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 26;

/// A JSON object in which `null` means absent.
#[derive(Clone, Copy)]
pub struct Config<'a>(&'a Value);

impl<'a> Config<'a> {
    pub fn new(json: &'a Value) -> Self {
        Self(json)
    }

    fn read<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        match &self.0[key] {
            Value::Null => Ok(None),
            value => convert(value)
                .map(Some)
                .ok_or_else(|| invalid!("{key} is {value}, but must be {expected}; correct it")),
        }
    }

    pub fn size(self, key: &str) -> Result<Option<usize>> {
        let size =
            |value: &Value| value.as_f64().filter(|size| size.fract() == 0.0).map(|size| size as usize);
        self.read(key, "a positive whole number", |value| {
            size(value).filter(|size| (1..=MAX_SIZE).contains(size))
        })
    }

    pub fn required_size(self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| missing(key))
    }

    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        self.read(key, "a positive number", |value| {
            value.as_f64().map(|number| number as f32).filter(is_positive)
        })
    }

    pub fn required_positive(self, key: &str) -> Result<f32> {
        self.positive(key)?.ok_or_else(|| missing(key))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "text", Value::as_str)
    }

    pub fn section(self, key: &str) -> Result<Option<Self>> {
        self.read(key, "an object", |value| value.is_object().then_some(Self(value)))
    }

    /// Refuses an option that is set to anything but the values that the code implements.
    pub fn only(self, key: &str, implemented: &[Value]) -> Result<()> {
        let value = &self.0[key];
        let same = |known: &Value| {
            known == value || known.as_f64().is_some_and(|known| Some(known) == value.as_f64())
        };
        ensure!(
            value.is_null() || implemented.iter().any(same),
            "{key} = {value} is not implemented; use a model without it"
        );
        Ok(())
    }

    /// Refuses every key but these.
    pub fn only_keys(self, known: &[&str]) -> Result<()> {
        let mut keys = self.0.as_object().into_iter().flat_map(|object| object.keys());
        keys.try_for_each(|key| if known.contains(&key.as_str()) { Ok(()) } else { self.only(key, &[]) })
    }

    pub fn architecture_name(self) -> Result<&'a str> {
        match (self.0["architectures"][0].as_str(), self.text("model_type")?) {
            (Some(name), _) | (None, Some(name)) => Ok(name),
            (None, None) => bail!("it names no architecture; add `architectures` or `model_type`"),
        }
    }
}

fn missing(key: &str) -> denforge_formats::Error {
    invalid!("{key} is missing; add it")
}

fn is_positive(number: &f32) -> bool {
    number.is_finite() && *number > 0.0
}

/// The metadata keys under one architecture's name.
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn full(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// Zero means absent, here and in [`Self::positive`], as in llama.cpp.
    pub fn size(self, key: &str) -> Result<Option<usize>> {
        let size = self.metadata.get::<u32>(&self.full(key))?.unwrap_or(0) as usize;
        ensure!(size <= MAX_SIZE, "{} is {size}, which is impossibly large", self.full(key));
        Ok((size > 0).then_some(size))
    }

    pub fn required_size(self, key: &str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| invalid!("{} is missing or zero", self.full(key)))
    }

    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        let number = self.metadata.get::<f32>(&self.full(key))?.filter(|&number| number != 0.0);
        ensure!(number.as_ref().is_none_or(is_positive), "{} is not a positive number", self.full(key));
        Ok(number)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.metadata.get(&self.full(key))
    }
}
