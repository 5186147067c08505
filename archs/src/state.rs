//! What one stage remembers of one sequence.

use denforge_formats::Result;
use denforge_kernels::Backend;

/// One item for each sequence of a batch, with no allocation for the few of generation.
pub type Few<T> = smallvec::SmallVec<[T; 8]>;

pub struct State<B: Backend> {
    pub(crate) kv: Option<B::KvCache>,
    /// Whether `kv` forgets old positions.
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

fn copy<B: Backend>(backend: &B, window: Option<&B::KvCache>, recent: &[B::Buf]) -> Result<Snapshot<B>> {
    Ok(Snapshot {
        window: window.map(|cache| backend.copy_kv_cache(cache)).transpose()?,
        recent: recent.iter().map(|buffer| backend.copy(buffer)).collect::<Result<_>>()?,
    })
}

impl<B: Backend> State<B> {
    pub fn snapshot(&self, backend: &B) -> Result<Snapshot<B>> {
        copy(backend, self.kv.as_ref().filter(|_| self.windowed), &self.recent)
    }

    pub fn restore(&mut self, backend: &B, snapshot: &Snapshot<B>) -> Result<()> {
        let Snapshot { window, recent } = copy(backend, snapshot.window.as_ref(), &snapshot.recent)?;
        self.kv = window.or(self.kv.take());
        self.recent = recent;
        Ok(())
    }
}
