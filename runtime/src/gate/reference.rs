//! What a file was compared with, as a verdict names it.

use std::collections::BTreeMap;
use std::fmt;

use crate::Model;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reference {
    /// Its main type, if it is quantized itself. It has then lost something that no comparison with it shows.
    pub quantized: Option<&'static str>,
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
        Self { quantized: weights.into_iter().max_by_key(|&(_, count)| count).map(|(name, _)| name) }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.quantized {
            Some(name) => write!(f, "a source that is itself quantized ({name})"),
            None => f.write_str("the source"),
        }
    }
}
