//! Compares tensors that denforge does not run, so that no transform and no error compensation can be shown.

use denforge_formats::{Fault, Result, Tensor};

use super::rows::{Comparer, Difference, Rules};
use super::tensors::TensorError;
use super::verdict::Verdict;
use crate::Model;
use crate::precision::Precision;

/// The file's tensor, if it can be compared with one of this shape. If not, that is a fault.
pub fn alike<'a>(
    name: &str,
    shape: &[usize],
    found: Option<&'a Tensor>,
    verdict: &mut Verdict,
) -> Option<&'a Tensor> {
    let fitting = found.filter(|found| found.shape() == shape && found.encoding().is_decodable());
    if fitting.is_none() {
        let state =
            found.map_or("missing".to_owned(), |found| format!("{} {:?}", found.encoding(), found.shape()));
        verdict.faults.push(Fault::new(name, format!("is {state} here and {shape:?} in the source")));
    }
    fitting
}

/// `runs` has the source's rows, each run with the index of its first.
pub fn judge_plainly(
    name: &str,
    runs: impl Iterator<Item = Result<(usize, Tensor)>>,
    found: &Tensor,
    verdict: &mut Verdict,
) -> Result<()> {
    let precision = Precision::of(found.encoding(), !found.scales().is_empty());
    let mut comparer = Comparer::new(Rules { precision, is_fast: false, rows_per_head: 1 }, found.columns());
    for run in runs {
        let (first, source) = run?;
        comparer.add(&source, &found.slice(first..first + source.rows()));
        source.release();
        found.release();
    }
    let Difference { sums, damage, doubt, .. } = comparer.finish();
    verdict.faults.extend(damage.or(doubt).map(|problem| Fault::new(name, problem)));
    let encoding = found.encoding().name();
    verdict.details.tensors.push(TensorError {
        name: name.to_owned(),
        relative_error: sums.relative_error(),
        encoding,
    });
    Ok(())
}

pub fn compare(name: &str, source: &Tensor, found: Option<&Tensor>, verdict: &mut Verdict) -> Result<()> {
    let Some(found) = alike(name, source.shape(), found, verdict) else { return Ok(()) };
    judge_plainly(name, source.runs().map(Ok), found, verdict)
}

/// What the KLD does not depend on, but a runtime may read: draft heads, and further draft blocks.
pub fn compare_extras(reference: &Model, candidate: &Model, verdict: &mut Verdict) -> Result<()> {
    let warning = match [reference, candidate].map(Model::has_draft_head) {
        [true, false] => Some("it lacks the source's draft head, so it cannot draft for itself"),
        [false, true] => Some("the source has no draft head to compare this file's with"),
        _ => None,
    };
    verdict.warnings.extend(warning.map(str::to_owned));
    let Some((source, file)) = reference.container().zip(candidate.container()) else { return Ok(()) };
    for name in candidate.extra_tensors() {
        if let Some(expected) = source.tensors.get(name).filter(|tensor| tensor.encoding().is_decodable()) {
            compare(name, expected, file.tensors.get(name), verdict)?;
        }
    }
    Ok(())
}
