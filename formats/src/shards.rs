//! A GGUF in several files, named and marked as llama.cpp does: `model-00001-of-00003.gguf`.

use std::path::{Path, PathBuf};

use crate::{Container, ContainerKind, Context, Metadata, Result, Value, ValueType, ensure, file, invalid};

const NUMBER: &str = "split.no";
const COUNT: &str = "split.count";
const TENSORS: &str = "split.tensors.count";
pub(crate) const MAX_SHARDS: usize = u16::MAX as usize;

fn mark(index: usize, count: usize) -> String {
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

/// The shard's index, the number of shards, and the tensors in all of them.
fn place(shard: &Container) -> Result<[usize; 3]> {
    let [index, count, tensors] = [NUMBER, COUNT, TENSORS].map(|key| shard.metadata.get::<u32>(key));
    Ok([index?, count?, tensors?].map(|number| number.unwrap_or(0) as usize))
}

/// The whole model, from any one of its files.
pub(crate) fn join(path: &Path, opened: Container) -> Result<Container> {
    let [index, count, tensors] = place(&opened).within(path.display())?;
    let mut whole = if count > 1 { gather(path, [index, count, tensors])? } else { opened };
    [NUMBER, COUNT, TENSORS].into_iter().for_each(|key| drop(whole.metadata.remove(key)));
    Ok(whole)
}

fn gather(path: &Path, [index, count, tensors]: [usize; 3]) -> Result<Container> {
    let (name, own) = (path.file_name().unwrap_or_default().to_string_lossy(), mark(index, count));
    let (before, after) = name.rsplit_once(&own).ok_or_else(|| {
        let (path, number) = (path.display(), index + 1);
        invalid!("{path}: is shard {number} of {count}, and its name does not say so; end it in {own}.gguf")
    })?;
    let open = |index| {
        let path = path.with_file_name(format!("{before}{}{after}", mark(index, count)));
        let (shown, number) = (path.display(), index + 1);
        ensure!(
            file::is_present(&path),
            "{shown}: shard {number} of {count} is missing; put all the shards in one folder"
        );
        let shard = Container::listed(&path)?;
        ensure!(
            shard.kind == ContainerKind::Gguf && place(&shard).within(&shown)? == [index, count, tensors],
            "{shown}: is not shard {number} of this model; download or convert the shards again"
        );
        Ok::<_, crate::Error>(shard)
    };
    let mut whole = open(0)?;
    for shard in (1..count).map(open) {
        let shard = shard?;
        whole.shard_starts.extend(shard.tensors.keys().find(|name| !name.ends_with(".scale")).cloned());
        for (name, tensor) in shard.tensors {
            whole.insert(name, Ok(tensor)).within(path.display()).remedy("download the shards again")?;
        }
        whole.bytes += shard.bytes;
        whole.files.extend(shard.files);
    }
    ensure!(
        whole.tensors.len() == tensors,
        "{}: its shards hold {} tensors, not {tensors}; download or convert them again",
        path.display(),
        whole.tensors.len()
    );
    Ok(whole)
}
