//! The exit codes, and the ways in which the program ends early: a signal, a file that is cut short under
//! it, or the end of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

use crate::terminal::Terminal;
use crate::text::one_line;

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
    #[cfg(unix)]
    let ignored = unix::ignored_signals();
    // Without the handler, an interrupt merely leaves a hidden partial file behind.
    let _ = ctrlc::set_handler(|| leave(INTERRUPTED, "interrupted; "));
    #[cfg(unix)]
    unix::finish_handlers(&ignored, prints_json);
}

#[cfg(unix)]
mod unix {
    use std::ffi::{c_int, c_void};
    use std::io::{PipeWriter, Read, Write};
    use std::sync::OnceLock;

    use crate::terminal::{self, Terminal};
    use crate::text::{json_line, one_line};

    /// Takes the address of a failed read from the handler to a thread that may lock and allocate.
    static FAILED_READS: OnceLock<PipeWriter> = OnceLock::new();

    /// Such as SIGHUP under `nohup`.
    pub fn ignored_signals() -> Vec<c_int> {
        // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the present one.
        let is_ignored = |&signal: &c_int| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        };
        [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(is_ignored).collect()
    }

    pub fn finish_handlers(ignored: &[c_int], prints_json: bool) {
        // With SIGXFSZ ignored, a write past a limit on file sizes fails as on a full disk.
        for &signal in ignored.iter().chain(&[libc::SIGXFSZ]) {
            // SAFETY: it installs no handler.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        let Ok((mut reader, writer)) = std::io::pipe() else { return };
        let watch = move || {
            let mut address = [0; size_of::<usize>()];
            if reader.read_exact(&mut address).is_ok() {
                report_failed_read(usize::from_ne_bytes(address), prints_json);
            }
        };
        if FAILED_READS.set(writer).is_ok() && std::thread::Builder::new().spawn(watch).is_ok() {
            // SAFETY: the handler has the signature that SA_SIGINFO asks for, and calls only `write` and `pause`.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = on_bus_error as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
                libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
            }
        }
    }

    extern "C" fn on_bus_error(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a valid `siginfo_t`.
        let address = unsafe { (*info).si_addr() }.addr();
        if let Some(mut pipe) = FAILED_READS.get() {
            let _ = pipe.write_all(&address.to_ne_bytes());
        }
        loop {
            // SAFETY: it only waits, here for the other thread to end the process.
            unsafe { libc::pause() };
        }
    }

    fn report_failed_read(address: usize, prints_json: bool) -> ! {
        let file = denforge_formats::file_mapped_at(address as *const u8);
        let name = file.map_or("a file".to_owned(), |path| path.display().to_string());
        let error =
            format!("{name}: was cut short or became unreadable while in use; restore it and run this again");
        Terminal::default().note(&format!("error: {}", one_line(&error)));
        if prints_json {
            let json = serde_json::json!({ "passed": false, "error": error, "warnings": [] });
            let _ = terminal::print(&json_line(&json));
        }
        super::leave(super::ENVIRONMENT, "")
    }
}

/// The global allocator of the command. It gives a message and an exit code where Rust would abort.
pub struct ExitOnExhaustion;

fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        let message =
            b"error: out of memory; give this process more, or name what it has with --max-memory\n";
        let _ = std::io::stderr().write_all(message);
        // SAFETY: it ends the process at once, and runs nothing that could allocate.
        unsafe { libc::_exit(ENVIRONMENT.into()) }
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
