//! The value of a `--set KEY=VALUE`.

use denforge_formats::{Result, Value, ValueType, invalid};

const NAMED_TYPES: [(&str, ValueType); 6] = [
    ("str:", ValueType::String),
    ("bool:", ValueType::Bool),
    ("u32:", ValueType::U32),
    ("i32:", ValueType::I32),
    ("u64:", ValueType::U64),
    ("f32:", ValueType::F32),
];

fn scalar(kind: ValueType, text: &str) -> Option<Value> {
    use ValueType::*;
    let within = |least: i128, most: i128| {
        text.parse()
            .ok()
            .filter(|number| (least..=most).contains(number))
            .map(|number| Value::Integer(kind, number))
    };
    match kind {
        String => Some(text.into()),
        Bool => text.to_lowercase().parse().ok().map(Value::Bool),
        F32 => text.parse().ok().filter(|number: &f32| number.is_finite()).map(Value::F32),
        F64 => text.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::F64),
        U8 => within(0, u8::MAX.into()),
        U16 => within(0, u16::MAX.into()),
        U32 => within(0, u32::MAX.into()),
        U64 => within(0, u64::MAX.into()),
        I8 => within(i8::MIN.into(), i8::MAX.into()),
        I16 => within(i16::MIN.into(), i16::MAX.into()),
        I32 => within(i32::MIN.into(), i32::MAX.into()),
        I64 => within(i64::MIN.into(), i64::MAX.into()),
        Array => None,
    }
}

fn list(kind: ValueType, text: &str) -> Option<Value> {
    let item = |item: &serde_json::Value| {
        scalar(kind, &item.as_str().map_or_else(|| item.to_string(), str::to_owned))
    };
    let items = serde_json::from_str::<Vec<_>>(text).ok()?;
    Some(Value::Array(kind, items.iter().map(item).collect::<Option<_>>()?))
}

/// The type is the one named before a colon, or else the old value's. A new key is text, unless it is an id,
/// a truth or a list of texts.
pub fn parse(key: &str, text: &str, old: Option<&Value>) -> Result<Value> {
    let named = NAMED_TYPES.iter().find_map(|&(prefix, kind)| Some((kind, text.strip_prefix(prefix)?)));
    let (kind, text) = match (named, old) {
        (Some(named), _) => named,
        (_, Some(Value::Array(kind, _))) => {
            return list(*kind, text)
                .ok_or_else(|| invalid!("{text} is not a list of {kind:?}; write it as JSON"));
        }
        (_, Some(old)) => (old.value_type(), text),
        _ if key.ends_with("_token_id") => (ValueType::U32, text),
        _ if ["true", "false"].contains(&text) => (ValueType::Bool, text),
        _ if serde_json::from_str::<Vec<String>>(text).is_ok() => {
            return parse(key, text, Some(&Value::Array(ValueType::String, Vec::new())));
        }
        _ => (ValueType::String, text),
    };
    scalar(kind, text).ok_or_else(|| invalid!("{text} is not a value of the type {kind:?}; correct it"))
}
