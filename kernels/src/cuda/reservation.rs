//! Addresses on the card that get memory only as a buffer grows into them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::Card;
use super::memory::Pool;

fn location(card: &Card) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: card.index as i32 }
}

fn properties(card: &Card) -> sys::CUmemAllocationProp {
    // SAFETY: zeros are a valid value of every field: no flags and no handle to share.
    let none: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    let type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    sys::CUmemAllocationProp { type_, location: location(card), ..none }
}

/// The unit that the card maps memory in. `None` if it cannot, as some virtual cards cannot.
pub fn granule(card: &Card) -> Option<usize> {
    let mut bytes = 0;
    let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the pointers are to locals.
    let ask = || unsafe { sys::cuMemGetAllocationGranularity(&mut bytes, &properties(card), least) };
    card.call("opening the card", ask).ok().map(|()| bytes).filter(|&bytes| bytes > 0)
}

pub struct Reservation {
    card: Arc<Card>,
    pub address: u64,
    granule: usize,
    reserved: usize,
    committed: usize,
}

impl Reservation {
    pub fn new(card: &Arc<Card>, bytes: usize, granule: usize) -> Result<Self> {
        let mut address = 0;
        let reserved = bytes.next_multiple_of(granule);
        // SAFETY: the pointer is to a local.
        card.call("reserving a cache", || unsafe {
            sys::cuMemAddressReserve(&mut address, reserved, 0, 0, 0)
        })?;
        Ok(Self { card: card.clone(), address, granule, reserved, committed: 0 })
    }

    pub fn reserved(&self) -> usize {
        self.reserved
    }

    pub fn committed(&self) -> usize {
        self.committed
    }

    /// Backs at least the first `bytes`. Steps of an eighth keep a step's graph from being captured often.
    pub fn commit(&mut self, pool: &Pool, bytes: usize) -> Result<()> {
        let end =
            bytes.max(self.committed + self.committed / 8).next_multiple_of(self.granule).min(self.reserved);
        let card = &self.card;
        let doing = "growing a cache";
        let mut memory = 0;
        let start = self.address + self.committed as u64;
        let more = end - self.committed;
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(card), flags };
        // SAFETY: the pointers are to locals, and the range is reserved and not yet mapped. A mapping keeps
        // its memory alive once the handle is released.
        unsafe {
            pool.acquire(more, || sys::cuMemCreate(&mut memory, more, &properties(card), 0))?;
            let mapped = card.call(doing, || sys::cuMemMap(start, more, 0, memory, 0));
            card.call(doing, || sys::cuMemRelease(memory)).and(mapped)?;
            self.committed = end;
            card.call(doing, || sys::cuMemSetAccess(start, more, &access, 1))
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.card.held_bytes.fetch_sub(self.committed, Ordering::Relaxed);
        // SAFETY: this is the only owner, and no queued work outlives the wait.
        let _ = self.card.call("freeing memory", || unsafe {
            sys::cuCtxSynchronize();
            if self.committed > 0 {
                sys::cuMemUnmap(self.address, self.committed);
            }
            sys::cuMemAddressFree(self.address, self.reserved)
        });
    }
}
