//! A checkpoint's tokenizer in GGUF's form, from its own folder or from another model.

use std::path::Path;

use denforge_formats::{Container, Metadata, Result, Value, ensure, file};

use crate::tokenizer::keys::{SCORES, TOKENS, TYPES, kind};
use crate::tokenizer::{self, Folders, Imported, Needs, VOCABULARY_FILES};

pub fn is_present(path: &Path) -> bool {
    !path.is_dir() || VOCABULARY_FILES.iter().any(|name| file::is_present(&path.join(name)))
}

pub fn read(folders: &Folders, needs: &Needs) -> Result<Imported> {
    let path = folders.vocabulary();
    if path.is_dir() {
        return tokenizer::import(folders, needs);
    }
    let Needs { rows, splitter, .. } = *needs;
    ensure!(splitter.is_none(), "{}: names its own pre-tokenizer; leave out --splitter", path.display());
    let container = Container::open(path)?;
    let mut metadata = Metadata::default();
    let kinds = container.metadata.get::<Vec<u32>>(TYPES)?.unwrap_or_default();
    let used = kinds.iter().rposition(|&kind| kind != kind::UNUSED).map_or(0, |last| last + 1);
    ensure!(used > 0, "{}: holds no tokenizer; name another --tokenizer", path.display());
    ensure!(
        used <= rows,
        "{}: has {used} tokens, and the embedding only {rows} rows; use the tokenizer that belongs to these weights",
        path.display()
    );
    for (key, value) in container.metadata.iter().filter(|(key, _)| key.starts_with("tokenizer.")) {
        let mut value = value.clone();
        if let (TOKENS | TYPES | SCORES, Value::Array(item_type, items)) = (key, &mut value) {
            items.truncate(rows);
            items.extend((items.len()..rows).map(|id| match key {
                TOKENS => format!("[PAD{id}]").into(),
                TYPES => Value::Integer(*item_type, kind::UNUSED.into()),
                _ => Value::F32(-1000.0),
            }));
        }
        metadata.set(key, value);
    }
    Ok(Imported { metadata, warnings: Vec::new() })
}
