//! Does the file have the source's hyperparameters and its settings for generation?

use denforge_formats::{Fault, Metadata, Result};

use super::Verdict;
use crate::Model;
use crate::generation::{SAMPLING_PREFIX, SUPPRESSED_KEY};

fn differing<'a>(source: &'a Metadata, file: &'a Metadata) -> impl Iterator<Item = &'a str> {
    let only_in_file = file.iter().filter(|(key, _)| source.value(key).is_none());
    let keys = source.iter().chain(only_in_file).map(|(key, _)| key);
    keys.filter(|key| source.value(key) != file.value(key))
}

fn difference(key: &str, source: &Metadata, file: &Metadata) -> Fault {
    let show = |metadata: &Metadata| metadata.value(key).map_or("absent".to_owned(), ToString::to_string);
    Fault::new(key, format!("is {} here and {} in the source", show(file), show(source)))
}

/// What a file's keys are compared with.
pub struct SourceKeys {
    pub settings: Metadata,
    /// Those that llama.cpp reads and denforge does not.
    pub unread: Metadata,
    pub generation: Metadata,
    /// A sliding window that a GGUF cannot have.
    pub ignored_window: Option<usize>,
}

impl SourceKeys {
    pub fn of(model: &Model) -> Result<Self> {
        Ok(Self {
            settings: model.arch.metadata(),
            unread: model.arch.unread_keys().clone(),
            generation: model.generation_keys()?,
            ignored_window: model.arch.window_that_gguf_ignores(),
        })
    }
}

pub fn compare(expected: &SourceKeys, candidate: &Model, verdict: &mut Verdict) -> Result<()> {
    let source = &expected.settings;
    let file = candidate.arch.metadata();
    let context = candidate.arch.dimensions().context;
    for key in differing(source, &file) {
        match expected.ignored_window {
            Some(window) if key.ends_with(".context_length") && context == window => {}
            Some(window) if key.ends_with(".sliding_windows") && file.value(key).is_none() => {
                verdict.warnings.extend((context > window).then(|| {
                    format!(
                        "the file lacks the source's sliding window, so it is exact for {window} tokens only"
                    )
                }));
            }
            _ => verdict.faults.push(difference(key, source, &file)),
        }
    }
    let [source, file] = [&expected.unread, candidate.arch.unread_keys()];
    verdict.faults.extend(differing(source, file).map(|key| difference(key, source, file)));
    compare_generation(&expected.generation, &candidate.generation_keys()?, verdict)
}

/// With no source, nothing says whether such a key is meant.
pub fn check_alone(candidate: &Model, verdict: &mut Verdict) {
    for (key, value) in candidate.arch.unread_keys().iter() {
        verdict
            .warnings
            .push(format!("{key} is {value}, so llama.cpp runs this file otherwise than denforge does"));
    }
}

/// Publishers tune sampling on purpose, and older converters left it out, so only a muted token is a fault.
fn compare_generation(source: &Metadata, file: &Metadata, verdict: &mut Verdict) -> Result<()> {
    let suppressed = |keys: &Metadata| keys.get::<Vec<u32>>(SUPPRESSED_KEY).map(Option::unwrap_or_default);
    let expected = suppressed(source)?;
    if let Some(id) = suppressed(file)?.into_iter().find(|id| !expected.contains(id)) {
        verdict
            .faults
            .push(Fault::new(SUPPRESSED_KEY, format!("has {id}, a token that the source can write")));
    }
    let names: Vec<&str> =
        differing(source, file).map(|key| key.trim_start_matches(SAMPLING_PREFIX)).collect();
    if !names.is_empty() {
        verdict
            .warnings
            .push(format!("the sampling settings differ from the source's: {}", names.join(", ")));
    }
    Ok(())
}
