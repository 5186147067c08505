//! What each phase of a job holds, by the shapes of the tensors.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Encoding, TensorInfo};
use denforge_quantize::{Choice, Mix, ROWS_PER_PRODUCT, SamplingNeeds};
use denforge_runtime::{Model, sweep};

use super::Allotment;

const PROGRAM_BYTES: usize = 48 << 20;
const THREAD_BYTES: usize = 3 << 20;
/// For each token of the vocabulary: its JSON and its keys; and with the tokenizers that run too.
const TOKEN_BYTES: [usize; 2] = [800, 2000];
const FLOAT: usize = size_of::<f32>();

#[derive(Default)]
pub struct Work<'a> {
    /// One for each spec, if the job writes.
    pub choices: &'a [Choice],
    /// Or else the files that it judges.
    pub judged: &'a [Model],
    /// The tokens in one of the gate's windows, and in all of them.
    pub gate: Option<(usize, usize)>,
    pub calibration_tokens: usize,
    pub mixes: bool,
    /// The files of a ladder, beyond the one that has the choices.
    pub more_files: usize,
}

pub struct Phase {
    pub name: &'static str,
    /// The rest of a remedy.
    pub way_out: &'static str,
    pub held: usize,
    pub mapped: usize,
    /// More that it leaves mapped if there is room.
    pub keepable: usize,
    /// The fewest and the most of something that it takes at once, the bytes of each, and where to note it.
    pub units: [usize; 2],
    pub unit_bytes: usize,
    pub set: fn(&mut Allotment, usize),
}

/// One stage's bytes.
#[derive(Clone, Copy, Default)]
struct Stage {
    source: usize,
    /// The part of `source` that is rearranged as it loads, and so is held.
    copied: usize,
    /// The largest of the files, or for a head, which they load together, all of them.
    target: usize,
    /// The weights that the gate rounds plainly, for its control.
    control: usize,
    activations: usize,
    is_head: bool,
    /// The largest solver's matrices.
    solver: usize,
    /// The same for one of its experts, with its inputs.
    expert: usize,
}

fn bytes(model: &Model, spec: &TensorSpec) -> usize {
    model.info(spec).and_then(|info| info.byte_len()).unwrap_or(0)
}

fn target_bytes(choice: &Choice) -> usize {
    choice.target.byte_len().unwrap_or(0)
}

fn control_bytes(spec: &TensorSpec, source: Encoding, target: &TensorInfo) -> usize {
    let is_table = matches!(spec.role, Role::Head | Role::Embedding);
    if target.encoding == source || target.encoding.bits() >= if is_table { 8.0 } else { 32.0 } {
        return 0;
    }
    // The control holds types with even steps in Q8_0's blocks.
    let is_as_stored = target.encoding.is_float() || target.encoding.canonical() == Encoding::NVFP4;
    let bits = if is_as_stored { target.encoding.bits() } else { Encoding::Q8_0.bits() };
    (target.elements() as f64 * bits / 8.0) as usize
}

fn solver_bytes((spec, Choice { target, .. }): (&TensorSpec, &Choice)) -> usize {
    // Attention's values have a solver of their own, beside that of its queries and keys.
    let squares = if spec.name.contains(".attn_v.") { 10 } else { 5 };
    FLOAT * (squares * target.columns().pow(2) + 3 * target.elements() / spec.matrices())
}

fn stages(model: &Model, work: &Work) -> Vec<Stage> {
    // Only a few rows of a table are ever read at once.
    let specs: Vec<_> = model.specs.iter().enumerate().filter(|(_, spec)| spec.role != Role::Table).collect();
    // With FP4 activations anywhere, each rounded stage has scales folded into copies of its matrices.
    let folds = work.calibration_tokens > 0 && work.choices.iter().any(|choice| choice.fp4_inputs);
    let stage = |specs: &[(usize, &TensorSpec)]| {
        let is_head = specs.iter().any(|(_, spec)| matches!(spec.role, Role::Head | Role::Embedding));
        let sum =
            |size: &dyn Fn(&TensorSpec) -> usize| specs.iter().map(|(_, spec)| size(spec)).sum::<usize>();
        let chosen = || specs.iter().filter_map(|&(index, spec)| Some((spec, work.choices.get(index)?)));
        let judged = work.judged.iter().map(|file| sum(&|spec| bytes(file, spec)));
        let written =
            chosen().map(|(spec, choice)| control_bytes(spec, choice.source, &choice.target)).sum::<usize>();
        let judged_controls = work.judged.iter().map(|file| {
            sum(&|spec| match (model.info(spec), file.info(spec)) {
                (Ok(source), Ok(target)) => control_bytes(spec, source.encoding, &target),
                _ => 0,
            })
        });
        let solved =
            || chosen().filter(|(spec, choice)| choice.is_searched() && spec.role != Role::Embedding);
        let solver = solved().map(solver_bytes);
        let experts = solved().filter(|(spec, _)| spec.matrices() > 1);
        let rows = FLOAT * 6 * ROWS_PER_PRODUCT * model.arch.dimensions().stream_width;
        let widest = specs.iter().map(|(_, spec)| spec.widest_row()).max().unwrap_or(0);
        let is_folded = folds && chosen().any(|(_, choice)| choice.is_searched());
        Stage {
            source: sum(&|spec| bytes(model, spec)),
            copied: sum(&|spec| if is_folded || model.is_copied(spec) { bytes(model, spec) } else { 0 }),
            target: (1 + work.more_files) * chosen().map(|(_, choice)| target_bytes(choice)).sum::<usize>()
                + if is_head { judged.sum() } else { judged.max().unwrap_or(0) },
            control: written.max(judged_controls.max().unwrap_or(0)),
            activations: FLOAT * 4 * widest,
            is_head,
            solver: solver.max().unwrap_or(0),
            expert: experts.map(|expert| solver_bytes(expert) + rows).max().unwrap_or(0),
        }
    };
    specs.chunk_by(|a, b| a.1.stage == b.1.stage).map(stage).collect()
}

/// The most that one run of rows takes: in the source's type and the target's, and twice over in between.
fn streaming_bytes(model: &Model, work: &Work) -> usize {
    let run = |(index, spec): (usize, &TensorSpec)| {
        let choice = work.choices.get(index);
        let whole = 2 * bytes(model, spec) + choice.map_or(0, target_bytes);
        let runs = if choice.is_some_and(Choice::repacks_mxfp4) { 1 } else { spec.runs().len() };
        whole / spec.parts() / (runs - 1).max(1)
    };
    model.specs.iter().enumerate().map(run).max().unwrap_or(0)
}

/// `idle` is the bound on buffers that wait to be reused.
pub fn of(model: &Model, work: &Work, idle: usize) -> Vec<Phase> {
    let dimensions = model.arch.dimensions();
    let stages = stages(model, work);
    let computes = work.gate.is_some() || work.calibration_tokens > 0 || work.mixes;
    let fixed = PROGRAM_BYTES
        + THREAD_BYTES * rayon::current_num_threads()
        + dimensions.vocabulary * TOKEN_BYTES[usize::from(computes)];
    let phase = |name, way_out, (held, mapped): (usize, usize)| Phase {
        name,
        way_out,
        // Buffers that wait were in use before.
        held: fixed + held + if computes { idle.min(held) } else { 0 },
        mapped,
        keepable: 0,
        units: [0, 0],
        unit_bytes: 0,
        set: |_, _| (),
    };
    let worst = |need: &dyn Fn(&Stage) -> (usize, usize)| {
        let (held, all) = stages
            .iter()
            .map(need)
            .fold((0, 0), |most, (held, mapped)| (most.0.max(held), most.1.max(held + mapped)));
        (held, all - held)
    };
    let stream = FLOAT * dimensions.stream_width;
    let mut phases = Vec::new();
    let logits = |rows: usize| FLOAT * sweep::LOGIT_FLOATS.min(rows * dimensions.vocabulary);
    phases.push(phase("streaming its tensors", "", (streaming_bytes(model, work), 0)));

    if let Some((window, tokens)) = work.gate {
        // The reference, and each file with its control.
        let models = 1 + 2 * work.judged.len().max(1 + work.more_files);
        let chunk = window.max(sweep::CHUNK_TOKENS).min(tokens);
        let need = |stage: &Stage| match stage.is_head {
            true => {
                (stage.copied + stage.control + 2 * logits(chunk), stage.source - stage.copied + stage.target)
            }
            false => {
                let held = stage.copied + stage.control + chunk * stage.activations;
                (held, stage.source.max(stage.target) - stage.copied)
            }
        };
        // Each sweep reads the models again, so it takes as many tokens as half of the free memory holds.
        let in_free_memory = denforge_platform::memory::available() as usize / 2 / stream;
        let most = in_free_memory.max(2 * sweep::windows_per_sweep(model, 1)).min(models * tokens);
        let way_out =
            if work.choices.is_empty() { "" } else { ", or add --no-verify and verify the file elsewhere" };
        phases.push(Phase {
            units: [models * window, most],
            unit_bytes: stream,
            set: |allotment, tokens| allotment.held_tokens = tokens,
            ..phase("the gate", way_out, worst(&need))
        });
    }
    if work.mixes {
        let tokens = Mix::tokens(model);
        let need = |stage: &Stage| {
            let working = if stage.is_head { 2 * logits(tokens) } else { tokens * stage.activations };
            (
                stage.copied + stage.source / 2 + working + Mix::streams(model) * tokens * stream,
                stage.source - stage.copied,
            )
        };
        phases.push(phase("measuring sensitivity", ", or give the types with --plan", worst(&need)));
    }
    if work.calibration_tokens > 0 {
        const WAY_OUT: &str = ", or use --method fast";
        let chunk = sweep::CHUNK_TOKENS.min(work.calibration_tokens);
        let need = |stage: &Stage| {
            (
                stage.copied
                    + stage.solver
                    + work.more_files * stage.solver / 2
                    + chunk * (2 * stage.activations + 4 * stream),
                stage.source - stage.copied + stage.target,
            )
        };
        phases.push(Phase {
            // These come on top of the first expert. Twice the threads even out the experts' sizes.
            units: [0, 2 * rayon::current_num_threads() - 1],
            unit_bytes: stages.iter().map(|stage| stage.expert).max().unwrap_or(0),
            set: |allotment, more| allotment.experts_at_once = 1 + more,
            ..phase("calibration", WAY_OUT, worst(&need))
        });
        let needs = SamplingNeeds::of(model, work.calibration_tokens);
        let shrinking = worst(&|stage| (stage.copied + stage.source / 2, 0)).0;
        phases.push(Phase {
            keepable: needs.keepable(),
            units: needs.runs,
            unit_bytes: needs.for_each_run,
            set: |allotment, runs| allotment.sampling.runs = runs,
            ..phase("writing calibration text", WAY_OUT, (shrinking, needs.passing()))
        });
    }
    phases
}

/// The disk that calibration takes beside the output: streams, one layer's inputs, and rounded weights.
pub fn scratch_bytes(model: &Model, work: &Work) -> u64 {
    if work.calibration_tokens == 0 {
        return 0;
    }
    let inputs = |(spec, choice): (&TensorSpec, &Choice)| {
        // An expert's gate and up read the token's own row, and its down one for each slot.
        let is_shared = spec.parts() > 1 && !spec.name.contains(".ffn_down");
        let slots = (spec.matrices() as f64 * model.arch.share_of_tokens(spec)).ceil() as usize;
        let rows = if spec.matrices() == 1 {
            1
        } else if is_shared {
            2
        } else {
            2 * slots
        };
        if choice.is_searched() { rows * choice.target.columns() } else { 0 }
    };
    let widest = model.specs.iter().zip(work.choices).map(inputs).max().unwrap_or(0);
    let rows = FLOAT * work.calibration_tokens * (5 * model.arch.dimensions().stream_width + widest);
    let stage = stages(model, work).iter().map(|stage| stage.target).max().unwrap_or(0);
    let sampling = SamplingNeeds::of(model, work.calibration_tokens).weights();
    sampling.max((1 + work.more_files) * rows + stage) as u64
}
