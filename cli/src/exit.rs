//! The exit codes, and the ways in which the program ends early: a signal, a file that is cut short under
//! it, or the end of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

use denforge_platform::signals;

use crate::terminal::{self, Terminal};
use crate::text::{json_line, one_line};

pub const CHECK_FAILED: u8 = 1;
pub const BAD_INPUT: u8 = 2;
pub const ENVIRONMENT: u8 = 3;
const INTERRUPTED: u8 = 130;

fn leave(code: u8, lead: &str) -> ! {
    let tell = |note: &str| Terminal::default().note(&one_line(&format!("{lead}{note}")));
    denforge_convert::abandon_pending_files(code.into(), tell)
}

/// `prints_json` is whether an error goes to stdout too.
pub fn handle_signals(prints_json: bool) {
    signals::on_interrupt(|| leave(INTERRUPTED, "interrupted; "));
    signals::on_failed_read(move |address| report_failed_read(address, prints_json));
}

fn report_failed_read(address: *const u8, prints_json: bool) -> ! {
    let file = denforge_formats::file_mapped_at(address);
    let name = file.map_or("a file".to_owned(), |path| path.display().to_string());
    let error =
        format!("{name}: was cut short or became unreadable while in use; restore it and run this again");
    Terminal::default().note(&format!("error: {}", one_line(&error)));
    if prints_json {
        let json = serde_json::json!({ "passed": false, "error": error, "warnings": [] });
        let _ = terminal::print(&json_line(&json));
    }
    leave(ENVIRONMENT, "")
}

/// The global allocator of the command. It gives a message and an exit code where Rust would abort.
pub struct ExitOnExhaustion;

fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        let message =
            b"error: out of memory; give this process more, or name what it has with --max-memory\n";
        let _ = std::io::stderr().write_all(message);
        signals::exit_at_once(ENVIRONMENT)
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
