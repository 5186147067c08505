//! What a file was compared with, as a verdict names it.

use std::collections::BTreeMap;
use std::fmt;

use crate::Model;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reference {
    /// Its main type, if it is quantized itself. It has then lost something that no comparison with it shows.
    pub quantized: Option<String>,
    /// Whether a reference pack stood in for it.
    pub is_pack: bool,
}

impl Reference {
    pub(super) fn of(model: &Model) -> Self {
        let mut weights = BTreeMap::new();
        for spec in &model.specs {
            let Ok(info) = model.info(spec) else { continue };
            let stored = model.type_before_merging(spec).unwrap_or(info.encoding);
            if !stored.is_float() && !stored.is_integer() {
                *weights.entry(stored.name()).or_insert(0) += info.elements();
            }
        }
        let main_type = weights.into_iter().max_by_key(|&(_, count)| count);
        Self { quantized: main_type.map(|(name, _)| name.to_owned()), is_pack: false }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.quantized {
            Some(name) => write!(f, "a source that is itself quantized ({name})"),
            None => f.write_str("the source"),
        }
    }
}
