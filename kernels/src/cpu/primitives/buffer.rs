//! Aligned F32 rows, recycled so that a forward pass does not pay for fresh pages.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::{cast_slice, cast_slice_mut};
use denforge_formats::{Error, Result};
use denforge_platform::pages::Reservation;
use rayon::prelude::*;

use crate::cpu::simd::Isa;

/// In a cache line.
pub const LINE_FLOATS: usize = 16;
const MAX_IDLE_FLOATS: usize = 64 << 20;
/// Below this many values, waking another thread costs more than it saves.
const FLOATS_PER_TASK: usize = 16 << 10;
/// A smaller plan is not worth a reservation.
const MIN_RESERVED_FLOATS: usize = 64 << 10;

struct Pool {
    idle: BTreeMap<usize, Vec<Vec<f32>>>,
    idle_floats: usize,
    limit: usize,
}

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: Mutex<Pool> =
        Mutex::new(Pool { idle: BTreeMap::new(), idle_floats: 0, limit: MAX_IDLE_FLOATS });
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bounds the buffers that wait to be reused, for the whole process. Returns the bound that holds.
pub fn limit_idle_bytes(bytes: usize) -> usize {
    let mut pool = pool();
    pool.limit = MAX_IDLE_FLOATS.min(bytes / size_of::<f32>());
    pool.limit * size_of::<f32>()
}

enum Storage {
    /// With where the rows start.
    Pooled(Vec<f32>, usize),
    /// What lies past the rows has never been written.
    Reserved(Reservation),
}

pub struct Buffer {
    storage: Storage,
    rows: usize,
    columns: usize,
    /// The rows that it is expected to grow to.
    planned: usize,
}

impl Buffer {
    /// The contents are whatever an earlier user left.
    pub(crate) fn new(rows: usize, columns: usize) -> Self {
        let length = (rows * columns).max(LINE_FLOATS);
        // Eight sizes to a doubling keep both the waste and the number of sizes small.
        let capacity = length.next_multiple_of(1 << (length.ilog2() - 3)) + LINE_FLOATS;
        let recycled = {
            let mut pool = pool();
            let storage = pool.idle.get_mut(&capacity).and_then(Vec::pop);
            pool.idle_floats -= storage.as_ref().map_or(0, Vec::len);
            storage
        };
        let storage = recycled.unwrap_or_else(|| vec![0.0; capacity]);
        let start = storage.as_ptr().align_offset(4 * LINE_FLOATS) % LINE_FLOATS;
        Self { storage: Storage::Pooled(storage, start), rows, columns, planned: rows }
    }

    pub(crate) fn reserved(planned: usize, columns: usize) -> Self {
        Self { storage: Storage::Pooled(Vec::new(), 0), rows: 0, columns, planned }
    }

    /// Lengthens it to `rows` with zeros, unless it has that many.
    pub(crate) fn grow(&mut self, rows: usize) -> Result<()> {
        let columns = self.columns;
        let before = self.len();
        if rows <= self.rows {
            return Ok(());
        }
        let room = match &self.storage {
            Storage::Pooled(values, start) => values.len() - start,
            Storage::Reserved(reservation) => reservation.capacity() / size_of::<f32>(),
        };
        let refused = |error| {
            Error::environment(format!("cannot get memory for a cache: {error}; choose a shorter context"))
        };
        if room < rows * columns {
            let planned = if rows <= self.planned { self.planned } else { 2 * rows };
            let floats = planned.saturating_mul(columns);
            // Recycled memory is quicker for a plan that is used at once, as a window of the gate is.
            let mut longer = if 2 * rows > planned || floats < MIN_RESERVED_FLOATS {
                Self::new(planned, columns)
            } else {
                let bytes = floats.saturating_mul(size_of::<f32>());
                let mut reservation = Reservation::new(bytes).map_err(refused)?;
                reservation.grow(size_of_val(&**self)).map_err(refused)?;
                Self { storage: Storage::Reserved(reservation), rows: self.rows, columns, planned }
            };
            longer[..before].copy_from_slice(self);
            *self = longer;
        }
        let floats = rows * columns;
        match &mut self.storage {
            Storage::Pooled(values, start) => values[*start..][before..floats].fill(0.0),
            Storage::Reserved(reservation) => reservation.grow(floats * size_of::<f32>()).map_err(refused)?,
        }
        self.rows = rows;
        Ok(())
    }

    /// The rows that it has, or is expected to grow to.
    pub(crate) fn room(&self) -> usize {
        self.planned.max(self.rows)
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        match &self.storage {
            Storage::Pooled(values, _) => size_of_val(&**values),
            Storage::Reserved(reservation) => reservation.resident_bytes().unwrap_or(size_of_val(&**self)),
        }
    }

    pub(crate) fn zeros(rows: usize, columns: usize) -> Self {
        let mut buffer = Self::new(rows, columns);
        buffer.fill(0.0);
        buffer
    }

    /// The same values in rows of another length.
    pub(crate) fn reshaped(mut self, columns: usize) -> Self {
        assert!(self.len().is_multiple_of(columns));
        self.rows = self.len() / columns;
        self.columns = columns;
        self
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self[row * self.columns..][..self.columns]
    }

    /// Visits rows in parallel. An `#[inline(always)]` visitor is compiled for `isa`.
    pub(crate) fn for_each_row(&mut self, isa: Isa, visit: impl Fn(usize, &mut [f32]) + Sync) {
        let columns = self.columns;
        let rows_per_task = FLOATS_PER_TASK.div_ceil(columns);
        let task = |task: usize, rows: &mut [f32]| {
            isa.vectorize(
                #[inline(always)]
                || {
                    for (index, row) in rows.chunks_exact_mut(columns).enumerate() {
                        visit(task * rows_per_task + index, row);
                    }
                },
            );
        };
        if self.rows <= rows_per_task {
            task(0, self);
        } else {
            let pieces = self.par_chunks_mut(rows_per_task * columns).enumerate();
            pieces.for_each(|(index, rows)| task(index, rows));
        }
    }

    /// Lets tasks fill disjoint rectangles at the same time.
    pub(crate) fn share(&mut self) -> SharedBuffer<'_> {
        SharedBuffer { first: self.as_mut_ptr(), rows: self.rows, columns: self.columns, borrow: PhantomData }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        let mut copy = Self::new(self.rows, self.columns);
        copy.copy_from_slice(self);
        copy.planned = self.planned;
        copy
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        let all = match &self.storage {
            Storage::Pooled(values, start) => &values[*start..],
            Storage::Reserved(reservation) => cast_slice(reservation.bytes()),
        };
        &all[..self.rows * self.columns]
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        let all = match &mut self.storage {
            Storage::Pooled(values, start) => &mut values[*start..],
            Storage::Reserved(reservation) => cast_slice_mut(reservation.bytes_mut()),
        };
        &mut all[..self.rows * self.columns]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Storage::Pooled(values, _) = &mut self.storage else { return };
        let mut pool = pool();
        let length = values.len();
        if pool.idle_floats + length > pool.limit {
            // The sizes in use have moved on, so start afresh.
            pool.idle.clear();
            pool.idle_floats = 0;
        }
        if (1..=pool.limit).contains(&length) {
            pool.idle_floats += length;
            pool.idle.entry(length).or_default().push(std::mem::take(values));
        }
    }
}

pub(crate) struct SharedBuffer<'a> {
    first: *mut f32,
    rows: usize,
    columns: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is through `window`, whose callers keep their rectangles disjoint.
unsafe impl Sync for SharedBuffer<'_> {}

impl SharedBuffer<'_> {
    /// # Safety
    /// No other live window may overlap this one.
    pub unsafe fn window(&self, rows: Range<usize>, columns: Range<usize>) -> Window<'_> {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let first = self.first.wrapping_add(rows.start * self.columns + columns.start);
        Window { first, stride: self.columns, rows: rows.len(), columns: columns.len(), borrow: PhantomData }
    }
}

/// Exclusive access to a rectangle of a buffer.
pub(crate) struct Window<'a> {
    first: *mut f32,
    stride: usize,
    rows: usize,
    columns: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> Window<'a> {
    /// Views a slice as rows of `stride`.
    #[inline(always)]
    pub fn of(values: &'a mut [f32], stride: usize) -> Self {
        let rows = values.len() / stride;
        Self { first: values.as_mut_ptr(), stride, rows, columns: stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row lies in the rectangle, which this window borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(row * self.stride), self.columns) }
    }

    /// Some of the columns.
    pub fn narrowed(&mut self, columns: Range<usize>) -> Window<'_> {
        let (first, stride) = self.raw(0..self.rows, columns.clone());
        Window { first, stride, rows: self.rows, columns: columns.len(), borrow: PhantomData }
    }

    /// The first element and the row stride of a rectangle that is checked to lie inside this one.
    #[inline(always)]
    pub fn raw(&mut self, rows: Range<usize>, columns: Range<usize>) -> (*mut f32, usize) {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        (self.first.wrapping_add(rows.start * self.stride + columns.start), self.stride)
    }
}
