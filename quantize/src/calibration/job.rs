//! What a calibration is asked for, and the groups of layers that it takes in turn.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Result, Tensor};
use denforge_runtime::Model;
use serde::{Deserialize, Serialize};

use super::effort::Effort;
use crate::{Choice, WorkFiles};

/// Where encoded tensors go.
pub trait Output {
    fn put(&mut self, name: &str, rows: &Tensor) -> Result<()>;
    /// Whether it holds the whole tensor, from this run or an earlier one.
    fn has(&self, name: &str) -> bool;
}

/// How well calibration reached a stack of experts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Coverage {
    pub tensor: String,
    /// For each expert.
    pub tokens: Vec<usize>,
    /// The experts that were rounded without data.
    pub data_free: Vec<usize>,
}

/// One output of a calibration.
pub struct CalibratedFile<'a> {
    /// One for each of the model's specs.
    pub choices: &'a [Choice],
    pub work_files: &'a WorkFiles,
    pub output: &'a mut dyn Output,
    /// Filled in as the job goes.
    pub coverage: &'a mut Vec<Coverage>,
}

/// What all the outputs are calibrated on.
pub struct CalibrationJob<'a> {
    pub model: &'a Model,
    pub stages: RangeInclusive<usize>,
    pub windows: &'a [Vec<u32>],
    pub effort: Effort,
    /// How many experts there is memory to solve side by side. It changes no result.
    pub experts_at_once: usize,
    /// The bytes of rows that a CPU may keep in memory, and not on disk. It changes no result.
    pub held_bytes: usize,
    /// Whether FP4 activations get a static scale, which then comes with each tensor as its mark.
    pub has_static_scales: bool,
}

pub type Chosen<'a> = (&'a TensorSpec, &'a Choice);

/// The layers of one output that are calibrated on the same input.
pub struct Group<'a> {
    pub members: Vec<Chosen<'a>>,
    /// Whether it is the output's last in its stage.
    pub is_last: bool,
}

/// Which of its stage's inputs a tensor is calibrated on, if it is.
pub fn input_of(spec: &TensorSpec, choice: &Choice) -> Option<usize> {
    match spec.role {
        _ if !choice.is_searched() || spec.stage == TensorSpec::DRAFT => None,
        Role::Linear { group } | Role::Experts { group } | Role::Grouped { group, .. } => Some(group),
        Role::Head => Some(usize::MAX),
        _ => None,
    }
}

pub fn is_tied_head(model: &Model, spec: &TensorSpec) -> bool {
    spec.role == Role::Embedding && spec.stage == 0 && model.specs.iter().all(|spec| spec.role != Role::Head)
}

/// The place among the model's specs of an embedding that is also its head.
pub fn tied_head(model: &Model) -> Option<usize> {
    model.specs.iter().position(|spec| is_tied_head(model, spec))
}

/// The same, if a file with these choices has it calibrated.
pub fn calibrated_tied_head(model: &Model, choices: &[Choice]) -> Option<usize> {
    tied_head(model).filter(|&index| choices[index].is_searched())
}

impl<'a> CalibrationJob<'a> {
    /// A file's tensors within the job's stages.
    pub(super) fn tensors(&self, choices: &'a [Choice]) -> impl Iterator<Item = Chosen<'a>> {
        self.model.specs.iter().zip(choices).filter(|(spec, _)| self.stages.contains(&spec.stage))
    }

    pub(super) fn calibrated(&self, choices: &'a [Choice]) -> impl Iterator<Item = Chosen<'a>> {
        self.tensors(choices).filter(|(spec, choice)| input_of(spec, choice).is_some())
    }

    /// The other tensors that a stage loads.
    pub(super) fn data_free(&self, choices: &'a [Choice], stage: usize) -> impl Iterator<Item = Chosen<'a>> {
        let loaded = self.tensors(choices).filter(|(spec, _)| spec.role != Role::Table);
        loaded.filter(move |(spec, choice)| spec.stage == stage && input_of(spec, choice).is_none())
    }

    /// By the number of their input, which is the order in which they run.
    pub(super) fn groups(&self, choices: &'a [Choice], stage: usize) -> BTreeMap<usize, Group<'a>> {
        let mut groups = BTreeMap::new();
        for (spec, choice) in self.tensors(choices).filter(|(spec, _)| spec.stage == stage) {
            let Some(input) = input_of(spec, choice) else { continue };
            let group = groups.entry(input).or_insert(Group { members: Vec::new(), is_last: false });
            group.members.push((spec, choice));
        }
        if let Some(last) = groups.values_mut().next_back() {
            last.is_last = true;
        }
        groups
    }
}

impl Group<'_> {
    /// Any member tells what the input is.
    pub fn spec(&self) -> &TensorSpec {
        self.members[0].0
    }

    pub fn columns(&self) -> usize {
        self.members[0].1.target.columns()
    }

    /// One matrix of each member.
    pub fn weights(&self, model: &Model, matrix: usize) -> Result<Vec<Tensor>> {
        let load = |spec: &TensorSpec| match spec.role {
            Role::Grouped { parts, .. } if !spec.is_stack() => {
                let rows = spec.shape[0] / parts;
                Ok(model.part(spec, 0)?.slice(matrix * rows..(matrix + 1) * rows))
            }
            _ => model.part(spec, matrix),
        };
        self.members.iter().map(|(spec, _)| load(spec)).collect()
    }
}
