//! Launches for both kinds of attention, which share their kernels.

use denforge_formats::Result;

use super::cache::{KvCache, Packed};
use super::launch::{Argument, Fields};
use super::sequences::{RingRows, Sequences};
use super::{Buffer, Cuda};
use crate::{Batch, HeadShape, SharedAttention, SharedCache, Softmax, padded};

const MAX_HEAD_DIM: usize = 512;
/// Latent keys are wider. They fit in shared memory only in a kernel for few queries.
const MAX_LATENT_DIM: usize = 576;
/// Up to this many queries share a tile of keys in the kernels for few.
const FEW_QUERIES: usize = 16;
const MAX_SHARES: usize = 256;

/// What `Attention` in attention.cuh says of the keys.
struct Keys<'a> {
    shape: HeadShape,
    fresh: [&'a Buffer; 2],
    ring_columns: usize,
    value_column: usize,
    window: usize,
    ratio: usize,
    sinks: Option<&'a Buffer>,
    selected: Option<&'a Buffer>,
    /// For a packed cache, one more argument for each group of sequences.
    packed: &'a [&'a dyn Argument],
    /// The most that a sequence's memory can hold. Grids follow from this, never from positions.
    remembered: usize,
    /// The keys that all of the batch's tokens meet in one head.
    met: usize,
}

impl Cuda {
    pub(super) fn attend_own(
        &self,
        [q, k, v]: [&Buffer; 3],
        softmax: &Softmax<Buffer>,
        batch: &Batch,
        caches: &mut [&mut KvCache],
    ) -> Result<Buffer> {
        for (run, cache) in batch.runs().zip(caches.iter_mut()) {
            self.make_room(cache, run.positions.end)?;
        }
        let Some(&KvCache { shape, window, ref packed, .. }) = caches.first().map(|cache| &**cache) else {
            return self.buffer(0, q.columns);
        };
        let memories =
            caches.iter().map(|cache| [Some(&cache.ring), cache.packed.as_ref().map(|packed| &packed.sink)]);
        let groups = self.sequences(batch, memories)?;
        let rows = |cache: &&mut KvCache| {
            cache.ring.rows + cache.packed.as_ref().map_or(0, |packed| packed.sink.rows + packed.records.rows)
        };
        // Tokens that see everything can share their keys. A single one's launch may be replayed at any position.
        let hides = |selected: &&Buffer| {
            q.rows == 1 || batch.positions.iter().any(|&position| position as usize >= selected.columns)
        };
        let selected = softmax.selected.filter(hides);
        let reach = selected.filter(|_| packed.is_none()).map_or(usize::MAX, |selected| selected.columns);
        let attend = |[q, k, v]: [&Buffer; 3], packed: &[&dyn Argument]| {
            let keys = Keys {
                shape,
                fresh: [k, v],
                ring_columns: 2 * k.columns,
                value_column: k.columns,
                window,
                ratio: 0,
                sinks: softmax.sinks,
                selected,
                packed,
                remembered: caches.iter().map(rows).max().unwrap_or(0).min(reach),
                met: batch
                    .positions
                    .iter()
                    .map(|&position| window.min(reach).min(position as usize + 1))
                    .sum(),
            };
            let out = self.attend(q, &keys, softmax.scale, &groups)?;
            self.remember(RingRows::of(k, Some(v)), 2 * k.columns, &groups).map(|()| out)
        };
        let Some(packed @ Packed { format, record, .. }) = packed else { return attend([q, k, v], &[]) };

        let (spread, records) = self.spread_and_pack([q, k, v], shape, packed, &groups)?;
        let memories = caches.iter().map(|cache| [cache.packed.as_ref().map(|packed| &packed.records), None]);
        let rings = self.sequences(batch, memories)?;
        let reads = &self.device.packed_entries_read;
        // `Packed` in attention.cuh, for each group.
        let fields: Vec<[&dyn Argument; 6]> = rings
            .iter()
            .map(|ring| [&records as &dyn Argument, reads, &format.tail, &format.sink, record, ring])
            .collect();
        let structures: Vec<Fields> = fields.iter().map(|fields| Fields(fields)).collect();
        let arguments: Vec<_> = structures.iter().map(|fields| fields as &dyn Argument).collect();
        let out = attend(spread.each_ref(), &arguments)?;
        self.remember(RingRows::of(&records, None), records.columns, &rings)?;
        let kernel = self.kernel("spread")?;
        let grid = [out.rows * shape.heads, 1, 1];
        self.launch_warps(&kernel, grid, record.width / 32, &[&out, &shape.head_dim, record]).map(|()| out)
    }

    /// Returns the spread queries, keys and values, and the batch's records. Fills the sinks too.
    fn spread_and_pack(
        &self,
        qkv: [&Buffer; 3],
        HeadShape { heads, kv_heads, head_dim }: HeadShape,
        Packed { format, record, .. }: &Packed,
        groups: &[Sequences],
    ) -> Result<([Buffer; 3], Buffer)> {
        self.check_limit("a head size", head_dim, MAX_HEAD_DIM)?;
        let spread = super::all(qkv.map(|x| self.buffer(x.rows, x.columns)))?;
        let records = self.buffer(qkv[0].rows, kv_heads * record.words)?;
        let kernel = self.kernel("spread_and_pack")?;
        let sizes = [heads, kv_heads, head_dim, format.sink];
        let addresses = [qkv, spread.each_ref()].map(|buffers| buffers.map(|buffer| buffer.address));
        let packing = Fields(&[&addresses, &records, &sizes]);
        for group in groups {
            let grid = [group.rows, heads + 2 * kv_heads, group.count];
            self.launch_warps(&kernel, grid, record.width / 32, &[&packing, record, group])?;
        }
        Ok((spread, records))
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
        assert!(caches.iter().flat_map(|cache| &cache.recent).all(|ring| ring.columns == ring_columns));
        let groups =
            self.sequences(batch, caches.iter().map(|cache| [cache.recent.as_deref(), cache.entries]))?;
        let entries =
            caches.iter().filter_map(|cache| cache.entries).map(|entries| entries.rows).max().unwrap_or(0);
        let met = |&position: &u32| {
            let seen = position as usize + 1;
            let entries = seen.checked_div(attention.ratio).unwrap_or(0);
            attention.window.min(seen) + selected.map_or(entries, |selected| entries.min(selected.columns))
        };
        let keys = Keys {
            met: batch.positions.iter().map(met).sum(),
            shape: HeadShape { heads: attention.sinks.len(), kv_heads: 1, head_dim: k.columns },
            fresh: [k, k],
            ring_columns,
            value_column: 0,
            window: attention.window,
            ratio: attention.ratio,
            sinks: Some(&attention.sinks),
            selected,
            packed: &[],
            remembered: attention.window + selected.map_or(entries, |selected| selected.columns),
        };
        let out = self.attend(q, &keys, attention.scale, &groups)?;
        self.remember(RingRows::of(k, None), ring_columns, &groups).map(|()| out)
    }

    fn attend(&self, q: &Buffer, keys: &Keys, scale: f32, groups: &[Sequences]) -> Result<Buffer> {
        let HeadShape { heads, kv_heads, head_dim } = keys.shape;
        let [k, v] = keys.fresh;
        self.check_limit("a head size", head_dim, MAX_LATENT_DIM)?;
        assert!(q.columns == heads * head_dim && k.columns == kv_heads * head_dim && k.len() == v.len());
        let group = heads / kv_heads;
        let rows = groups.iter().map(|group| group.rows).max().unwrap_or(0);
        // Tokens with selections of their own cannot share keys.
        let together = if keys.selected.is_some() { 1 } else { rows };
        let is_few = rows == 1 || together * group <= FEW_QUERIES || head_dim > MAX_HEAD_DIM;
        let stem = match keys.packed {
            [] if !is_few && self.rules.activations.allows_half() => "attend_half",
            [] => "attend",
            _ => "attend_packed",
        };
        let counters = &self.device.card.counters;
        let counter = if stem == "attend_half" {
            &counters.tensor_core_multiplications
        } else {
            &counters.other_multiplications
        };
        counter.add(2 * keys.met * heads * head_dim);
        let queries = if is_few { "few" } else { "many" };
        let width = match head_dim {
            ..=128 => "128",
            129..=MAX_HEAD_DIM => "512",
            _ => "576",
        };
        let kernel = self.kernel(&[stem, queries, width].join("_"))?;
        let block_heads = group.min(kernel.tokens);
        let block_tokens = (kernel.tokens / block_heads).min(together).max(1);
        let tasks = |rows: usize| rows.div_ceil(block_tokens) * group.div_ceil(block_heads) * kv_heads;
        let blocks: usize = groups.iter().map(|group| tasks(group.rows) * group.count).sum();
        let room = kernel.resident * self.device.card.multiprocessors / blocks.max(1);
        let shares = room.min(keys.remembered.div_ceil(kernel.rows)).clamp(1, MAX_SHARES);

        let out = self.buffer(q.rows, q.columns)?;
        let sums = self.buffer(if shares > 1 { q.rows * heads * shares } else { 0 }, head_dim + 2)?;
        let top_k = keys.selected.map_or(0, |selected| selected.columns);
        let sizes =
            [heads, kv_heads, head_dim, keys.ring_columns, keys.value_column, keys.window, keys.ratio, top_k];
        let block = [block_heads, block_tokens];
        let attention = Fields(&[q, k, v, &keys.sinks, &keys.selected, &out, &sums, &sizes, &block, &scale]);
        for (index, group) in groups.iter().enumerate() {
            let mut arguments: Vec<&dyn Argument> = vec![&attention, group];
            arguments.extend(keys.packed.get(index));
            self.launch(&kernel, [tasks(group.rows), shares, group.count], &arguments)?;
        }
        if shares > 1 {
            self.for_each("merge_attention", q.rows * heads, &[&attention, &shares])?;
        }
        Ok(out)
    }
}
