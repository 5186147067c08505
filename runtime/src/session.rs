//! The token-by-token loop: every stage is loaded, and sequences keep their state between steps.
//!
//! Within the length that a sequence was planned for, a step allocates nothing once buffers have been
//! through one.

use std::cell::{RefCell, RefMut};

use denforge_archs::{Batch, Few, Halt, Pass, SavedProducts, Snapshot, Stage, State};
use denforge_formats::{Context, Result, Source, bail, ensure};
use denforge_kernels::Backend;

use crate::Model;
use crate::sweep::{self, Head};

/// A prompt is fed in pieces of this many tokens, which bounds the size of activations.
pub(crate) const PREFILL_TOKENS: usize = 512;

pub struct Session<'a, B: Backend> {
    pub(crate) backend: &'a B,
    stages: Vec<Box<dyn Stage<B>>>,
    pub(crate) head: Head<'a, B>,
    batch: RefCell<Batch>,
}

pub struct Sequence<B: Backend> {
    states: Vec<State<B>>,
    length: usize,
    /// It refers to these very states.
    recording: B::Recording,
}

/// A point that a sequence can go back to. Its size does not grow with the sequence's, unless a cache is packed.
pub struct Mark<B: Backend> {
    snapshots: Vec<Snapshot<B>>,
    length: usize,
}

/// What it takes to keep only the first tokens of a batch.
pub(crate) struct Attempt<B: Backend> {
    start: usize,
    overwritten: Vec<Overwritten<B>>,
}

/// A stage that overwrote its state during an attempt.
struct Overwritten<B: Backend> {
    stage: usize,
    before: Snapshot<B>,
    input: B::Buf,
    products: SavedProducts<B>,
}

impl<B: Backend> Sequence<B> {
    fn restore(&mut self, stage: usize, snapshot: Snapshot<B>) {
        if !snapshot.is_empty() {
            self.states[stage].restore(snapshot);
            self.recording = Default::default();
        }
    }

    /// The tokens fed so far.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Takes the memory of so many more tokens, and can no longer be fed.
    pub(crate) fn fill(&mut self, backend: &B, tokens: usize) -> Result<()> {
        let positions = self.length..self.length + tokens;
        self.length = positions.end;
        self.states.iter_mut().try_for_each(|state| state.fill(backend, positions.clone()))
    }

    /// The memory that its states take now.
    pub fn resident_bytes(&self, backend: &B) -> usize {
        self.states.iter().map(|state| state.resident_bytes(backend)).sum()
    }
}

impl<'a, B: Backend> Session<'a, B> {
    pub fn load(backend: &'a B, model: &Model) -> Result<Self> {
        Self::load_from(backend, model, model)
    }

    /// Takes the weights of every stage but the head from `weights`.
    pub fn load_from(backend: &'a B, model: &Model, weights: &dyn Source) -> Result<Self> {
        let stage = |index| model.arch.stage(index, backend, weights).within(model.path.display());
        let stages = (0..sweep::steps_per_token(model) as usize).map(stage);
        Ok(Self::of(backend, stages.collect::<Result<_>>()?, Head::load(backend, model)?))
    }

    pub(crate) fn of(backend: &'a B, stages: Vec<Box<dyn Stage<B>>>, head: Head<'a, B>) -> Self {
        Self { backend, stages, head, batch: RefCell::default() }
    }

    pub(crate) fn into_head(self) -> Head<'a, B> {
        self.head
    }

    /// Reserves room for `planned` tokens, and grows past them.
    pub fn sequence(&self, planned: usize) -> Result<Sequence<B>> {
        self.sequence_on(self.backend, planned)
    }

    /// The same with the caches of another placement of this device.
    pub(crate) fn sequence_on(&self, placed: &B, planned: usize) -> Result<Sequence<B>> {
        let states = self.stages.iter().map(|stage| stage.state(placed, planned));
        Ok(Sequence { states: states.collect::<Result<_>>()?, length: 0, recording: Default::default() })
    }

    pub fn mark(&self, sequence: &Sequence<B>) -> Result<Mark<B>> {
        self.mark_within(sequence, usize::MAX)
    }

    /// A mark that is good until `reach` more tokens have been fed. A short one copies no window.
    pub(crate) fn mark_within(&self, sequence: &Sequence<B>, reach: usize) -> Result<Mark<B>> {
        let snapshots = sequence.states.iter().map(|state| state.snapshot(self.backend, reach));
        Ok(Mark { snapshots: snapshots.collect::<Result<_>>()?, length: sequence.length })
    }

    /// Forgets the tokens fed since a mark of this sequence. That mark stays good; later ones do not.
    pub fn rewind(&self, sequence: &mut Sequence<B>, mark: &Mark<B>) -> Result<()> {
        let length = sequence.length;
        ensure!(mark.length <= length, "a sequence of {length} tokens cannot go back to {}", mark.length);
        sequence.length = mark.length;
        for (stage, snapshot) in mark.snapshots.iter().enumerate() {
            sequence.restore(stage, snapshot.copy(self.backend)?);
        }
        Ok(())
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

    fn forward(
        &self,
        stage: usize,
        mut pass: Pass<B>,
        x: B::Buf,
        sequences: &mut [Sequence<B>],
    ) -> Result<B::Buf> {
        let mut states: Few<_> = sequences.iter_mut().map(|sequence| &mut sequence.states[stage]).collect();
        match self.stages[stage].forward(&mut pass, x, &mut states) {
            Ok(x) => Ok(x),
            Err(Halt::Failed(error)) => Err(error),
            Err(Halt::Tapped) => bail!("a stage halted with no tap set"),
        }
    }

    /// The head's input for each row of the batch. The sequences' states may move.
    fn advance(&self, sequences: &mut [Sequence<B>], batch: &Batch, x: B::Buf) -> Result<B::Buf> {
        sequences.iter_mut().for_each(|sequence| sequence.recording = Default::default());
        (0..self.stages.len())
            .try_fold(x, |x, stage| self.forward(stage, Pass::new(self.backend, batch), x, sequences))
    }

    /// Feeds one token to each sequence and returns a row of logits for each.
    pub fn step(&self, sequences: &mut [Sequence<B>], tokens: &[u32]) -> Result<B::Buf> {
        let batch = self.extend(sequences, tokens.chunks(1));
        let stream = self.advance(sequences, &batch, sweep::no_input(self.backend)?)?;
        self.head.logits(&stream, &(0..tokens.len()).collect::<Few<_>>())
    }

    /// Feeds tokens, with `x` for the first stage, and returns the head's input for each.
    pub(crate) fn absorb(&self, sequence: &mut Sequence<B>, tokens: &[u32], x: B::Buf) -> Result<B::Buf> {
        let sequences = std::slice::from_mut(sequence);
        let batch = self.extend(sequences, [tokens].into_iter());
        self.advance(sequences, &batch, x)
    }

    /// Feeds tokens in one batch, and returns the head's input for each.
    pub(crate) fn read(&self, sequence: &mut Sequence<B>, tokens: &[u32]) -> Result<B::Buf> {
        self.absorb(sequence, tokens, sweep::no_input(self.backend)?)
    }

    /// Feeds the pieces of `tokens` before the last, which it returns. `each` sees the sequence's
    /// length after a piece, and the head's input for it.
    pub(crate) fn prefill<'t>(
        &self,
        sequence: &mut Sequence<B>,
        tokens: &'t [u32],
        mut each: impl FnMut(usize, B::Buf) -> Result<()>,
    ) -> Result<&'t [u32]> {
        let mut pieces = tokens.chunks(PREFILL_TOKENS);
        let Some(last) = pieces.next_back() else {
            bail!("there are no tokens to continue from; give a prompt")
        };
        for piece in pieces {
            let stream = self.read(sequence, piece)?;
            each(sequence.length, stream)?;
        }
        Ok(last)
    }

    /// Feeds tokens to one sequence and returns the logits after the last.
    pub fn feed(&self, sequence: &mut Sequence<B>, tokens: &[u32]) -> Result<B::Buf> {
        let last = self.prefill(sequence, tokens, |_, _| Ok(()))?;
        let sequences = std::slice::from_mut(sequence);
        let batch = self.extend(sequences, [last].into_iter());
        let mut recording = std::mem::take(&mut sequences[0].recording);
        let step = || {
            let stream = self.advance(sequences, &batch, sweep::no_input(self.backend)?)?;
            self.head.logits(&stream, &[last.len() - 1])
        };
        let logits = self.backend.step(&mut recording, &batch, step)?;
        sequences[0].recording = recording;
        Ok(logits)
    }

    /// Feeds a token and guesses at those that follow it, and returns the head's input for each.
    pub(crate) fn attempt(&self, sequence: &mut Sequence<B>, tokens: &[u32]) -> Result<(B::Buf, Attempt<B>)> {
        let mut attempt = Attempt { start: sequence.length, overwritten: Vec::new() };
        sequence.recording = Default::default();
        let sequences = std::slice::from_mut(sequence);
        let mut x = sweep::no_input(self.backend)?;
        let batch = self.extend(sequences, [tokens].into_iter());
        for stage in 0..self.stages.len() {
            let mut pass = Pass::new(self.backend, &batch);
            let before = sequences[0].states[stage].snapshot(self.backend, tokens.len() - 1)?;
            if !before.is_empty() {
                let input = self.backend.copy(&x)?;
                let products = SavedProducts::new(tokens.len());
                attempt.overwritten.push(Overwritten { stage, before, input, products });
                pass.products = attempt.overwritten.last_mut().map(|last| &mut last.products);
            }
            x = self.forward(stage, pass, x, sequences)?;
        }
        Ok((x, attempt))
    }

    /// Forgets all of the last attempt but `kept`, its first tokens.
    ///
    /// A stage that overwrote its state goes back and takes those tokens again, with the products that it had.
    pub(crate) fn keep(&self, sequence: &mut Sequence<B>, attempt: Attempt<B>, kept: &[u32]) -> Result<()> {
        if sequence.length == attempt.start + kept.len() {
            return Ok(());
        }
        sequence.length = attempt.start;
        let sequences = std::slice::from_mut(sequence);
        let rows = (0..kept.len()).collect::<Few<_>>();
        let batch = self.extend(sequences, [kept].into_iter());
        for Overwritten { stage, before, input, mut products } in attempt.overwritten {
            sequences[0].restore(stage, before);
            products.replay();
            let mut pass = Pass::new(self.backend, &batch);
            pass.products = Some(&mut products);
            self.forward(stage, pass, self.backend.select_rows(&input, &rows)?, sequences)?;
        }
        Ok(())
    }
}
