//! Keeps rows for later, as near to the device as there is room: on it, in a card's pinned memory, or on disk.

mod pages;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use denforge_formats::Result;
use denforge_kernels::cuda::Parked;
use denforge_kernels::{Backend, Pick};
use rayon::prelude::*;

use crate::WorkFiles;
use pages::PageFile;

/// The bytes that kept rows may take.
#[derive(Clone, Copy)]
pub struct Room {
    pub on_device: usize,
    /// Only a card uses this.
    pub pinned: usize,
}

/// What is left of some room.
struct Budget(AtomicUsize);

impl Budget {
    fn take(&self, bytes: usize) -> bool {
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    fn give_back(&self, bytes: usize) {
        self.0.fetch_add(bytes, Ordering::Relaxed);
    }
}

pub struct Store<B: Backend> {
    backend: B,
    on_device: Budget,
    pinned: Budget,
    disk: PageFile,
}

/// Rows in a store. They leave it when this is dropped.
pub struct Kept<B: Backend> {
    store: Arc<Store<B>>,
    place: Place<B>,
    rows: usize,
    columns: usize,
}

enum Place<B: Backend> {
    Device(B::Buf),
    Pinned(Parked),
    Disk(Vec<u64>),
}

impl<B: Backend> Store<B> {
    pub fn new(backend: &B, room: Room, work_files: &WorkFiles) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            backend: backend.with_input_rules(backend.input_rules()),
            on_device: Budget(room.on_device.into()),
            pinned: Budget(room.pinned.into()),
            disk: PageFile::new(work_files.folder())?,
        }))
    }

    fn bytes_of(&self, values: &B::Buf) -> usize {
        let (rows, columns) = self.backend.shape(values);
        rows * columns * size_of::<f32>()
    }

    pub fn has_room_on_device(&self, values: &B::Buf) -> bool {
        self.bytes_of(values) <= self.on_device.0.load(Ordering::Relaxed)
    }

    pub fn keep(self: &Arc<Self>, values: B::Buf) -> Result<Arc<Kept<B>>> {
        if !self.on_device.take(self.bytes_of(&values)) {
            return self.keep_off_device(&values);
        }
        let (rows, columns) = self.backend.shape(&values);
        Ok(Arc::new(Kept { store: self.clone(), place: Place::Device(values), rows, columns }))
    }

    fn keep_off_device(self: &Arc<Self>, values: &B::Buf) -> Result<Arc<Kept<B>>> {
        let place = match self.backend.parking() {
            Some(parking) if self.pinned.take(self.bytes_of(values)) => Place::Pinned(parking.park(values)?),
            _ => Place::Disk(self.disk.write(bytemuck::cast_slice(&self.backend.download(values)?))?),
        };
        let (rows, columns) = self.backend.shape(values);
        Ok(Arc::new(Kept { store: self.clone(), place, rows, columns }))
    }

    /// A row for each pick. The parts have rows of one length.
    pub fn pick_rows(&self, parts: &[Arc<Kept<B>>], picks: &[Pick]) -> Result<B::Buf> {
        let is_near = |pick: &Pick| parts[pick.part].on_device().is_some();
        let Some(near) = picks.iter().find(|pick| is_near(pick)) else { return self.pick_far(parts, picks) };
        // Rows that are elsewhere get zeros here.
        let any = parts[near.part].on_device().expect("it was found to be there");
        let buffers: Vec<_> = parts.iter().map(|part| part.on_device().unwrap_or(any)).collect();
        let blank = Pick { weight: 0.0, ..*near };
        let own: Vec<_> = picks.iter().map(|pick| if is_near(pick) { *pick } else { blank }).collect();
        let mut rows = self.backend.pick_rows(&buffers, &own)?;
        if !picks.iter().all(is_near) {
            self.backend.add(&mut rows, &self.pick_far(parts, picks)?, 1.0)?;
        }
        Ok(rows)
    }

    /// The same, with zeros for the rows that are on the device.
    fn pick_far(&self, parts: &[Arc<Kept<B>>], picks: &[Pick]) -> Result<B::Buf> {
        let columns = parts[0].columns;
        let mut values = vec![0.0; picks.len() * columns];
        values.par_chunks_mut(columns).zip(picks).with_min_len(32).try_for_each(|(out, pick)| {
            let start = pick.row * columns;
            match &parts[pick.part].place {
                Place::Device(_) => {}
                Place::Pinned(parked) => out.copy_from_slice(&parked.values()?[start..][..columns]),
                Place::Disk(pages) => {
                    self.disk.read(pages, start * size_of::<f32>(), bytemuck::cast_slice_mut(out))?
                }
            }
            out.iter_mut().for_each(|value| *value *= pick.weight);
            Result::Ok(())
        })?;
        self.backend.upload(&values, columns)
    }
}

impl<B: Backend> Kept<B> {
    pub fn bytes(&self) -> usize {
        self.rows * self.columns * size_of::<f32>()
    }

    fn on_device(&self) -> Option<&B::Buf> {
        if let Place::Device(values) = &self.place { Some(values) } else { None }
    }

    /// A copy on the device.
    pub fn fetch(&self) -> Result<B::Buf> {
        let backend = &self.store.backend;
        match (&self.place, backend.parking()) {
            (Place::Device(values), _) => backend.copy(values),
            (Place::Pinned(parked), Some(parking)) => parking.fetch(parked),
            _ => backend.upload(&self.values()?, self.columns),
        }
    }

    /// Lends them on the device, with no copy if they are there.
    pub fn lend<T>(&self, user: impl FnOnce(&B::Buf) -> Result<T>) -> Result<T> {
        match self.on_device() {
            Some(values) => user(values),
            None => user(&self.fetch()?),
        }
    }

    /// On the host, row by row.
    pub fn values(&self) -> Result<Cow<'_, [f32]>> {
        match &self.place {
            Place::Device(values) => self.store.backend.download(values),
            Place::Pinned(parked) => parked.values().map(Cow::Borrowed),
            Place::Disk(pages) => {
                let mut values = vec![0.0; self.rows * self.columns];
                self.store.disk.read(pages, 0, bytemuck::cast_slice_mut(&mut values))?;
                Ok(Cow::Owned(values))
            }
        }
    }

    /// The same rows, where any thread can read them without holding up a card.
    pub fn on_host(self: &Arc<Self>) -> Result<Arc<Self>> {
        match self.on_device() {
            Some(values) if B::HAS_OWN_MEMORY => self.store.keep_off_device(values),
            _ => Ok(self.clone()),
        }
    }
}

impl<B: Backend> Drop for Kept<B> {
    fn drop(&mut self) {
        match &self.place {
            Place::Device(_) => self.store.on_device.give_back(self.bytes()),
            Place::Pinned(_) => self.store.pinned.give_back(self.bytes()),
            Place::Disk(pages) => self.store.disk.give_back(pages),
        }
    }
}

#[cfg(test)]
mod tests {
    use denforge_kernels::{Activations, Cpu, Isa};

    use super::*;

    #[test]
    fn rows_come_back_from_memory_and_from_pages_that_are_used_again() {
        // A row does not divide a page, so some lie in two.
        const ROWS: usize = 100;
        const COLUMNS: usize = 1500;
        let cpu = Cpu::new(Isa::best(), Activations::F32);
        let folder = tempfile::tempdir().unwrap();
        let values =
            |part: usize| Vec::from_iter((0..ROWS * COLUMNS).map(|at| (at + 1_000_000 * part) as f32));
        for held in 0..=3 {
            let room = Room { on_device: held * ROWS * COLUMNS * 4, pinned: 0 };
            let store = Store::new(&cpu, room, &WorkFiles::new(folder.path())).unwrap();
            let keep = |part| store.keep(cpu.upload(&values(part), COLUMNS).unwrap()).unwrap();
            drop([keep(7), keep(8)]);
            let parts = [0, 1, 2].map(keep);
            assert_eq!(parts.iter().filter(|part| part.on_device().is_some()).count(), held);
            assert!((0..3).all(|part| *parts[part].fetch().unwrap() == *values(part)));

            let picks = Vec::from_iter((0..ROWS).map(|row| Pick { part: row % 3, row, weight: 0.5 }));
            let picked = store.pick_rows(&parts, &picks).unwrap();
            let expected = |at: usize| 0.5 * (at + 1_000_000 * (at / COLUMNS % 3)) as f32;
            assert!((0..ROWS * COLUMNS).all(|at| picked[at] == expected(at)));
        }
    }
}
