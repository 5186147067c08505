//! Reads a tensor from a checkpoint, as its origin says.

use std::ops::Range;

use denforge_formats::integers::Width;
use denforge_formats::{Context, Encoding, Result, RowTable, Tensor, TensorInfo, bail, ensure, row_runs};

use super::checkpoint::Checkpoint;
use super::origin::{HeadRows, Origin};
use super::spec::{Role, TensorSpec, check_expert_numbers, check_shape};
use super::transposition::transposed;

impl TensorSpec {
    /// The rows in which each part streams. `None` stands for all of a part that is small, or cannot be cut.
    pub fn runs(&self) -> Vec<Option<Range<usize>>> {
        let unit = match self.origin {
            _ if self.transposition.is_some() || matches!(self.role, Role::Lookup { .. }) => {
                return vec![None];
            }
            Origin::InterleavedHeads { head_dim } => head_dim,
            Origin::Copied => 1,
            Origin::Stacked(ref pieces) => return stacked_runs(pieces, self.shape[1]),
            _ => return vec![None],
        };
        let &[rows, columns] = self.part_shape() else { return vec![None] };
        row_runs(rows, columns, unit).map(|run| (run.len() < rows).then_some(run)).collect()
    }

    fn part_shape(&self) -> &[usize] {
        if self.is_stack() { &self.shape[1..] } else { &self.shape }
    }

    pub(super) fn source_of(&self, part: usize) -> String {
        self.source.replace('*', &part.to_string())
    }

    /// The names of its weights in a checkpoint.
    pub(super) fn sources(&self) -> Vec<String> {
        match &self.origin {
            Origin::Computed(_) | Origin::Zeros => Vec::new(),
            Origin::SideBySide(other) | Origin::Product(other) => vec![self.source.clone(), other.clone()],
            Origin::Stacked(pieces) => pieces.iter().map(|(name, _)| name.clone()).collect(),
            Origin::HeadRows(_) => vec![self.source.clone()],
            _ => (0..self.parts()).map(|part| self.source_of(part)).collect(),
        }
    }

    /// The shape of each of them.
    pub(super) fn source_shape(&self) -> Vec<usize> {
        match &self.origin {
            Origin::Reshaped(shape) => shape.clone(),
            Origin::NegatedExp => vec![self.shape[0]],
            Origin::SideBySide(_) => vec![self.shape[0], self.shape[1] / 2],
            Origin::EveryOtherColumn(_) => vec![self.shape[0], self.shape[1] * 2],
            Origin::Rows(rows) => [&[rows.all], &self.shape[1..]].concat(),
            Origin::HeadRows(rows) => {
                vec![self.shape[0] * rows.per_head, self.shape[if rows.is_transposed { 1 } else { 2 }]]
            }
            _ => self.part_shape().to_vec(),
        }
    }

    /// Every tensor of the checkpoint that goes into it.
    pub fn source_names(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let with_scales = |name: String| checkpoint.scale_names(&name).into_iter().chain([name]);
        self.sources().into_iter().flat_map(with_scales).chain(self.factors.clone()).collect()
    }

    /// Checks the checkpoint's headers, and gives the type in which it holds the tensor.
    pub fn info_in(&self, checkpoint: &Checkpoint) -> Result<TensorInfo> {
        let is_lookup = matches!(self.role, Role::Lookup { .. });
        let mut expected = self.source_shape();
        let mut stored = None;
        for (index, source) in self.sources().into_iter().enumerate() {
            if let Origin::Stacked(pieces) = &self.origin {
                expected[0] = pieces[index].1;
            }
            let TensorInfo { name, encoding, shape, .. } = checkpoint.info(&source)?;
            ensure!(
                shape == expected,
                "{name} has the shape {shape:?} where the hyperparameters give {expected:?}"
            );
            let fits = if is_lookup {
                encoding.is_integer()
            } else {
                encoding == Encoding::Q4_0 || !matches!(encoding, Encoding::Other(_))
            };
            ensure!(fits, "{name} cannot be of the type {encoding}");
            let first = *stored.get_or_insert(encoding);
            ensure!(encoding == first, "{name} is {encoding}, but the first expert of its layer is {first}");
        }
        let encoding = match self.origin {
            _ if is_lookup => Encoding::I32,
            Origin::NegatedExp
            | Origin::PlusOne
            | Origin::SideBySide(_)
            | Origin::Product(_)
            | Origin::EveryOtherColumn(_) => Encoding::F32,
            Origin::HeadRows(HeadRows { is_transposed: true, .. }) => {
                stored.filter(|stored| stored.is_float()).unwrap_or(Encoding::F32)
            }
            _ => stored
                .filter(|&stored| self.transposition.is_none_or(|transposition| transposition.keeps(stored)))
                .unwrap_or(Encoding::F32),
        };
        if let Some(factors) = &self.factors {
            let TensorInfo { name, encoding, shape, .. } = checkpoint.info(factors)?;
            ensure!(encoding.is_float(), "{name} cannot be of the type {encoding}");
            check_shape(&name, &shape, &[self.parts()])?;
        }
        let scaled = matches!(encoding, Encoding::Nvfp4(_)) || self.factors.is_some();
        Ok(TensorInfo { name: self.name.clone(), encoding, shape: self.shape.clone(), scaled })
    }

    /// The factor of its FP4 activations, if the checkpoint has one. Of a stack's, the one with the most range.
    pub fn input_scale_in(&self, checkpoint: &Checkpoint) -> Result<Option<f32>> {
        let scales = self.sources().into_iter().map(|source| checkpoint.input_scale(&source));
        Ok(scales.collect::<Result<Vec<_>>>()?.into_iter().flatten().reduce(f32::max))
    }

    /// Whether each of its matrices is FP8 with a single scale.
    pub fn has_one_fp8_scale_in(&self, checkpoint: &Checkpoint) -> bool {
        let sources = self.sources();
        let scale_of =
            |name: &String| Some(checkpoint.stored_name(checkpoint.scale_names(name).first()?).to_owned());
        let share_one = || sources.iter().all(|name| scale_of(name) == scale_of(&sources[0]));
        let is_one_for_each = sources.len() == self.parts() || (self.role == Role::Table && share_one());
        is_one_for_each && sources.iter().all(|name| checkpoint.has_one_fp8_scale(name))
    }

    /// `None` unless the checkpoint has it as small integers.
    pub fn integer_width_in(&self, checkpoint: &Checkpoint) -> Option<Width> {
        checkpoint.integer_width(self.sources().first()?)
    }

    pub fn table_in(&self, checkpoint: &Checkpoint) -> Result<RowTable> {
        let mut table = RowTable::default();
        for source in self.sources() {
            let scales =
                checkpoint.scale_names(&source).first().map(|name| checkpoint.raw(name)).transpose()?;
            table.push(checkpoint.raw(&source)?, scales).within(checkpoint.stored_name(&source))?;
        }
        Ok(table)
    }

    /// Whether loading it gives the checkpoint's own bytes.
    pub fn is_view_of(&self, checkpoint: &Checkpoint) -> bool {
        matches!(self.origin, Origin::Copied | Origin::Reshaped(_))
            && self.transposition.is_none()
            && self.sources().iter().all(|name| {
                checkpoint.scale_names(name).is_empty()
                    && !checkpoint.is_merged(name)
                    && checkpoint.picked(name).is_none()
            })
    }

    /// The base's type, if an adapter is merged into it.
    pub fn type_before_merging(&self, checkpoint: &Checkpoint) -> Option<Encoding> {
        let merged = self.sources().into_iter().find(|name| checkpoint.is_merged(name))?;
        Some(checkpoint.stored_info(&merged).ok()?.encoding)
    }

    /// As [`Self::load_from`], with the rows in the checkpoint's order, for messages that point at a weight.
    pub fn stored_in(
        &self,
        checkpoint: &Checkpoint,
        part: usize,
        run: Option<Range<usize>>,
    ) -> Result<Tensor> {
        let from_values = |values: &[f32]| Tensor::from_f32(self.shape.clone(), values);
        let source = self.source_of(part);
        let stored = match &self.origin {
            Origin::Computed(values) => return from_values(values),
            Origin::Zeros => return from_values(&vec![0.0; self.shape.iter().product()]),
            Origin::Stacked(pieces) => return stacked_rows(checkpoint, pieces, run),
            Origin::HeadRows(rows) => checkpoint.load_rows(&source, Some(rows.of_head(part)))?,
            Origin::Rows(rows) => {
                let whole = checkpoint.load(&source)?;
                let origins = Vec::from_iter(rows.own.iter().cloned().flatten());
                let own = whole.gathered(origins.len(), |row| origins[row]);
                whole.release();
                own
            }
            _ => checkpoint.load_rows(&source, run)?,
        };
        if let Role::Lookup { experts } = self.role {
            check_expert_numbers(&stored, experts).within(checkpoint.stored_name(&source))?;
            let numbers = stored.to_f32().into_iter().flat_map(|number| (number as i32).to_le_bytes());
            return Tensor::new(Encoding::I32, self.shape.clone(), numbers.collect::<Vec<u8>>());
        }
        let mapped =
            |map: fn(f32) -> f32| from_values(&stored.to_f32().into_iter().map(map).collect::<Vec<_>>());
        match &self.origin {
            Origin::Reshaped(_) => stored.reshaped(self.shape.clone()),
            Origin::NegatedExp => mapped(|log| -log.exp()),
            Origin::PlusOne => mapped(|difference| 1.0 + difference),
            Origin::EveryOtherColumn(first) => {
                from_values(&Vec::from_iter(stored.to_f32().into_iter().skip(*first).step_by(2)))
            }
            Origin::SideBySide(right) => {
                let columns = stored.columns();
                let left = stored.to_f32();
                let right = checkpoint.load(right)?.to_f32();
                let rows = left.chunks(columns).zip(right.chunks(columns)).flat_map(<[_; 2]>::from);
                from_values(&rows.collect::<Vec<_>>().concat())
            }
            Origin::Product(other) => {
                let pairs = stored.to_f32().into_iter().zip(checkpoint.load(other)?.to_f32());
                from_values(&pairs.map(|(left, right)| left * right).collect::<Vec<_>>())
            }
            _ => Ok(stored),
        }
    }

    /// One of the [runs](Self::runs) of one part, in GGUF's conventions.
    pub fn load_from(
        &self,
        checkpoint: &Checkpoint,
        part: usize,
        run: Option<Range<usize>>,
    ) -> Result<Tensor> {
        let mut tensor = self.stored_in(checkpoint, part, run)?;
        if let Origin::InterleavedHeads { head_dim } = self.origin {
            let interleaved = tensor.reordered(|row| {
                let within = row % head_dim;
                row - within + within / 2 + within % 2 * (head_dim / 2)
            });
            tensor.release();
            tensor = interleaved;
        }
        if let Origin::HeadRows(HeadRows { is_transposed: true, .. }) = self.origin {
            tensor = transposed(&tensor)?;
        }
        if let Some(factors) = &self.factors {
            let scale = tensor.scale_of_row(0) * checkpoint.load(factors)?.to_f32()[part];
            let name = checkpoint.stored_name(factors);
            ensure!(scale.is_normal(), "{name} gives expert {part} the scale {scale}; get an intact copy");
            tensor = tensor.with_scales(vec![scale])?;
        }
        match self.transposition {
            Some(transposition) => transposition.apply(&tensor),
            None => Ok(tensor),
        }
    }
}

/// No run spans two pieces.
fn stacked_runs(pieces: &[(String, usize)], columns: usize) -> Vec<Option<Range<usize>>> {
    let mut runs = Vec::new();
    let mut first = 0;
    for &(_, rows) in pieces {
        runs.extend(row_runs(rows, columns, 1).map(|run| Some(first + run.start..first + run.end)));
        first += rows;
    }
    runs
}

fn stacked_rows(
    checkpoint: &Checkpoint,
    pieces: &[(String, usize)],
    run: Option<Range<usize>>,
) -> Result<Tensor> {
    let mut first = 0;
    for (name, rows) in pieces {
        if let Some(run) = run.as_ref().filter(|run| run.start >= first && run.end <= first + rows) {
            return checkpoint.load_rows(name, Some(run.start - first..run.end - first));
        }
        first += rows;
    }
    bail!("{} is too large to be read whole", pieces[0].0)
}
