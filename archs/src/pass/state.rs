//! What one stage remembers of one sequence.

use denforge_formats::Result;
use denforge_kernels::{Backend, HeadShape, MAX_GUESSES, padded};

/// One item for each sequence of a batch, with no allocation for the few of generation.
pub type Few<T> = smallvec::SmallVec<[T; 8]>;

pub struct State<B: Backend> {
    pub(crate) kv: Option<B::KvCache>,
    /// Whether `kv` forgets old positions, or at least their F32 values.
    pub(crate) windowed: bool,
    /// Rings and recurrent states: of fixed size, and overwritten as the sequence goes on.
    pub(crate) recent: Vec<B::Buf>,
    /// Rows that are only ever appended.
    pub(crate) entries: Vec<B::Buf>,
}

impl<B: Backend> Default for State<B> {
    fn default() -> Self {
        Self { kv: None, windowed: false, recent: Vec::new(), entries: Vec::new() }
    }
}

/// A part of a state, as a layer declares it.
#[derive(Clone, Copy)]
pub enum Memory {
    /// Keys and values of each head.
    Cache { heads: HeadShape, window: Option<usize> },
    /// A ring or a recurrent state.
    Recent { rows: usize, columns: usize },
    /// An entry for every `ratio` tokens, and a ring of the values and gates of the last `groups` such runs.
    Compressed { ratio: usize, groups: usize, width: usize },
}

impl Memory {
    pub fn floats(self, tokens: usize) -> usize {
        match self {
            Self::Cache { heads, window } => {
                2 * heads.kv_heads * heads.head_dim * tokens.min(window.unwrap_or(tokens))
            }
            Self::Recent { rows, columns } => rows * columns,
            Self::Compressed { ratio, groups, width } => {
                (tokens / ratio + 2 * groups * groups * ratio) * padded(width)
            }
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
        let mut state = Self::default();
        for &memory in memories {
            match memory {
                Memory::Cache { heads, window } => {
                    state.kv = Some(backend.kv_cache(heads, window, planned)?);
                    state.windowed = window.is_some() || backend.placement().kv.packs(None);
                }
                Memory::Recent { rows, columns } => state.recent.push(backend.zeros(rows, columns)?),
                Memory::Compressed { ratio, groups, width } => {
                    state.recent.push(backend.zeros(groups * ratio, 2 * groups * width)?);
                    state.entries.push(backend.reserved((planned / ratio).max(1), padded(width))?);
                }
            }
        }
        Ok(state)
    }

    /// Each sequence's recent buffer of this number.
    pub(crate) fn recent_of<'a>(states: &'a mut [&mut Self], index: usize) -> Few<&'a mut B::Buf> {
        states.iter_mut().map(|state| &mut state.recent[index]).collect()
    }

    /// Good until `reach` more tokens have been fed.
    pub fn snapshot(&self, backend: &B, reach: usize) -> Result<Snapshot<B>> {
        Snapshot::of(backend, self.kv.as_ref().filter(|_| self.windowed && reach > MAX_GUESSES), &self.recent)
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
