//! A queue of work on the card.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::{Card, Handle};

pub struct Stream {
    card: Arc<Card>,
    pub handle: Handle<sys::CUstream_st>,
}

impl Stream {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        card.call("creating a stream", || unsafe { sys::cuStreamCreate(&mut handle, flags) })?;
        Ok(Self { card: card.clone(), handle: Handle(handle) })
    }

    /// Waits for all queued work, and so reports a kernel's failure.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.card.call("computing", || unsafe { sys::cuStreamSynchronize(self.handle.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this; the driver lets queued work finish.
        let _ = self.card.call("destroying a stream", || unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}
