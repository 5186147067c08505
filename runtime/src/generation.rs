//! How a model's makers want it sampled: from generation_config.json to llama.cpp's keys, and back.

use std::path::Path;

use denforge_formats::{Metadata, Result, Value, ValueType, file, invalid};

use crate::Sampling;

pub const GENERATION_FILE: &str = "generation_config.json";
pub const SAMPLING_PREFIX: &str = "general.sampling.";
/// The tokens that are never drawn.
pub const SUPPRESSED_KEY: &str = "tokenizer.ggml.suppress_tokens";

/// Each setting's name in generation_config.json and after [`SAMPLING_PREFIX`]. Later rows win.
const SETTINGS: [(&str, &str, ValueType); 13] = [
    ("sequence", "sequence", ValueType::String),
    ("top_k", "top_k", ValueType::I32),
    ("top_p", "top_p", ValueType::F32),
    ("min_p", "min_p", ValueType::F32),
    ("xtc_probability", "xtc_probability", ValueType::F32),
    ("xtc_threshold", "xtc_threshold", ValueType::F32),
    ("temperature", "temp", ValueType::F32),
    ("penalty_last_n", "penalty_last_n", ValueType::I32),
    ("repetition_penalty", "penalty_repeat", ValueType::F32),
    ("penalty_repeat", "penalty_repeat", ValueType::F32),
    ("mirostat", "mirostat", ValueType::I32),
    ("mirostat_tau", "mirostat_tau", ValueType::F32),
    ("mirostat_eta", "mirostat_eta", ValueType::F32),
];

fn convert(json: &serde_json::Value, kind: ValueType) -> Option<Value> {
    let number = json.as_f64().filter(|number| number.abs() < f64::from(i32::MAX));
    match kind {
        ValueType::String => json.as_str().map(Value::from),
        ValueType::I32 => number.filter(|number| number.fract() == 0.0).map(|number| (number as i32).into()),
        _ => number.filter(|&number| number >= 0.0).map(|number| (number as f32).into()),
    }
}

/// The keys for a checkpoint whose embedding has `rows` rows.
pub fn read(folder: &Path, rows: usize) -> Result<Metadata> {
    let path = folder.join(GENERATION_FILE);
    let json = file::read_optional_json(&path)?;
    let wrong = |name: &str, expected: &str| {
        invalid!("{}: {name} is {}, but must be {expected}; correct it", path.display(), json[name])
    };
    let mut metadata = Metadata::default();
    for (name, key, kind) in SETTINGS.into_iter().filter(|(name, ..)| !json[name].is_null()) {
        let expected = match kind {
            ValueType::String => "a text",
            ValueType::I32 => "a whole number",
            _ => "a number that is zero or more",
        };
        let value = convert(&json[name], kind).ok_or_else(|| wrong(name, expected))?;
        metadata.set(format!("{SAMPLING_PREFIX}{key}"), value);
    }
    let suppressed = &json["suppress_tokens"];
    if !suppressed.is_null() {
        let id = |id: &serde_json::Value| id.as_f64().filter(|id| id.fract() == 0.0);
        let ids: Option<Vec<f64>> = suppressed.as_array().and_then(|ids| ids.iter().map(id).collect());
        let mut ids = ids.ok_or_else(|| wrong("suppress_tokens", "a list of token ids"))?;
        ids.retain(|id| (0.0..rows as f64).contains(id));
        if !ids.is_empty() {
            metadata.set(SUPPRESSED_KEY, Value::array(ValueType::I32, ids.into_iter().map(|id| id as i32)));
        }
    }
    Ok(metadata)
}

/// Those of a file's keys that [`read`] could have given.
pub fn keys_in(file: &Metadata) -> Metadata {
    let mut keys = Metadata::default();
    for (key, value) in file.iter() {
        if key.starts_with(SAMPLING_PREFIX) || key == SUPPRESSED_KEY {
            keys.set(key, value.clone());
        }
    }
    keys
}

/// The model's own settings in place of `defaults`, where it has them.
pub fn sampling(keys: &Metadata, defaults: Sampling) -> Result<Sampling> {
    let real = |name: &str, default: f32| -> Result<f32> {
        let value = keys.get::<f32>(&format!("{SAMPLING_PREFIX}{name}"))?;
        Ok(value.filter(|value| value.is_finite() && *value >= 0.0).unwrap_or(default))
    };
    // llama.cpp writes -1 for no limit.
    let count = |name: &str| match keys.value(&format!("{SAMPLING_PREFIX}{name}")) {
        Some(Value::Integer(_, count)) => Some(usize::try_from(*count).unwrap_or(usize::MAX)),
        _ => None,
    };
    Ok(Sampling {
        temperature: real("temp", defaults.temperature)?,
        top_k: count("top_k").unwrap_or(defaults.top_k),
        top_p: real("top_p", defaults.top_p)?,
        min_p: real("min_p", defaults.min_p)?,
        repeat_penalty: real("penalty_repeat", defaults.repeat_penalty)?,
        penalty_window: count("penalty_last_n").unwrap_or(defaults.penalty_window),
        suppressed: keys.get(SUPPRESSED_KEY)?.unwrap_or(defaults.suppressed),
    })
}

/// The samplers that the keys turn on and that denforge lacks.
pub fn unsupported(keys: &Metadata) -> Vec<&'static str> {
    let is_on = |name: &&str| {
        keys.value(&format!("{SAMPLING_PREFIX}{name}")).is_some_and(|value| value.to_string() != "0")
    };
    ["sequence", "xtc_probability", "mirostat"].into_iter().filter(is_on).collect()
}
