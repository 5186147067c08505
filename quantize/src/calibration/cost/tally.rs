//! Adds up operations, and knows those of a forward pass.

use std::cmp::Ordering;

use denforge_archs::{Memory, Role, TensorSpec};
use denforge_formats::{Encoding, Result};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Phase, sweep};

use super::operation::{FOR_EACH_STATE, NARROW_TOKENS, Operation};
use crate::Choice;
use crate::calibration::batches::batch_tokens;
use crate::calibration::job::is_tied_head;

pub const FLOAT: f64 = size_of::<f32>() as f64;
/// For each matrix of a pass: its product, and what comes before and after.
const LAUNCHES: f64 = 3.0;

/// A matrix, or a stack of them.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub spec: &'a TensorSpec,
    /// Among the model's specs.
    pub index: usize,
    pub source: Encoding,
    pub weights: f64,
    pub columns: f64,
    /// The share of the tokens that each weight meets.
    pub share: f64,
}

impl Matrix<'_> {
    /// Of all its parts.
    pub fn rows(&self) -> f64 {
        self.weights / self.columns
    }

    /// Which of its stage's inputs it reads. Routers and their like come first.
    pub fn input(&self) -> Option<usize> {
        match self.spec.role {
            Role::Linear { group } | Role::Experts { group } | Role::Grouped { group, .. } => Some(group),
            Role::Head => Some(usize::MAX),
            _ => None,
        }
    }
}

pub struct Shapes<'a> {
    pub model: &'a Model,
    /// Every tensor.
    pub tensors: Vec<Matrix<'a>>,
    /// What each stage multiplies by. The last is the head.
    pub stages: Vec<Vec<Matrix<'a>>>,
    /// `None` on the CPU.
    pub free_on_card: Option<usize>,
    /// In one of calibration's batches.
    pub batch_tokens: usize,
}

impl<'a> Shapes<'a> {
    pub fn of<B: Backend>(backend: &B, model: &'a Model) -> Result<Self> {
        let mut tensors = Vec::new();
        for (index, spec) in model.specs.iter().enumerate() {
            let info = model.info(spec)?;
            tensors.push(Matrix {
                spec,
                index,
                source: info.encoding,
                weights: info.elements() as f64,
                columns: info.columns() as f64,
                share: model.arch.share_of_tokens(spec),
            });
        }
        let head = sweep::steps_per_token(model) as usize;
        let mut stages = vec![Vec::new(); head + 1];
        for &matrix in &tensors {
            let TensorSpec { role, stage, shape, .. } = matrix.spec;
            match role {
                _ if *stage == TensorSpec::DRAFT || shape.len() < 2 => {}
                _ if is_tied_head(model, matrix.spec) => stages[head].push(matrix),
                Role::Embedding | Role::Table | Role::Lookup { .. } => {}
                _ => stages[*stage].push(matrix),
            }
        }
        let free_on_card = backend.usage()?.free_bytes.map(|bytes| bytes as usize);
        Ok(Self { model, tensors, stages, free_on_card, batch_tokens: batch_tokens::<B>() })
    }

    pub fn head(&self) -> usize {
        self.stages.len() - 1
    }

    pub fn stream_width(&self) -> f64 {
        self.model.arch.dimensions().stream_width as f64
    }

    pub fn vocabulary(&self) -> f64 {
        self.model.arch.dimensions().vocabulary as f64
    }
}

/// Whose weights a pass multiplies by.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    Source,
    File(&'a [Choice]),
    /// The source's, with every large matrix in this type.
    All(Encoding),
}

impl Weights<'_> {
    fn encoding(self, matrix: &Matrix) -> Encoding {
        match self {
            Self::File(choices) => choices[matrix.index].target.encoding,
            Self::All(encoding) if !matches!(matrix.spec.role, Role::Float | Role::Precise) => encoding,
            _ => matrix.source,
        }
    }

    pub fn bytes(self, matrix: &Matrix) -> f64 {
        matrix.weights * self.encoding(matrix).bits() / 8.0
    }
}

/// Some tokens on their way through a model.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub weights: Weights<'a>,
    pub activations: Activations,
    pub tokens: f64,
    pub in_batch: usize,
    pub in_sequence: usize,
}

impl Pass<'_> {
    pub fn batches(&self) -> f64 {
        (self.tokens / self.in_batch as f64).ceil()
    }
}

pub struct Entry {
    pub phase: Phase,
    pub operation: Operation,
    pub is_on_host: bool,
    pub amount: f64,
}

pub struct Tally<'a> {
    pub shapes: &'a Shapes<'a>,
    /// What further operations count for.
    pub phase: Phase,
    /// Whether the host does them in place of a card.
    pub is_on_host: bool,
    pub entries: Vec<Entry>,
}

impl<'a> Tally<'a> {
    pub fn new(shapes: &'a Shapes<'a>) -> Self {
        Self { shapes, phase: Phase::Preparing, is_on_host: false, entries: Vec::new() }
    }

    pub fn is_on_card(&self) -> bool {
        self.shapes.free_on_card.is_some() && !self.is_on_host
    }

    pub fn add(&mut self, operation: Operation, amount: f64) {
        if amount <= 0.0 || (operation.needs_card() && !self.is_on_card()) {
            return;
        }
        let Self { phase, is_on_host, .. } = *self;
        let key = (phase, operation, is_on_host);
        match self.entries.iter_mut().find(|entry| (entry.phase, entry.operation, entry.is_on_host) == key) {
            Some(entry) => entry.amount += amount,
            None => self.entries.push(Entry { phase, operation, is_on_host, amount }),
        }
    }

    /// Adds all that `count` does to one phase.
    pub fn within(&mut self, phase: Phase, count: impl FnOnce(&mut Self)) {
        let mut own = Self::new(self.shapes);
        count(&mut own);
        self.phase = phase;
        own.entries.iter().for_each(|entry| self.add(entry.operation, entry.amount));
    }

    /// Brings a stage's weights to the device so many times.
    pub fn load(&mut self, stage: usize, weights: Weights, times: f64) {
        let bytes: f64 = self.shapes.stages[stage].iter().map(|matrix| weights.bytes(matrix)).sum();
        self.add(Operation::Upload, times * bytes);
    }

    /// Each batch that reaches a matrix pays for reading it, however few its tokens are.
    pub fn multiply(&mut self, matrix: &Matrix, pass: Pass) {
        let encoding = timed_as(pass.weights.encoding(matrix));
        let tokens = pass.tokens * matrix.share;
        let reached = 1.0 - (1.0 - matrix.share).powf(pass.in_batch as f64);
        let narrow_tokens = reached * pass.batches() * NARROW_TOKENS as f64;
        self.add(Operation::NarrowProduct(encoding, pass.activations), narrow_tokens * matrix.weights);
        self.add(Operation::Product(encoding, pass.activations), (tokens - narrow_tokens) * matrix.weights);
        if matrix.spec.input().is_some() {
            self.add(Operation::Rowwise, tokens * matrix.rows());
        }
        if matrix.spec.is_routed() {
            // Rows are gathered for each expert, and joined again.
            let slots = tokens * matrix.spec.matrices() as f64;
            self.add(Operation::Rowwise, slots * self.shapes.stream_width());
        }
        self.add(Operation::Launch, LAUNCHES * pass.batches());
    }

    /// What gives a last matrix its input: attention, a recurrence, or a network's gate.
    fn activate(&mut self, stage: usize, last: &Matrix, pass: Pass) {
        let memories = self.shapes.model.arch.memories(stage);
        if !memories.iter().any(|memory| matches!(memory, Memory::Cache { .. })) {
            let rows = pass.tokens * last.share * last.spec.matrices() as f64;
            self.add(Operation::Gating, rows * last.columns);
        }
        for &memory in memories {
            match memory {
                Memory::Cache { heads, window } => {
                    let seen = window.unwrap_or(usize::MAX).min(pass.in_sequence / 2);
                    let for_each_token = 2 * heads.heads * heads.head_dim * seen;
                    self.add(Operation::Attention(pass.activations), pass.tokens * for_each_token as f64);
                }
                Memory::Recent { rows, columns } => {
                    self.add(Operation::Recurrence, pass.tokens * (FOR_EACH_STATE * rows * columns) as f64);
                }
                Memory::Entries { .. } | Memory::Tokens => {}
            }
        }
    }

    /// Runs a stage from its start until this matrix has its input, or else to its end.
    pub fn run_up_to(&mut self, stage: usize, tapped: Option<&Matrix>, pass: Pass) {
        self.add(Operation::Rowwise, 2.0 * pass.tokens * self.shapes.stream_width());
        for matrix in &self.shapes.stages[stage] {
            let order = tapped.map_or(Ordering::Less, |tapped| matrix.input().cmp(&tapped.input()));
            if order.is_le() && matrix.spec.place.is_last() {
                self.activate(stage, matrix, pass);
            }
            if order.is_lt() {
                self.multiply(matrix, pass);
            }
        }
    }

    pub fn run(&mut self, stage: usize, pass: Pass) {
        self.run_up_to(stage, None, pass);
    }

    /// Loads and runs every stage before the head.
    pub fn sweep(&mut self, pass: Pass) {
        for stage in 0..self.shapes.head() {
            self.load(stage, pass.weights, 1.0);
            self.run(stage, pass);
        }
    }
}

/// Products of the many types in a mix take about as long as each other.
fn timed_as(encoding: Encoding) -> Encoding {
    match encoding.canonical() {
        own @ (Encoding::F32 | Encoding::F16 | Encoding::Q8_0 | Encoding::NVFP4) => own,
        other if other.bits() >= 8.0 => Encoding::Bf16,
        other if other.row_bytes(64).is_some() => Encoding::IQ4_NL,
        _ => Encoding::Q4_K,
    }
}
