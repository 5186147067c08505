//! What each phase of a job holds, by the shapes of the tensors.

use denforge_archs::TensorSpec;
use denforge_quantize::{Piloting, Sampling, SamplingNeeds, SensitivityNeeds, TrainingNeeds};
use denforge_runtime::gate::{WritingRoom, sequence_bytes};
use denforge_runtime::{Model, sweep};

use super::stages::{FLOAT, Stage, stages, stored_bytes, target_bytes};
use super::{Allotment, Work, scratch};

const PROGRAM_BYTES: usize = 48 << 20;
const THREAD_BYTES: usize = 3 << 20;
/// For each token of the vocabulary: its JSON and its keys; and with the tokenizers that run too.
const TOKEN_BYTES: [usize; 2] = [800, 2000];
/// The same, in the keys of each file after the first.
const TOKEN_BYTES_IN_FILE: usize = 400;

/// The most of calibration's rows that stay in memory.
pub const MOST_HELD_ROW_BYTES: usize = 1 << 30;
/// They take no more than this share of the machine's memory.
const HELD_ROWS_ONE_IN: usize = 8;

pub struct Phase {
    pub name: &'static str,
    /// The rest of a remedy.
    pub way_out: &'static str,
    pub held: usize,
    pub mapped: usize,
    /// More that it leaves in memory if there is room.
    pub keepable: usize,
    /// The fewest and the most of something that it takes at once, the bytes of each, and where to note it.
    pub units: [usize; 2],
    pub unit_bytes: usize,
    pub set: fn(&mut Allotment, Granted),
}

/// What a phase is allowed of its units, and of what it may keep.
pub struct Granted {
    pub units: usize,
    pub kept_bytes: usize,
}

/// The most that one run of rows takes: in the source's type and the target's, and twice over in between.
fn streaming_bytes(model: &Model, work: &Work) -> usize {
    let run = |(index, spec): (usize, &TensorSpec)| {
        let target = work.files.iter().map(|file| target_bytes(*file, index)).max().unwrap_or(0);
        let whole = 2 * stored_bytes(model, spec) + target;
        let is_whole = work.files.iter().any(|file| file.choices[index].repacks_mxfp4());
        let runs = if is_whole { 1 } else { spec.runs().len() };
        whole / spec.parts() / (runs - 1).max(1)
    };
    model.specs.iter().enumerate().map(run).max().unwrap_or(0)
}

/// `idle` is the bound on buffers that wait to be reused.
pub fn of(model: &Model, work: &Work, idle: usize) -> Vec<Phase> {
    let dimensions = model.arch.dimensions();
    let stages = stages(model, work);
    let computes = work.gate.is_some() || work.calibration_tokens > 0 || !work.measured.is_empty();
    let files = work.files.len().max(work.judged.len()).max(1);
    let fixed = PROGRAM_BYTES
        + THREAD_BYTES * rayon::current_num_threads()
        + dimensions.vocabulary * (TOKEN_BYTES[usize::from(computes)] + (files - 1) * TOKEN_BYTES_IN_FILE);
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
    phases.push(phase("streaming its towers", ", or add --mmproj none", (work.tower_bytes, 0)));

    if let Some((window, tokens)) = work.gate {
        let window = work.answers.iter().copied().fold(window, usize::max);
        let tokens = tokens.max(work.answers.iter().sum());
        // The reference, and each file with its control.
        let models = 1 + 2 * files;
        let chunk = window.max(sweep::CHUNK_TOKENS).min(tokens);
        let need = |stage: &Stage| match stage.is_head {
            true => {
                // The heads of all the models are loaded together.
                (
                    stage.copied + stage.controls.all + 2 * logits(chunk),
                    stage.source - stage.copied + stage.targets.all,
                )
            }
            false => {
                let held = stage.copied + stage.controls.largest + chunk * stage.activations;
                (held, stage.source.max(stage.targets.largest) - stage.copied)
            }
        };
        // Each sweep reads the models again, so it takes as many tokens as half of the free memory holds.
        let in_free_memory = denforge_platform::memory::available() as usize / 2 / stream;
        let most = in_free_memory.max(2 * sweep::windows_per_sweep(model, 1)).min(models * tokens);
        let way_out =
            if work.files.is_empty() { "" } else { ", or add --no-verify and verify the file elsewhere" };
        phases.push(Phase {
            units: [models * window, most],
            unit_bytes: stream,
            set: |allotment, granted| allotment.held_tokens = granted.units,
            ..phase("the gate", way_out, worst(&need))
        });
    }
    if !work.answers.is_empty() {
        let sequences = || work.answers.iter().map(|&tokens| sequence_bytes(model, tokens));
        let weights: usize = stages.iter().map(|stage| stage.source.max(stage.targets.largest)).sum();
        let head = stages.iter().filter(|stage| stage.is_head).map(|stage| stage.source).max().unwrap_or(0);
        let need = |stage: &Stage| {
            (
                stage.copied + sweep::CHUNK_TOKENS * stage.activations,
                head + stage.source.max(stage.targets.largest),
            )
        };
        let fits = weights as u64 <= denforge_platform::memory::available() / 2;
        phases.push(Phase {
            keepable: if fits { weights } else { 0 },
            units: [sequences().max().unwrap_or(0), sequences().sum()],
            unit_bytes: 1,
            set: |allotment, granted| {
                allotment.writing = WritingRoom { states: granted.units, weights: granted.kept_bytes }
            },
            ..phase("answering", ", or lower --answer-tokens", worst(&need))
        });
    }
    let chunk = sweep::CHUNK_TOKENS.min(work.calibration_tokens);
    let calibrating = |stage: &Stage| {
        stage.sums
            + stage.solver
            + work.calibration_tokens * stage.for_each_token
            + chunk * (2 * stage.activations + 4 * stream)
    };
    // These come on top of the first expert. Twice the threads even out the experts' sizes.
    let more_experts = [0, 2 * rayon::current_num_threads() - 1];
    let expert_bytes = stages.iter().map(|stage| stage.expert).max().unwrap_or(0);
    // The tape keeps what a stage makes, and the way back adds as much in gradients.
    let taping = |stage: &Stage, tokens: usize| {
        if stage.is_head { 5 * logits(tokens) } else { 4 * tokens * stage.activations }
    };
    for &change in &work.measured {
        let SensitivityNeeds { streams, tokens, taped_tokens, .. } = SensitivityNeeds::of(model, change);
        let is_piloted = work.calibration_tokens > 0 && work.files.iter().any(|file| file.is_mix);
        let pilot_rows = if is_piloted { Piloting::held_bytes(model) } else { 0 };
        // The tape, the pilot and the probe take turns at a stage.
        let need = |stage: &Stage| {
            let trying = if stage.is_head { 2 * logits(tokens) } else { tokens * stage.activations };
            let working =
                trying.max(taping(stage, taped_tokens)).max(if is_piloted { calibrating(stage) } else { 0 });
            (
                stage.copied + stage.source / 2 + working + pilot_rows + streams * tokens * stream,
                stage.source - stage.copied,
            )
        };
        phases.push(Phase {
            units: if is_piloted { more_experts } else { [0, 0] },
            unit_bytes: expert_bytes,
            set: |allotment, granted| allotment.piloted_experts_at_once = 1 + granted.units,
            ..phase("measuring sensitivity", ", or give the types with --plan", worst(&need))
        });
    }
    if work.calibration_tokens > 0 {
        const WAY_OUT: &str = ", or use --method fast";
        let rows = scratch::row_bytes(model, work);
        // A model with far more rows computes for so long that the disk's time does not show.
        let held_rows = if rows > 2 * MOST_HELD_ROW_BYTES { 0 } else { rows.min(MOST_HELD_ROW_BYTES) };
        let machine = denforge_platform::memory::limit().unwrap_or(u64::MAX) as usize;
        let need = |stage: &Stage| {
            (stage.copied + calibrating(stage), stage.source - stage.copied + stage.targets.all)
        };
        phases.push(Phase {
            units: more_experts,
            unit_bytes: expert_bytes,
            keepable: held_rows.min(machine / HELD_ROWS_ONE_IN),
            set: |allotment, granted| {
                allotment.experts_at_once = 1 + granted.units;
                allotment.held_row_bytes = granted.kept_bytes;
            },
            ..phase("calibration", WAY_OUT, worst(&need))
        });
        let needs = SamplingNeeds::of(model, work.calibration_tokens.max(work.trained_tokens));
        let shrinking = worst(&|stage| (stage.copied + stage.source / 2, 0)).0;
        phases.push(Phase {
            keepable: needs.keepable(),
            units: needs.runs,
            unit_bytes: needs.for_each_run,
            set: |allotment, Granted { units, kept_bytes }| {
                allotment.sampling = Sampling { runs: units, kept_bytes }
            },
            ..phase("writing calibration text", WAY_OUT, (shrinking, needs.passing()))
        });
    }
    if work.trained_tokens > 0 {
        let TrainingNeeds { tokens, throughout } = TrainingNeeds::of(model);
        let need = |stage: &Stage| {
            let held = throughout + taping(stage, tokens) + stage.copied + stage.targets.largest;
            (held, stage.source - stage.copied + stage.targets.largest)
        };
        phases.push(phase("training the scales", ", or add --train-tokens 0", worst(&need)));
    }
    phases
}
