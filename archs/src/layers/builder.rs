//! Hands a layer its weights. Each call both declares a tensor and loads it, so the two cannot disagree.
//!
//! To list a model's tensors, its layers are built with placeholders, as on PyTorch's meta device.

use denforge_formats::{Context, Result, Source, Tensor};
use denforge_kernels::{Backend, Rope};

use super::Table;
use crate::params::{DIVISORS_TENSOR, LongRope, Outline, RopeConfig};
use crate::pass::{Linear, Stack};
use crate::tensors::{HeadRows, Origin, Place, Placed, Role, SourceNames, Stored, weight_of};

#[derive(Clone, Copy)]
pub enum Weights<'a> {
    /// Placeholders. Only the names of the stored tensors are looked at.
    Listed(Stored<'a>),
    Loaded(&'a dyn Source),
}

/// Where the layer that is being built lies in the model.
#[derive(Clone, Default)]
pub struct Scope {
    pub block: Option<usize>,
    /// Such as `model.layers.3.mlp.`.
    pub source_prefix: String,
    /// Whether its tensors are declared by another stage.
    pub is_borrowed: bool,
    /// Whether its output is added to the stream as it is.
    pub writes_stream: bool,
}

impl Scope {
    /// The block's number replaces any `*` in `source_prefix`.
    pub fn of_block(block: usize, source_prefix: &str) -> Self {
        let source_prefix = source_prefix.replace('*', &block.to_string());
        Self { block: Some(block), source_prefix, ..Self::default() }
    }

    pub fn name(&self, name: &str) -> String {
        self.block.map_or_else(|| name.to_owned(), |block| format!("blk.{block}.{name}"))
    }

    pub fn source(&self, name: &str) -> String {
        format!("{}{name}", self.source_prefix)
    }
}

/// Methods take a GGUF name and a checkpoint's, both within the scope. A stem is a name without `.weight`.
pub struct Builder<'a, B> {
    pub backend: &'a B,
    pub weights: Weights<'a>,
    pub outline: &'a Outline,
    pub names: &'a SourceNames,
    pub table: &'a mut Table,
    pub scope: Scope,
}

/// It has two columns because a draft block cuts its projection in half.
fn placeholder() -> Result<Tensor> {
    Tensor::from_f32(vec![1, 2], &[0.0; 2])
}

impl<B: Backend> Builder<'_, B> {
    pub fn with_scope(&mut self, scope: Scope) -> Builder<'_, B> {
        Builder { table: self.table, scope, ..*self }
    }

    /// For a layer whose tensors a checkpoint keeps in this module.
    pub fn within(&mut self, module: &str) -> Builder<'_, B> {
        let source_prefix = self.scope.source(module) + ".";
        self.with_scope(Scope { source_prefix, ..self.scope })
    }

    /// For tensors that another stage declares, by their whole GGUF names. Sources are ignored.
    pub fn borrowing(&mut self) -> Builder<'_, B> {
        self.with_scope(Scope { is_borrowed: true, ..Scope::default() })
    }

    /// The place of the matrix that ends the layer.
    pub fn last_place(&self) -> Place {
        if self.scope.writes_stream { Place::WritesStream } else { Place::Last }
    }

    /// For the linear layer that ends the layer, which reads a new input.
    pub fn last_input(&mut self) -> Placed {
        self.table.new_input().at(self.last_place())
    }

    /// Gives the whole GGUF name.
    pub fn declare(
        &mut self,
        name: &str,
        source: &str,
        shape: &[usize],
        role: impl Into<Placed>,
        origin: Origin,
    ) -> String {
        let name = self.scope.name(name);
        if !self.scope.is_borrowed {
            self.table.declare(name.clone(), self.scope.source(source), shape, role.into(), origin);
        }
        name
    }

    pub fn declare_if_stored(&mut self, stem: &str, source: &str, shape: &[usize], role: Role) {
        let Weights::Listed(stored) = self.weights else { return };
        if stored.has(&self.scope.name(&weight_of(stem)), &self.scope.source(&weight_of(source))) {
            self.declare(&weight_of(stem), &weight_of(source), shape, role, Origin::Copied);
        }
    }

    /// Moves a weight right behind another in a file's order, if both were declared.
    pub fn move_after(&mut self, stem: &str, other: &str) {
        let place = |stem| self.table.position(&self.scope.name(&weight_of(stem)));
        if let Some((from, to)) = place(stem).zip(place(other)).filter(|(from, to)| from > to) {
            self.table.specs[to + 1..=from].rotate_right(1);
        }
    }

    /// Takes a whole GGUF name.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.weights {
            Weights::Listed(_) => placeholder(),
            Weights::Loaded(source) => source.tensor(name),
        }
    }

    pub fn is_listing(&self) -> bool {
        matches!(self.weights, Weights::Listed(_))
    }

    /// A small tensor that stays in F32. While listing there are no values.
    pub fn values(&mut self, name: &str, source: &str, shape: &[usize], origin: Origin) -> Result<Vec<f32>> {
        let name = self.declare(name, source, shape, Role::Float, origin);
        Ok(if self.is_listing() { Vec::new() } else { self.tensor(&name)?.to_f32() })
    }

    pub fn upload(&self, values: &[f32], columns: usize) -> Result<B::Buf> {
        if self.is_listing() { self.zeros(1) } else { self.backend.upload(values, columns) }
    }

    pub fn zeros(&self, columns: usize) -> Result<B::Buf> {
        self.backend.zeros(1, if self.is_listing() { 1 } else { columns })
    }

    pub fn vector(&mut self, name: &str, source: &str, shape: &[usize], origin: Origin) -> Result<B::Buf> {
        let values = self.values(name, source, shape, origin)?;
        self.upload(&values, values.len())
    }

    /// A convolution's weights, with a row for each tap.
    pub fn taps(&mut self, channels: usize, taps: usize) -> Result<B::Buf> {
        let origin = Origin::Reshaped(vec![channels, 1, taps]);
        let values = self.values("ssm_conv1d.weight", "conv1d.weight", &[channels, taps], origin)?;
        self.upload_taps(&values, taps)
    }

    /// Takes each channel's taps in turn.
    pub fn upload_taps(&self, values: &[f32], taps: usize) -> Result<B::Buf> {
        let rows = self.upload(values, taps)?;
        if self.is_listing() { Ok(rows) } else { self.backend.transpose(&rows) }
    }

    /// As [`Self::linear`] with no bias, by whole names.
    pub fn matrix(
        &mut self,
        name: &str,
        source: &str,
        shape: [usize; 2],
        role: impl Into<Placed>,
    ) -> Result<Linear<B>> {
        let name = self.declare(name, source, &shape, role, Origin::Copied);
        let tensor = self.tensor(&name)?;
        // ggml does not record leading dimensions of one, so a single row may come as a vector.
        let weight = self.backend.matrix(tensor.slice(0..tensor.rows())).within(&name)?;
        Ok(Linear { name, weight, bias: None })
    }

    /// `shape` is the outputs and then the inputs. It has a bias if the outline lists its stem.
    pub fn linear(
        &mut self,
        stem: &str,
        source: &str,
        shape: [usize; 2],
        role: impl Into<Placed>,
    ) -> Result<Linear<B>> {
        let mut linear = self.matrix(&weight_of(stem), &weight_of(source), shape, role)?;
        if self.outline.biased.contains(&stem) {
            let [name, source] = [stem, source].map(|stem| format!("{stem}.bias"));
            linear.bias = Some(self.vector(&name, &source, &shape[..1], Origin::Copied)?);
        }
        Ok(linear)
    }

    /// As [`Self::linear`], where llama.cpp would ignore a tensor scale or fail on it.
    pub fn unscaled(
        &mut self,
        stem: &str,
        source: &str,
        shape: [usize; 2],
        role: impl Into<Placed>,
    ) -> Result<Linear<B>> {
        let first = self.table.specs.len();
        let linear = self.linear(stem, source, shape, role)?;
        self.table.specs[first].takes_scale = false;
        Ok(linear)
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        match self.weights {
            Weights::Listed(_) => Ok(vec![placeholder()?]),
            Weights::Loaded(source) => source.matrices(name),
        }
    }

    /// A matrix for each head, which reads that head's slice of the input.
    pub fn head_stack(
        &mut self,
        stem: &str,
        source: &str,
        shape: [usize; 3],
        rows: HeadRows,
    ) -> Result<Stack<B>> {
        let role = Role::Grouped { group: self.table.new_group(), parts: shape[0] };
        let name = self.declare(&weight_of(stem), &weight_of(source), &shape, role, Origin::HeadRows(rows));
        self.table.last().may_stay_whole(self.scope.name("attn_kv_b.weight"));
        Ok(Stack { weights: self.backend.stack(self.matrices(&name)?).within(&name)?, name, biases: None })
    }

    /// A matrix for each expert, whose number replaces the `*` in `source`.
    pub fn experts(&mut self, stem: &str, source: &str, shape: [usize; 3], role: Placed) -> Result<Stack<B>> {
        let name = self.declare(&weight_of(stem), &weight_of(source), &shape, role, Origin::Copied);
        let matrices = self.matrices(&name)?;
        let weights = self.backend.experts(matrices, self.scope.block.unwrap_or(0)).within(&name)?;
        Ok(Stack { name, weights, biases: None })
    }

    /// One matrix, cut into `parts` runs of rows that each read their own slice of the input.
    pub fn grouped(
        &mut self,
        stem: &str,
        source: &str,
        shape: [usize; 2],
        parts: usize,
        group: usize,
    ) -> Result<Stack<B>> {
        let role = Role::Grouped { group, parts };
        let name = self.declare(&weight_of(stem), &weight_of(source), &shape, role, Origin::Copied);
        let tensor = self.tensor(&name)?;
        let rows = shape[0] / parts;
        let cut = (0..parts).map(|part| tensor.slice(part * rows..(part + 1) * rows));
        let matrices = if self.is_listing() { vec![placeholder()?] } else { cut.collect() };
        Ok(Stack { weights: self.backend.stack(matrices).within(&name)?, name, biases: None })
    }

    /// With LongRoPE, that of short sequences.
    pub fn rope(&self, rope: &RopeConfig) -> Result<Rope> {
        match (&rope.divisors, &rope.long) {
            (_, Some(_)) => self.rope_divided_by(rope, LongRope::SHORT_TENSOR),
            (Some(_), _) => self.rope_divided_by(rope, DIVISORS_TENSOR),
            _ => Ok(rope.rotation(&[])),
        }
    }

    pub fn rope_divided_by(&self, rope: &RopeConfig, tensor: &str) -> Result<Rope> {
        let Weights::Loaded(source) = self.weights else { return Ok(rope.rotation(&[])) };
        Ok(rope.rotation(&source.tensor(tensor)?.to_f32()))
    }
}
