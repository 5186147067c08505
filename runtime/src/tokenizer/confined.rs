//! Runs a chat template in a process of its own. Its fuel counts instructions, and one of those can ask for
//! any amount of memory or time.
//!
//! The process is this same program, started anew. It turns aside before `main`, so that a program that uses
//! denforge as a library needs to do nothing for it.

use std::ffi::c_void;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use super::jinja::{Failure, Request};

const VARIABLE: &str = "DENFORGE_RENDER_TEMPLATE";
const SECONDS: u32 = 5;
const MEGABYTES: u64 = 256;

#[used]
// SAFETY: the loader calls each function in this section before `main`, and this one needs no argument.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = serve_if_asked;

extern "C" fn serve_if_asked() {
    if std::env::var_os(VARIABLE).is_none() {
        return;
    }
    let request = serde_json::from_reader::<_, Request>(io::stdin().lock());
    let in_use = denforge_kernels::cpu::process_bytes("VmData");
    let bytes = in_use.map_or(libc::RLIM_INFINITY, |bytes| bytes + (MEGABYTES << 20));
    // SAFETY: these calls take valid pointers, and bear only on this process.
    unsafe {
        libc::alarm(SECONDS);
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        libc::setrlimit(libc::RLIMIT_DATA, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes });
    }
    if let Ok(request) = request {
        let _ = writeln!(io::stdout(), "{}", serde_json::json!(request.render()));
    }
    // SAFETY: it ends the process without running the handlers of a program that never started.
    unsafe { libc::_exit(0) }
}

/// False in a shared library that another program has loaded, which starting that program would not reach.
fn is_in_the_executable() -> bool {
    let base_of = |address: *const c_void| {
        // SAFETY: all zeros are a valid `Dl_info`, and `dladdr` only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    // SAFETY: it only reads what the kernel gave the process.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) };
    base_of(entry as _) == base_of((&raw const BEFORE_MAIN).cast())
}

pub fn render(request: &Request) -> Result<String, Failure> {
    if !is_in_the_executable() {
        return request.render();
    }
    let ask = || -> io::Result<Vec<u8>> {
        let mut command = Command::new("/proc/self/exe");
        command.env(VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            // If the child has died, its answer shows that.
            let _ = input.write_all(&serde_json::to_vec(request)?);
        }
        Ok(child.wait_with_output()?.stdout)
    };
    let answer =
        ask().map_err(|error| Failure::new(format!("no process could be started for it: {error}")))?;
    let over = || Failure::new(format!("it is over the limit of {SECONDS} seconds or {MEGABYTES} MB"));
    serde_json::from_slice(&answer).unwrap_or_else(|_| Err(over()))
}
