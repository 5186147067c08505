//! The long part of a job: reads the weights, rounds them and stores them. Each step is skipped if an earlier
//! run finished it.

use denforge_archs::TensorSpec;
use denforge_formats::{Context, Result};
use denforge_kernels::Backend;
use denforge_quantize::{Choice, Coverage, Output, encode_calibrated, encode_runs, share_scales};
use denforge_runtime::{Model, Progress};

use super::checks::Checked;
use crate::target::Target;
use crate::workspace::Workspace;
use crate::{Format, Plan};

const CHECKED: &str = "checked";

pub fn write<B: Backend>(
    backend: &B,
    (checked, plan): (&Checked, &mut Plan),
    (workspace, target): (&Workspace, &mut Target),
    progress: &dyn Progress,
) -> Result<Vec<Coverage>> {
    let (model, guidance, shelf) = (checked.planner.model, checked.planner.guidance, &workspace.shelf);
    plan.carried.iter().try_for_each(|info| model.check_tensor(&info.name))?;
    // Other jobs take little longer than reading the source, so they check each tensor as they come to it.
    let checks_first = checked.calibration.is_some() || checked.planner.format == Format::CompressedTensors;
    if checks_first && shelf.recall(CHECKED) != Some(true) {
        progress.begin("checking the weights", 0);
        own_tensors(model, plan).try_for_each(|(spec, choice)| check_weights(model, spec, choice))?;
        shelf.remember(CHECKED, &true)?;
    }
    if checked.planner.format == Format::CompressedTensors {
        share_scales(model, &mut plan.choices)?;
    }
    let mut coverage = Vec::new();
    if let Some((text, (tokenizer, given))) = guidance.text().zip(checked.calibration.as_ref()) {
        let windows = workspace.once("windows", || {
            let (mut windows, room) = (given.clone(), (checked.allotment.sampled_runs, shelf));
            text.fill(&mut windows, backend, (model, tokenizer), room, progress)
                .within(model.path.display())?;
            Ok(windows)
        })?;
        let own = (model, &plan.choices[..], plan.stages.clone());
        coverage = encode_calibrated(backend, own, (&windows, shelf), progress, target)?;
    }
    write_the_rest((checked, plan), checks_first, target, progress)?;
    Ok(coverage)
}

fn own_tensors<'a>(model: &'a Model, plan: &'a Plan) -> impl Iterator<Item = (&'a TensorSpec, &'a Choice)> {
    model.specs.iter().zip(&plan.choices).filter(|(spec, _)| plan.stages.contains(&spec.stage))
}

fn write_the_rest(
    (checked, plan): (&Checked, &Plan),
    is_checked: bool,
    target: &mut Target,
    progress: &dyn Progress,
) -> Result<()> {
    let (model, imatrix) = (checked.planner.model, checked.planner.guidance.imatrix());
    let left: Vec<_> = own_tensors(model, plan).filter(|(spec, _)| !target.has(&spec.name)).collect();
    let infos = left.iter().map(|(_, choice)| &choice.target).chain(&plan.carried);
    progress.begin("writing", infos.map(|info| info.elements() as u64).sum());
    for (spec, choice) in left {
        // The writer checks a plain copy's values on the way, but not a source's checksums.
        if !is_checked && (!choice.is_copy() || model.container().is_some()) {
            check_weights(model, spec, choice)?;
        }
        let written = encode_runs(model, spec, choice, imatrix, progress, &mut |name, rows| {
            progress.advance((rows.rows() * rows.columns()) as u64);
            target.put(name, rows)
        });
        // A damaged weight is best reported in the source's own names.
        written.or_else(|error| model.check_tensor(&spec.name).and(Err(error)))?;
    }
    target.copy(&plan.carried, model, progress)
}

fn check_weights(model: &Model, spec: &TensorSpec, choice: &Choice) -> Result<()> {
    model.check_tensor(&spec.name)?;
    (0..spec.parts()).try_for_each(|part| {
        let runs = spec.runs().into_iter().map(|run| model.stored_run(spec, part, run));
        choice.check_range(runs).within(model.path.display())
    })
}
