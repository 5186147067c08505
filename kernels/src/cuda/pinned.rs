//! Memory of the host that the card copies to and from while the host goes on.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use denforge_formats::Result;

use super::driver::{Card, Handle};
use super::event::Event;

pub struct Pinned {
    pub card: Arc<Card>,
    memory: Handle<u8>,
    pub bytes: usize,
    /// Follows the last copy to or from it.
    pub used: Event,
}

impl Pinned {
    /// Its contents are unspecified.
    pub fn new(card: &Arc<Card>, bytes: usize) -> Result<Self> {
        let used = Event::new(card)?;
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        card.call("pinning memory", || unsafe { sys::cuMemHostAlloc(&mut memory, bytes, 0) })?;
        Ok(Self { card: card.clone(), memory: Handle(memory.cast()), bytes, used })
    }

    pub fn start(&self) -> *mut u8 {
        self.memory.0
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.used.wait();
        // SAFETY: this is the only owner, and no copy is under way.
        let _ = self.card.call("freeing memory", || unsafe { sys::cuMemFreeHost(self.memory.0.cast()) });
    }
}
