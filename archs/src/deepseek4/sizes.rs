//! The sizes of DeepSeek V4's attention.

use denforge_formats::{Result, ensure};

use super::blocks::{Block, HEAVY_RATIO};
use crate::params::*;

#[derive(Clone, Copy)]
pub struct AttentionSizes {
    pub heads: usize,
    pub head_dim: usize,
    pub query_rank: usize,
    pub window: usize,
    pub output_groups: usize,
    pub output_rank: usize,
    pub index_heads: usize,
    pub index_head_dim: usize,
    pub index_top_k: usize,
    pub rope_dim: usize,
}

impl AttentionSizes {
    pub fn read(params: &mut Params, blocks: &[Block]) -> Result<Self> {
        let head_dim = params.require(HEAD_DIM.default(512))?;
        let sizes = Self {
            heads: params.require(HEADS)?,
            head_dim,
            query_rank: params.get(QUERY_RANK.default(1024))?,
            window: params.get(WINDOW.default(128))?,
            output_groups: params
                .get(size("attention.output_group_count").config(&["o_groups"]).default(8))?,
            output_rank: params
                .get(size("attention.output_lora_rank").config(&["o_lora_rank"]).default(1024))?,
            index_heads: params.get(INDEX_HEADS)?,
            index_head_dim: params.get(INDEX_HEAD_DIM)?,
            index_top_k: params.get(INDEX_TOP_K.default(512))?,
            rope_dim: params.derive(ROPE_DIM, |params| {
                let by_share = params.config.number(SHARE)?.map(|share| (share * head_dim as f64) as usize);
                Ok(by_share.or(params.config.size("qk_rope_head_dim")?).unwrap_or(head_dim / 8))
            })?,
        };
        sizes.check(blocks).map(|()| sizes)
    }

    fn check(self, blocks: &[Block]) -> Result<()> {
        let Self { heads, head_dim, index_head_dim, rope_dim, output_groups, .. } = self;
        check_limit("the head size", head_dim.max(index_head_dim), MAX_HEAD_DIM)?;
        check_limit("the number of heads", heads.max(self.index_heads), 4096)?;
        check_limit("the sliding window", self.window, 1 << 16)?;
        check_limit("the indexer's top k", self.index_top_k, 1 << 16)?;
        let has_indexer = blocks.iter().any(|block| ![0, HEAVY_RATIO].contains(&block.ratio));
        let smallest_head = if has_indexer { head_dim.min(index_head_dim) } else { head_dim };
        ensure!(
            (2..=smallest_head).contains(&rope_dim) && rope_dim.is_multiple_of(2),
            "{rope_dim} channels are rotated, which must be even and fit every head; correct their number"
        );
        ensure!(
            (heads * head_dim).is_multiple_of(output_groups),
            "{heads} heads do not divide into {output_groups} output groups; correct their numbers"
        );
        Ok(())
    }

    /// All heads share one key, which is also their value.
    pub fn write_heads(self, params: &mut Params) -> Result<()> {
        params.set(HEADS, self.heads);
        params.fixed(KV_HEADS, 1)?;
        params.set(HEAD_DIM, self.head_dim);
        params.set(VALUE_DIM, self.head_dim);
        Ok(())
    }
}
