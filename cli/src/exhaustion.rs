//! Ends the program with a message and the environment's exit code when memory runs out, where Rust would abort.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

/// The global allocator of the command.
pub struct ExitOnExhaustion;

fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        let message =
            b"error: out of memory; give this process more, or name what it has with --max-memory\n";
        let _ = std::io::stderr().write_all(message);
        // SAFETY: it ends the process at once, and runs nothing that could allocate.
        unsafe { libc::_exit(crate::EXIT_ENVIRONMENT.into()) }
    }
    memory
}

// SAFETY: every call goes to the system's allocator unchanged, and so does every result that is returned.
unsafe impl GlobalAlloc for ExitOnExhaustion {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller upholds the same contract.
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(memory, layout) }
    }
}
