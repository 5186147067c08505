//! What differs between Linux, macOS and Windows. No other crate asks which system it runs on.
//!
//! Locks come from the standard library, mappings from `memmap2`, and `cudarc` finds the CUDA driver.
//!
//! On Windows, a failed read from a mapped source ends the process, where the others exit with code 3. Wine
//! lets a mapped file be deleted, which Windows does not, so a release is tested on each system itself.

pub mod child;
pub mod files;
pub mod memory;
pub mod pages;
pub mod signals;
