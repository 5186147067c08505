//! One file of a job. A *ladder* is a job that writes several, of different sizes.

use std::path::{Path, PathBuf};

use denforge_formats::{ContainerKind, Result};
use denforge_quantize::TypeRules;

use crate::output::Format;
use crate::plan::{Draft, Planner, Size, Types};

pub struct Rung {
    pub path: PathBuf,
    pub rules: TypeRules,
    /// The bytes for a mix to meet.
    pub budget: Option<u64>,
    /// For a mix, the smallest one until sensitivity has been measured.
    pub draft: Draft,
}

impl Rung {
    /// In a ladder, `output` only begins the file's name, or names its folder.
    pub fn new(planner: &Planner, types: &Types, output: &Path, is_in_ladder: bool) -> Result<Self> {
        let mut rules = planner.rules(types)?;
        let (draft, budget) = match types.size {
            Some(size) => {
                planner.smallest_mix(&mut rules, size).map(|(draft, bytes)| (draft, Some(bytes)))?
            }
            None => (planner.draft(&rules)?, None),
        };
        let path = if is_in_ladder {
            path_in_ladder(planner, output, types.size, &rules)
        } else {
            output.to_owned()
        };
        Ok(Self { path, rules, budget, draft })
    }
}

/// The path that the names of a job's files are made from.
pub fn start_of_names(planner: &Planner, output: &Path, is_ladder: bool) -> PathBuf {
    if is_ladder && ContainerKind::for_output(output).is_err() {
        output.join(planner.source.name.rsplit('/').next().unwrap_or_default())
    } else {
        output.with_extension("")
    }
}

/// Tools read a file's type from the end of its name.
fn path_in_ladder(planner: &Planner, output: &Path, size: Option<Size>, rules: &TypeRules) -> PathBuf {
    let label = rules.label.map(|label| label.to_string());
    let label = label.or(rules.default.map(|encoding| encoding.to_string())).unwrap_or_default();
    let size = match size {
        Some(Size::Bits(bits)) => format!("-{bits}bpw"),
        Some(Size::Bytes(bytes @ 1_000_000_000..)) => format!("-{}GB", bytes as f64 / 1e9),
        Some(Size::Bytes(bytes)) => format!("-{}MB", bytes as f64 / 1e6),
        Some(Size::Like(_)) | None => String::new(),
    };
    let mut path = start_of_names(planner, output, true).into_os_string();
    path.push(format!("{size}-{label}.{}", if planner.format == Format::Den { "den" } else { "gguf" }));
    path.into()
}
