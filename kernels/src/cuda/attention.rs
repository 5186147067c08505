//! Launches for both kinds of attention, which share their kernels.

use denforge_formats::Result;

use super::launch::Fields;
use super::sequences::Sequences;
use super::{Buffer, Cuda};
use crate::{Backend, Batch, HeadShape, MAX_GUESSES, SharedAttention, SharedCache, padded};

const MAX_HEAD_DIM: usize = 512;
/// Up to this many queries share a tile of keys in the kernels for few.
const FEW_QUERIES: usize = 16;
const MAX_SHARES: usize = 256;
const NO_WINDOW: usize = i32::MAX as usize;

pub struct KvCache {
    shape: HeadShape,
    window: usize,
    /// A row is a position's keys and then its values. It wraps only once it holds the window and the guesses.
    ring: Buffer,
}

/// What `Attention` in attention.cu says of the keys.
struct Keys<'a> {
    shape: HeadShape,
    fresh: [&'a Buffer; 2],
    ring_columns: usize,
    value_column: usize,
    window: usize,
    ratio: usize,
    sinks: Option<&'a Buffer>,
    selected: Option<&'a Buffer>,
    /// The most that a sequence's memory can hold. Grids follow from this, never from positions.
    remembered: usize,
}

impl Cuda {
    pub(super) fn new_cache(
        &self,
        shape: HeadShape,
        window: Option<usize>,
        planned: usize,
    ) -> Result<KvCache> {
        let window = window.unwrap_or(NO_WINDOW).min(NO_WINDOW);
        Ok(KvCache {
            shape,
            window,
            ring: self.zeroed(planned.clamp(1, window + MAX_GUESSES), 2 * shape.kv_heads * shape.head_dim)?,
        })
    }

    pub(super) fn copy_cache(&self, cache: &KvCache) -> Result<KvCache> {
        Ok(KvCache { ring: self.copy(&cache.ring)?, ..*cache })
    }

    pub(super) fn attend_own(
        &self,
        [q, k, v]: [&Buffer; 3],
        scale: f32,
        batch: &Batch,
        caches: &mut [&mut KvCache],
    ) -> Result<Buffer> {
        for (run, KvCache { window, ring, .. }) in
            batch.runs().zip(caches.iter_mut().map(|cache| &mut **cache))
        {
            let most = *window + MAX_GUESSES;
            if ring.rows < run.positions.end.min(most) {
                self.grow(ring, run.positions.end.max(ring.rows + ring.rows / 2).min(most))?;
            }
            if ring.rows < most {
                self.replayable_before(ring.rows);
            }
        }
        let Some(&&mut KvCache { shape, window, .. }) = caches.first() else {
            return self.buffer(0, q.columns);
        };
        let groups = self.sequences(batch, caches.iter().map(|cache| [Some(&cache.ring), None]))?;
        let keys = Keys {
            shape,
            fresh: [k, v],
            ring_columns: 2 * k.columns,
            value_column: k.columns,
            window,
            ratio: 0,
            sinks: None,
            selected: None,
            remembered: caches.iter().map(|cache| cache.ring.rows).max().unwrap_or(0),
        };
        let out = self.attend(q, &keys, scale, &groups)?;
        self.remember([k.address, v.address], [k.columns, k.columns, 2 * k.columns], &groups).map(|()| out)
    }

    pub(super) fn attend_shared(
        &self,
        [q, k]: [&Buffer; 2],
        attention: &SharedAttention<Buffer>,
        selected: Option<&Buffer>,
        batch: &Batch,
        caches: &[SharedCache<Buffer>],
    ) -> Result<Buffer> {
        let ring_columns = padded(k.columns);
        assert!(caches.iter().all(|cache| cache.recent.columns == ring_columns));
        let groups =
            self.sequences(batch, caches.iter().map(|cache| [Some(&*cache.recent), cache.entries]))?;
        let entries =
            caches.iter().filter_map(|cache| cache.entries).map(|entries| entries.rows).max().unwrap_or(0);
        let keys = Keys {
            shape: HeadShape { heads: attention.sinks.len(), kv_heads: 1, head_dim: k.columns },
            fresh: [k, k],
            ring_columns,
            value_column: 0,
            window: attention.window,
            ratio: attention.ratio,
            sinks: Some(&attention.sinks),
            selected,
            remembered: attention.window + selected.map_or(entries, |selected| selected.columns),
        };
        let out = self.attend(q, &keys, attention.scale, &groups)?;
        self.remember([k.address, 0], [k.columns, k.columns, ring_columns], &groups).map(|()| out)
    }

    fn attend(&self, q: &Buffer, keys: &Keys, scale: f32, groups: &[Sequences]) -> Result<Buffer> {
        let (HeadShape { heads, kv_heads, head_dim }, [k, v]) = (keys.shape, keys.fresh);
        self.check_limit("a head size", head_dim, MAX_HEAD_DIM)?;
        assert!(q.columns == heads * head_dim && k.columns == kv_heads * head_dim && k.len() == v.len());
        let (group, rows) = (heads / kv_heads, groups.iter().map(|group| group.rows).max().unwrap_or(0));
        // Tokens with selections of their own cannot share keys.
        let together = if keys.selected.is_some() { 1 } else { rows };
        let kernel = self.kernel(match (rows == 1 || together * group <= FEW_QUERIES, head_dim <= 128) {
            (true, true) => "attend_few_128",
            (true, false) => "attend_few_512",
            (false, true) => "attend_many_128",
            (false, false) => "attend_many_512",
        })?;
        let block_heads = group.min(kernel.tokens);
        let block_tokens = (kernel.tokens / block_heads).min(together).max(1);
        let tasks = |rows: usize| rows.div_ceil(block_tokens) * group.div_ceil(block_heads) * kv_heads;
        let blocks: usize = groups.iter().map(|group| tasks(group.rows) * group.count).sum();
        let room = 2 * self.device.card.multiprocessors / blocks.max(1);
        let shares = room.min(keys.remembered.div_ceil(kernel.rows)).clamp(1, MAX_SHARES);

        let out = self.buffer(q.rows, q.columns)?;
        let sums = self.buffer(if shares > 1 { q.rows * heads * shares } else { 0 }, head_dim + 2)?;
        let top_k = keys.selected.map_or(0, |selected| selected.columns);
        let sizes =
            [heads, kv_heads, head_dim, keys.ring_columns, keys.value_column, keys.window, keys.ratio, top_k];
        let attention = Fields(&[
            q,
            k,
            v,
            &keys.sinks,
            &keys.selected,
            &out,
            &sums,
            &sizes,
            &block_heads,
            &block_tokens,
            &scale,
        ]);
        for group in groups {
            self.launch(&kernel, [tasks(group.rows), shares, group.count], &[&attention, group])?;
        }
        if shares > 1 {
            self.for_each("merge_attention", q.rows * heads, &[&attention, &shares])?;
        }
        Ok(out)
    }
}
