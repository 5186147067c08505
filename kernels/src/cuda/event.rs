//! A point in a stream's work, which the host or another stream can wait for.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::{Card, Handle};
use super::stream::Stream;

/// Until it is first recorded, it has already happened.
pub struct Event {
    card: Arc<Card>,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let mut handle = ptr::null_mut();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a local.
        card.call("creating an event", || unsafe { sys::cuEventCreate(&mut handle, flags) })?;
        Ok(Self { card: card.clone(), handle: Handle(handle) })
    }

    /// Moves it to the end of what the stream has queued.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles live as long as their owners.
        self.card.call("ordering work", || unsafe { sys::cuEventRecord(self.handle.0, stream.handle.0) })
    }

    /// Makes the stream's later work wait for it.
    pub fn precede(&self, stream: &Stream) -> Result<()> {
        // SAFETY: as above.
        self.card
            .call("ordering work", || unsafe { sys::cuStreamWaitEvent(stream.handle.0, self.handle.0, 0) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        self.card.call("uploading weights", || unsafe { sys::cuEventSynchronize(self.handle.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this; the driver lets queued waits finish.
        let _ = self.card.call("destroying an event", || unsafe { sys::cuEventDestroy_v2(self.handle.0) });
    }
}
