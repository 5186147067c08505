//! What one stage remembers of one sequence.

use denforge_formats::Result;
use denforge_kernels::{Backend, MAX_GUESSES};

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
    /// Good until `reach` more tokens have been fed.
    pub fn snapshot(&self, backend: &B, reach: usize) -> Result<Snapshot<B>> {
        Snapshot::of(backend, self.kv.as_ref().filter(|_| self.windowed && reach > MAX_GUESSES), &self.recent)
    }

    pub fn resident_bytes(&self, backend: &B) -> usize {
        let buffers = self.recent.iter().chain(&self.entries).map(|buffer| backend.resident_bytes(buffer));
        buffers.chain(self.kv.iter().map(|cache| backend.resident_cache_bytes(cache))).sum()
    }

    pub fn restore(&mut self, Snapshot { window, recent }: Snapshot<B>) {
        self.kv = window.or(self.kv.take());
        self.recent = recent;
    }
}
