//! How much memory this process has, and may take. All sizes are in bytes.

use std::fs;
use std::path::Path;

use sysinfo::System;

/// The first word after `label` in one of Linux's own files, if it is a number.
fn number_in(path: impl AsRef<Path>, label: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok().filter(|_| cfg!(target_os = "linux"))?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// One of the sizes that Linux reports for this process.
#[cfg(target_os = "linux")]
pub(crate) fn status(label: &str) -> Option<u64> {
    number_in("/proc/self/status", label).map(|kilobytes| kilobytes << 10)
}

/// The limits of this process's control group and of those above it, in either version. `sysinfo` reads
/// only the root's, which a Slurm job's is not.
fn group_limits() -> Vec<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (root, name, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        limits.extend(folders.filter_map(|folder| number_in(Path::new(root).join(folder).join(name), "")));
    }
    limits
}

fn machine() -> System {
    let mut machine = System::new();
    machine.refresh_memory();
    machine
}

/// The machine's memory and swap, or on Linux the control group's limit or `ulimit -d` if that is less.
pub fn limit() -> Option<u64> {
    let machine = machine();
    let installed = Some(machine.total_memory() + machine.total_swap()).filter(|&bytes| bytes > 0);
    installed.into_iter().chain(number_in("/proc/self/limits", "Max data size")).chain(group_limits()).min()
}

/// What could be taken now without swapping.
pub fn available() -> u64 {
    machine().available_memory()
}

pub fn resident() -> Option<u64> {
    memory_stats::memory_stats().map(|sizes| sizes.physical_mem as u64)
}

/// The most that has been resident. `getrusage` would count the parent's memory here.
#[cfg(target_os = "linux")]
pub fn peak() -> Option<u64> {
    status("VmHWM:")
}

#[cfg(target_os = "macos")]
pub fn peak() -> Option<u64> {
    // SAFETY: all zeros are a valid `rusage`, and the call only fills it in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage) == 0).then_some(usage.ru_maxrss as u64)
    }
}

#[cfg(windows)]
pub fn peak() -> Option<u64> {
    use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    let mut sizes = PROCESS_MEMORY_COUNTERS::default();
    let length = size_of_val(&sizes) as u32;
    // SAFETY: `sizes` has that length, and the call only fills it in.
    let found = unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &mut sizes, length) };
    (found != 0).then_some(sizes.PeakWorkingSetSize as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_written_is_counted_and_fits_the_machine() {
        let written = std::hint::black_box(vec![1_u8; 64 << 20]);
        for bytes in [resident().unwrap(), peak().unwrap(), available()] {
            assert!((written.len() as u64..1 << 48).contains(&bytes), "{bytes}");
        }
        assert!(limit().unwrap() > resident().unwrap());
    }
}
