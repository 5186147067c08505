//! Takes many sequences through a model a token at a time, with only some of its stages kept loaded.

use denforge_archs::{Batch, Halt, Pass, Stage, State};
use denforge_formats::{Result, bail};
use denforge_kernels::Backend;
use denforge_runtime::sweep::{self, Network};

pub struct Decoder<'a, B: Backend> {
    backend: &'a B,
    network: &'a dyn Network,
    /// The first stages. Each of the others is loaded for a step and dropped again.
    kept: Vec<Box<dyn Stage<B>>>,
    /// For each stage, the state of each sequence.
    states: Vec<Vec<State<B>>>,
    length: usize,
    planned: usize,
}

impl<'a, B: Backend> Decoder<'a, B> {
    /// Keeps so many stages, and makes room for `planned` tokens in each sequence.
    pub fn new(backend: &'a B, network: &'a dyn Network, kept: usize, planned: usize) -> Result<Self> {
        let stages = sweep::steps_per_token(network.model()) as usize;
        let kept = (0..kept.min(stages)).map(|index| sweep::load_stage(backend, network, index));
        let states = (0..stages).map(|_| Vec::new()).collect();
        Ok(Self { backend, network, kept: kept.collect::<Result<_>>()?, states, length: 0, planned })
    }

    /// The next step starts new sequences.
    pub fn restart(&mut self) {
        self.states.iter_mut().for_each(Vec::clear);
        self.length = 0;
    }

    /// Feeds one token to each sequence, and gives the head's input for each.
    pub fn step(&mut self, tokens: &[u32]) -> Result<B::Buf> {
        let mut batch = Batch::default();
        tokens.chunks(1).for_each(|token| batch.push(token, self.length));
        self.length += 1;
        let mut x = sweep::no_input(self.backend)?;
        for (index, states) in self.states.iter_mut().enumerate() {
            let is_kept = index < self.kept.len();
            let loaded =
                (!is_kept).then(|| sweep::load_stage(self.backend, self.network, index)).transpose()?;
            let stage = loaded.as_ref().unwrap_or_else(|| &self.kept[index]);
            while states.len() < tokens.len() {
                states.push(stage.state(self.backend, self.planned)?);
            }
            let mut pass = Pass::new(self.backend, &batch);
            x = match stage.forward(&mut pass, x, &mut Vec::from_iter(states)) {
                Ok(x) => x,
                Err(Halt::Failed(error)) => return Err(error),
                Err(Halt::Tapped) => bail!("a stage halted with no tap set"),
            };
            if !is_kept {
                self.network.release(index);
            }
        }
        Ok(x)
    }
}
