//! Copies to the card through pinned memory, on a stream of their own, beside whatever is computing.

use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::{Card, Handle};
use super::event::Event;
use super::stream::Stream;

pub const PINNED_BYTES: usize = 16 << 20;

struct Pinned {
    card: Arc<Card>,
    memory: Handle<u8>,
    emptied: Event,
}

impl Pinned {
    fn new(card: &Arc<Card>) -> Result<Self> {
        let emptied = Event::new(card)?;
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is to a local, and on success the driver gives that many bytes to clear.
        unsafe {
            card.call("pinning memory", || sys::cuMemHostAlloc(&mut memory, PINNED_BYTES, 0))?;
            memory.cast::<u8>().write_bytes(0, PINNED_BYTES);
        }
        Ok(Self { card: card.clone(), memory: Handle(memory.cast()), emptied })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.emptied.wait();
        // SAFETY: this is the only owner, and no copy is under way.
        let _ = self.card.call("freeing memory", || unsafe { sys::cuMemFreeHost(self.memory.0.cast()) });
    }
}

pub struct Uploader {
    /// The first is filled while the other is copied.
    pinned: [Pinned; 2],
    pub stream: Stream,
}

impl Uploader {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        Ok(Self { pinned: [Pinned::new(card)?, Pinned::new(card)?], stream: Stream::new(card)? })
    }

    /// Starts a copy of what `fill` writes.
    pub fn send(&mut self, to: u64, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        assert!(bytes <= PINNED_BYTES);
        self.pinned.swap(0, 1);
        let Pinned { card, memory, emptied } = &self.pinned[0];
        emptied.wait()?;
        // SAFETY: the memory is this value's own, and the last copy from it has ended. Its next use
        // waits for this copy, as does freeing it.
        unsafe {
            fill(slice::from_raw_parts_mut(memory.0, bytes));
            let copy = || sys::cuMemcpyHtoDAsync_v2(to, memory.0.cast(), bytes, self.stream.handle.0);
            card.call("uploading weights", copy)?;
        }
        emptied.record(&self.stream)
    }

    /// Starts a copy that is too small to be worth a turn of the pinned memory.
    pub fn send_few(&self, to: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the driver has read pageable memory by the time that it returns.
        let copy = || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.stream.handle.0)
        };
        self.pinned[0].card.call("uploading weights", copy)
    }
}
