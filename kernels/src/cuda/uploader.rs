//! Copies to the card through pinned memory, on a stream of their own, beside whatever is computing.

use std::slice;
use std::sync::Arc;

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::Card;
use super::pinned::Pinned;
use super::stream::Stream;

pub const PINNED_BYTES: usize = 16 << 20;

pub struct Uploader {
    /// The first is filled while the other is copied.
    pinned: [Pinned; 2],
    pub stream: Stream,
}

impl Uploader {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let pinned = [Pinned::new(card, PINNED_BYTES)?, Pinned::new(card, PINNED_BYTES)?];
        // SAFETY: the memory is new, and has so many bytes.
        pinned.iter().for_each(|memory| unsafe { memory.start().write_bytes(0, PINNED_BYTES) });
        Ok(Self { pinned, stream: Stream::new(card)? })
    }

    /// Starts a copy of what `fill` writes.
    pub fn send(&mut self, to: u64, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        assert!(bytes <= PINNED_BYTES);
        self.pinned.swap(0, 1);
        let memory @ Pinned { card, used, .. } = &self.pinned[0];
        used.wait()?;
        card.counters.bytes_to_card.add(bytes);
        // SAFETY: the memory is this value's own, and the last copy from it has ended. Its next use
        // waits for this copy, as does freeing it.
        unsafe {
            fill(slice::from_raw_parts_mut(memory.start(), bytes));
            let copy = || sys::cuMemcpyHtoDAsync_v2(to, memory.start().cast(), bytes, self.stream.handle.0);
            card.call("uploading weights", copy)?;
        }
        used.record(&self.stream)
    }

    /// Starts a copy that is too small to be worth a turn of the pinned memory.
    pub fn send_few(&self, to: u64, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.pinned[0].card.counters.bytes_to_card.add(bytes.len());
        // SAFETY: the driver has read pageable memory by the time that it returns.
        let copy = || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.stream.handle.0)
        };
        self.pinned[0].card.call("uploading weights", copy)
    }
}
