//! The token-by-token loop: every stage is loaded, and sequences keep their state between steps.
//!
//! Within the length that a sequence was planned for, a step allocates nothing once buffers have been
//! through one.

use std::cell::{RefCell, RefMut};

use denforge_archs::{Batch, Few, Halt, Pass, Snapshot, Stage, State};
use denforge_formats::{Result, bail, ensure};
use denforge_kernels::Backend;

use crate::Model;
use crate::sweep::{self, Head};

/// A prompt is fed in pieces of this many tokens, which bounds the size of activations.
const PREFILL_TOKENS: usize = 512;

pub struct Session<'a, B: Backend> {
    backend: &'a B,
    stages: Vec<Box<dyn Stage<B>>>,
    head: Head<'a, B>,
    batch: RefCell<Batch>,
}

pub struct Sequence<B: Backend> {
    states: Vec<State<B>>,
    length: usize,
    /// It refers to these very states.
    recording: B::Recording,
}

/// A point that a sequence can go back to. Its size does not grow with the sequence's.
pub struct Mark<B: Backend> {
    snapshots: Vec<Snapshot<B>>,
    length: usize,
}

impl<B: Backend> Sequence<B> {
    /// The tokens fed so far.
    pub fn length(&self) -> usize {
        self.length
    }
}

impl<'a, B: Backend> Session<'a, B> {
    pub fn load(backend: &'a B, model: &Model) -> Result<Self> {
        let stages = (0..sweep::steps_per_token(model) as usize).map(|index| model.stage(index, backend));
        Ok(Self {
            backend,
            stages: stages.collect::<Result<_>>()?,
            head: Head::load(backend, model)?,
            batch: RefCell::default(),
        })
    }

    /// Has room for `planned` tokens, and grows past them.
    pub fn sequence(&self, planned: usize) -> Result<Sequence<B>> {
        let states = self.stages.iter().map(|stage| stage.state(self.backend, planned));
        Ok(Sequence { states: states.collect::<Result<_>>()?, length: 0, recording: Default::default() })
    }

    pub fn mark(&self, sequence: &Sequence<B>) -> Result<Mark<B>> {
        let snapshots = sequence.states.iter().map(|state| state.snapshot(self.backend));
        Ok(Mark { snapshots: snapshots.collect::<Result<_>>()?, length: sequence.length })
    }

    /// Forgets the tokens fed since a mark of this sequence. That mark stays good; later ones do not.
    pub fn rewind(&self, sequence: &mut Sequence<B>, mark: &Mark<B>) -> Result<()> {
        ensure!(
            mark.length <= sequence.length,
            "a sequence of {} tokens cannot go back to {}",
            sequence.length,
            mark.length
        );
        (sequence.length, sequence.recording) = (mark.length, Default::default());
        sequence
            .states
            .iter_mut()
            .zip(&mark.snapshots)
            .try_for_each(|(state, snapshot)| state.restore(self.backend, snapshot))
    }

    /// Gives each sequence its tokens.
    fn extend<'t>(
        &self,
        sequences: &mut [Sequence<B>],
        tokens: impl Iterator<Item = &'t [u32]>,
    ) -> RefMut<'_, Batch> {
        let mut batch = self.batch.borrow_mut();
        batch.clear();
        for (sequence, tokens) in sequences.iter_mut().zip(tokens) {
            batch.push(tokens, sequence.length);
            sequence.length += tokens.len();
        }
        batch
    }

    /// The head's input for each row of the batch. The sequences' states may move.
    fn advance(&self, sequences: &mut [Sequence<B>], batch: &Batch) -> Result<B::Buf> {
        sequences.iter_mut().for_each(|sequence| sequence.recording = Default::default());
        let mut x = sweep::no_input(self.backend)?;
        for (index, stage) in self.stages.iter().enumerate() {
            let mut states: Few<_> =
                sequences.iter_mut().map(|sequence| &mut sequence.states[index]).collect();
            x = match stage.forward(&mut Pass::new(self.backend, batch), x, &mut states) {
                Ok(x) => x,
                Err(Halt::Failed(error)) => return Err(error),
                Err(Halt::Tapped) => bail!("a stage halted with no tap set"),
            };
        }
        Ok(x)
    }

    /// Feeds one token to each sequence and returns a row of logits for each.
    pub fn step(&self, sequences: &mut [Sequence<B>], tokens: &[u32]) -> Result<B::Buf> {
        let batch = self.extend(sequences, tokens.chunks(1));
        self.head.logits(&self.advance(sequences, &batch)?, &(0..tokens.len()).collect::<Few<_>>())
    }

    /// Feeds tokens to one sequence and returns the logits after the last.
    pub fn feed(&self, sequence: &mut Sequence<B>, tokens: &[u32]) -> Result<B::Buf> {
        let (sequences, mut pieces) = (std::slice::from_mut(sequence), tokens.chunks(PREFILL_TOKENS));
        let Some(last) = pieces.next_back() else {
            bail!("there are no tokens to continue from; give a prompt")
        };
        for piece in pieces {
            let batch = self.extend(sequences, [piece].into_iter());
            self.advance(sequences, &batch)?;
        }
        let batch = self.extend(sequences, [last].into_iter());
        let mut recording = std::mem::take(&mut sequences[0].recording);
        let step = || self.head.logits(&self.advance(sequences, &batch)?, &[last.len() - 1]);
        let logits = self.backend.step(&mut recording, &batch, step)?;
        sequences[0].recording = recording;
        Ok(logits)
    }
}
