//! Decoding allocates nothing. A program of its own, because it counts every allocation of the process.

#![allow(dead_code, reason = "the fixtures serve the other test program too")]

mod fixture;
mod models;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use denforge_kernels::cpu::limit_idle_bytes;
use denforge_kernels::{Activations, Backend, Cpu, Isa, KvFormat, KvType, Placement};
use denforge_runtime::{Model, Sampler, Session};

use fixture::Scratch;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Allocations in each of 600 steps, which pass windows, pages, groups of 128 and the indexer's budget.
fn count(model: &Model, isa: Isa, kv: KvFormat) -> Vec<usize> {
    let cpu = Cpu::new(isa, Activations::Int8).with_placement(Placement { kv, ..Placement::default() });
    let session = Session::load(&cpu, model).unwrap();
    let mut sampler = Sampler::new(1.0, 0.9, 0);
    let mut sequence = session.sequence(600).unwrap();
    let mut token = 5;
    let step = |_| {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        token = sampler.sample(&session.feed(&mut sequence, &[token]).unwrap()).unwrap();
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    (0..600).map(step).collect()
}

#[test]
fn decoding_allocates_only_while_each_kernel_first_runs() {
    // With more threads, how much scratch is live at once depends on timing.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let packed = KvFormat { kind: KvType::K8V4, tail: 70, sink: 4 };
    for (architecture, kv) in
        models::ARCHITECTURES.map(|name| (name, KvFormat::default())).into_iter().chain([("llama", packed)])
    {
        let scratch = Scratch::of(architecture);
        scratch.run("quantize tiny -o a.gguf --method fast --no-verify", 0);
        let model = Model::open(&scratch.path("a.gguf")).unwrap();
        for isa in Isa::available() {
            // The pool belongs to the process, and would otherwise hold what earlier models left in it.
            limit_idle_bytes(0);
            drop(Cpu::new(isa, Activations::F32).zeros(1, 1));
            limit_idle_bytes(usize::MAX);
            let [first, second] = [0; 2].map(|_| {
                let counts = pool.install(|| count(&model, isa, kv));
                Vec::from_iter((0..counts.len()).filter(|&step| counts[step] > 0))
            });
            // It fills when a kernel first runs: at the start, and when tokens are first pooled or entries ranked.
            assert!((1..=5).contains(&first.len()), "{architecture} with {isa}: {first:?}");
            assert!(second.iter().all(|&step| step == 0), "{architecture} with {isa}, again: {second:?}");
        }
    }
}
