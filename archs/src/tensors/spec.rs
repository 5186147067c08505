//! One tensor of a model: its name, its shape and how it is quantized.

use std::ops::Range;

use denforge_formats::{Context, Result, Tensor, bail, ensure};

use super::origin::Origin;
use super::place::{Place, ProbeKind};
use super::transposition::Transposition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    Head,
    /// An embedding that is never loaded whole: the host reads the rows that a batch needs.
    Table,
    /// Layers of one stage with the same `group` read the same input. Groups run in order.
    Linear {
        group: usize,
    },
    /// A stack with a matrix for each expert.
    Experts {
        group: usize,
    },
    /// A matrix whose rows fall into `parts`, or a stack of as many, each with its own slice of the input.
    Grouped {
        group: usize,
        parts: usize,
    },
    /// A matrix that stays in floating point.
    Precise,
    /// Norms, biases, routers and the like: F32.
    Float,
    /// Expert numbers: I32.
    Lookup {
        experts: usize,
    },
}

impl Role {
    pub(crate) fn at(self, place: Place) -> Placed {
        Placed { role: self, place }
    }
}

/// What a layer says of a tensor when it declares it.
#[derive(Clone, Copy)]
pub struct Placed {
    pub role: Role,
    pub place: Place,
}

impl From<Role> for Placed {
    fn from(role: Role) -> Self {
        role.at(Place::Inner)
    }
}

/// The same for the layers that read one input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InputId {
    stage: usize,
    /// Draft blocks share a stage.
    block: Option<usize>,
    group: usize,
}

/// A tensor in which each matrix has the rows of several of the model's. A vector has their entries.
#[derive(Clone, Debug)]
pub(crate) struct Fused {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) own_rows: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// The GGUF name.
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub place: Place,
    /// What [`Stage::probes`](crate::Stage::probes) gives for it.
    pub probes: Option<ProbeKind>,
    /// The name in a checkpoint. For a stack, each expert's number replaces the `*`.
    pub(crate) source: String,
    pub(crate) origin: Origin,
    /// Applied to what `origin` gives.
    pub(crate) transposition: Option<Transposition>,
    pub(crate) fused: Option<Fused>,
    /// A checkpoint's vector with a factor for each expert, which joins that expert's tensor scale.
    pub(crate) factors: Option<String>,
    /// Runs of so many rows act through one sum, as in attention's scores, so one may make up for another's error.
    pub rows_per_head: usize,
    /// The first stage that uses it, or [`Self::DRAFT`].
    pub stage: usize,
    /// Whether llama.cpp applies a tensor scale to it.
    pub takes_scale: bool,
}

impl TensorSpec {
    /// Released models send a token to six or eight experts.
    pub const SLOTS_PER_TOKEN: usize = 8;
    /// The stage of a multi-token prediction block, which the forward pass does not use.
    pub const DRAFT: usize = usize::MAX;

    /// The most values that its layer takes or gives for one token.
    pub fn widest_row(&self) -> usize {
        match (self.role, &self.shape[..]) {
            (Role::Experts { .. }, &[experts, rows, columns]) => {
                Self::SLOTS_PER_TOKEN.min(experts) * rows.max(columns)
            }
            (Role::Linear { .. }, &[rows, columns]) => rows.max(columns),
            (Role::Grouped { .. }, &[matrices, rows, columns]) => matrices * rows.max(columns),
            _ => 0,
        }
    }

    pub fn block(&self) -> Option<usize> {
        super::block_of(&self.name)
    }

    /// `None` unless it is one of a block's large matrices.
    pub fn input(&self) -> Option<InputId> {
        let (Role::Linear { group } | Role::Experts { group } | Role::Grouped { group, .. }) = self.role
        else {
            return None;
        };
        Some(InputId { stage: self.stage, block: self.block(), group })
    }

    pub fn is_routed(&self) -> bool {
        matches!(self.role, Role::Experts { .. })
    }

    /// The pieces in which it is read and written: each matrix of a stack, or else the whole.
    pub fn parts(&self) -> usize {
        if self.is_stack() { self.shape[0] } else { 1 }
    }

    pub fn is_stack(&self) -> bool {
        self.shape.len() == 3 && self.role != Role::Float
    }

    /// How many matrices have inputs of their own.
    pub fn matrices(&self) -> usize {
        if let Role::Grouped { parts, .. } = self.role { parts } else { self.parts() }
    }

    pub fn has_shape(&self, shape: &[usize]) -> bool {
        same_shape(shape, &self.shape)
    }

    pub fn check_shape(&self, found: &[usize]) -> Result<()> {
        check_shape(&self.name, found, &self.shape)
    }

    /// Refuses a table of expert numbers that would index outside the experts.
    pub fn check_lookup(&self, tensor: &Tensor) -> Result<()> {
        match self.role {
            Role::Lookup { experts } => check_expert_numbers(tensor, experts).within(&self.name),
            _ => Ok(()),
        }
    }
}

/// ggml does not record leading dimensions of one.
fn same_shape(a: &[usize], b: &[usize]) -> bool {
    a.iter().skip_while(|&&size| size == 1).eq(b.iter().skip_while(|&&size| size == 1))
}

pub fn check_shape(name: &str, found: &[usize], expected: &[usize]) -> Result<()> {
    ensure!(
        same_shape(found, expected),
        "{name} has the shape {found:?} where the hyperparameters give {expected:?}"
    );
    Ok(())
}

pub fn check_expert_numbers(table: &Tensor, experts: usize) -> Result<()> {
    ensure!(table.encoding().is_integer(), "it holds expert numbers, so it cannot be {}", table.encoding());
    let outside =
        table.to_f32().into_iter().enumerate().find(|(_, number)| !(0.0..experts as f32).contains(number));
    if let Some((index, number)) = outside {
        let token = index / table.columns();
        bail!("it sends token {token} to expert {number}, and there are {experts}; get an intact copy");
    }
    Ok(())
}
