//! Compares an `mmproj` file with its source's towers, tensor by tensor. denforge does not run them.

use denforge_formats::{Container, Fault, Result, Value, invalid};

use super::Verdict;
use super::unrun::{alike, judge_plainly};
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
        let Some(found) = alike(&tensor.name, &tensor.shape, file.tensors.get(&tensor.name), &mut verdict)
        else {
            continue;
        };
        judge_plainly(&tensor.name, projector.runs(tensor)?, found, &mut verdict)?;
    }
    let strays =
        file.tensors.keys().filter(|name| projector.tensors.iter().all(|tensor| tensor.name != **name));
    verdict.faults.extend(strays.map(|name| Fault::new(name, "is not in the source")));
    verdict.note_worst_tensor();
    Ok(verdict)
}
