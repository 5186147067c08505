//! The bytes of each stage of a model, for the files of a job.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Encoding, TensorInfo};
use denforge_quantize::{CollectingNeeds, solving_bytes};
use denforge_runtime::Model;

use super::{PlannedFile, Work};

pub const FLOAT: usize = size_of::<f32>();

/// Bytes that each file of a job has.
#[derive(Clone, Copy, Default)]
pub struct PerFile {
    pub all: usize,
    pub largest: usize,
}

impl PerFile {
    fn add(&mut self, bytes: usize) {
        self.all += bytes;
        self.largest = self.largest.max(bytes);
    }
}

#[derive(Clone, Copy, Default)]
pub struct Stage {
    pub source: usize,
    /// The part of `source` that is rearranged as it loads, and so is held.
    pub copied: usize,
    pub targets: PerFile,
    /// The weights that the gate rounds plainly.
    pub controls: PerFile,
    pub activations: usize,
    pub is_head: bool,
    /// The most that calibration holds of one input. Each file has its own.
    pub sums: usize,
    /// What solving takes beside those. The files take turns at it.
    pub solver: usize,
    /// Both, for one more expert, with its inputs.
    pub expert: usize,
    /// For each token of calibration.
    pub for_each_token: usize,
}

pub fn stored_bytes(model: &Model, spec: &TensorSpec) -> usize {
    model.info(spec).and_then(|info| info.byte_len()).unwrap_or(0)
}

pub fn target_bytes(file: PlannedFile, index: usize) -> usize {
    let target = &file.choices[index].target;
    let finest_in_mix = (target.elements() as f64 * Encoding::Q8_0.bits() / 8.0) as usize;
    target.byte_len().unwrap_or(0).max(if file.is_mix { finest_in_mix } else { 0 })
}

fn control_bytes(source: Encoding, target: &TensorInfo) -> usize {
    if target.encoding == source || target.encoding.bits() >= 32.0 {
        return 0;
    }
    // The control holds types with even steps in Q8_0's blocks.
    let is_as_stored = target.encoding.is_float() || target.encoding.canonical() == Encoding::NVFP4;
    let bits = if is_as_stored { target.encoding.bits() } else { Encoding::Q8_0.bits() };
    (target.elements() as f64 * bits / 8.0) as usize
}

impl Stage {
    /// `specs` come with their indices.
    fn add_written(&mut self, model: &Model, specs: &[(usize, &TensorSpec)], file: PlannedFile) {
        let chosen = || specs.iter().map(|&(index, spec)| (spec, &file.choices[index]));
        self.targets.add(specs.iter().map(|&(index, _)| target_bytes(file, index)).sum());
        self.controls.add(chosen().map(|(_, choice)| control_bytes(choice.source, &choice.target)).sum());
        let mut sums = 0;
        let mut for_each_token = 0;
        for (spec, choice) in chosen() {
            let Some(collecting) = CollectingNeeds::of(model, spec, choice) else { continue };
            let solver = solving_bytes(spec, choice);
            sums = sums.max(collecting.sums);
            for_each_token = for_each_token.max(collecting.for_each_token);
            self.solver = self.solver.max(solver);
            if spec.matrices() > 1 {
                self.expert = self.expert.max(collecting.sums + collecting.rows + solver);
            }
        }
        self.sums += sums;
        self.for_each_token += for_each_token;
    }

    fn add_judged(&mut self, model: &Model, specs: &[(usize, &TensorSpec)], file: &Model) {
        let control = |&(_, spec): &(usize, &TensorSpec)| match (model.info(spec), file.info(spec)) {
            (Ok(source), Ok(target)) => control_bytes(source.encoding, &target),
            _ => 0,
        };
        self.targets.add(specs.iter().map(|(_, spec)| stored_bytes(file, spec)).sum());
        self.controls.add(specs.iter().map(control).sum());
    }
}

pub fn stages(model: &Model, work: &Work) -> Vec<Stage> {
    // Only a few rows of a table are ever read at once.
    let specs: Vec<_> = model.specs.iter().enumerate().filter(|(_, spec)| spec.role != Role::Table).collect();
    // With FP4 activations anywhere, each rounded stage has scales folded into copies of its matrices.
    let has_fp4 = |file: &&PlannedFile| file.choices.iter().any(|choice| choice.fp4_inputs);
    let folding = work.files.iter().find(has_fp4).filter(|_| work.calibration_tokens > 0);
    let stage = |specs: &[(usize, &TensorSpec)]| {
        let is_folded =
            folding.is_some_and(|file| specs.iter().any(|&(index, _)| file.choices[index].is_searched()));
        let mut stage = Stage::default();
        for &(_, spec) in specs {
            let bytes = stored_bytes(model, spec);
            stage.source += bytes;
            stage.copied += if is_folded || model.is_copied(spec) { bytes } else { 0 };
            stage.activations = stage.activations.max(FLOAT * 4 * spec.widest_row());
            stage.is_head |= matches!(spec.role, Role::Head | Role::Embedding);
        }
        work.files.iter().for_each(|&file| stage.add_written(model, specs, file));
        work.judged.iter().for_each(|file| stage.add_judged(model, specs, file));
        stage
    };
    specs.chunk_by(|a, b| a.1.stage == b.1.stage).map(stage).collect()
}
