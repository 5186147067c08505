//! What a model card says of where a file comes from.

use std::path::Path;

use denforge_formats::Container;

use super::export;
use crate::public;
use crate::source::lineage;

/// The texts are fit to be published.
#[derive(Default)]
pub struct Credits {
    pub name: Option<String>,
    /// `gguf`, `den` or `compressed-tensors`.
    pub format: String,
    /// Ids on the hub.
    pub base_models: Vec<String>,
    /// The hub's word for how it comes from them.
    pub relation: &'static str,
    /// The card's fields on the licence, with their values.
    pub licence: Vec<(&'static str, String)>,
}

impl Credits {
    /// From the keys of a file, or of an export.
    pub fn of(path: &Path) -> Self {
        let (mut keys, format) = match Container::open(path) {
            Ok(file) => (file.metadata, file.kind.to_string()),
            Err(_) => (export::keys_in(path).unwrap_or_default(), "compressed-tensors".to_owned()),
        };
        public::keys(&mut keys);
        let text = |key: &str| keys.get::<&str>(key).ok().flatten().map(str::to_owned);
        let (base_models, relation) = lineage(&keys);
        let licence = [
            ("license", "general.license"),
            ("license_name", "general.license.name"),
            ("license_link", "general.license.link"),
        ];
        let licence = licence.into_iter().filter_map(|(field, key)| Some((field, text(key)?))).collect();
        Self { name: text("general.name"), format, base_models, relation, licence }
    }
}
