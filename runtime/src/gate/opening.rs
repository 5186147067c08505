//! Opens a file for the gate, with the checks that need no source.

use std::path::Path;

use denforge_archs::{AdapterConfig, Architecture};
use denforge_formats::{Container, Fault, Result, ensure};

use super::{Verdict, chat, keys, projector, scheme, tokens};
use crate::{Model, part_of};

/// The verdict so far, and the model if it can be run.
pub fn open(path: &Path, reference: Option<&Model>) -> Result<(Verdict, Option<Model>)> {
    if path.is_dir() {
        return open_folder(path);
    }
    let container = Container::open(path)?;
    match reference {
        Some(reference) if projector::is_projector(&container) => {
            Ok((projector::compare(&container, reference)?, None))
        }
        _ => open_file(path, container, reference.is_some()),
    }
}

/// A quantized checkpoint is judged like any file.
fn open_folder(path: &Path) -> Result<(Verdict, Option<Model>)> {
    ensure!(
        !AdapterConfig::is_in(path),
        "{}: holds an adapter, which is no quantized model; name it with --reference",
        path.display()
    );
    let model = Model::open(path)?;
    let bytes =
        model.weight_files().iter().filter_map(|file| file.metadata().ok()).map(|status| status.len()).sum();
    let changed = model.shards().map(|shards| shards.check()).unwrap_or_default();
    let mut verdict = Verdict {
        faults: model.first_fault().into_iter().chain(changed).collect(),
        bytes,
        bits_per_weight: 8.0 * bytes as f64 / model.parameters() as f64,
        checksummed: model.shards().is_some_and(|shards| shards.is_sealed()),
        ..Verdict::default()
    };
    let readable = verdict.passed();
    scheme::check(&model, &mut verdict);
    Ok((verdict, Some(model).filter(|_| readable)))
}

fn open_file(path: &Path, container: Container, must_run: bool) -> Result<(Verdict, Option<Model>)> {
    let mut verdict = Verdict::of_container(&container);
    if let Some(reason) = why_not_runnable(&container) {
        ensure!(!must_run, "{}: {reason}; leave out --reference to check its structure only", path.display());
        verdict.warnings.push(format!("{reason}, so only the container and its values were checked"));
        return Ok((verdict, None));
    }
    let model = Model::from_container(path, container);
    match &model {
        Err(error) => verdict.faults.push(Fault::new("structure", error.to_string())),
        Ok(model) if !must_run => verdict.faults.extend(tokens::check_alone(model)),
        Ok(_) => {}
    }
    Ok((verdict, model.ok()))
}

/// As [`open`], with all that can be asked of a file whose source is not known.
pub fn open_alone(path: &Path) -> Result<Verdict> {
    let (mut verdict, model) = open(path, None)?;
    if let Some(model) =
        model.filter(|model| verdict.passed() && (model.container().is_some() || model.has_tokenizer()))
    {
        keys::check_alone(&model, &mut verdict);
        if let Err(error) = tokens::check_chat_alone(&model, &mut verdict) {
            verdict.faults.push(Fault::new(chat::SUBJECT, error.to_string()));
        }
    }
    Ok(verdict)
}

/// What is wrong with a file's keys, shapes and tokenizer. No weight is read.
pub fn check_structure(path: &Path, container: Container) -> Vec<Fault> {
    if why_not_runnable(&container).is_some() {
        return Vec::new();
    }
    match Model::from_container(path, container) {
        Ok(model) => tokens::check_alone(&model).into_iter().collect(),
        Err(error) => vec![Fault::new("structure", error.to_string())],
    }
}

/// Limits of denforge, as opposed to faults of the file.
fn why_not_runnable(container: &Container) -> Option<String> {
    if let Some((index, count)) = part_of(container) {
        return Some(format!("it is part {index} of {count}, which `denforge merge` joins and verifies"));
    }
    let architecture = container.metadata.get::<&str>("general.architecture").ok().flatten();
    if let Some(name) = architecture.filter(|name| !Architecture::gguf_names().contains(name)) {
        return Some(format!("denforge cannot run the architecture {name}"));
    }
    let undecodable = container.tensors.values().find(|tensor| !tensor.encoding().is_decodable());
    undecodable.map(|tensor| format!("denforge cannot decode {}", tensor.encoding()))
}
