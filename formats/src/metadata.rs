//! Typed key-value pairs, as GGUF defines them. `.den` carries the same.

use std::fmt;

use indexmap::IndexMap;

use crate::{Result, invalid};

/// In the order of GGUF's type numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A number of any of the eight integer types.
    Integer(ValueType, i128),
    F32(f32),
    F64(f64),
    Bool(bool),
    String(String),
    Array(ValueType, Vec<Value>),
}

impl Value {
    pub fn value_type(&self) -> ValueType {
        match self {
            Self::Integer(kind, _) => *kind,
            Self::F32(_) => ValueType::F32,
            Self::F64(_) => ValueType::F64,
            Self::Bool(_) => ValueType::Bool,
            Self::String(_) => ValueType::String,
            Self::Array(..) => ValueType::Array,
        }
    }

    pub fn array<T: Into<Value>>(kind: ValueType, items: impl IntoIterator<Item = T>) -> Self {
        Self::Array(kind, items.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(_, value) => value.fmt(f),
            Self::F32(value) => value.fmt(f),
            Self::F64(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
            Self::String(value) => match value.char_indices().nth(72) {
                Some((cut, _)) => write!(f, "{:?}... ({} bytes)", &value[..cut], value.len()),
                None => write!(f, "{value:?}"),
            },
            Self::Array(kind, items) if items.len() > 8 => write!(f, "[{} of {kind:?}]", items.len()),
            Self::Array(_, items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $convert:expr;)*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                $convert(value)
            }
        }
    )*};
}

value_from! {
    u32 => |value| Value::Integer(ValueType::U32, i128::from(value));
    i32 => |value| Value::Integer(ValueType::I32, i128::from(value));
    u64 => |value| Value::Integer(ValueType::U64, i128::from(value));
    f32 => Value::F32;
    bool => Value::Bool;
    String => Value::String;
    &str => |value| Value::String(String::from(value));
}

/// A Rust type that a metadata value can be read as.
pub trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($target:ty, $expected:literal { $($pattern:pat => $result:expr),* })*) => {$(
        impl<'a> FromValue<'a> for $target {
            const EXPECTED: &'static str = $expected;
            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $result,)*
                    _ => None,
                }
            }
        }
    )*};
}

from_value! {
    u32, "a count" { Value::Integer(_, value) => u32::try_from(*value).ok() }
    u64, "a count" { Value::Integer(_, value) => u64::try_from(*value).ok() }
    i64, "a whole number" { Value::Integer(_, value) => i64::try_from(*value).ok() }
    f32, "a number" { Value::F32(value) => Some(*value), Value::F64(value) => Some(*value as f32) }
    bool, "true or false" { Value::Bool(value) => Some(*value) }
    &'a str, "text" { Value::String(value) => Some(value.as_str()) }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const EXPECTED: &'static str = "a list of the usual type";
    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Array(_, items) = value else { return None };
        items.iter().map(T::from_value).collect()
    }
}

/// Keys keep their order, so that copying a file changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata(IndexMap<String, Value>);

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    pub fn remove_prefixed(&mut self, prefix: &str) {
        self.0.retain(|key, _| !key.starts_with(prefix));
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// `None` for an absent key; a value of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let read = |value| {
            T::from_value(value).ok_or_else(|| invalid!("{key} is {value}, but must be {}", T::EXPECTED))
        };
        self.value(key).map(read).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| invalid!("the metadata lacks {key}"))
    }
}
