//! The small files that an export takes over from its source.

use std::path::Path;

use denforge_formats::{Result, file, json};
use serde_json::{Value, json};

use crate::public;

/// Readies a config of any kind for a folder that is published, and that has no Python in it.
pub fn publish(config: &mut Value) {
    public::config(config);
    drop_remote_code(config);
}

/// `auto_map` names classes in the source's Python files. The runtimes' own, which denforge follows, take over.
fn drop_remote_code(config: &mut Value) {
    let Some(settings) = config.as_object_mut() else { return };
    settings.remove("custom_pipelines");
    let classes = settings.remove("auto_map");
    if classes.is_some() && settings.contains_key("tokenizer_class") {
        let own = classes.filter(|classes| classes.is_array() || classes.get("AutoTokenizer").is_some());
        settings.extend(own.map(|_| ("tokenizer_class".to_owned(), json!("PreTrainedTokenizerFast"))));
    }
    settings.values_mut().for_each(drop_remote_code);
}

/// A tokenizer's or a processor's file. It keeps its bytes unless something has to go.
pub fn contents_of(path: &Path) -> Result<Vec<u8>> {
    if !path.to_string_lossy().ends_with("_config.json") {
        return file::read(path);
    }
    let given = file::read_json(path)?;
    let mut published = given.clone();
    publish(&mut published);
    if published == given { file::read(path) } else { Ok(json::for_python(&published).into_bytes()) }
}
