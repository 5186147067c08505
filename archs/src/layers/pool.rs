//! An indexer's keys, pooled over blocks of tokens. A token sees the best blocks, and its own unfinished one.

use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Compressor, Indexer};

use super::Table;
use crate::params::check_limit;
use crate::pass::{Few, Memory, Pass, State};

#[derive(Clone, Copy)]
pub struct PoolShape {
    /// The tokens in a block.
    pub block: usize,
    /// The tokens in all the blocks that are kept.
    pub budget: usize,
}

impl PoolShape {
    pub fn new(block: usize, budget: usize) -> Result<Self> {
        check_limit("the indexer's block", block, 1 << 8)?;
        check_limit("the indexer's budget", budget, 1 << 16)?;
        ensure!(
            budget.is_multiple_of(block),
            "the indexer's budget of {budget} tokens is no whole number of blocks of {block}; correct it"
        );
        Ok(Self { block, budget })
    }
}

pub struct Pool<B: Backend> {
    compressor: Compressor<B::Buf>,
    indexer: Indexer,
    /// Places among a state's memories.
    ring: usize,
    entries: usize,
}

impl<B: Backend> Pool<B> {
    pub fn new(table: &mut Table, compressor: Compressor<B::Buf>, shape: PoolShape) -> Self {
        let (rows, columns) = compressor.ring_shape();
        Self {
            ring: table.remember(Memory::Recent { rows, columns }),
            entries: table.remember(Memory::Entries { ratio: shape.block, width: compressor.rope.head_dim }),
            indexer: Indexer { ratio: shape.block, top_k: shape.budget / shape.block, run: None },
            compressor,
        }
    }

    /// Takes the batch's keys and their gates.
    pub fn absorb(&self, pass: &Pass<B>, inputs: [&B::Buf; 2], states: &mut [&mut State<B>]) -> Result<()> {
        State::grow_entries(states, self.entries, self.indexer.ratio, pass)?;
        let mut memories: Few<_> = states
            .iter_mut()
            .map(|state| [&mut state.recent[self.ring], &mut state.entries[self.entries]])
            .collect();
        pass.backend.compress(inputs, &self.compressor, pass.batch, &mut memories)
    }

    /// Takes queries and a weight for each head, and gives positions.
    pub fn select(&self, pass: &Pass<B>, inputs: [&B::Buf; 2], states: &[&mut State<B>]) -> Result<B::Buf> {
        let entries: Few<_> = states.iter().map(|state| &state.entries[self.entries]).collect();
        let blocks = pass.backend.select_entries(inputs, self.indexer, None, pass.batch, &entries)?;
        pass.backend.positions_in_blocks(&blocks, self.indexer.ratio, pass.batch)
    }
}
