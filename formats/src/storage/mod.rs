//! Opens and writes whole models, in either container.

pub mod compat;
mod open;
pub mod writer;
