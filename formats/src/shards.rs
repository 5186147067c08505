//! A GGUF in several files, named and marked as llama.cpp does: `model-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};

use crate::{Metadata, Value, ValueType, file};

pub(crate) const NUMBER: &str = "split.no";
pub(crate) const COUNT: &str = "split.count";
pub(crate) const TENSORS: &str = "split.tensors.count";
pub(crate) const MAX_SHARDS: usize = u16::MAX as usize;

pub(crate) fn mark(index: usize, count: usize) -> String {
    format!("-{:05}-of-{count:05}", index + 1)
}

/// The files that stand for `path`. A model that fits one keeps its name.
pub fn paths(path: &Path, count: usize) -> Vec<PathBuf> {
    let shard = |index| {
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        name.push(mark(index, count));
        if let Some(extension) = path.extension() {
            name.push(".");
            name.push(extension);
        }
        path.with_file_name(name)
    };
    if count == 1 { vec![path.to_owned()] } else { (0..count).map(shard).collect() }
}

/// The files on disk that stand for `path`: itself, and shards of any number.
pub fn existing(path: &Path) -> Vec<PathBuf> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let count_in = |name: &str| {
        let rest = name.strip_prefix(&*stem)?.strip_prefix('-')?;
        let (number, rest) = rest.split_once("-of-")?;
        Some((number.parse::<usize>().ok()?.checked_sub(1)?, rest.get(..5)?.parse::<usize>().ok()?))
    };
    let is_shard = |name: &String| {
        let shard = count_in(name).and_then(|(index, count)| paths(path, count).into_iter().nth(index));
        shard.is_some_and(|shard| shard.ends_with(name))
    };
    let shards = file::names_in(&path.with_file_name(".")).into_iter().filter(is_shard);
    let whole = file::is_present(path).then(|| path.to_owned());
    whole.into_iter().chain(shards.map(|name| path.with_file_name(name))).collect()
}

/// One shard's keys. Only the first has the model's.
pub(crate) fn keys(model: &Metadata, index: usize, count: usize, tensors: usize) -> Metadata {
    let mut keys = if index == 0 { model.clone() } else { Metadata::default() };
    if let Some(alignment) = model.value("general.alignment") {
        keys.set("general.alignment", alignment.clone());
    }
    keys.set(NUMBER, Value::Integer(ValueType::U16, index as i128));
    keys.set(COUNT, Value::Integer(ValueType::U16, count as i128));
    keys.set(TENSORS, tensors as i32);
    keys
}
