//! Interrupts, and reads from a mapped file that has been cut short.

/// Calls `handler` on a thread of its own after Ctrl-C, or a request to end. On Unix, a signal that the
/// parent had ignored stays ignored, as SIGHUP does under `nohup`.
pub fn on_interrupt(handler: fn()) {
    #[cfg(unix)]
    let ignored = unix::ignored_signals();
    // Without the handler, an interrupt merely leaves a hidden partial file behind.
    let _ = ctrlc::set_handler(handler);
    #[cfg(unix)]
    unix::ignore(&ignored);
}

#[cfg(unix)]
pub use unix::on_failed_read;

/// Windows lets nobody shorten a mapped file.
#[cfg(windows)]
pub fn on_failed_read(_: impl FnOnce(*const u8) + Send + 'static) {}

/// Ends the process without running anything, even what could allocate.
pub fn exit_at_once(code: u8) -> ! {
    // SAFETY: the call has no requirements.
    unsafe { libc::_exit(code.into()) }
}

#[cfg(unix)]
mod unix {
    use std::ffi::{c_int, c_void};
    use std::io::{PipeWriter, Read, Write};
    use std::sync::OnceLock;

    /// Takes the address of a failed read from the handler to a thread that may lock and allocate.
    static FAILED_READS: OnceLock<PipeWriter> = OnceLock::new();

    pub fn ignored_signals() -> Vec<c_int> {
        // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the present one.
        let is_ignored = |&signal: &c_int| unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        };
        [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].into_iter().filter(is_ignored).collect()
    }

    pub fn ignore(signals: &[c_int]) {
        // With SIGXFSZ ignored, a write past a limit on file sizes fails as on a full disk.
        for &signal in signals.iter().chain(&[libc::SIGXFSZ]) {
            // SAFETY: it installs no handler.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
    }

    /// `handler` gets the address, on a thread of its own, and must end the process.
    pub fn on_failed_read(handler: impl FnOnce(*const u8) + Send + 'static) {
        let Ok((mut reader, writer)) = std::io::pipe() else { return };
        let watch = move || {
            let mut address = [0; size_of::<usize>()];
            if reader.read_exact(&mut address).is_ok() {
                handler(usize::from_ne_bytes(address) as *const u8);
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
}
