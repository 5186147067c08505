//! Compares each of a file's tensors with the source's.

use std::ops::Range;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Encoding, Fault, Result, Tensor};
use serde::Serialize;

use super::precision::Precision;
use super::rows::{Difference, Original, Rounding, Sums};
use crate::{Model, Progress};

/// How denforge chose a file's rounded values: `fast` or `best`.
pub const METHOD_KEY: &str = "denforge.method";
/// A file whose median matrix has this many times plain rounding's error was made with error compensation.
const COMPENSATED_EXCESS: f64 = 1.25;

#[derive(Clone, Debug, Serialize)]
pub struct TensorError {
    pub name: String,
    /// The error's root mean square over the source's.
    pub relative_error: f64,
    #[serde(skip)]
    pub encoding: &'static str,
}

/// One of the file's tensors, against the source's.
pub struct Compared {
    /// As the file has it.
    pub spec: TensorSpec,
    /// The embedding's, for a head that the file stores and the source ties.
    source_spec: TensorSpec,
    pub precision: Precision,
    /// One for each expert, or one in all.
    pub parts: Vec<Difference>,
}

impl Compared {
    pub fn sums(&self) -> Sums {
        let mut sums = Sums::default();
        self.parts.iter().for_each(|part| sums.add(&part.sums));
        sums
    }

    pub fn is_exact(&self) -> bool {
        self.sums().error_energy == 0.0
    }

    pub fn source_part(&self, reference: &Model, part: usize) -> Result<Tensor> {
        reference.part(&self.source_spec, part)
    }

    pub fn error(&self) -> TensorError {
        TensorError {
            name: self.spec.name.clone(),
            relative_error: self.sums().relative_error(),
            encoding: self.precision.encoding.name(),
        }
    }

    /// What its type does not explain.
    pub fn fault(&self, rounding: Rounding) -> Option<Fault> {
        let mut parts = self.parts.iter().enumerate();
        let (part, problem) = parts.find_map(|(part, found)| Some((part, found.problem(rounding)?)))?;
        let place = if self.parts.len() > 1 { format!("in expert {part}, ") } else { String::new() };
        Some(Fault::new(&self.spec.name, place + &problem))
    }

    fn add(&mut self, models: [&Model; 2], part: usize, run: Option<Range<usize>>) -> Result<()> {
        let [reference, candidate] = models;
        let source = reference.run(&self.source_spec, part, run.clone())?;
        let found = candidate.run(&self.spec, part, run)?;
        self.parts[part].add(&Original::plain(&source), &found);
        source.release();
        found.release();
        Ok(())
    }
}

pub struct Comparison {
    /// In the order of the stages.
    pub tensors: Vec<Compared>,
    pub rounding: Rounding,
    /// Whether denforge has sealed the file, and may have calibrated it.
    pub is_own_calibration: bool,
    /// Tensors that one side lacks, or that have another shape.
    pub mismatches: Vec<Fault>,
}

impl Comparison {
    pub fn coarsest(&self) -> Encoding {
        let encodings = self.tensors.iter().map(|tensor| tensor.precision.encoding);
        encodings.min_by(|a, b| a.bits().total_cmp(&b.bits())).unwrap_or(Encoding::F32)
    }
}

fn own_method(candidate: &Model) -> Option<&str> {
    candidate.container().filter(|file| file.is_sealed())?.metadata.get(METHOD_KEY).ok()?
}

fn is_own_calibration(candidate: &Model) -> bool {
    let is_export = candidate.shards().is_some_and(|shards| shards.is_sealed());
    is_export || own_method(candidate).is_some_and(|method| method.starts_with("best"))
}

fn rounding_of(candidate: &Model, tensors: &[Compared]) -> Rounding {
    let coarse = tensors.iter().filter(|tensor| tensor.precision.encoding.bits() < 8.0);
    let mut excesses: Vec<f64> = coarse.map(|tensor| tensor.sums().excess()).collect();
    excesses.sort_by(f64::total_cmp);
    let has_moved = excesses.get(excesses.len() / 2).is_some_and(|&median| median > COMPENSATED_EXCESS);
    match own_method(candidate) {
        Some("fast") => Rounding::Fast,
        _ if has_moved || is_own_calibration(candidate) => Rounding::Compensated,
        _ => Rounding::Nearest,
    }
}

fn mismatches(reference: &Model, candidate: &Model) -> Vec<Fault> {
    let mut faults = Vec::new();
    for spec in &reference.specs {
        let state = match candidate.spec(&spec.name) {
            Some(found) if spec.has_shape(&found.shape) => continue,
            Some(found) => format!("{:?}", found.shape),
            // A file runs without its draft blocks.
            None if spec.stage == TensorSpec::DRAFT => continue,
            None => "missing".to_owned(),
        };
        faults.push(Fault::new(&spec.name, format!("is {state} here and {:?} in the source", spec.shape)));
    }
    faults
}

fn source_spec<'a>(reference: &'a Model, spec: &TensorSpec) -> Option<&'a TensorSpec> {
    let embedding = || reference.specs.iter().find(|other| other.role == Role::Embedding);
    reference.spec(&spec.name).or_else(|| embedding().filter(|_| spec.role == Role::Head))
}

pub fn compare(reference: &Model, candidate: &Model, progress: &dyn Progress) -> Result<Comparison> {
    progress.begin("comparing tensors", candidate.parameters() as u64);
    let mut mismatches = mismatches(reference, candidate);
    let mut tensors = Vec::new();
    for spec in &candidate.specs {
        let Some(source_spec) = source_spec(reference, spec) else {
            let is_harmless = spec.stage == TensorSpec::DRAFT
                || candidate.part(spec, 0)?.to_f32().iter().all(|&value| value == 0.0);
            mismatches.extend((!is_harmless).then(|| Fault::new(&spec.name, "is not in the source")));
            continue;
        };
        if !source_spec.has_shape(&spec.shape) {
            continue;
        }
        let info = candidate.info(spec)?;
        let precision = Precision::of(info.encoding, info.scaled);
        let mut compared = Compared {
            spec: spec.clone(),
            source_spec: source_spec.clone(),
            precision,
            parts: (0..spec.parts()).map(|_| Difference::new(precision)).collect(),
        };
        // A run must suit both sides, and a checkpoint's are the stricter.
        let runs = if candidate.container().is_some() { source_spec.runs() } else { spec.runs() };
        for part in 0..spec.parts() {
            for run in &runs {
                compared.add([reference, candidate], part, run.clone())?;
            }
        }
        tensors.push(compared);
        progress.step(info.elements() as u64)?;
    }
    let rounding = rounding_of(candidate, &tensors);
    Ok(Comparison { tensors, rounding, is_own_calibration: is_own_calibration(candidate), mismatches })
}
