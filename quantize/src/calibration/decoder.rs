//! Takes many sequences through a model a token at a time, where not all of its stages fit the device.

use denforge_archs::{Batch, Halt, Pass, Stage, State};
use denforge_formats::{Result, bail};
use denforge_kernels::{Backend, Cpu, Isa};
use denforge_runtime::sweep::{self, Network};

/// Where a stage is between two steps.
#[derive(Clone, Copy, PartialEq)]
pub enum Seat {
    Loaded,
    /// It is loaded for each step, and dropped again.
    OnDisk,
    /// The CPU runs it for a card, so that its weights never cross the bus.
    OnHost,
}

/// A stage on one device, with the state of each sequence.
struct Seated<B: Backend> {
    index: usize,
    stage: Option<Box<dyn Stage<B>>>,
    states: Vec<State<B>>,
}

enum Placed<B: Backend> {
    Device(Seated<B>),
    Host(Seated<Cpu>),
}

/// What every stage is told of a step.
struct Step<'a> {
    network: &'a dyn Network,
    batch: &'a Batch,
    planned: usize,
}

impl<B: Backend> Seated<B> {
    fn new(backend: &B, network: &dyn Network, index: usize, is_loaded: bool) -> Result<Self> {
        let stage = is_loaded.then(|| sweep::load_stage(backend, network, index)).transpose()?;
        Ok(Self { index, stage, states: Vec::new() })
    }

    fn forward(&mut self, backend: &B, step: &Step, x: B::Buf) -> Result<B::Buf> {
        let loaded;
        let stage = match &self.stage {
            Some(stage) => stage,
            None => {
                loaded = sweep::load_stage(backend, step.network, self.index)?;
                &loaded
            }
        };
        while self.states.len() < step.batch.lengths.len() {
            self.states.push(stage.state(backend, step.planned)?);
        }
        let output =
            stage.forward(&mut Pass::new(backend, step.batch), x, &mut Vec::from_iter(&mut self.states));
        if self.stage.is_none() {
            step.network.release(self.index);
        }
        match output {
            Ok(output) => Ok(output),
            Err(Halt::Failed(error)) => Err(error),
            Err(Halt::Tapped) => bail!("a stage halted with no tap set"),
        }
    }
}

fn moved<From: Backend, To: Backend>(x: &From::Buf, from: &From, to: &To) -> Result<To::Buf> {
    to.upload(&from.download(x)?, from.shape(x).1)
}

pub struct Decoder<'a, B: Backend> {
    backend: &'a B,
    host: Cpu,
    network: &'a dyn Network,
    stages: Vec<Placed<B>>,
    length: usize,
    planned: usize,
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// There is a seat for each stage but the head. It makes room for `planned` tokens in each sequence.
    pub fn new(backend: &'a B, network: &'a dyn Network, seats: &[Seat], planned: usize) -> Result<Self> {
        let host = Cpu::new(Isa::best(), backend.activations());
        let place = |(index, &seat)| match seat {
            Seat::OnHost => Seated::new(&host, network, index, true).map(Placed::Host),
            _ => Seated::new(backend, network, index, seat == Seat::Loaded).map(Placed::Device),
        };
        let stages = seats.iter().enumerate().map(place).collect::<Result<_>>()?;
        Ok(Self { backend, host, network, stages, length: 0, planned })
    }

    /// The next step starts new sequences.
    pub fn restart(&mut self) {
        for stage in &mut self.stages {
            match stage {
                Placed::Device(stage) => stage.states.clear(),
                Placed::Host(stage) => stage.states.clear(),
            }
        }
        self.length = 0;
    }

    /// Feeds one token to each sequence, and gives the head's input for each.
    pub fn step(&mut self, tokens: &[u32]) -> Result<B::Buf> {
        let Self { backend, ref host, network, planned, .. } = *self;
        let mut batch = Batch::default();
        tokens.chunks(1).for_each(|token| batch.push(token, self.length));
        self.length += 1;
        let step = Step { network, batch: &batch, planned };
        let mut x = sweep::no_input(backend)?;
        for stage in &mut self.stages {
            x = match stage {
                Placed::Device(stage) => stage.forward(backend, &step, x)?,
                Placed::Host(stage) => {
                    moved(&stage.forward(host, &step, moved(&x, backend, host)?)?, host, backend)?
                }
            };
        }
        Ok(x)
    }
}
