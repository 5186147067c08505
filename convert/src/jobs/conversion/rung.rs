//! One file of a job. A *ladder* is a job that writes several, of different sizes.

use std::path::PathBuf;

use denforge_formats::Result;
use denforge_quantize::TypeRules;

use super::Conversion;
use crate::output::Format;
use crate::plan::{Draft, Planner, Size, Types, names};
use crate::source::Located;

pub struct Rung {
    pub path: PathBuf,
    pub rules: TypeRules,
    /// The bytes for a mix to meet.
    pub budget: Option<u64>,
    /// For a mix, the smallest one until sensitivity has been measured.
    pub draft: Draft,
}

impl Conversion {
    pub(super) fn rung(&self, planner: &Planner, types: &Types) -> Result<Rung> {
        let mut rules = planner.rules(types)?;
        let (draft, budget) = match types.size {
            Some(size) => {
                planner.smallest_mix(&mut rules, size).map(|(draft, bytes)| (draft, Some(bytes)))?
            }
            None => (planner.draft(&rules)?, None),
        };
        let path = if self.is_ladder() {
            self.path_in_ladder(planner.source, types.size, &rules)
        } else {
            self.output.clone()
        };
        Ok(Rung { path, rules, budget, draft })
    }

    /// The path that the names of the job's files are made from.
    pub(super) fn start_of_names(&self, source: &Located) -> PathBuf {
        match self.ladder_folder() {
            Some(folder) => folder.join(names::model_name(source)),
            None => self.output.with_extension(""),
        }
    }

    /// Tools read a file's type from the end of its name.
    fn path_in_ladder(&self, source: &Located, size: Option<Size>, rules: &TypeRules) -> PathBuf {
        let in_units = |bytes: u64| match bytes {
            1_000_000_000.. => format!("{}GB", bytes as f64 / 1e9),
            _ => format!("{}MB", bytes as f64 / 1e6),
        };
        let size = match size {
            Some(Size::Bits(bits)) => format!("-{bits}bpw"),
            Some(Size::Bytes(bytes)) => format!("-{}", in_units(bytes)),
            Some(Size::Memory(fit)) => {
                let host = fit.host_bytes.map(|bytes| format!("-{}", in_units(bytes))).unwrap_or_default();
                format!("-for-{}{host}", in_units(fit.bytes))
            }
            Some(Size::Like(_)) | None => String::new(),
        };
        let ending = if self.format == Format::Den { "den" } else { "gguf" };
        let mut path = self.start_of_names(source).into_os_string();
        path.push(format!("{size}-{}.{ending}", names::label(rules)));
        path.into()
    }
}
