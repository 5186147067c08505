//! Compares each of a file's tensors with the source's.

use std::ops::Range;

use denforge_archs::{TensorSpec, transposed};
use denforge_formats::{Fault, Result, Tensor};
use serde::Serialize;

use super::rows::{Comparer, Difference, Rules};
use super::sums::Sums;
use crate::Model;
use crate::precision::Precision;
use crate::transform::Transform;

/// How denforge chose a file's rounded values: `fast` or `best`.
pub const METHOD_KEY: &str = "denforge.method";

#[derive(Clone, Debug, Serialize)]
pub struct TensorError {
    pub name: String,
    /// The error's root mean square over the source's.
    pub relative_error: f64,
    #[serde(skip)]
    pub encoding: &'static str,
}

/// A file, and what its tensors should be before they are rounded.
#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub reference: &'a Model,
    pub transform: &'a Transform,
    pub candidate: &'a Model,
}

/// One of the file's tensors, against the source's.
#[derive(Clone)]
pub struct Compared {
    /// As the file has it.
    pub spec: TensorSpec,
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

    pub fn error(&self) -> TensorError {
        TensorError {
            name: self.spec.name.clone(),
            relative_error: self.sums().relative_error(),
            encoding: self.precision.name,
        }
    }

    pub fn fault_in(&self, part: usize, problem: &str) -> Fault {
        let place = if self.parts.len() > 1 { format!("in expert {part}, ") } else { String::new() };
        Fault::new(&self.spec.name, place + problem)
    }

    fn first_fault(&self, problem: impl Fn(&Difference) -> Option<&str>) -> Option<Fault> {
        self.parts.iter().enumerate().find_map(|(part, found)| Some(self.fault_in(part, problem(found)?)))
    }

    pub fn damage(&self) -> Option<Fault> {
        self.first_fault(|part| part.damage.as_deref())
    }

    pub fn doubt(&self) -> Option<Fault> {
        self.first_fault(|part| part.doubt.as_deref())
    }
}

impl Sides<'_> {
    /// Takes one of the file's specs, which the source must have too.
    pub fn expected(&self, spec: &TensorSpec, part: usize, run: Option<Range<usize>>) -> Result<Tensor> {
        let source_spec = self.reference.counterpart(spec).unwrap_or(spec);
        self.transform.apply(&spec.name, part, run, |part, run| self.reference.run(source_spec, part, run))
    }

    /// `None` unless the source has such a tensor.
    pub fn runs(&self, spec: &TensorSpec) -> Option<Vec<Option<Range<usize>>>> {
        let source_spec = self.reference.counterpart(spec).filter(|other| other.has_shape(&spec.shape))?;
        if self.transform.mixes_rows(&spec.name) {
            return Some(vec![None]);
        }
        Some(self.reference.runs_beside(source_spec, self.candidate, spec))
    }

    /// `None` unless the source has such a tensor.
    pub fn compare(&self, spec: &TensorSpec) -> Result<Option<Compared>> {
        let Some(runs) = self.runs(spec) else { return Ok(None) };
        let info = self.candidate.info(spec)?;
        // Rows are judged as they were rounded.
        let transposed_type = self.candidate.container().and_then(|file| spec.transposed_type_in(file));
        let columns = if transposed_type.is_some() { spec.shape[1] } else { info.columns() };
        let mut precision =
            self.candidate.precision(spec, transposed_type.unwrap_or(info.encoding), info.scaled);
        precision.uncertainty = self.transform.uncertainty(&spec.name);
        let sealed = self.candidate.container().filter(|file| file.is_sealed());
        let is_fast = sealed.is_some_and(|file| file.metadata.get(METHOD_KEY).ok().flatten() == Some("fast"));
        let rules = Rules { precision, is_fast, rows_per_head: spec.rows_per_head };
        let compare_part = |part| {
            let mut comparer = Comparer::new(rules, columns);
            for run in &runs {
                let expected = self.expected(spec, part, run.clone())?;
                let found = self.candidate.run(spec, part, run.clone())?;
                match transposed_type {
                    Some(_) => comparer.add(&transposed(&expected)?, &transposed(&found)?),
                    None => comparer.add(&expected, &found),
                }
                expected.release();
                found.release();
            }
            Ok(comparer.finish())
        };
        let parts = (0..spec.parts()).map(compare_part).collect::<Result<_>>()?;
        Ok(Some(Compared { spec: spec.clone(), precision, parts }))
    }
}

/// Tensors that one side lacks, or that have another shape. A file runs without its draft blocks.
pub fn mismatches(reference: &Model, candidate: &Model) -> Result<Vec<Fault>> {
    let mut faults = Vec::new();
    for spec in &reference.specs {
        let state = match candidate.spec(&spec.name) {
            Some(found) if spec.has_shape(&found.shape) => continue,
            Some(found) => format!("{:?}", found.shape),
            None if spec.stage == TensorSpec::DRAFT && !candidate.has_draft_head() => continue,
            None => "missing".to_owned(),
        };
        faults.push(Fault::new(&spec.name, format!("is {state} here and {:?} in the source", spec.shape)));
    }
    for spec in candidate.specs.iter().filter(|spec| reference.counterpart(spec).is_none()) {
        let is_harmless = (spec.stage == TensorSpec::DRAFT && !reference.has_draft_head())
            || candidate.part(spec, 0)?.to_f32().iter().all(|&value| value == 0.0);
        faults.extend((!is_harmless).then(|| Fault::new(&spec.name, "is not in the source")));
    }
    Ok(faults)
}
