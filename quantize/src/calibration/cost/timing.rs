//! Finds the speed of each operation, by running it briefly on made-up numbers.

use std::cell::RefCell;
use std::time::Instant;

use denforge_archs::Memory;
use denforge_formats::{Encoding, Result, Tensor, invalid};
use denforge_kernels::rounding::{RowSolver, Schedule};
use denforge_kernels::{
    Activations, Backend, Batch, CrossSum, DeltaRule, DeltaShape, HeadShape, Softmax, Swiglu,
};
use denforge_runtime::{Model, sweep};
use faer::{Mat, MatMut, MatRef};

use super::operation::{FOR_EACH_STATE, NARROW_TOKENS, Operation};
use crate::calibration::batches::batch_tokens;
use crate::calibration::text::WINDOW_TOKENS;
use crate::rounding::{
    Calibrated, Factoring, Grouping, HostSolver, Inputs, OrderedInputs, Target, WIDTH, add_outer,
    round_calibrated,
};
use crate::tuning::Tuning;
use crate::{Choice, encode};

/// Every type holds rows of this length.
const SHORT_ROW: usize = 256;
/// A finite number in every type, whichever of its bytes this is.
const HARMLESS_BYTE: u8 = 0x3C;
/// It is taken for granted, since a dry run writes nothing.
const FILE_BYTES_PER_SECOND: usize = 2 << 30;
/// A job's rows are seldom in a cache, as a trial's are, and take so many times as long.
const COLD_ROWS: usize = 2;

/// How large a trial is.
#[derive(Clone, Copy, PartialEq)]
struct Size {
    tokens: usize,
    inputs: usize,
    outputs: usize,
}

impl Size {
    /// For about four times the work, within `limit`.
    fn grown(self, limit: Self) -> Self {
        if self.tokens < limit.tokens {
            return Self { tokens: limit.tokens.min(4 * self.tokens), ..self };
        }
        Self {
            inputs: limit.inputs.min(2 * self.inputs),
            outputs: limit.outputs.min(2 * self.outputs),
            ..self
        }
    }
}

/// So much of an operation took so long.
struct Trial {
    amount: usize,
    seconds: f64,
}

pub struct Speeds<'a, B: Backend> {
    backend: B,
    model: &'a Model,
    /// That of the model's own layers, unless they are very wide. So no trial takes more memory than the job.
    largest: Size,
    /// A trial that takes this long is not grown.
    enough_seconds: f64,
    known: RefCell<Vec<(Operation, f64)>>,
}

/// Numbers from -1 to 1, which mostly lie near zero.
fn noise(count: usize) -> Vec<f32> {
    /// A prime, so that rows differ.
    const PERIOD: usize = 16_381;
    let mut random = fastrand::Rng::with_seed(1);
    let period = Vec::from_iter((0..PERIOD.min(count)).map(|_| random.f32() - random.f32()));
    let mut values = period.repeat(count.div_ceil(PERIOD));
    values.truncate(count);
    values
}

/// The quicker of two runs, since the first may have to load or allocate something.
fn seconds_of(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut least = f64::INFINITY;
    for _ in 0..2 {
        let started = Instant::now();
        work()?;
        least = least.min(started.elapsed().as_secs_f64());
    }
    Ok(least)
}

fn short_rows(rows: usize) -> Result<Tensor> {
    Tensor::from_f32(vec![rows, SHORT_ROW], &noise(rows * SHORT_ROW))
}

fn windows(tokens: usize) -> Batch {
    let mut batch = Batch::default();
    batch.push(&vec![0; tokens.min(WINDOW_TOKENS)], 0);
    batch
}

impl<'a, B: Backend> Speeds<'a, B> {
    pub fn new(backend: &B, model: &'a Model) -> Self {
        let widest = if B::HAS_OWN_MEMORY { 4096 } else { 2048 };
        let layers = model.specs.iter().filter(|spec| spec.input().is_some());
        let outputs = layers.filter_map(|spec| spec.shape.iter().nth_back(1)).max().unwrap_or(&WIDTH);
        let largest = Size {
            tokens: batch_tokens::<B>(),
            inputs: model.arch.dimensions().stream_width.min(widest),
            outputs: widest.min(*outputs),
        };
        // A larger model's job can afford longer trials.
        let enough_seconds = (model.parameters() as f64 * 2e-11).clamp(0.004, 0.02);
        let backend = backend.with_activations(Activations::F32);
        Self { backend, model, largest, enough_seconds, known: RefCell::default() }
    }

    pub fn seconds_for_one(&self, operation: Operation) -> Result<f64> {
        if let Some(&(_, seconds)) = self.known.borrow().iter().find(|(known, _)| *known == operation) {
            return Ok(seconds);
        }
        let seconds = self.measure(operation)?;
        self.known.borrow_mut().push((operation, seconds));
        Ok(seconds)
    }

    /// Grows the trial until it is long enough, which suits it to the device and the number of threads.
    fn measure(&self, operation: Operation) -> Result<f64> {
        let Size { inputs, outputs, .. } = self.largest;
        let mut size = Size { tokens: NARROW_TOKENS, inputs: inputs.min(256), outputs: outputs.min(256) };
        let limit = match operation {
            Operation::NarrowProduct(..)
            | Operation::Solving { .. }
            | Operation::Encoding(_)
            | Operation::HostProduct => Size { tokens: NARROW_TOKENS, ..self.largest },
            Operation::Attention(_) | Operation::Recurrence => Size { tokens: WINDOW_TOKENS, ..size },
            Operation::Drawing | Operation::Divergence => Size { tokens: 64, ..size },
            Operation::Launch | Operation::Wait => size,
            _ => self.largest,
        };
        loop {
            let Trial { amount, seconds } = self.trial(operation, size)?;
            if seconds >= self.enough_seconds || size == limit {
                return Ok(seconds / amount as f64);
            }
            size = size.grown(limit);
        }
    }

    fn trial(&self, operation: Operation, size: Size) -> Result<Trial> {
        let backend = &self.backend;
        let Size { tokens, inputs, outputs } = size;
        match operation {
            Operation::Product(encoding, activations) | Operation::NarrowProduct(encoding, activations) => {
                self.product(encoding, activations, size)
            }
            Operation::Sums => self.sums(size),
            Operation::Attention(activations) => self.attention(activations, tokens),
            Operation::Recurrence => self.recurrence(tokens),
            Operation::Rowwise => {
                let x = self.rows(tokens, inputs)?;
                self.on_device(tokens * inputs / COLD_ROWS, || backend.add(&mut backend.copy(&x)?, &x, 1.0))
            }
            Operation::Gating => {
                let x = self.rows(tokens, inputs)?;
                self.on_device(tokens * inputs, || backend.swiglu(&mut backend.copy(&x)?, &x, Swiglu::PLAIN))
            }
            Operation::Drawing => {
                let (logits, amount) = self.logits(tokens)?;
                let seeds = vec![0; tokens];
                self.on_device(amount, || backend.draw_tokens(&logits, Tuning::TOP_P, &seeds).map(drop))
            }
            Operation::Divergence => {
                let (logits, amount) = self.logits(tokens)?;
                self.on_device(amount, || backend.divergence(&logits, &logits, &vec![0; tokens]).map(drop))
            }
            Operation::Solving { encoding, passes, corrects } => {
                self.solving(encoding, passes, corrects, size)
            }
            Operation::Encoding(encoding) => {
                let weights = short_rows(self.rows_to_round(size))?;
                let mut choice = Choice::new(weights.info(""), Encoding::F32);
                choice.target.encoding = encoding;
                let seconds = seconds_of(|| encode(weights.clone(), &choice).map(drop))?;
                Ok(Trial { amount: weights.rows() * SHORT_ROW, seconds })
            }
            Operation::HostProduct => {
                let values = noise(outputs * SHORT_ROW);
                let vectors = MatRef::from_column_major_slice(&values, outputs, SHORT_ROW);
                let mut sums = Mat::zeros(outputs, outputs);
                let seconds = seconds_of(|| {
                    add_outer(sums.as_mut(), vectors, 1.0);
                    Ok(())
                })?;
                Ok(Trial { amount: outputs * (outputs + 128) / 2 * SHORT_ROW, seconds })
            }
            Operation::Copying => Ok(Trial { amount: FILE_BYTES_PER_SECOND, seconds: 1.0 }),
            Operation::Upload => {
                let values = noise(tokens * inputs);
                self.on_device(size_of_val(&values[..]), || backend.upload(&values, inputs).map(drop))
            }
            Operation::Download => {
                let x = self.rows(tokens, inputs)?;
                self.on_device(size_of::<f32>() * tokens * inputs, || backend.download(&x).map(drop))
            }
            Operation::Launch => {
                let mut x = self.rows(1, 1)?;
                self.on_device(tokens, || (0..tokens).try_for_each(|_| backend.scale(&mut x, 1.0)))
            }
            Operation::Wait => self.on_device(1, || backend.download(&backend.zeros(1, 1)?).map(drop)),
        }
    }

    /// A card gets the work several times over, or else the wait for it would take longer than the work.
    fn on_device(&self, amount: usize, mut work: impl FnMut() -> Result<()>) -> Result<Trial> {
        let marker = self.rows(1, 1)?;
        let mut repeated = |times: usize| {
            let seconds = seconds_of(|| {
                (0..times).try_for_each(|_| work())?;
                self.backend.download(&marker).map(drop)
            });
            seconds.map(|seconds| Trial { amount, seconds: seconds / times as f64 })
        };
        let once = repeated(1)?;
        if B::QUEUES_WORK && once.seconds < 1e-3 { repeated(8) } else { Ok(once) }
    }

    fn rows(&self, rows: usize, columns: usize) -> Result<B::Buf> {
        self.backend.upload(&noise(rows * columns), columns)
    }

    /// With their number. Few of them are likely, as in a trained model.
    fn logits(&self, rows: usize) -> Result<(B::Buf, usize)> {
        let columns = self.model.arch.dimensions().vocabulary.min(32_768);
        let logits =
            Vec::from_iter(noise(rows * columns).into_iter().map(|value| 20.0 * value * value * value));
        Ok((self.backend.upload(&logits, columns)?, logits.len()))
    }

    fn product(&self, encoding: Encoding, activations: Activations, size: Size) -> Result<Trial> {
        let backend = self.backend.with_activations(activations);
        let Size { tokens, outputs, .. } = size;
        let block = if encoding.row_bytes(64).is_some() { 64 } else { SHORT_ROW };
        let inputs = size.inputs.next_multiple_of(block);
        let bytes = vec![HARMLESS_BYTE; outputs * encoding.row_bytes(inputs).unwrap_or(0)];
        let weight = backend.matrix(Tensor::new(encoding, vec![outputs, inputs], bytes)?)?;
        let x = self.rows(tokens, inputs)?;
        self.on_device(tokens * inputs * outputs, || backend.matmul(&x, [&weight]).map(drop))
    }

    fn sums(&self, Size { tokens, inputs, outputs }: Size) -> Result<Trial> {
        let backend = self.backend.with_activations(Activations::Rough);
        let x = self.rows(tokens, outputs)?;
        let errors = self.rows(tokens, inputs)?;
        let mut gram = backend.zeros(outputs, outputs)?;
        let mut sum = backend.zeros(outputs, inputs)?;
        self.on_device(tokens * outputs * (outputs / 2 + inputs), || {
            backend.add_sums(&x, Some(&mut gram), Some(CrossSum { errors: &errors, sum: &mut sum }))
        })
    }

    fn attention(&self, activations: Activations, tokens: usize) -> Result<Trial> {
        let backend = self.backend.with_activations(activations);
        let stages = 0..sweep::steps_per_token(self.model) as usize;
        let mut memories = stages.flat_map(|stage| self.model.arch.memories(stage));
        let shape = memories.find_map(|memory| match memory {
            Memory::Cache { heads, .. } => Some(*heads),
            _ => None,
        });
        let shape = shape.ok_or_else(|| invalid!("the model has no attention to time"))?;
        let HeadShape { heads, kv_heads, head_dim } = shape;
        let queries = self.rows(tokens, heads * head_dim)?;
        let keys = self.rows(tokens, kv_heads * head_dim)?;
        let batch = windows(tokens);
        let softmax = Softmax::plain(0.1);
        self.on_device(tokens * tokens * heads * head_dim, || {
            let mut cache = backend.kv_cache(shape, None, tokens)?;
            backend.attention([&queries, &keys, &keys], &softmax, &batch, &mut [&mut cache]).map(drop)
        })
    }

    /// The delta rule stands for Mamba's scan too.
    fn recurrence(&self, tokens: usize) -> Result<Trial> {
        let backend = &self.backend;
        let head_dim = if self.largest.inputs < 1024 { 32 } else { 128 };
        let heads = 2 * (self.largest.inputs / head_dim).max(1);
        let shape =
            DeltaShape { key_heads: heads, value_heads: heads, key_dim: head_dim, value_dim: head_dim };
        let rule = DeltaRule {
            key_run: 1,
            lower_bound: None,
            shape,
            epsilon: 1e-6,
            step_bias: self.rows(1, heads)?,
            decay: backend.zeros(1, heads)?,
        };
        let qkv = self.rows(tokens, shape.channels())?;
        let gates = self.rows(tokens, heads)?;
        let batch = windows(tokens);
        self.on_device(FOR_EACH_STATE * tokens * heads * head_dim * head_dim, || {
            let mut state = backend.zeros(heads, head_dim * head_dim)?;
            backend.delta_rule([&qkv, &gates, &gates], &rule, &batch, &mut [&mut state]).map(drop)
        })
    }

    /// Whole panels for every thread, and up to as many weights as the trial's matrix has.
    fn rows_to_round(&self, size: Size) -> usize {
        (size.inputs * size.outputs / SHORT_ROW / 4)
            .max(1)
            .next_multiple_of(WIDTH * rayon::current_num_threads().min(self.largest.outputs.div_ceil(WIDTH)))
    }

    fn solving(&self, encoding: Encoding, passes: usize, corrects: bool, size: Size) -> Result<Trial> {
        const TOKENS: usize = 2 * SHORT_ROW;
        let values = noise(TOKENS * SHORT_ROW);
        let mut gram = vec![0.0; SHORT_ROW * SHORT_ROW];
        let lower = MatMut::from_column_major_slice_mut(&mut gram, SHORT_ROW, SHORT_ROW);
        add_outer(lower, MatRef::from_column_major_slice(&values, SHORT_ROW, TOKENS), 1.0);
        let weights = short_rows(self.rows_to_round(size))?;
        let drift = vec![0.0; SHORT_ROW * weights.rows()];
        let trial = SolverTrial { weights: &weights, encoding, passes, corrects };
        let seconds = match self.backend.solver() {
            Some(solver) => {
                let gram = self.backend.upload(&gram, SHORT_ROW)?;
                trial.seconds(solver, &gram, &self.backend.upload(&drift, weights.rows())?)?
            }
            None => trial.seconds(&HostSolver, &gram[..], &drift[..])?,
        };
        Ok(Trial { amount: weights.rows() * SHORT_ROW, seconds })
    }
}

struct SolverTrial<'a> {
    weights: &'a Tensor,
    encoding: Encoding,
    passes: usize,
    corrects: bool,
}

impl SolverTrial<'_> {
    fn seconds<S: RowSolver + ?Sized>(&self, solver: &S, gram: &S::Sums, drift: &S::Sums) -> Result<f64> {
        let Self { weights, encoding, passes, corrects } = *self;
        let target = Target::new(weights, encoding, (encoding == Encoding::NVFP4).then_some(1.0))?;
        let diagonal = solver.diagonals(&[gram])?.concat();
        let tokens = 32 * SHORT_ROW;
        let caution = Tuning::CAUTIONS[0];
        let inputs = || Inputs {
            gram,
            addend: None,
            diagonal: diagonal.clone(),
            firsts: &[],
            tokens,
            damping: Tuning::FEEDBACK,
            caution,
        };
        let grouping = Grouping::of(&target.grid);
        let factoring =
            Factoring { felt: inputs(), regressed: corrects.then(inputs), grouping, descends: passes > 0 };
        let inputs = OrderedInputs::all(solver, &[factoring])?.pop().flatten();
        let inputs = inputs.ok_or_else(|| invalid!("the solver cannot be timed for {encoding}"))?;
        let matrix =
            [Calibrated { weights, target, inputs: &inputs, drift: Some(drift), coupling: None, caution }];
        let schedule = Schedule { passes, threads: rayon::current_num_threads() };
        seconds_of(|| round_calibrated(solver, &matrix, schedule).map(drop))
    }
}
