//! Runs a chat template in a child process. Its fuel counts instructions, and one of those can ask for any
//! amount of memory or time.

/// The text, or why there is none.
pub type Rendered = Result<String, String>;

#[cfg(not(target_os = "linux"))]
pub fn run(work: impl FnOnce() -> Rendered) -> Rendered {
    work()
}

#[cfg(target_os = "linux")]
pub fn run(work: impl FnOnce() -> Rendered) -> Rendered {
    use std::io::{Read, Write};
    use std::panic::{AssertUnwindSafe, catch_unwind};

    const SECONDS: u32 = 5;
    const MEGABYTES: u64 = 256;

    let (mut from_child, mut to_parent) = std::io::pipe().map_err(|error| error.to_string())?;
    let in_use = denforge_kernels::cpu::process_bytes("VmData");
    let bytes = in_use.map_or(libc::RLIM_INFINITY, |bytes| bytes + (MEGABYTES << 20));
    // SAFETY: the child only allocates, which the C library allows after a fork, and leaves by `_exit`. If it
    // meets a lock that another thread held, its alarm ends it.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(format!("no process could be started for it: {}", std::io::Error::last_os_error()));
    }
    if child == 0 {
        // SAFETY: these calls take valid pointers, and bear only on the child.
        unsafe {
            libc::alarm(SECONDS);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::setrlimit(libc::RLIMIT_DATA, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes });
            libc::close(libc::STDERR_FILENO);
        }
        if let Ok(rendered) = catch_unwind(AssertUnwindSafe(work)) {
            let _ = serde_json::to_vec(&rendered).map(|answer| to_parent.write_all(&answer));
        }
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }
    drop(to_parent);
    let mut answer = Vec::new();
    let _ = from_child.read_to_end(&mut answer);
    // SAFETY: the child is ours, and its status is not asked for.
    unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) };
    serde_json::from_slice(&answer)
        .unwrap_or_else(|_| Err(format!("it is over the limit of {SECONDS} seconds or {MEGABYTES} MB")))
}
