//! One sequence's keys and values in one layer.

use denforge_formats::Result;

use super::launch::{Argument, Arguments};
use super::{Buffer, Cuda};
use crate::record::PackedKvLayout;
use crate::{Backend, HeadShape, KvFormat, MAX_GUESSES};

const NO_WINDOW: usize = i32::MAX as usize;

pub struct KvCache {
    pub(super) shape: HeadShape,
    pub(super) window: usize,
    /// A row is a position's keys and then its values. A ring wraps only once it holds all that is seen of
    /// it, and the guesses.
    pub(super) ring: Buffer,
    /// With this, the ring is the tail.
    pub(super) packed: Option<Packed>,
}

/// Everything in such a cache is spread.
pub struct Packed {
    pub format: KvFormat,
    pub record: PackedKvLayout,
    /// In the rows that the tail has.
    pub sink: Buffer,
    /// A ring, whose rows have a record for each head.
    pub records: Buffer,
}

/// `PackedKvLayout` in record.cuh.
impl Argument for PackedKvLayout {
    fn push(&self, arguments: &mut Arguments) {
        let entries = self.entries.map(|entry| [entry.codec as usize, entry.codes, entry.scales]);
        arguments.structure(&[&entries, &self.width, &self.words, &self.spread, &self.spread_gain()]);
    }
}

impl KvCache {
    pub(super) fn resident_bytes(&self) -> usize {
        let packed = self.packed.iter().flat_map(|packed| [&packed.sink, &packed.records]);
        packed.chain([&self.ring]).map(Buffer::resident_bytes).sum()
    }
}

impl Cuda {
    pub(super) fn new_cache(
        &self,
        shape: HeadShape,
        window: Option<usize>,
        planned: usize,
    ) -> Result<KvCache> {
        let format = self.placement.kv;
        let columns = 2 * shape.kv_heads * shape.head_dim;
        let packs = format.packs(window);
        let window = window.unwrap_or(NO_WINDOW).min(NO_WINDOW);
        let ring = |seen: usize, columns| self.reserved(planned.min(seen + MAX_GUESSES), columns);
        let packed = || -> Result<_> {
            let record = PackedKvLayout::new(format.kind, shape.head_dim);
            let sink = self.reserved(planned.min(format.sink), columns)?;
            Ok(Packed { format, record, sink, records: ring(window, shape.kv_heads * record.words)? })
        };
        let ring = ring(if packs { format.tail } else { window }, columns)?;
        Ok(KvCache { shape, window, ring, packed: packs.then(packed).transpose()? })
    }

    pub(super) fn copy_cache(&self, cache: &KvCache) -> Result<KvCache> {
        let copy = |packed: &Packed| -> Result<_> {
            Ok(Packed { sink: self.copy(&packed.sink)?, records: self.copy(&packed.records)?, ..*packed })
        };
        let ring = self.copy(&cache.ring)?;
        Ok(KvCache { ring, packed: cache.packed.as_ref().map(copy).transpose()?, ..*cache })
    }

    /// Grows the cache to take the positions before `end`.
    pub(super) fn make_room(&self, cache: &mut KvCache, end: usize) -> Result<()> {
        let grow = |buffer: &mut Buffer, most: usize| {
            self.lengthen(buffer, end.min(most))?;
            if buffer.rows < most {
                self.replayable_before(buffer.rows);
            }
            Ok(())
        };
        let Some(Packed { format, sink, records, .. }) = &mut cache.packed else {
            return grow(&mut cache.ring, cache.window + MAX_GUESSES);
        };
        grow(sink, format.sink)?;
        grow(records, cache.window + MAX_GUESSES)?;
        grow(&mut cache.ring, format.tail + MAX_GUESSES)
    }
}
