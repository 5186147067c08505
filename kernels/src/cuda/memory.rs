//! Device memory. Buffers are recycled in the order of the one stream that computes, with no waiting.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUresult};
use denforge_formats::{Error, Result};

use super::driver::Card;
use super::lock;

/// Memory from the driver. Freeing it waits for the card's queued work.
pub struct Allocation {
    card: Arc<Card>,
    pub address: u64,
    pub bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.card.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        self.card.counters.waits.add(1);
        // SAFETY: this is the only owner, and no queued work outlives the wait.
        let _ = self.card.call("freeing memory", || unsafe {
            sys::cuCtxSynchronize();
            sys::cuMemFree_v2(self.address)
        });
    }
}

/// What is allocated for so many bytes. Eight sizes to a doubling keep both the waste and their number small.
pub fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(1 << bytes.max(1).ilog2().saturating_sub(3).max(9))
}

/// By size.
pub type Idle = BTreeMap<usize, Vec<Allocation>>;

#[derive(Default)]
struct Lists {
    idle: Idle,
    /// While a graph is captured, the buffers that it has used and dropped. Every replay writes to them,
    /// so they go to the graph and not back to `idle`.
    captured: Option<Idle>,
}

pub struct Pool {
    card: Arc<Card>,
    lists: Mutex<Lists>,
    exhausted: AtomicBool,
    /// The most bytes to hold.
    pub budget: AtomicUsize,
}

impl Pool {
    pub fn new(card: &Arc<Card>) -> Self {
        let budget = AtomicUsize::new(usize::MAX);
        Self { card: card.clone(), lists: Mutex::default(), exhausted: AtomicBool::new(false), budget }
    }

    /// Whether the last allocation failed for lack of memory.
    pub fn is_exhausted(&self) -> bool {
        self.exhausted.load(Ordering::Relaxed)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.acquire(bytes, || unsafe { sys::cuMemAlloc_v2(&mut address, bytes) })?;
        Ok(Allocation { card: self.card.clone(), address, bytes })
    }

    /// Has `take` ask the driver for `bytes`, within the budget. They count as held from then on.
    pub fn acquire(&self, bytes: usize, mut take: impl FnMut() -> CUresult) -> Result<()> {
        let held = &self.card.held_bytes;
        let mut result = CUresult::CUDA_SUCCESS;
        let allowed = || self.budget.load(Ordering::Relaxed).saturating_sub(held.load(Ordering::Relaxed));
        let mut attempt = || {
            self.card.call("allocating memory", || {
                result = if bytes <= allowed() { take() } else { CUresult::CUDA_ERROR_OUT_OF_MEMORY };
                result
            })
        };
        let outcome = attempt().or_else(|error| if self.release_idle() { attempt() } else { Err(error) });
        self.exhausted.store(result == CUresult::CUDA_ERROR_OUT_OF_MEMORY, Ordering::Relaxed);
        if self.is_exhausted() {
            let [free, total] = self.card.memory()?;
            let (free, total, remedy) = if allowed() < free {
                (allowed(), self.budget.load(Ordering::Relaxed), "raise --vram")
            } else {
                (free, total, "close other programs that use it, offload experts with --vram")
            };
            let [wanted, free, total] = [bytes, free, total].map(|bytes| bytes as f64 / f64::from(1 << 20));
            return Err(Error::environment(format!(
                "{} has too little memory: {wanted:.1} MiB more is needed, and {free:.1} of {total:.1} MiB is free; \
                 {remedy}, choose a smaller model or context, or use --device cpu",
                self.card.name
            )));
        }
        outcome.map(|()| _ = held.fetch_add(bytes, Ordering::Relaxed))
    }

    /// What waits to be used again, and is given back to the driver when that runs short.
    pub fn idle_bytes(&self) -> usize {
        lock(&self.lists).idle.iter().map(|(bytes, list)| bytes * list.len()).sum()
    }

    /// Returns whether there was any to release. Nothing may wait for the card during a capture.
    fn release_idle(&self) -> bool {
        let mut lists = lock(&self.lists);
        lists.captured.is_none() && !std::mem::take(&mut lists.idle).is_empty()
    }

    pub fn begin_capture(&self) {
        lock(&self.lists).captured = Some(Idle::new());
    }

    pub fn is_capturing(&self) -> bool {
        lock(&self.lists).captured.is_some()
    }

    pub fn end_capture(&self) -> Idle {
        lock(&self.lists).captured.take().unwrap_or_default()
    }

    /// An idle allocation of this size, or else a new one.
    pub fn take(&self, bytes: usize) -> Result<Allocation> {
        let recycled = {
            let Lists { idle, captured } = &mut *lock(&self.lists);
            captured.iter_mut().chain([idle]).find_map(|list| list.get_mut(&bytes)?.pop())
        };
        recycled.map_or_else(|| self.allocate(bytes), Ok)
    }

    pub fn recycle(&self, allocations: impl IntoIterator<Item = Allocation>) {
        let lists = &mut *lock(&self.lists);
        let list = lists.captured.as_mut().unwrap_or(&mut lists.idle);
        allocations
            .into_iter()
            .for_each(|allocation| list.entry(allocation.bytes).or_default().push(allocation));
    }
}
