//! Typed access to config.json, with errors that name the key.

use denforge_formats::{Context, Error, Result, ensure, invalid};
use serde_json::Value;

/// Far above any real size, and small enough that products of sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 26;
pub const MAX_EXPERTS: usize = 4096;

/// The values of `layer_types`, and whether each has a window.
pub const SLIDING_KINDS: [(&str, bool); 2] = [("sliding_attention", true), ("full_attention", false)];
/// The two names of one activation.
pub const SILU: [&str; 2] = ["silu", "swish"];

/// A JSON object in which `null` means absent.
#[derive(Clone, Copy)]
pub struct Config<'a>(&'a Value);

impl<'a> Config<'a> {
    pub const EMPTY: Self = Self(&Value::Null);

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

    /// The value under the first spelling that is there. `ssm_cfg.d_state` is a key inside a section.
    pub fn first<T>(
        self,
        spellings: &[&str],
        read: impl Fn(Self, &str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let read_one = |spelling: &&str| match spelling.split_once('.') {
            Some((section, key)) => read(self.section_or_empty(section)?, key).within(section),
            None => read(self, spelling),
        };
        spellings.iter().map(read_one).find_map(Result::transpose).transpose()
    }

    pub fn size(self, key: &str) -> Result<Option<usize>> {
        self.read(key, "a positive whole number", |value| {
            whole_number(value).filter(|size| (1..=MAX_SIZE).contains(size))
        })
    }

    /// As [`Self::size`], but zero is allowed.
    pub fn count(self, key: &str) -> Result<Option<usize>> {
        if self.0[key].as_f64() == Some(0.0) { Ok(Some(0)) } else { self.size(key) }
    }

    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number that is not negative", |value| {
            value.as_f64().filter(|number| (0.0..=MAX_SIZE as f64).contains(number))
        })
    }

    pub fn signed(self, key: &str) -> Result<Option<f32>> {
        self.read(key, "a number", |value| value.as_f64().map(|number| number as f32))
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

    /// A flag that is off by default.
    pub fn is_set(self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "text", Value::as_str)
    }

    pub fn list(self, key: &str) -> Result<Option<&'a [Value]>> {
        self.read(key, "a list", |value| value.as_array().map(Vec::as_slice))
    }

    /// A list of whole numbers, which is empty if it is absent.
    pub fn numbers(self, key: &str) -> Result<Vec<usize>> {
        let numbers = |value: &Value| value.as_array()?.iter().map(whole_number).collect();
        Ok(self.read(key, "a list of whole numbers", numbers)?.unwrap_or_default())
    }

    pub fn section(self, key: &str) -> Result<Option<Self>> {
        self.read(key, "an object", |value| value.is_object().then_some(Self(value)))
    }

    pub fn section_or_empty(self, key: &str) -> Result<Self> {
        Ok(self.section(key)?.unwrap_or(Self::EMPTY))
    }

    /// What the named option stands for.
    pub fn choice<T: Copy>(self, key: &str, options: &[(&str, T)]) -> Result<Option<T>> {
        self.read(key, &one_of(options), |value| pick(value, options))
    }

    pub fn per_layer<T: Copy>(
        self,
        key: &str,
        layers: usize,
        options: &[(&str, T)],
    ) -> Result<Option<Vec<T>>> {
        self.check_length(key, layers)?;
        let expected = format!("a list of {} for each of the {layers} layers", one_of(options));
        self.read(key, &expected, |value| value.as_array()?.iter().map(|item| pick(item, options)).collect())
    }

    /// Refuses a list of another length. If layers were removed, nothing says whose entries are to go.
    pub fn check_length(self, key: &str, layers: usize) -> Result<()> {
        match self.0[key].as_array() {
            Some(list) if list.len() != layers => Err(wrong_length(key, list.len(), layers)),
            _ => Ok(()),
        }
    }

    /// How many layers are of the kind `early`. GGUF has only such a count, so `late` ones must follow them.
    pub fn leading_layers(self, key: &str, layers: usize, early: &str, late: &str) -> Result<Option<usize>> {
        let Some(is_early) = self.per_layer(key, layers, &[(early, true), (late, false)])? else {
            return Ok(None);
        };
        let leading = is_early.iter().take_while(|&&is_early| is_early).count();
        ensure!(
            !is_early[leading..].contains(&true),
            "{key} has a {early} layer after a {late} one, which GGUF's keys cannot express and llama.cpp \
             would not compute; use a model whose {early} layers come first"
        );
        Ok(Some(leading))
    }

    /// Whether the key is there at all, even as `null`.
    pub fn mentions(self, key: &str) -> bool {
        self.0.get(key).is_some()
    }

    pub fn keys(self) -> impl Iterator<Item = &'a str> {
        self.0.as_object().into_iter().flat_map(|object| object.keys()).map(String::as_str)
    }

    /// Refuses an option that is set at all.
    pub fn refuse(self, key: &str) -> Result<()> {
        let value = &self.0[key];
        ensure!(value.is_null(), "{key} = {value} is not implemented; use a model without it");
        Ok(())
    }

    /// Refuses an option that is set to anything but the values that the code implements.
    pub fn only(self, key: &str, implemented: impl IntoIterator<Item: Into<Value>>) -> Result<()> {
        let is_implemented = implemented.into_iter().any(|known| same(&known.into(), &self.0[key]));
        if is_implemented { Ok(()) } else { self.refuse(key) }
    }

    /// Refuses every key but these.
    pub fn only_keys(self, known: &[&str]) -> Result<()> {
        self.keys().filter(|key| !known.contains(key)).try_for_each(|key| self.refuse(key))
    }

    pub fn architecture_name(self) -> Result<Option<&'a str>> {
        // Training with FSDP renames the class, and transformers goes by `model_type` all the same.
        let class = self.0["architectures"][0].as_str().map(|class| class.trim_start_matches("FSDP"));
        // A model that was saved without its head has a class such as `LlamaModel`.
        let with_head = class.filter(|class| !class.ends_with("Model"));
        Ok(with_head.or(self.text("model_type")?).or(class))
    }
}

/// As JSON's equality, but `4.0` is `4`.
pub fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        _ => a == b,
    }
}

fn one_of<T>(options: &[(&str, T)]) -> String {
    options.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" or ")
}

fn pick<T: Copy>(value: &Value, options: &[(&str, T)]) -> Option<T> {
    options.iter().find(|(name, _)| value == name).map(|&(_, option)| option)
}

pub fn whole_number(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

pub fn wrong_length(key: &str, entries: usize, layers: usize) -> Error {
    invalid!(
        "{key} has {entries} entries for {layers} layers; give it one for each layer that the weights have"
    )
}

pub fn missing(key: &str) -> Error {
    invalid!("{key} is missing; add it")
}

pub fn is_positive(number: &f32) -> bool {
    number.is_finite() && *number > 0.0
}
