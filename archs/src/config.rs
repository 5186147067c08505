//! Typed access to config.json, with errors that name the key.

use denforge_formats::{Result, ensure, invalid};
use denforge_kernels::HeadShape;
use serde_json::Value;

/// Far above any real size, and small enough that products of sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 26;
pub const MAX_HEAD_DIM: usize = 4096;
pub const MAX_EXPERTS: usize = 4096;
const MAX_LAYERS: usize = 4096;

/// The values of `layer_types`, and whether each has a window.
pub const SLIDING_KINDS: [(&str, bool); 2] = [("sliding_attention", true), ("full_attention", false)];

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

    /// As [`Self::size`], but zero is allowed.
    pub fn count(self, key: &str) -> Result<Option<usize>> {
        if self.0[key].as_f64() == Some(0.0) { Ok(Some(0)) } else { self.size(key) }
    }

    /// The size under the first of its spellings that is there.
    pub fn first_size(self, keys: &[&str]) -> Result<Option<usize>> {
        keys.iter().find_map(|key| self.size(key).transpose()).transpose()
    }

    pub fn required_first_size(self, keys: &[&str]) -> Result<usize> {
        self.first_size(keys)?.ok_or_else(|| missing(keys[0]))
    }

    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number that is not negative", |value| {
            value.as_f64().filter(|number| (0.0..=MAX_SIZE as f64).contains(number))
        })
    }

    /// Whether the key is there at all, even as `null`.
    pub fn mentions(self, key: &str) -> bool {
        self.0.get(key).is_some()
    }

    pub fn keys(self) -> impl Iterator<Item = &'a str> {
        self.0.as_object().into_iter().flat_map(|object| object.keys()).map(String::as_str)
    }

    pub fn list(self, key: &str) -> Result<Option<&'a [Value]>> {
        self.read(key, "a list", |value| value.as_array().map(Vec::as_slice))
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
        let expected = format!("a list of {} for each of the {layers} layers", one_of(options));
        self.read(key, &expected, |value| {
            value.as_array()?.get(..layers)?.iter().map(|item| pick(item, options)).collect()
        })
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
        ensure!(
            value.is_null() || implemented.iter().any(|known| same(known, value)),
            "{key} = {value} is not implemented; use a model without it"
        );
        Ok(())
    }

    /// Refuses every key but these.
    pub fn only_keys(self, known: &[&str]) -> Result<()> {
        self.keys().try_for_each(|key| if known.contains(&key) { Ok(()) } else { self.only(key, &[]) })
    }

    pub fn architecture_name(self) -> Result<Option<&'a str>> {
        Ok(self.0["architectures"][0].as_str().or(self.text("model_type")?))
    }
}

/// As JSON's equality, but `4.0` is `4`.
fn same(a: &Value, b: &Value) -> bool {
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

fn missing(key: &str) -> denforge_formats::Error {
    invalid!("{key} is missing; add it")
}

pub fn is_positive(number: &f32) -> bool {
    number.is_finite() && *number > 0.0
}

pub fn layer_count(layers: usize) -> Result<usize> {
    ensure!(layers <= MAX_LAYERS, "{layers} layers are over the limit of {MAX_LAYERS}");
    Ok(layers)
}

pub fn check_experts(experts: usize, used: usize) -> Result<()> {
    ensure!(experts <= MAX_EXPERTS, "{experts} experts are over the limit of {MAX_EXPERTS}");
    ensure!(used <= experts, "each token uses {used} experts, but there are only {experts}");
    Ok(())
}

pub fn head_shape(
    width: usize,
    heads: usize,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
) -> Result<HeadShape> {
    let (kv_heads, head_dim) = (kv_heads.unwrap_or(heads), head_dim.unwrap_or(width / heads));
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} attention heads cannot share {kv_heads} key-value heads evenly"
    );
    ensure!(
        (2..=MAX_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(2),
        "the head size is {head_dim}, but must be even and at most {MAX_HEAD_DIM}"
    );
    Ok(HeadShape { heads, kv_heads, head_dim })
}
