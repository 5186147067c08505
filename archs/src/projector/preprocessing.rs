//! What a release says of how its images are prepared.

use std::path::{Path, PathBuf};

use denforge_formats::{Result, file, invalid};
use serde_json::Value;

use crate::config::{MAX_SIZE, whole_number};

/// The second wins.
const IMAGE_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
pub const PROCESSOR_FILES: [&str; 3] = [IMAGE_FILES[0], IMAGE_FILES[1], "video_preprocessor_config.json"];

/// The files that win come first.
pub struct Preprocessing(Vec<(PathBuf, Value)>);

impl Preprocessing {
    pub fn read(folders: &[&Path]) -> Result<Self> {
        let paths = folders.iter().flat_map(|folder| IMAGE_FILES.iter().rev().map(|name| folder.join(name)));
        paths
            .map(|path| file::read_optional_json(&path).map(|json| (path, json)))
            .collect::<Result<_>>()
            .map(Self)
    }

    fn find<T>(&self, key: &str, expected: &str, convert: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        for (path, json) in &self.0 {
            let sections = [&json["image_processor"], &json["media_proc_cfg"], json];
            if let Some(value) = sections.into_iter().find_map(|section| section.get(key)) {
                let wrong =
                    || invalid!("{}: {key} is {value}, but must be {expected}; correct it", path.display());
                return convert(value).map(Some).ok_or_else(wrong);
            }
        }
        Ok(None)
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.find(key, "a whole number", |value| whole_number(value).filter(|&size| size <= MAX_SIZE))
    }

    /// A value for each colour.
    pub fn colours(&self, key: &str, usual: Option<f32>) -> Result<[f32; 3]> {
        let found = self.find(key, "three numbers", |value| serde_json::from_value(value.clone()).ok())?;
        let lacking = || invalid!("{} is missing, or has no {key}; copy it from the release", IMAGE_FILES[0]);
        found.or(usual.map(|usual| [usual; 3])).ok_or_else(lacking)
    }
}
