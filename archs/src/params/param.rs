//! One hyperparameter: its GGUF key, its spellings in config.json and its defaults.

use denforge_formats::{Result, Value};

use super::keys::Keys;
use crate::config::Config;

#[derive(Clone, Copy)]
pub struct Param<T> {
    pub key: &'static str,
    pub(super) spellings: &'static [&'static str],
    pub(super) config_default: Option<T>,
    pub(super) file_default: Option<T>,
    /// Whether the key is left out when it has the file's default.
    pub(super) is_optional: bool,
    pub(super) from_config: fn(Config, &str) -> Result<Option<T>>,
    pub(super) from_keys: fn(Keys, &str) -> Result<Option<T>>,
    pub(super) to_value: fn(T) -> Value,
}

impl<T: Copy> Param<T> {
    pub const fn new(
        key: &'static str,
        from_keys: fn(Keys, &str) -> Result<Option<T>>,
        to_value: fn(T) -> Value,
    ) -> Self {
        Self {
            key,
            spellings: &[],
            config_default: None,
            file_default: None,
            is_optional: false,
            from_config: |_, _| Ok(None),
            from_keys,
            to_value,
        }
    }

    /// Its names in config.json. The first that is there counts.
    pub const fn config(self, spellings: &'static [&'static str]) -> Self {
        Self { spellings, ..self }
    }

    /// How to read one of those, for an option that is not a plain number or flag.
    pub const fn parsed_by(self, from_config: fn(Config, &str) -> Result<Option<T>>) -> Self {
        Self { from_config, ..self }
    }

    /// How to read the key, where llama.cpp treats it in a way of its own.
    pub const fn read_from_file_by(self, from_keys: fn(Keys, &str) -> Result<Option<T>>) -> Self {
        Self { from_keys, ..self }
    }

    /// What transformers takes if the config lacks it.
    pub const fn default(self, value: T) -> Self {
        Self { config_default: Some(value), ..self }
    }

    /// What llama.cpp takes if the file lacks it.
    pub const fn file_default(self, value: T) -> Self {
        Self { file_default: Some(value), ..self }
    }

    /// The default wherever none was given yet.
    pub const fn or(mut self, value: T) -> Self {
        if self.config_default.is_none() {
            self.config_default = Some(value);
        }
        if self.file_default.is_none() {
            self.file_default = Some(value);
        }
        self
    }

    /// As [`Self::or`], and the key is written only for another value.
    pub const fn usually(self, value: T) -> Self {
        Self { is_optional: true, ..self.or(value) }
    }
}

/// A positive whole number.
pub const fn size(key: &'static str) -> Param<usize> {
    Param::new(key, |keys, key| keys.size(key), |size| (size as u32).into())
        .parsed_by(|config, key| config.size(key))
}

/// A whole number that may be zero, as it is in a file that lacks the key.
pub const fn count(key: &'static str) -> Param<usize> {
    size(key).parsed_by(|config, key| config.count(key)).file_default(0)
}

pub const fn positive(key: &'static str) -> Param<f32> {
    Param::new(key, |keys, key| keys.positive(key), Value::F32).parsed_by(|config, key| config.positive(key))
}

pub const fn flag(key: &'static str) -> Param<bool> {
    Param::new(key, |keys, key| keys.get(key), Value::Bool).parsed_by(|config, key| config.flag(key))
}
