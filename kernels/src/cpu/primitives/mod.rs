//! What the kernels are built from: buffers, vectorised maths and the register tile.

pub mod buffer;
pub mod lanes;
pub mod pair;
pub mod tile;
