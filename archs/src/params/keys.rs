//! Typed access to the keys under a file's architecture name, with errors that name the key.

use std::cell::RefCell;
use std::collections::HashSet;

use denforge_formats::{Error, FromValue, Metadata, Result, Value, ensure, invalid};

use crate::config::{MAX_SIZE, is_positive};

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
    /// The keys whose values have been looked at, without the architecture's name.
    pub asked: &'a RefCell<HashSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn full(self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn value(self, key: &str) -> Option<&'a Value> {
        self.asked.borrow_mut().insert(key.to_owned());
        self.metadata.value(&self.full(key))
    }

    pub fn get<T: FromValue<'a>>(self, key: &str) -> Result<Option<T>> {
        self.asked.borrow_mut().insert(key.to_owned());
        self.metadata.get(&self.full(key))
    }

    /// Zero means absent, here and in [`Self::positive`], as in llama.cpp.
    pub fn size(self, key: &str) -> Result<Option<usize>> {
        self.checked_size(key, self.get(key)?)
    }

    /// As [`Self::size`], where a list may repeat it for each layer.
    pub fn common_size(self, key: &str) -> Result<Option<usize>> {
        match self.get::<Vec<u32>>(key) {
            Ok(Some(sizes)) if sizes.iter().all(|&size| size == sizes[0]) => {
                self.checked_size(key, sizes.first().copied())
            }
            _ => self.size(key),
        }
    }

    fn checked_size(self, key: &str, size: Option<u32>) -> Result<Option<usize>> {
        let size = size.unwrap_or(0) as usize;
        ensure!(size <= MAX_SIZE, "{} is {size}, which is impossibly large", self.full(key));
        Ok((size > 0).then_some(size))
    }

    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        let number = self.get::<f32>(key)?.filter(|&number| number != 0.0);
        ensure!(number.as_ref().is_none_or(is_positive), "{} is not a positive number", self.full(key));
        Ok(number)
    }

    /// Refuses a number that is set to anything but the one that the code implements.
    pub fn only(self, key: &str, implemented: f32) -> Result<()> {
        match self.positive(key)? {
            Some(number) if number != implemented => Err(self.not_implemented(key, number)),
            _ => Ok(()),
        }
    }

    /// A list with at least one item for each layer, or one value for all.
    pub fn per_layer<T: FromValue<'a> + Clone>(self, key: &str, layers: usize) -> Result<Option<Vec<T>>> {
        let Some(Value::Array(_, items)) = self.value(key) else {
            return Ok(self.get::<T>(key)?.map(|value| vec![value; layers]));
        };
        ensure!(items.len() >= layers, "{} has {} items for {layers} layers", self.full(key), items.len());
        Ok(self.get::<Vec<T>>(key)?.map(|items| items[..layers].to_vec()))
    }

    pub fn required_per_layer<T: FromValue<'a> + Clone>(self, key: &str, layers: usize) -> Result<Vec<T>> {
        self.per_layer(key, layers)?.ok_or_else(|| self.missing(key))
    }

    pub fn sizes(self, key: &str, layers: usize) -> Result<Vec<usize>> {
        let sizes = self.required_per_layer::<u32>(key, layers)?;
        let sizes: Vec<_> = sizes.into_iter().map(|size| size as usize).collect();
        ensure!(
            sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)),
            "{} has an impossible size",
            self.full(key)
        );
        Ok(sizes)
    }

    pub fn missing(self, key: &str) -> Error {
        invalid!("{} is missing or zero", self.full(key))
    }

    pub fn not_implemented(self, key: &str, value: impl std::fmt::Display) -> Error {
        invalid!("{} = {value} is not implemented; use a model without it", self.full(key))
    }
}
