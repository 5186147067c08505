//! What a stage sees while it runs: the device, the batch, and the tap that calibration listens on.

mod saved_products;
mod state;

use denforge_formats::{Error, Result, invalid};
use denforge_kernels::{Backend, Batch, Gate, Routes};

pub use saved_products::SavedProducts;
pub use state::{Few, Memory, Snapshot, State};

/// A weight under the name by which a tap asks for its input.
pub(crate) struct Linear<B: Backend> {
    pub name: String,
    pub weight: B::Matrix,
    pub bias: Option<B::Buf>,
}

pub(crate) struct Stack<B: Backend> {
    pub name: String,
    pub weights: B::Stack,
    /// A row for each expert.
    pub biases: Option<B::Buf>,
}

/// Why a stage returned early.
pub enum Halt {
    /// The tap has what it was waiting for.
    Tapped,
    Failed(Error),
}

impl Halt {
    /// For a pass that has no tap.
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::Tapped => invalid!("a pass stopped at a tap that it does not have"),
            Self::Failed(error) => error,
        }
    }
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Flow<T> = Result<T, Halt>;

/// A slice of a model that can be loaded, run on every token and dropped.
pub trait Stage<B: Backend>: Sync {
    /// What a new sequence starts from, with room for `planned` tokens. It grows past them.
    fn state(&self, _backend: &B, _planned: usize) -> Result<State<B>> {
        Ok(State::default())
    }

    /// `states` has one entry for each sequence of the batch. The first stage ignores `x`.
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf>;

    /// Those that its tensors' specs declare, for the stage's input `x`. The batch holds whole sequences.
    fn probes(&self, _backend: &B, _batch: &Batch, _x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        Ok(Vec::new())
    }
}

pub(crate) type BoxedStage<B> = Box<dyn Stage<B>>;

/// What a linear layer was given.
pub struct Tapped<B: Backend> {
    pub input: B::Buf,
    /// Set if a sigmoid of these scales each token's output.
    pub gates: Option<B::Buf>,
    /// Set if the layer adds to the residual stream.
    pub joins: Option<Joins<B::Buf>>,
    /// Where each token went, if the layer is a stack of experts.
    pub routes: Option<Routes<B::Buf>>,
}

impl<B: Backend> Tapped<B> {
    /// Moves any gates into the input, so that each token counts as far as its output does.
    pub fn apply_gates(&mut self, backend: &B) -> Result<()> {
        self.gates.take().map_or(Ok(()), |gates| backend.gate(&mut self.input, &gates, Gate::Sigmoid))
    }
}

/// The residual stream just before a layer adds `scale` times its output.
pub struct Joins<Rows> {
    pub stream: Rows,
    pub scale: f32,
}

/// What shows how errors in a linear layer's outputs are felt.
pub enum Probes<Rows> {
    /// They count as far as they point along some directions.
    Directions {
        weight: String,
        /// Outputs act together in blocks of so many.
        block: usize,
        /// For each block, its directions one after another.
        directions: Vec<Vec<f32>>,
    },
    /// Attention averages the outputs, so what counts is their error on inputs that are averaged likewise.
    Averages {
        weight: String,
        /// The inputs as each of a few heads averages them.
        heads: Vec<Rows>,
    },
}

/// Ready for a cache.
pub(crate) struct KeysAndValues<B: Backend> {
    pub keys: B::Buf,
    pub values: B::Buf,
}

/// Changes the input of one weight, and of those that are multiplied together with it.
pub struct Disturbance<'a, B: Backend> {
    pub weight: &'a str,
    pub change: &'a dyn Fn(&B::Buf) -> Result<B::Buf>,
}

pub struct Pass<'a, B: Backend> {
    pub backend: &'a B,
    pub batch: &'a Batch,
    /// The weight whose input is wanted.
    tap: Option<&'a str>,
    halts_at_tap: bool,
    pub tapped: Option<Tapped<B>>,
    /// On their way between the stream and an attention that lends or borrows them.
    pub(crate) lent: Option<KeysAndValues<B>>,
    /// Likewise for the positions that an indexer has chosen.
    pub(crate) selected: Option<B::Buf>,
    pub products: Option<&'a mut SavedProducts<B>>,
    pub disturbance: Option<Disturbance<'a, B>>,
}

impl<'a, B: Backend> Pass<'a, B> {
    pub fn new(backend: &'a B, batch: &'a Batch) -> Self {
        Self {
            backend,
            batch,
            tap: None,
            halts_at_tap: false,
            tapped: None,
            lent: None,
            selected: None,
            products: None,
            disturbance: None,
        }
    }

    pub fn tapping(self, weight: &'a str, halt: bool) -> Self {
        Self { tap: Some(weight), halts_at_tap: halt, ..self }
    }

    /// Runs a stage on every sequence from its start. `None` means that the tap halted it.
    pub fn run_fresh(&mut self, stage: &dyn Stage<B>, x: B::Buf) -> Result<Option<B::Buf>> {
        let states = self.batch.lengths.iter().map(|&length| stage.state(self.backend, length));
        let mut states = states.collect::<Result<Vec<_>>>()?;
        match stage.forward(self, x, &mut states.iter_mut().collect::<Vec<_>>()) {
            Ok(out) => Ok(Some(out)),
            Err(Halt::Tapped) => Ok(None),
            Err(Halt::Failed(error)) => Err(error),
        }
    }

    fn taps(&self, weights: &[&str]) -> bool {
        self.tap.is_some_and(|wanted| weights.contains(&wanted))
    }

    fn listen(
        &mut self,
        weights: &[&str],
        input: &B::Buf,
        joins: Option<Joins<&B::Buf>>,
        routes: Option<&Routes<B::Buf>>,
    ) -> Flow<()> {
        if !self.taps(weights) {
            return Ok(());
        }
        let copy = |x| self.backend.copy(x);
        let routes = match routes {
            Some(routes) => Some(Routes { experts: copy(&routes.experts)?, weights: copy(&routes.weights)? }),
            None => None,
        };
        let joins = match joins {
            Some(Joins { stream, scale }) => Some(Joins { stream: copy(stream)?, scale }),
            None => None,
        };
        self.tapped = Some(Tapped { input: copy(input)?, gates: None, joins, routes });
        if self.halts_at_tap { Err(Halt::Tapped) } else { Ok(()) }
    }

    /// Gives a tap the input of these weights ahead of their turn, which spares it the layers before them.
    pub(crate) fn offer(&mut self, weights: &[String], input: &B::Buf) -> Flow<()> {
        match weights.iter().find(|weight| self.halts_at_tap && self.taps(&[weight])) {
            Some(weight) => self.listen(&[weight], input, None, None),
            None => Ok(()),
        }
    }

    /// `of` multiplies its rows by these weights.
    fn products<const N: usize>(
        &mut self,
        x: &B::Buf,
        weights: [&str; N],
        of: impl FnOnce(&B, &B::Buf) -> Result<[B::Buf; N]>,
    ) -> Result<[B::Buf; N]> {
        let disturbance = self.disturbance.as_ref().filter(|own| weights.contains(&own.weight));
        let changed = disturbance.map(|disturbance| (disturbance.change)(x)).transpose()?;
        let x = changed.as_ref().unwrap_or(x);
        match &mut self.products {
            Some(saved) => saved.products(self.backend, self.batch.tokens.len(), || of(self.backend, x)),
            None => of(self.backend, x),
        }
    }

    pub(crate) fn multiply<const N: usize>(
        &mut self,
        x: &B::Buf,
        layers: [&Linear<B>; N],
    ) -> Result<[B::Buf; N]> {
        let names = layers.map(|layer| &*layer.name);
        let mut outputs =
            self.products(x, names, |backend, x| backend.matmul(x, layers.map(|layer| &layer.weight)))?;
        for (output, layer) in outputs.iter_mut().zip(layers) {
            if let Some(bias) = &layer.bias {
                self.backend.add(output, bias, 1.0)?;
            }
        }
        Ok(outputs)
    }

    /// Applies linear layers to one input.
    pub(crate) fn project<const N: usize>(
        &mut self,
        x: &B::Buf,
        layers: [&Linear<B>; N],
    ) -> Flow<[B::Buf; N]> {
        self.listen(&layers.map(|layer| &*layer.name), x, None, None)?;
        Ok(self.multiply(x, layers)?)
    }

    /// Applies each token's experts, giving a row for each slot.
    pub(crate) fn project_routed<const N: usize>(
        &mut self,
        x: &B::Buf,
        routes: &Routes<B::Buf>,
        stacks: [&Stack<B>; N],
        joins: Option<Joins<&B::Buf>>,
    ) -> Flow<[B::Buf; N]> {
        let names = stacks.map(|stack| &*stack.name);
        self.listen(&names, x, joins, Some(routes))?;
        let weights = stacks.map(|stack| &stack.weights);
        let mut outputs = self.products(x, names, |backend, x| backend.expert_matmul(x, routes, weights))?;
        for (output, stack) in outputs.iter_mut().zip(stacks) {
            if let Some(biases) = &stack.biases {
                self.backend.add_expert_biases(output, biases, routes)?;
            }
        }
        Ok(outputs)
    }

    pub(crate) fn project_grouped(&mut self, x: &B::Buf, stack: &Stack<B>) -> Flow<B::Buf> {
        self.listen(&[&stack.name], x, None, None)?;
        let [product] =
            self.products(x, [&stack.name], |backend, x| Ok([backend.grouped_matmul(x, &stack.weights)?]))?;
        Ok(product)
    }

    /// Applies a layer's last weight, whose output may be about to join the residual stream.
    pub(crate) fn project_last(
        &mut self,
        x: &B::Buf,
        layer: &Linear<B>,
        joins: Option<Joins<&B::Buf>>,
    ) -> Flow<B::Buf> {
        self.listen(&[&layer.name], x, joins, None)?;
        let [update] = self.multiply(x, [layer])?;
        Ok(update)
    }

    /// As [`Self::project_last`], times the sigmoid of each token's gate.
    pub(crate) fn project_gated(
        &mut self,
        x: &B::Buf,
        gates: &B::Buf,
        layer: &Linear<B>,
        joins: Option<Joins<&B::Buf>>,
    ) -> Flow<B::Buf> {
        let projected = self.project_last(x, layer, joins);
        let is_tapped = self.taps(&[&layer.name]);
        if let Some(tapped) = self.tapped.as_mut().filter(|_| is_tapped) {
            tapped.gates = Some(self.backend.copy(gates)?);
        }
        let mut update = projected?;
        self.backend.gate(&mut update, gates, Gate::Sigmoid)?;
        Ok(update)
    }
}
