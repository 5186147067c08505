//! The operations that are tested, and what a job leaves.

use denforge_formats::{Encoding, InputMark, Result};

use crate::{Activations, Backend, DeltaShape, ExpertGroups, Gate, Gating, HeadShape, KvFormat, Pairing};

/// Sequences that start at a position, and their lengths in each batch.
pub type Steps = (usize, &'static [&'static [usize]]);

#[derive(Clone, Copy, Debug)]
pub enum Matrices {
    One,
    Groups(usize),
    /// How many there are, and how many a token takes.
    Experts(usize, usize),
}

/// Rows and columns.
type Size = [usize; 2];
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Product {
        encoding: Encoding,
        activations: Activations,
        mark: InputMark,
        matrices: Matrices,
        tokens: usize,
        size: Size,
    },
    Embed {
        encoding: Encoding,
        tokens: usize,
        size: Size,
    },
    Hessian {
        size: Size,
        upper_only: bool,
        activations: Activations,
    },
    Copy(Size),
    Transpose(Size),
    Norm {
        size: Size,
        width: usize,
        centred: bool,
    },
    Add(Size),
    Scale(Size),
    Swiglu(Size),
    Gate(Size, Gate),
    SoftCap(Size),
    Columns(Size),
    Rope {
        size: Size,
        head_dim: usize,
        pairs: usize,
        pairing: Pairing,
    },
    Route {
        size: Size,
        gating: Gating,
        biased: bool,
        fixed: bool,
        groups: Option<ExpertGroups>,
    },
    JoinSlots(Size),
    ExpertBiases(Size),
    Mixer(Size),
    Sinkhorn(Size),
    Streams(Size),
    Divergence(Size),
    Draw(Size),
    Attention {
        shape: HeadShape,
        window: Option<usize>,
        kv: KvFormat,
        activations: Activations,
        steps: Steps,
    },
    /// Attention over some blocks of positions.
    Blocks {
        shape: HeadShape,
        kv: KvFormat,
        length: usize,
        top_k: usize,
        steps: Steps,
    },
    Shared {
        heads: usize,
        head_dim: usize,
        window: usize,
        ratio: usize,
        top_k: Option<usize>,
        steps: Steps,
    },
    Convolve {
        channels: usize,
        steps: Steps,
    },
    Scan {
        heads: usize,
        head_dim: usize,
        groups: usize,
        state_size: usize,
        steps: Steps,
    },
    DeltaRule {
        shape: DeltaShape,
        /// If so, its decay is bounded too, and neighbours share a key head.
        by_row: bool,
        steps: Steps,
    },
    Compress {
        head_dim: usize,
        ratio: usize,
        overlaps: bool,
        /// If so, it has neither bias nor norm, and rotates halves.
        is_mean: bool,
        steps: Steps,
    },
    Index {
        heads: usize,
        head_dim: usize,
        top_k: usize,
        /// If so, it first keeps as many runs of this length, and chooses among those.
        run: Option<usize>,
        steps: Steps,
    },
    /// Stores each position's predecessor as an entry.
    Store {
        width: usize,
        ratio: usize,
        steps: Steps,
    },
}

/// What a job leaves, in the order in which it is compared.
pub struct Results<'a, B: Backend> {
    backend: &'a B,
    /// `None` while the job is timed, when nothing is downloaded.
    pub values: Option<Vec<Vec<f32>>>,
}

impl<'a, B: Backend> Results<'a, B> {
    pub fn new(backend: &'a B, kept: bool) -> Self {
        Self { backend, values: kept.then(Vec::new) }
    }

    pub fn keep(&mut self, x: &B::Buf) -> Result<()> {
        if let Some(values) = &mut self.values {
            values.push(self.backend.download(x)?.into_owned());
        }
        Ok(())
    }
}

pub type Job<'a, B> = Box<dyn FnMut(&mut Results<B>) -> Result<()> + 'a>;

pub const TOP_K: usize = 6;
