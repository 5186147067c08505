//! Compares an `mmproj` file with its source's towers, tensor by tensor. denforge does not run them.

use denforge_formats::{Container, Fault, Result, Value, invalid};

use super::precision::Precision;
use super::rows::{Difference, Original, Rounding};
use super::{TensorError, Verdict};
use crate::Model;

pub const ARCHITECTURE: &str = "clip";

pub fn is_projector(file: &Container) -> bool {
    file.metadata.get("general.architecture").ok().flatten() == Some(ARCHITECTURE)
}

pub fn compare(file: &Container, reference: &Model) -> Result<Verdict> {
    let projector = reference.projector()?.ok_or_else(|| {
        invalid!(
            "{}: has no towers to compare an mmproj file with; name the checkpoint that it was made from",
            reference.path.display()
        )
    })?;
    let mut verdict = Verdict::of_container(file);
    for (key, expected) in projector.metadata.iter() {
        let found = file.metadata.value(key).map_or("missing".to_owned(), Value::to_string);
        if file.metadata.value(key) != Some(expected) {
            verdict.faults.push(Fault::new(key, format!("is {found} here and {expected} in the source")));
        }
    }
    for tensor in &projector.tensors {
        let name = &tensor.name;
        let found = file.tensors.get(name);
        let Some(found) =
            found.filter(|found| found.shape() == tensor.shape && found.encoding().is_decodable())
        else {
            let state = found
                .map_or("missing".to_owned(), |found| format!("{} {:?}", found.encoding(), found.shape()));
            verdict
                .faults
                .push(Fault::new(name, format!("is {state} here and {:?} in the source", tensor.shape)));
            continue;
        };
        let mut difference = Difference::new(Precision::of(found.encoding(), false));
        for run in projector.runs(tensor)? {
            let (first, source) = run?;
            difference.add(&Original::plain(&source), &found.slice(first..first + source.rows()));
            found.release();
        }
        verdict.faults.extend(difference.problem(Rounding::Nearest).map(|problem| Fault::new(name, problem)));
        verdict.details.tensors.push(TensorError {
            name: name.clone(),
            relative_error: difference.sums.relative_error(),
            encoding: found.encoding().name(),
        });
    }
    let strays =
        file.tensors.keys().filter(|name| projector.tensors.iter().all(|tensor| tensor.name != **name));
    verdict.faults.extend(strays.map(|name| Fault::new(name, "is not in the source")));
    verdict.note_worst_tensor();
    Ok(verdict)
}
