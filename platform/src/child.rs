//! Starting this program anew for one task, with limits on its time and memory.

use std::ffi::c_void;
use std::io;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::memory;

/// Memory fills at a few megabytes in this time.
const WATCH_INTERVAL: Duration = Duration::from_millis(2);
const STACK_BYTES: usize = 8 << 20;

/// Has the loader call an `extern "C" fn()` before `main`.
#[macro_export]
macro_rules! before_main {
    ($function:path) => {
        #[used]
        // SAFETY: the loader calls each function in these sections, and this one needs no argument.
        #[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
        #[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
        #[cfg_attr(windows, unsafe(link_section = ".CRT$XCU"))]
        static BEFORE_MAIN: extern "C" fn() = $function;
    };
}

pub fn this_program() -> io::Result<Command> {
    if cfg!(target_os = "linux") {
        // This name holds even after an upgrade has replaced the file.
        return Ok(Command::new("/proc/self/exe"));
    }
    std::env::current_exe().map(Command::new)
}

/// False for a function of a shared library, which starting the program would not reach.
#[cfg(unix)]
pub fn is_in_this_program(function: extern "C" fn()) -> bool {
    let base_of = |address: *const c_void| {
        // SAFETY: all zeros are a valid `Dl_info`, and `dladdr` only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    #[cfg(target_os = "linux")]
    // SAFETY: it only reads what the kernel gave the process.
    let in_program = unsafe { libc::getauxval(libc::AT_ENTRY) } as *const c_void;
    #[cfg(target_os = "macos")]
    let in_program = {
        unsafe extern "C" {
            safe fn _NSGetMachExecuteHeader() -> *const c_void;
        }
        _NSGetMachExecuteHeader()
    };
    base_of(in_program) == base_of(function as *const c_void)
}

#[cfg(windows)]
pub fn is_in_this_program(function: extern "C" fn()) -> bool {
    use windows_sys::Win32::System::LibraryLoader::{
        GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
        GetModuleHandleExW, GetModuleHandleW,
    };

    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    let mut module: *mut c_void = std::ptr::null_mut();
    // SAFETY: with these flags the second argument is only looked up, and no name means the program.
    unsafe {
        GetModuleHandleExW(flags, function as *const u16, &mut module);
        module == GetModuleHandleW(std::ptr::null())
    }
}

pub struct Limits {
    pub time: Duration,
    /// Beyond what the process has already.
    pub bytes: u64,
}

impl Limits {
    /// Gives nothing if `work` goes over a limit. It then still runs, so the process must end.
    pub fn watch<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let started = Instant::now();
        let most = memory::resident().unwrap_or(0) + self.bytes;
        self.tell_the_system();
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(work()))).ok()?;
        while started.elapsed() < self.time && memory::resident().is_none_or(|bytes| bytes < most) {
            match receiver.recv_timeout(WATCH_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return outcome.ok(),
            }
        }
        None
    }

    /// Linux can refuse the memory before it is taken. A task that dies of that must leave no core file.
    fn tell_the_system(&self) {
        #[cfg(unix)]
        let set = |resource, most| {
            // SAFETY: the pointer is valid, and the limit bears only on this process.
            unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur: most, rlim_max: most }) };
        };
        #[cfg(unix)]
        set(libc::RLIMIT_CORE, 0);
        #[cfg(target_os = "linux")]
        if let Some(in_use) = memory::status("VmData:") {
            set(libc::RLIMIT_DATA, in_use + self.bytes);
        }
    }
}
