//! What a stage sees while it runs: the device, the batch, and the tap that calibration listens on.

use denforge_formats::{Error, Result};
use denforge_kernels::Backend;

use crate::blocks::Linear;

/// The rows of a forward pass: runs of tokens from one or more sequences, one after another.
#[derive(Clone, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// How many rows each sequence has.
    pub lengths: Vec<usize>,
}

impl Batch {
    pub fn push(&mut self, tokens: &[u32], first_position: usize) {
        self.tokens.extend(tokens);
        self.positions
            .extend((first_position..first_position + tokens.len()).map(|position| position as u32));
        self.lengths.push(tokens.len());
    }
}

/// What one stage remembers of one sequence.
pub struct State<B: Backend> {
    pub(crate) kv: Option<B::KvCache>,
}

impl<B: Backend> Default for State<B> {
    fn default() -> Self {
        Self { kv: None }
    }
}

/// Why a stage returned early.
pub enum Halt {
    /// The tap has what it was waiting for.
    Tapped,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Flow<T> = Result<T, Halt>;

/// A slice of a model that can be loaded, run on every token and dropped.
pub trait Stage<B: Backend>: Sync {
    /// `states` has one entry for each sequence of the batch. The first stage ignores `x`.
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf>;
}

/// What a linear layer was given.
pub struct Tapped<B: Backend> {
    pub input: B::Buf,
    /// The residual stream just before, if the layer adds to it.
    pub stream: Option<B::Buf>,
}

pub struct Pass<'a, B: Backend> {
    pub backend: &'a B,
    pub batch: &'a Batch,
    /// The weight whose input is wanted, and whether to halt there.
    tap: Option<(&'a str, bool)>,
    pub tapped: Option<Tapped<B>>,
}

impl<'a, B: Backend> Pass<'a, B> {
    pub fn new(backend: &'a B, batch: &'a Batch) -> Self {
        Self { backend, batch, tap: None, tapped: None }
    }

    pub fn tapping(self, weight: &'a str, halt: bool) -> Self {
        Self { tap: Some((weight, halt)), ..self }
    }

    /// Runs a stage on every sequence from its start. `None` means that the tap halted it.
    pub fn run_fresh(&mut self, stage: &dyn Stage<B>, x: B::Buf) -> Result<Option<B::Buf>> {
        let mut states: Vec<State<B>> = self.batch.lengths.iter().map(|_| State::default()).collect();
        match stage.forward(self, x, &mut states.iter_mut().collect::<Vec<_>>()) {
            Ok(out) => Ok(Some(out)),
            Err(Halt::Tapped) => Ok(None),
            Err(Halt::Failed(error)) => Err(error),
        }
    }

    fn listen(&mut self, layers: &[&Linear<B>], input: &B::Buf, stream: Option<&B::Buf>) -> Flow<()> {
        let Some((_, halt)) = self.tap.filter(|(wanted, _)| layers.iter().any(|layer| layer.name == *wanted))
        else {
            return Ok(());
        };
        let stream = stream.map(|stream| self.backend.copy(stream)).transpose()?;
        self.tapped = Some(Tapped { input: self.backend.copy(input)?, stream });
        if halt { Err(Halt::Tapped) } else { Ok(()) }
    }

    fn multiply<const N: usize>(&self, x: &B::Buf, layers: [&Linear<B>; N]) -> Result<[B::Buf; N]> {
        let mut outputs = self.backend.matmul(x, layers.map(|layer| &layer.weight))?;
        for (output, layer) in outputs.iter_mut().zip(layers) {
            if let Some(bias) = &layer.bias {
                self.backend.add(output, bias)?;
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
        self.listen(&layers, x, None)?;
        Ok(self.multiply(x, layers)?)
    }

    /// Applies a linear layer and adds the result to the residual stream.
    pub(crate) fn project_into(&mut self, mut stream: B::Buf, x: &B::Buf, layer: &Linear<B>) -> Flow<B::Buf> {
        self.listen(&[layer], x, Some(&stream))?;
        let [update] = self.multiply(x, [layer])?;
        self.backend.add(&mut stream, &update)?;
        Ok(stream)
    }
}
