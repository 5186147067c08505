//! How DeepSeek V4 keeps what lies before the window: as compressed entries, from which an indexer may choose.

use denforge_formats::Result;
use denforge_kernels::{Backend, Compressor, Indexer, Rope};

use super::attention::{Attention, PastInputs};
use super::blocks::SPARSE_RATIO;
use crate::layers::{Builder, IndexQueries, LoadedLayer, Update};
use crate::pass::{Few, Flow, Linear, Memory, Pass, State};
use crate::tensors::{Origin, Place, Role};

/// A compressor's place among a state's entries. Its ring follows the window's among the recent rows.
const MAIN: usize = 0;
const INDEX: usize = 1;

struct Compression<B: Backend> {
    values: Linear<B>,
    gates: Linear<B>,
    compressor: Compressor<B::Buf>,
}

impl<B: Backend> Compression<B> {
    /// An entry is as wide as the heads of `rope`.
    fn new(mut build: Builder<B>, stem: &str, ratio: usize, rope: Rope) -> Result<Self> {
        let overlaps = ratio == SPARSE_RATIO;
        let groups = if overlaps { 2 } else { 1 };
        let entry = rope.head_dim;
        let rows = groups * entry;
        let shape = [rows, build.outline.width];
        build.table.memories.push(Memory::Recent { rows: groups * ratio, columns: 2 * rows });
        build.table.memories.push(Memory::Entries { ratio, width: entry });
        let reads = Role::Precise.at(Place::ReadsStream);
        let values = build.linear(&format!("{stem}_kv"), "wkv", shape, reads)?;
        let gates = build.linear(&format!("{stem}_gate"), "wgate", shape, reads)?;
        let biases = build.values(&format!("{stem}_ape.weight"), "ape", &[ratio, rows], Origin::Copied)?;
        let position_bias = build.upload(&biases, rows)?;
        let norm = build.norm_of_runs(&format!("{stem}_norm"), "norm", 1, entry)?.weight;
        let epsilon = build.outline.epsilon;
        Ok(Self {
            values,
            gates,
            compressor: Compressor {
                ratio,
                overlaps,
                position_bias: Some(position_bias),
                norm: Some(norm),
                epsilon,
                rope,
            },
        })
    }

    fn absorb(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>], place: usize) -> Flow<()> {
        let Pass { backend, batch, .. } = *pass;
        State::grow_entries(states, place, self.compressor.ratio, pass)?;
        let [values, gates] = pass.project(x, [&self.values, &self.gates])?;
        let mut memories: Few<_> = states
            .iter_mut()
            .map(|state| [&mut state.recent[1 + place], &mut state.entries[place]])
            .collect();
        Ok(backend.compress([&values, &gates], &self.compressor, batch, &mut memories)?)
    }
}

/// Picks the entries that each token attends to.
struct Selector<B: Backend> {
    compression: Compression<B>,
    queries: IndexQueries<B>,
    indexer: Indexer,
}

impl<B: Backend> Selector<B> {
    fn new(mut build: Builder<B>, inputs: &PastInputs) -> Result<Self> {
        let rope = inputs.index_rope();
        Ok(Self {
            compression: Compression::new(
                build.within("compressor"),
                "indexer_compressor",
                SPARSE_RATIO,
                rope,
            )?,
            queries: inputs.index_queries(&mut build)?,
            indexer: Indexer { ratio: SPARSE_RATIO, top_k: inputs.sizes.index_top_k, run: None },
        })
    }

    fn select(
        &self,
        pass: &mut Pass<B>,
        x: &B::Buf,
        latent: &B::Buf,
        states: &mut [&mut State<B>],
    ) -> Flow<B::Buf> {
        self.compression.absorb(pass, x, states, INDEX)?;
        let [mut queries, weights] = self.queries.project(pass, x, latent)?;
        pass.backend.rope(&mut queries, &self.compression.compressor.rope, pass.batch)?;
        let entries: Few<_> = states.iter().map(|state| &state.entries[INDEX]).collect();
        Ok(pass.backend.select_entries([&queries, &weights], self.indexer, None, pass.batch, &entries)?)
    }
}

pub struct Compressed<B: Backend> {
    compression: Option<Compression<B>>,
    selector: Option<Selector<B>>,
}

impl<B: Backend> Compressed<B> {
    pub fn new(build: &mut Builder<B>, inputs: PastInputs) -> Result<Self> {
        let PastInputs { ratio, rope, .. } = inputs;
        Ok(Self {
            compression: (ratio > 0)
                .then(|| Compression::new(build.within("compressor"), "attn_compressor", ratio, rope.clone()))
                .transpose()?,
            selector: (ratio == SPARSE_RATIO)
                .then(|| Selector::new(build.within("indexer"), &inputs))
                .transpose()?,
        })
    }
}

impl<B: Backend> LoadedLayer<B> for Attention<B, Compressed<B>> {
    fn is_smoothed(&self) -> bool {
        false
    }

    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>> {
        let Compressed { compression, selector } = &self.past;
        let asked = self.ask(pass, x)?;
        if let Some(compression) = compression {
            compression.absorb(pass, x, states, MAIN)?;
        }
        let selected = selector.as_ref().map(|selector| selector.select(pass, x, &asked.latent, states));
        self.answer(pass, &asked, selected.transpose()?.as_ref(), states)
    }
}
