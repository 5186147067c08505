//! Compares what an export holds for images and sound with its source's. denforge does not run them.

use denforge_archs::{PROCESSOR_FILES, TOWER_RULES};
use denforge_formats::{Fault, Result, file};
use serde_json::Value;

use super::{Verdict, unrun};
use crate::Model;

const SECTIONS: [&str; 2] = ["vision_config", "audio_config"];
/// A config's own keys for the tokens that stand for images and sound begin so.
const MEDIA: [&str; 8] = ["image_", "video_", "audio_", "vision_", "boi_", "eoi_", "boa_", "eoa_"];

/// The first setting that the export lacks or has otherwise. Saving a config again adds keys and renames classes.
fn first_difference(key: &str, source: &Value, found: &Value) -> Option<Fault> {
    match source {
        Value::Object(settings) if found.is_object() => {
            let is_kept = |name: &&String| found.get(name).is_some() || !key.ends_with("_config");
            let mut names = settings.keys().filter(is_kept);
            names.find_map(|name| first_difference(&format!("{key}.{name}"), &source[name], &found[name]))
        }
        Value::Null => None,
        Value::String(_) if !key.contains("act") || key.contains("extractor") => None,
        _ if source == found || source.as_f64().is_some_and(|number| found.as_f64() == Some(number)) => None,
        Value::Object(_) => Some(Fault::new(key, "is missing here")),
        _ => Some(Fault::new(key, format!("is {found} here and {source} in the source"))),
    }
}

/// The towers' tensors under the checkpoint's names for them, without their scales.
fn tensor_names(model: &Model) -> Vec<&str> {
    let Some((checkpoint, _)) = model.checkpoint() else { return Vec::new() };
    let in_tower =
        |stored: &str| model.dropped.iter().any(|(name, rule)| name == stored && TOWER_RULES.contains(rule));
    let names: Vec<&str> =
        checkpoint.names().filter(|(_, stored)| in_tower(stored)).map(|(name, _)| name).collect();
    let scales: Vec<String> = names.iter().flat_map(|name| checkpoint.scale_names(name)).collect();
    names.into_iter().filter(|name| !scales.iter().any(|scale| scale == name)).collect()
}

pub fn compare(reference: &Model, candidate: &Model, verdict: &mut Verdict) -> Result<()> {
    let Some(((source, source_config), (export, config))) =
        reference.checkpoint().zip(candidate.checkpoint())
    else {
        return Ok(());
    };
    let names = tensor_names(reference);
    if names.is_empty() {
        return Ok(());
    }
    if tensor_names(candidate).is_empty() && SECTIONS.iter().all(|section| config.get(section).is_none()) {
        verdict.warnings.push("it lacks the source's towers, so it takes text only".to_owned());
        return Ok(());
    }
    for name in names {
        unrun::compare(
            source.stored_name(name),
            &source.load(name)?,
            export.load(name).ok().as_ref(),
            verdict,
        )?;
    }
    for (key, expected) in source_config.as_object().into_iter().flatten() {
        if MEDIA.iter().any(|start| key.starts_with(start)) {
            verdict.faults.extend(first_difference(key, expected, &config[key]));
        }
    }
    let read = |model: &Model, name: &str| {
        let mut paths = model.folders().into_iter().map(|folder| folder.join(name));
        paths.find(|path| file::is_present(path)).map(|path| file::read_json(&path)).transpose()
    };
    for name in PROCESSOR_FILES {
        let Some(expected) = read(reference, name)? else { continue };
        match read(candidate, name)? {
            Some(found) => verdict.faults.extend(first_difference(name, &expected, &found)),
            // transformers has moved these settings from one file to another.
            None if PROCESSOR_FILES.iter().any(|other| file::is_present(&candidate.path.join(other))) => {
                verdict.warnings.push(format!("it lacks the source's {name}"));
            }
            None => verdict.faults.push(Fault::new(name, "is missing; copy it from the source")),
        }
    }
    Ok(())
}
