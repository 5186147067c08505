//! What differs between Linux, macOS and Windows. No other crate asks which system it runs on.
//!
//! Locks come from the standard library, mappings from `memmap2`, and `cudarc` finds the CUDA driver.

pub mod child;
pub mod files;
pub mod memory;
pub mod pages;
pub mod signals;
