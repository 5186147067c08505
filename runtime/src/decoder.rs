//! Takes many sequences through a model a token at a time, where not all of its stages fit the device.

use std::cmp::Reverse;

use denforge_archs::{Batch, Halt, Pass, Stage, State};
use denforge_formats::{Result, bail};
use denforge_kernels::{Backend, Cpu, Isa};

use crate::sweep::{self, Network};

/// Where a stage is between two steps.
#[derive(Clone, Copy, PartialEq)]
pub enum Seat {
    Loaded,
    /// It is loaded for each step, and dropped again.
    OnDisk,
    /// The CPU runs it for a card, so that its weights never cross the bus.
    OnHost,
}

impl Seat {
    /// The first stages stay loaded, as far as there is room. `stages` has the bytes of each, and last the head's.
    pub fn on_cpu(stages: &[usize], kept_bytes: usize) -> Vec<Self> {
        let mut bytes = 0;
        let seat = |stage: &usize| {
            bytes += stage;
            if bytes <= kept_bytes { Self::Loaded } else { Self::OnDisk }
        };
        stages[..stages.len() - 1].iter().map(seat).collect()
    }

    /// The seats, and the bytes that are left for caches.
    ///
    /// Weights may take three quarters of the free memory, and caches three quarters of the rest. The largest
    /// stages are the first to stay on the host: the embedding and experts, which compute least for their size.
    pub fn on_card(stages: &[usize], free: usize) -> (Vec<Self>, usize) {
        let mut seats = vec![Self::Loaded; stages.len() - 1];
        let mut by_size = Vec::from_iter(0..seats.len());
        by_size.sort_by_key(|&stage| Reverse(stages[stage]));
        // A tied head has no bytes in its own stage.
        let head = stages[0].max(stages[seats.len()]);
        let mut bytes = stages[..seats.len()].iter().sum::<usize>() + head;
        for stage in by_size {
            if bytes > free / 4 * 3 {
                seats[stage] = Self::OnHost;
                bytes -= stages[stage];
            }
        }
        (seats, free.saturating_sub(bytes) / 4 * 3)
    }
}

/// The next tokens of one sequence.
pub struct Piece<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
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
    /// Those that the batch has, in rising order.
    sequences: &'a [usize],
    /// The tokens that each sequence has room for.
    planned: &'a [usize],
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
        for &planned in &step.planned[self.states.len()..] {
            self.states.push(stage.state(backend, planned)?);
        }
        let is_fed = |(sequence, _): &(usize, _)| step.sequences.binary_search(sequence).is_ok();
        let mut states: Vec<_> =
            self.states.iter_mut().enumerate().filter(is_fed).map(|(_, state)| state).collect();
        let output = stage.forward(&mut Pass::new(backend, step.batch), x, &mut states);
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
    /// For each sequence, the tokens that it has been fed, and those that it has room for.
    lengths: Vec<usize>,
    planned: Vec<usize>,
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// There is a seat for each stage but the head.
    pub fn new(backend: &'a B, network: &'a dyn Network, seats: &[Seat]) -> Result<Self> {
        let host = Cpu::new(Isa::best(), backend.activations());
        let place = |(index, &seat)| match seat {
            Seat::OnHost => Seated::new(&host, network, index, true).map(Placed::Host),
            _ => Seated::new(backend, network, index, seat == Seat::Loaded).map(Placed::Device),
        };
        let stages = seats.iter().enumerate().map(place).collect::<Result<_>>()?;
        Ok(Self { backend, host, network, stages, lengths: Vec::new(), planned: Vec::new() })
    }

    /// Starts new sequences, each with room for so many tokens.
    pub fn restart(&mut self, planned: Vec<usize>) {
        for stage in &mut self.stages {
            match stage {
                Placed::Device(stage) => stage.states.clear(),
                Placed::Host(stage) => stage.states.clear(),
            }
        }
        self.lengths = vec![0; planned.len()];
        self.planned = planned;
    }

    /// Feeds one token to each sequence, and gives the head's input for each.
    pub fn step(&mut self, tokens: &[u32]) -> Result<B::Buf> {
        let pieces = tokens.chunks(1).enumerate().map(|(sequence, tokens)| Piece { sequence, tokens });
        self.feed(&Vec::from_iter(pieces))
    }

    /// Gives the head's input for each token. The pieces are in the order of their sequences.
    pub fn feed(&mut self, pieces: &[Piece]) -> Result<B::Buf> {
        let Self { backend, ref host, network, ref planned, .. } = *self;
        let mut batch = Batch::default();
        for piece in pieces {
            batch.push(piece.tokens, self.lengths[piece.sequence]);
            self.lengths[piece.sequence] += piece.tokens.len();
        }
        let sequences = Vec::from_iter(pieces.iter().map(|piece| piece.sequence));
        let step = Step { network, batch: &batch, sequences: &sequences, planned };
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
