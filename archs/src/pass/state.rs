//! What one stage remembers of one sequence.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch, HeadShape, MAX_GUESSES, padded};

use super::Pass;
use crate::config::MAX_SIZE;

/// One item for each sequence of a batch, with no allocation for the few of generation.
pub type Few<T> = smallvec::SmallVec<[T; 8]>;

pub struct State<B: Backend> {
    /// The length that the sequence is meant to reach.
    pub(crate) planned: usize,
    pub(crate) kv: Option<B::KvCache>,
    /// Whether `kv` forgets old positions, or at least their F32 values.
    pub(crate) windowed: bool,
    /// Rings and recurrent states: of fixed size, and overwritten as the sequence goes on.
    pub(crate) recent: Vec<B::Buf>,
    /// Rows that are only ever appended.
    pub(crate) entries: Vec<B::Buf>,
    /// For each of those, the tokens that make one row.
    ratios: Vec<usize>,
    /// By position, for a layer that looks back at the tokens themselves.
    pub(crate) tokens: Vec<u32>,
    /// Room on the host that a layer uses within one pass, kept so that decoding allocates nothing.
    pub(crate) spare_values: Vec<f32>,
    pub(crate) spare_batch: Batch,
}

impl<B: Backend> Default for State<B> {
    fn default() -> Self {
        Self {
            planned: 0,
            kv: None,
            windowed: false,
            recent: Vec::new(),
            entries: Vec::new(),
            ratios: Vec::new(),
            tokens: Vec::new(),
            spare_values: Vec::new(),
            spare_batch: Batch::default(),
        }
    }
}

/// A part of a state, as a layer declares it.
#[derive(Clone, Copy)]
pub enum Memory {
    /// Keys and values of each head.
    Cache { heads: HeadShape, window: Option<usize> },
    /// A ring or a recurrent state.
    Recent { rows: usize, columns: usize },
    /// An entry for every `ratio` tokens.
    Entries { ratio: usize, width: usize },
    /// The tokens themselves.
    Tokens,
}

impl Memory {
    pub fn floats(self, tokens: usize) -> usize {
        match self {
            Self::Cache { heads, window } => {
                2 * heads.kv_heads * heads.head_dim * tokens.min(window.unwrap_or(tokens))
            }
            Self::Recent { rows, columns } => rows * columns,
            Self::Entries { ratio, width } => tokens / ratio * padded(width),
            Self::Tokens => tokens,
        }
    }
}

/// The parts of a state that later tokens overwrite. The rest needs no copy to go back.
pub struct Snapshot<B: Backend> {
    window: Option<B::KvCache>,
    recent: Vec<B::Buf>,
}

impl<B: Backend> Snapshot<B> {
    fn of(backend: &B, window: Option<&B::KvCache>, recent: &[B::Buf]) -> Result<Self> {
        Ok(Self {
            window: window.map(|cache| backend.copy_kv_cache(cache)).transpose()?,
            recent: recent.iter().map(|buffer| backend.copy(buffer)).collect::<Result<_>>()?,
        })
    }

    pub fn copy(&self, backend: &B) -> Result<Self> {
        Self::of(backend, self.window.as_ref(), &self.recent)
    }

    /// Whether going back is only a matter of position.
    pub fn is_empty(&self) -> bool {
        self.window.is_none() && self.recent.is_empty()
    }
}

impl<B: Backend> State<B> {
    pub(crate) fn new(backend: &B, memories: &[Memory], planned: usize) -> Result<Self> {
        let mut state = Self { planned, ..Self::default() };
        for &memory in memories {
            match memory {
                Memory::Cache { heads, window } => {
                    state.kv = Some(backend.kv_cache(heads, window, planned)?);
                    state.windowed = window.is_some() || backend.placement().kv.packs(None);
                }
                Memory::Tokens => state.tokens.reserve(planned.min(MAX_SIZE)),
                Memory::Recent { rows, columns } => state.recent.push(backend.zeros(rows, columns)?),
                Memory::Entries { ratio, width } => {
                    state.entries.push(backend.reserved((planned / ratio).max(1), padded(width))?);
                    state.ratios.push(ratio);
                }
            }
        }
        Ok(state)
    }

    /// Each sequence's recent buffer of this number.
    pub(crate) fn recent_of<'a>(states: &'a mut [&mut Self], index: usize) -> Few<&'a mut B::Buf> {
        states.iter_mut().map(|state| &mut state.recent[index]).collect()
    }

    /// Makes room in each sequence's entries of this number for those that the batch finishes.
    pub(crate) fn grow_entries(
        states: &mut [&mut Self],
        index: usize,
        ratio: usize,
        pass: &Pass<B>,
    ) -> Result<()> {
        for (run, state) in pass.batch.runs().zip(states) {
            pass.backend.grow(&mut state.entries[index], (run.positions.end / ratio).max(1))?;
        }
        Ok(())
    }

    /// Appends the rows that end a group of `ratio` tokens to each sequence's entries of this number.
    pub(crate) fn store_entries(
        states: &mut [&mut Self],
        index: usize,
        ratio: usize,
        pass: &Pass<B>,
        rows: &B::Buf,
    ) -> Result<()> {
        Self::grow_entries(states, index, ratio, pass)?;
        let mut entries: Few<_> = states.iter_mut().map(|state| &mut state.entries[index]).collect();
        pass.backend.store_entries(rows, ratio, pass.batch, &mut entries)
    }

    /// Good until `reach` more tokens have been fed.
    pub fn snapshot(&self, backend: &B, reach: usize) -> Result<Snapshot<B>> {
        Snapshot::of(backend, self.kv.as_ref().filter(|_| self.windowed && reach > MAX_GUESSES), &self.recent)
    }

    /// Takes the memory that the next positions would, and computes nothing. The state is then of no other use.
    pub fn fill(&mut self, backend: &B, positions: Range<usize>) -> Result<()> {
        if let Some(cache) = &mut self.kv {
            backend.fill_kv_cache(cache, positions.clone())?;
        }
        let mut batch = Batch::default();
        batch.push(&vec![0; positions.len()], positions.start);
        for (entries, &ratio) in self.entries.iter_mut().zip(&self.ratios) {
            let rows = backend.zeros(positions.len(), backend.shape(entries).1)?;
            backend.grow(entries, (positions.end / ratio).max(1))?;
            backend.store_entries(&rows, ratio, &batch, &mut [entries])?;
        }
        Ok(())
    }

    pub fn resident_bytes(&self, backend: &B) -> usize {
        let buffers = self.recent.iter().chain(&self.entries).map(|buffer| backend.resident_bytes(buffer));
        buffers.chain(self.kv.iter().map(|cache| backend.resident_cache_bytes(cache))).sum()
    }

    pub fn restore(&mut self, snapshot: Snapshot<B>) {
        self.kv = snapshot.window.or(self.kv.take());
        self.recent = snapshot.recent;
    }
}
