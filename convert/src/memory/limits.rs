//! How much memory this process may take.

use std::fs;
use std::path::Path;

/// The first word after `label` in a file of the kernel's, if it is a number.
fn number_in(path: impl AsRef<Path>, label: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// The limits of this process's control group and of those above it, in either version.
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

/// The least of the machine's memory and swap, the control group's limit and `ulimit -d`. Known on Linux only.
pub fn of_machine() -> Option<u64> {
    let kilobytes = |label| number_in("/proc/meminfo", label);
    let installed = kilobytes("MemTotal:").map(|total| (total + kilobytes("SwapTotal:").unwrap_or(0)) << 10);
    installed.into_iter().chain(number_in("/proc/self/limits", "Max data size")).chain(group_limits()).min()
}

/// What could be taken now without swapping. Known on Linux only.
pub fn available() -> Option<u64> {
    number_in("/proc/meminfo", "MemAvailable:").map(|kilobytes| kilobytes << 10)
}
