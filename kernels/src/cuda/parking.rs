//! Rows that wait in the host's pinned memory, because the card has no room for them.
//!
//! They pass through a few buffers on the card, on a stream for each direction. The host queues work ahead of
//! the card, so a copy runs while the card still computes on earlier rows.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::Card;
use super::event::Event;
use super::memory::{Allocation, size_class};
use super::pinned::Pinned;
use super::stream::Stream;
use super::{Buffer, Cuda, lock};
use crate::Parking;

/// The copies in one direction that may be under way or waiting.
const BAYS: usize = 4;

/// Pinning is slow, so the memory is used again.
type Vacancies = Arc<Mutex<Vec<Pinned>>>;

pub struct Parked {
    /// Its event follows the last copy to or from it.
    memory: Option<Pinned>,
    vacancies: Vacancies,
    rows: usize,
    columns: usize,
}

impl Parked {
    fn memory(&self) -> &Pinned {
        self.memory.as_ref().expect("only dropping takes the memory")
    }

    fn bytes(&self) -> usize {
        self.rows * self.columns * size_of::<f32>()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Waits until they have arrived.
    pub fn values(&self) -> Result<&[f32]> {
        self.memory().used.wait()?;
        // SAFETY: the memory holds so many values, and nothing writes to it again until `self` is dropped.
        Ok(unsafe { std::slice::from_raw_parts(self.memory().start().cast(), self.rows * self.columns) })
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        lock(&self.vacancies).extend(self.memory.take());
    }
}

/// Memory on the card that one copy goes through.
struct Bay {
    memory: Allocation,
    /// Follows its last use.
    used: Event,
}

/// One direction of the bus.
struct Lane {
    stream: Stream,
    /// The longest unused comes first.
    bays: Vec<Bay>,
}

impl Lane {
    /// Has `copy` use a bay of at least `bytes`, and then record the bay's event.
    fn through(
        &mut self,
        cuda: &Cuda,
        bytes: usize,
        copy: impl FnOnce(&Stream, &Bay) -> Result<()>,
    ) -> Result<()> {
        let oldest = (self.bays.len() == BAYS).then(|| self.bays.remove(0));
        let bay = match oldest.filter(|bay| bay.memory.bytes >= bytes) {
            Some(bay) => bay,
            None => Bay {
                memory: cuda.device.pool.allocate(size_class(bytes))?,
                used: Event::new(&cuda.device.card)?,
            },
        };
        let copied = copy(&self.stream, &bay);
        self.bays.push(bay);
        copied
    }
}

pub struct Lot {
    outwards: Lane,
    inwards: Lane,
    vacancies: Vacancies,
}

impl Lot {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let lane = || Stream::new(card).map(|stream| Lane { stream, bays: Vec::new() });
        Ok(Self { outwards: lane()?, inwards: lane()?, vacancies: Vacancies::default() })
    }

    fn vacancy(&self, card: &Arc<Card>, bytes: usize) -> Result<Pinned> {
        let size = size_class(bytes);
        let mut vacancies = lock(&self.vacancies);
        if let Some(index) = vacancies.iter().position(|memory| memory.bytes == size) {
            return Ok(vacancies.remove(index));
        }
        // Memory of sizes that are no longer asked for must not pile up.
        let mut freed = 0;
        while freed < size && !vacancies.is_empty() {
            freed += vacancies.remove(0).bytes;
        }
        Pinned::new(card, size)
    }
}

impl Parking<Buffer> for Cuda {
    fn park(&self, rows: &Buffer) -> Result<Parked> {
        let card = &self.device.card;
        let computing = &self.device.stream;
        let lot = &mut *lock(&self.device.lot);
        let bytes = rows.len() * size_of::<f32>();
        let memory = lot.vacancy(card, bytes)?;
        lot.outwards.through(self, bytes, |stream, bay| {
            bay.used.precede(computing)?;
            self.copy_values(rows.address, bay.memory.address, [rows.rows, rows.columns])?;
            bay.used.record(computing)?;
            bay.used.precede(stream)?;
            memory.used.precede(stream)?;
            card.counters.bytes_from_card.add(bytes);
            // SAFETY: both have room for `bytes`, and neither is used or freed before the events below.
            card.call("parking rows", || unsafe {
                sys::cuMemcpyDtoHAsync_v2(memory.start().cast(), bay.memory.address, bytes, stream.handle.0)
            })?;
            memory.used.record(stream)?;
            bay.used.record(stream)
        })?;
        Ok(Parked {
            memory: Some(memory),
            vacancies: lot.vacancies.clone(),
            rows: rows.rows,
            columns: rows.columns,
        })
    }

    fn fetch(&self, parked: &Parked) -> Result<Buffer> {
        let card = &self.device.card;
        let computing = &self.device.stream;
        let memory = parked.memory();
        let bytes = parked.bytes();
        let out = self.buffer(parked.rows, parked.columns)?;
        lock(&self.device.lot).inwards.through(self, bytes, |stream, bay| {
            bay.used.precede(stream)?;
            memory.used.precede(stream)?;
            card.counters.bytes_to_card.add(bytes);
            // SAFETY: both hold `bytes`, and neither is written or freed before the events below.
            card.call("fetching rows", || unsafe {
                sys::cuMemcpyHtoDAsync_v2(bay.memory.address, memory.start().cast(), bytes, stream.handle.0)
            })?;
            memory.used.record(stream)?;
            memory.used.precede(computing)?;
            self.copy_values(bay.memory.address, out.address, [out.rows, out.columns])?;
            bay.used.record(computing)
        })?;
        Ok(out)
    }
}
