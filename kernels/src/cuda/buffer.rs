//! Rows of values on the card, in recycled memory or in a reservation that grows with them.

use std::sync::Arc;

use denforge_formats::Result;

use super::Cuda;
use super::memory::{Allocation, Pool, size_class};
use super::reservation::Reservation;

/// Rows of four-byte values, which are F32 wherever a caller sees them. Aligned to 16 bytes.
pub struct Buffer {
    pool: Arc<Pool>,
    allocation: Option<Allocation>,
    /// In place of an allocation.
    pub(super) reservation: Option<Reservation>,
    pub(super) address: u64,
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// The rows that it is expected to grow to.
    pub(super) planned: usize,
}

impl Buffer {
    pub(super) fn len(&self) -> usize {
        self.rows * self.columns
    }

    /// Moves a buffer with no rows to a reservation's addresses.
    pub(super) fn within(mut self, reservation: Reservation) -> Self {
        self.address = reservation.address;
        self.reservation = Some(reservation);
        self
    }

    pub(super) fn resident_bytes(&self) -> usize {
        let allocated = self.allocation.as_ref().map_or(0, |allocation| allocation.bytes);
        self.reservation.as_ref().map_or(allocated, Reservation::committed)
    }

    /// The address of a value.
    pub(super) fn at(&self, index: usize) -> u64 {
        self.address + (index * size_of::<f32>()) as u64
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.recycle(self.allocation.take());
    }
}

impl Pool {
    /// The contents are whatever an earlier user left.
    pub fn buffer(self: &Arc<Self>, rows: usize, columns: usize) -> Result<Buffer> {
        let pool = self.clone();
        let mut buffer =
            Buffer { pool, allocation: None, reservation: None, address: 0, rows, columns, planned: rows };
        let bytes = rows.saturating_mul(columns).min(1 << 56).next_multiple_of(4) * size_of::<f32>();
        if bytes > 0 {
            let size = size_class(bytes);
            let allocation = self.take(size)?;
            // It ends where the allocation does, so that a memory checker sees any overrun.
            buffer.address = allocation.address + (size - bytes) as u64;
            buffer.allocation = Some(allocation);
        }
        Ok(buffer)
    }
}

impl Cuda {
    /// No captured step may call this with more rows than `x` has.
    pub(super) fn lengthen(&self, x: &mut Buffer, rows: usize) -> Result<()> {
        let pool = &self.device.pool;
        let row_bytes = x.columns * size_of::<f32>();
        let before = x.rows;
        if rows <= before {
            return Ok(());
        }
        let mut old = None;
        if x.reservation.as_ref().is_none_or(|reservation| reservation.reserved() < rows * row_bytes) {
            let planned = if rows <= x.planned { x.planned } else { 2 * rows };
            // Recycled memory is quicker for a plan that is used at once, as a window of the gate is.
            let is_sparse = |&granule: &usize| 2 * rows <= planned && planned * row_bytes > granule;
            let longer = match self.device.granule {
                Some(granule) if is_sparse(&granule) => {
                    let reservation = Reservation::new(&self.device.card, planned * row_bytes, granule)?;
                    pool.buffer(0, x.columns)?.within(reservation)
                }
                Some(_) => pool.buffer(planned, x.columns)?,
                None => pool.buffer(planned.min(2 * rows), x.columns)?,
            };
            let plan = x.planned;
            old = Some(std::mem::replace(x, longer));
            x.planned = plan;
        }
        if let Some(reservation) = &mut x.reservation {
            reservation.commit(pool, rows * row_bytes)?;
            x.rows = reservation.committed() / row_bytes;
        }
        self.clear(x, before)?;
        old.map_or(Ok(()), |old| self.copy_rows(&old, 0, before, x))
    }
}
