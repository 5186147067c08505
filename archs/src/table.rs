//! An architecture's tensor table, and how each row is read from a checkpoint.

use std::ops::Range;

use denforge_formats::{Context, Encoding, Result, Tensor, TensorInfo, ensure, row_runs};

use crate::Checkpoint;
use crate::fused::Fused;
use crate::transposition::Transposition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    Head,
    /// Layers of one stage with the same `group` read the same input. Groups run in order.
    Linear {
        group: usize,
    },
    /// A stack with a matrix for each expert.
    Experts {
        group: usize,
    },
    /// A matrix whose rows fall into `parts`, each with its own slice of the input.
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

/// Where a checkpoint has the tensor.
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Copied(String),
    /// transformers rotates the two halves of each head; GGUF interleaves them as adjacent pairs.
    InterleavedHeads {
        source: String,
        head_dim: usize,
    },
    /// One tensor for each expert, whose number replaces the `*`.
    Stacked(String),
    /// The same values under this other shape.
    Reshaped(String, Vec<usize>),
    /// `-exp` of a vector.
    NegatedExp(String),
    /// A norm's weight, stored as its difference from one.
    PlusOne(String),
    /// Two matrices of this shape, whose rows are joined.
    SideBySide([String; 2], [usize; 2]),
    /// Derived from the config.
    Computed(Vec<f32>),
    Zeros,
}

#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// The GGUF name.
    pub name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    pub(crate) origin: Origin,
    /// Applied to what `origin` gives.
    pub(crate) transposition: Option<Transposition>,
    pub(crate) fused: Option<Fused>,
    /// A checkpoint's vector with a factor for each expert, which joins that expert's tensor scale.
    pub(crate) factors: Option<String>,
    /// The first stage that uses it, or [`Self::DRAFT`].
    pub stage: usize,
    /// Whether llama.cpp applies a tensor scale to it.
    pub takes_scale: bool,
}

/// Gathers specs under the current stage and prefixes.
#[derive(Default)]
pub(crate) struct Table {
    pub specs: Vec<TensorSpec>,
    stage: usize,
    prefix: String,
    source_prefix: String,
}

impl Table {
    pub fn enter(&mut self, stage: usize, prefix: &str, source_prefix: &str) {
        (self.stage, self.prefix, self.source_prefix) = (stage, prefix.to_owned(), source_prefix.to_owned());
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn source(&self, name: &str) -> String {
        format!("{}{name}", self.source_prefix)
    }

    pub fn derive(&mut self, name: &str, origin: Origin, shape: &[usize], role: Role) -> &mut TensorSpec {
        // llama.cpp skips draft blocks unless asked for them, and then fails on their scales.
        let takes_scale = matches!(role, Role::Linear { .. } | Role::Experts { .. } | Role::Head)
            && self.stage != TensorSpec::DRAFT;
        let (name, index) = (self.name(name), self.specs.len());
        self.specs.push(TensorSpec {
            name,
            shape: shape.to_vec(),
            role,
            origin,
            transposition: None,
            fused: None,
            factors: None,
            stage: self.stage,
            takes_scale,
        });
        &mut self.specs[index]
    }

    pub fn copy(&mut self, name: &str, source: &str, shape: &[usize], role: Role) -> &mut TensorSpec {
        let origin = if matches!(role, Role::Experts { .. }) { Origin::Stacked } else { Origin::Copied };
        self.derive(name, origin(self.source(source)), shape, role)
    }

    /// As [`Self::copy`], with `.weight` after both names.
    pub fn weight(&mut self, stem: &str, source: &str, shape: &[usize], role: Role) -> &mut TensorSpec {
        self.copy(&format!("{stem}.weight"), &format!("{source}.weight"), shape, role)
    }

    /// `ffn_{gate,up,down}{suffix}`. `shape` is the gate's, and gate and up are in `group`, down in the next.
    pub fn feed_forward(&mut self, suffix: &str, sources: [String; 3], shape: &[usize], groups: [usize; 2]) {
        let role = |group| if shape.len() == 3 { Role::Experts { group } } else { Role::Linear { group } };
        let (mut down, [gate_source, up_source, down_source]) = (shape.to_vec(), sources);
        down.swap(shape.len() - 2, shape.len() - 1);
        self.weight(&format!("ffn_gate{suffix}"), &gate_source, shape, role(groups[0]));
        self.weight(&format!("ffn_up{suffix}"), &up_source, shape, role(groups[0]));
        if shape.len() == 3 {
            self.may_fuse(&format!("ffn_gate_up{suffix}"));
        }
        self.weight(&format!("ffn_down{suffix}"), &down_source, &down, role(groups[1]));
    }
}

/// The sources for [`Table::feed_forward`], as transformers names them.
pub(crate) fn projections(stem: &str) -> [String; 3] {
    ["gate", "up", "down"].map(|part| format!("{stem}.{part}_proj"))
}

/// The number that follows `prefix` in a tensor's name, and the rest of the name.
pub(crate) fn layer_of<'a>(name: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let (layer, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// ggml does not record leading dimensions of one.
fn same_shape(a: &[usize], b: &[usize]) -> bool {
    a.iter().skip_while(|&&size| size == 1).eq(b.iter().skip_while(|&&size| size == 1))
}

pub(crate) fn check_shape(name: &str, found: &[usize], expected: &[usize]) -> Result<()> {
    ensure!(
        same_shape(found, expected),
        "{name} has the shape {found:?} where the hyperparameters give {expected:?}"
    );
    Ok(())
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
            _ => 0,
        }
    }

    pub fn block(&self) -> Option<usize> {
        self.name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
    }

    /// The pieces in which it is read and written: each matrix of a stack, or else the whole.
    pub fn parts(&self) -> usize {
        if matches!(self.role, Role::Experts { .. }) { self.shape[0] } else { 1 }
    }

    /// The rows in which each part streams. `None` stands for all of a part that is small, or cannot be cut.
    pub fn runs(&self) -> Vec<Option<Range<usize>>> {
        let unit = match self.origin {
            _ if self.transposition.is_some() || matches!(self.role, Role::Lookup { .. }) => {
                return vec![None];
            }
            Origin::InterleavedHeads { head_dim, .. } => head_dim,
            Origin::Copied(_) | Origin::Stacked(_) => 1,
            _ => return vec![None],
        };
        let part = &self.shape[usize::from(matches!(self.role, Role::Experts { .. }))..];
        let &[rows, columns] = part else { return vec![None] };
        row_runs(rows, columns, unit).map(|run| (run.len() < rows).then_some(run)).collect()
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

    /// The name and shape of one part in a checkpoint.
    fn source(&self, part: usize) -> Option<(String, &[usize])> {
        match &self.origin {
            Origin::Copied(source) | Origin::PlusOne(source) | Origin::InterleavedHeads { source, .. } => {
                Some((source.clone(), &self.shape))
            }
            Origin::Stacked(pattern) => Some((pattern.replace('*', &part.to_string()), &self.shape[1..])),
            Origin::Reshaped(source, shape) => Some((source.clone(), shape)),
            Origin::NegatedExp(source) => Some((source.clone(), &self.shape[..1])),
            Origin::SideBySide(sources, shape) => Some((sources[part].clone(), shape)),
            Origin::Computed(_) | Origin::Zeros => None,
        }
    }

    fn sources(&self) -> impl Iterator<Item = (String, &[usize])> {
        let count = if matches!(self.origin, Origin::SideBySide(..)) { 2 } else { self.parts() };
        (0..count).filter_map(|part| self.source(part))
    }

    /// Every tensor of the checkpoint that goes into it.
    pub fn source_names(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let weights = self.sources().map(|(name, _)| name);
        let names = weights.flat_map(|name| checkpoint.scale_names(&name).into_iter().chain([name]));
        names.chain(self.factors.clone()).collect()
    }

    /// Checks the checkpoint's headers, and gives the type in which it holds the tensor.
    pub fn info_in(&self, checkpoint: &Checkpoint) -> Result<TensorInfo> {
        let (is_lookup, mut stored) = (matches!(self.role, Role::Lookup { .. }), None);
        for (source, expected) in self.sources() {
            let TensorInfo { name, encoding, shape, .. } = checkpoint.info(&source)?;
            ensure!(
                shape == expected,
                "{name} has the shape {shape:?} where the hyperparameters give {expected:?}"
            );
            let is_weight = !matches!(encoding, Encoding::Other(_));
            ensure!(
                if is_lookup { encoding.is_integer() } else { is_weight },
                "{name} cannot be of the type {encoding}"
            );
            let first = *stored.get_or_insert(encoding);
            ensure!(encoding == first, "{name} is {encoding}, but the first expert of its layer is {first}");
        }
        let encoding = match self.origin {
            _ if is_lookup => Encoding::I32,
            Origin::NegatedExp(_) | Origin::PlusOne(_) | Origin::SideBySide(..) => Encoding::F32,
            _ => stored
                .filter(|&stored| self.transposition.is_none_or(|transposition| transposition.keeps(stored)))
                .unwrap_or(Encoding::F32),
        };
        if let Some(TensorInfo { name, encoding, shape, .. }) =
            self.factors.as_ref().map(|name| checkpoint.info(name)).transpose()?
        {
            ensure!(encoding.is_float(), "{name} cannot be of the type {encoding}");
            check_shape(&name, &shape, &[self.parts()])?;
        }
        Ok(TensorInfo {
            name: self.name.clone(),
            encoding,
            shape: self.shape.clone(),
            scaled: matches!(encoding, Encoding::Nvfp4(_)) || self.factors.is_some(),
        })
    }

    /// The name of the one tensor whose values it has, in whatever order.
    pub fn plain_source(&self) -> Option<&str> {
        match &self.origin {
            Origin::Copied(source) | Origin::InterleavedHeads { source, .. } => Some(source),
            _ => None,
        }
    }

    /// Whether loading it gives the checkpoint's own bytes.
    pub fn is_view_of(&self, checkpoint: &Checkpoint) -> bool {
        let is_plain = matches!(self.origin, Origin::Copied(_) | Origin::Stacked(_) | Origin::Reshaped(..));
        is_plain
            && self.transposition.is_none()
            && self.sources().all(|(name, _)| checkpoint.scale_names(&name).is_empty())
    }

    /// Undoes GGUF's order of the rows.
    pub fn in_source_order(&self, tensor: &Tensor) -> Tensor {
        let Origin::InterleavedHeads { head_dim, .. } = self.origin else { return tensor.clone() };
        tensor.reordered(|row| {
            let within = row % head_dim;
            row - within + 2 * (within % (head_dim / 2)) + within / (head_dim / 2)
        })
    }

    /// As [`Self::load_from`], with the rows in the checkpoint's order, for messages that point at a weight.
    pub fn stored_in(
        &self,
        checkpoint: &Checkpoint,
        part: usize,
        run: Option<Range<usize>>,
    ) -> Result<Tensor> {
        match &self.origin {
            Origin::InterleavedHeads { source, .. } => load_run(checkpoint, source, run),
            _ => self.derive_from(checkpoint, part, run),
        }
    }

    /// One of the [runs](Self::runs) of one part, in GGUF's conventions.
    pub fn load_from(
        &self,
        checkpoint: &Checkpoint,
        part: usize,
        run: Option<Range<usize>>,
    ) -> Result<Tensor> {
        let mut tensor = self.derive_from(checkpoint, part, run)?;
        if let Some(factors) = &self.factors {
            let scale = tensor.scale_of_row(0) * checkpoint.load(factors)?.to_f32()[part];
            let name = checkpoint.stored_name(factors);
            ensure!(scale.is_normal(), "{name} gives expert {part} the scale {scale}; get an intact copy");
            tensor = tensor.with_scales(vec![scale])?;
        }
        self.transposition.map_or_else(|| Ok(tensor.clone()), |transposition| transposition.apply(&tensor))
    }

    fn derive_from(&self, checkpoint: &Checkpoint, part: usize, run: Option<Range<usize>>) -> Result<Tensor> {
        let shape = || self.shape.clone();
        let Some((source, _)) = self.source(part) else {
            return match &self.origin {
                Origin::Computed(values) => Tensor::from_f32(shape(), values),
                _ => Tensor::from_f32(shape(), &vec![0.0; self.shape.iter().product()]),
            };
        };
        let stored = load_run(checkpoint, &source, run)?;
        if let Role::Lookup { experts } = self.role {
            check_expert_numbers(&stored, experts).within(checkpoint.stored_name(&source))?;
            let numbers = stored.to_f32().into_iter().flat_map(|number| (number as i32).to_le_bytes());
            return Tensor::new(Encoding::I32, shape(), numbers.collect::<Vec<u8>>());
        }
        let mapped = |map: fn(f32) -> f32| {
            Tensor::from_f32(shape(), &stored.to_f32().into_iter().map(map).collect::<Vec<_>>())
        };
        match self.origin {
            Origin::InterleavedHeads { head_dim, .. } => {
                let interleaved = stored.reordered(|row| {
                    let within = row % head_dim;
                    row - within + within / 2 + within % 2 * (head_dim / 2)
                });
                stored.release();
                Ok(interleaved)
            }
            Origin::Reshaped(..) => stored.reshaped(shape()),
            Origin::SideBySide([_, ref right], [_, columns]) => {
                let (left, right) = (stored.to_f32(), checkpoint.load(right)?.to_f32());
                let rows = left.chunks(columns).zip(right.chunks(columns)).flat_map(<[_; 2]>::from);
                Tensor::from_f32(shape(), &rows.collect::<Vec<_>>().concat())
            }
            Origin::NegatedExp(_) => mapped(|log| -log.exp()),
            Origin::PlusOne(_) => mapped(|difference| 1.0 + difference),
            _ => Ok(stored),
        }
    }
}

fn load_run(checkpoint: &Checkpoint, name: &str, run: Option<Range<usize>>) -> Result<Tensor> {
    run.map_or_else(|| checkpoint.load(name), |rows| checkpoint.load_rows(name, rows))
}

pub(crate) fn check_expert_numbers(table: &Tensor, experts: usize) -> Result<()> {
    ensure!(table.encoding().is_integer(), "it holds expert numbers, so it cannot be {}", table.encoding());
    let outside =
        table.to_f32().into_iter().enumerate().find(|(_, number)| !(0.0..experts as f32).contains(number));
    if let Some((index, number)) = outside {
        let token = index / table.columns();
        denforge_formats::bail!(
            "it sends token {token} to expert {number}, and there are {experts}; get an intact copy"
        );
    }
    Ok(())
}
