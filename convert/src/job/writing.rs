//! The long part of a job: reads the weights, rounds them and stores them. Each step is skipped if an earlier
//! run finished it.

use denforge_formats::{Context, ErrorKind, Result};
use denforge_kernels::Backend;
use denforge_quantize::{Coverage, Output, encode_calibrated, encode_runs, share_scales};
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
    // A plain copy of a checkpoint is no long work, and the writer checks its values on the way.
    let is_long = checked.evaluation.is_some() || plan.rounds() || model.container().is_some();
    if is_long && shelf.recall(CHECKED) != Some(true) {
        progress.begin("checking the weights", 0);
        check_weights(model, plan)?;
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
    write_the_rest(checked, plan, target, progress).or_else(|error| match error.kind {
        // A damaged weight is best reported in the source's own names.
        ErrorKind::Input => model.check_values().and(Err(error)),
        ErrorKind::Environment => Err(error),
    })?;
    Ok(coverage)
}

fn write_the_rest(
    checked: &Checked,
    plan: &Plan,
    target: &mut Target,
    progress: &dyn Progress,
) -> Result<()> {
    let (model, imatrix) = (checked.planner.model, checked.planner.guidance.imatrix());
    let own = model.specs.iter().zip(&plan.choices).filter(|(spec, _)| plan.stages.contains(&spec.stage));
    let left: Vec<_> = own.filter(|(spec, _)| !target.has(&spec.name)).collect();
    let infos = left.iter().map(|(_, choice)| &choice.target).chain(&plan.carried);
    progress.begin("writing", infos.map(|info| info.elements() as u64).sum());
    for (spec, choice) in left {
        encode_runs(model, spec, choice, imatrix, progress, &mut |name, rows| {
            progress.advance((rows.rows() * rows.columns()) as u64);
            target.put(name, rows)
        })?;
    }
    target.copy(&plan.carried, model, progress)
}

fn check_weights(model: &Model, plan: &Plan) -> Result<()> {
    model.check_stages(&plan.stages)?;
    for (spec, choice) in
        model.specs.iter().zip(&plan.choices).filter(|(spec, _)| plan.stages.contains(&spec.stage))
    {
        for part in 0..spec.parts() {
            let runs = spec.runs().into_iter().map(|run| model.stored_run(spec, part, run));
            choice.check_range(runs).within(model.path.display())?;
        }
    }
    Ok(())
}
