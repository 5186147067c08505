//! One sequence's keys and values in one layer, in tiers that each position sees a part of.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use denforge_formats::Result;

use super::Isa;
use super::packing::{pack, unpack};
use super::pages::{PAGE, Pages};
use super::simd::{MAX_LANES, Simd};
use crate::record::PackedKvLayout;
use crate::{HeadShape, KvFormat};

/// The positions `among` which a tier is seen, and from how far.
#[derive(Clone)]
pub struct Band {
    among: Range<usize>,
    distances: Range<usize>,
}

impl Band {
    /// Both ends rise with the position. The range may be empty, but is never reversed.
    #[inline(always)]
    pub fn seen_from(&self, position: usize) -> Range<usize> {
        let start = (position + 1).saturating_sub(self.distances.end).max(self.among.start);
        start..(position + 1).saturating_sub(self.distances.start).min(self.among.end).max(start)
    }
}

/// In F32, a head's part of a page has its keys as `[head_dim][PAGE]`, then its values as
/// `[PAGE][value_stride]`: both are the right-hand side of a product as they lie. Packed, it has a record
/// for each position.
#[derive(Clone)]
pub struct Tier {
    pub band: Band,
    pub record: Option<PackedKvLayout>,
    head_dim: usize,
    pages: Pages,
}

pub const fn value_stride(head_dim: usize) -> usize {
    head_dim.next_multiple_of(PAGE)
}

impl Tier {
    fn new(shape: HeadShape, band: Band, record: Option<PackedKvLayout>, planned: usize) -> Self {
        let HeadShape { kv_heads, head_dim, .. } = shape;
        let floats = record.map_or(head_dim + value_stride(head_dim), |record| record.words);
        // A tier that stops taking positions has nothing to reuse a page for.
        let window = if band.among.end == usize::MAX { band.distances.end } else { usize::MAX };
        let pages = Pages::new(kv_heads, PAGE * floats, window, planned.min(band.among.end));
        Self { band, record, head_dim, pages }
    }

    fn store(&mut self, isa: Isa, new: Range<usize>, rows: [&[f32]; 2]) -> Result<()> {
        let head_dim = self.head_dim;
        let width = rows[0].len() / new.len();
        let record = self.record;
        let kept = new.start..new.end.min(self.band.among.end);
        self.pages.store(kept, |stored, head, positions| {
            for position in positions {
                let from = (position - new.start) * width + head * head_dim;
                let slot = position % PAGE;
                let [key, value] = rows.map(|rows| &rows[from..][..head_dim]);
                let Some(PackedKvLayout { entries, words, .. }) = record else {
                    let (keys, values) = stored.split_at_mut(PAGE * head_dim);
                    for (column, &key) in keys.as_chunks_mut::<PAGE>().0.iter_mut().zip(key) {
                        column[slot] = key;
                    }
                    values[slot * value_stride(head_dim)..][..head_dim].copy_from_slice(value);
                    continue;
                };
                let record = cast_slice_mut(&mut stored[slot * words..][..words]);
                isa.vectorize(
                    #[inline(always)]
                    || {
                        for (entry, values) in entries.into_iter().zip([key, value]) {
                            pack(record, entry, values);
                        }
                    },
                );
            }
        })
    }

    /// A page's keys as `[head_dim][PAGE]`. Packed ones are unpacked into `scratch`, which has
    /// [`scratch_floats`] values and so stays in the nearest cache.
    #[inline(always)]
    pub fn keys<'a, S: Simd>(
        &'a self,
        simd: S,
        page: usize,
        head: usize,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let stored = self.pages.head(page, head);
        let Some(PackedKvLayout { entries: [key, _], width, words, .. }) = self.record else { return stored };
        let (keys, rows) = scratch.split_at_mut(PAGE * width);
        let rows = &mut rows[..S::LANES * width];
        for (part, records) in stored.chunks_exact(S::LANES * words).enumerate() {
            for (row, record) in rows.chunks_exact_mut(width).zip(records.chunks_exact(words)) {
                unpack(simd, cast_slice(record), key, row);
            }
            for channel in (0..width).step_by(S::LANES) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                // SAFETY: the width and a page are whole numbers of vectors, so the square lies in both.
                unsafe {
                    for (index, vector) in square[..S::LANES].iter_mut().enumerate() {
                        *vector = simd.load(rows.as_ptr().add(index * width + channel));
                    }
                    simd.transpose(&mut square);
                    for (index, &vector) in square[..S::LANES].iter().enumerate() {
                        simd.store(keys.as_mut_ptr().add((channel + index) * PAGE + part * S::LANES), vector);
                    }
                }
            }
        }
        keys
    }

    /// A page's values as `[PAGE][value_stride]`, likewise. What pads a row is unspecified.
    #[inline(always)]
    pub fn values<'a, S: Simd>(
        &'a self,
        simd: S,
        page: usize,
        head: usize,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let stored = self.pages.head(page, head);
        let Some(PackedKvLayout { entries: [_, value], width, words, .. }) = self.record else {
            return &stored[PAGE * self.head_dim..];
        };
        for (row, record) in
            scratch.chunks_exact_mut(value_stride(self.head_dim)).zip(stored.chunks_exact(words))
        {
            unpack(simd, cast_slice(record), value, &mut row[..width]);
        }
        scratch
    }

    /// As [`Self::keys`], for up to a page of rising positions from anywhere.
    #[inline(always)]
    pub fn gathered_keys<'a, S: Simd>(
        &self,
        simd: S,
        positions: &[f32],
        head: usize,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let (keys, row) = scratch.split_at_mut(PAGE * value_stride(self.head_dim));
        let channels = &mut keys.as_chunks_mut::<PAGE>().0[..self.head_dim];
        let mut place = 0;
        while let Some(&position) = positions.get(place) {
            let stored = self.pages.head(position as usize / PAGE, head);
            let slot = position as usize % PAGE;
            if let Some(PackedKvLayout { entries: [key, _], width, words, .. }) = self.record {
                unpack(simd, cast_slice(&stored[slot * words..][..words]), key, &mut row[..width]);
                channels.iter_mut().zip(&*row).for_each(|(channel, &value)| channel[place] = value);
                place += 1;
                continue;
            }
            let last = positions.get(place + NEIGHBOURS - 1);
            let is_run = slot + NEIGHBOURS <= PAGE && last == Some(&(position + (NEIGHBOURS - 1) as f32));
            place += match is_run {
                true => copy_keys::<NEIGHBOURS>(stored, slot, channels, place),
                false => copy_keys::<1>(stored, slot, channels, place),
            };
        }
        keys
    }

    /// As [`Self::values`], likewise.
    #[inline(always)]
    pub fn gathered_values<'a, S: Simd>(
        &self,
        simd: S,
        positions: &[f32],
        head: usize,
        scratch: &'a mut [f32],
    ) -> &'a [f32] {
        let stride = value_stride(self.head_dim);
        for (row, &position) in scratch.chunks_exact_mut(stride).zip(positions) {
            let stored = self.pages.head(position as usize / PAGE, head);
            let slot = position as usize % PAGE;
            match self.record {
                Some(PackedKvLayout { entries: [_, value], width, words, .. }) => {
                    unpack(simd, cast_slice(&stored[slot * words..][..words]), value, &mut row[..width]);
                }
                None => row.copy_from_slice(&stored[PAGE * self.head_dim + slot * stride..][..stride]),
            }
        }
        scratch
    }
}

/// Indexers keep whole blocks of positions, so this many keys usually move together.
const NEIGHBOURS: usize = 4;

/// Copies `N` keys from a `slot` of one page to a `place` in another, and gives their number.
#[inline(always)]
fn copy_keys<const N: usize>(from: &[f32], slot: usize, to: &mut [[f32; PAGE]], place: usize) -> usize {
    for (to, from) in to.iter_mut().zip(from.as_chunks::<PAGE>().0) {
        to[place..place + N].copy_from_slice(&from[slot..slot + N]);
    }
    N
}

pub const fn scratch_floats(head_dim: usize) -> usize {
    (PAGE + MAX_LANES) * value_stride(head_dim)
}

#[derive(Clone)]
pub struct KvCache {
    pub(super) shape: HeadShape,
    /// No position is seen in two of them at once.
    pub(super) tiers: Vec<Tier>,
}

impl KvCache {
    pub(super) fn new(shape: HeadShape, window: Option<usize>, format: KvFormat, planned: usize) -> Self {
        let KvFormat { kind, tail, sink } = format;
        let reach = window.unwrap_or(usize::MAX);
        let later = sink..usize::MAX;
        let tier = |among, distances, record| Tier::new(shape, Band { among, distances }, record, planned);
        let mut tiers = if format.packs(window) {
            let record = PackedKvLayout::new(kind, shape.head_dim);
            vec![
                tier(0..sink, 0..reach, None),
                tier(later.clone(), tail..reach, Some(record)),
                tier(later, 0..tail, None),
            ]
        } else {
            vec![tier(0..usize::MAX, 0..reach, None)]
        };
        tiers.retain(|tier| !tier.band.among.is_empty() && !tier.band.distances.is_empty());
        Self { shape, tiers }
    }

    /// If it has one, all of its tiers hold spread keys and values.
    pub(super) fn record(&self) -> Option<PackedKvLayout> {
        self.tiers.iter().find_map(|tier| tier.record)
    }

    /// Stores whole rows of keys and values.
    pub(super) fn store(&mut self, isa: Isa, new: Range<usize>, rows: [&[f32]; 2]) -> Result<()> {
        self.tiers.iter_mut().try_for_each(|tier| tier.store(isa, new.clone(), rows))
    }

    pub(super) fn forget(&mut self, next: usize) {
        self.tiers.iter_mut().for_each(|tier| tier.pages.forget(next));
    }

    pub(super) fn resident_bytes(&self) -> usize {
        self.tiers.iter().map(|tier| tier.pages.resident_bytes()).sum()
    }
}
