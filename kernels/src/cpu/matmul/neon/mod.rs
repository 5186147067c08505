//! Products of bytes on Arm, where 32 narrow registers call for other shapes than x86's.

mod batch;
mod single;
mod tile;

pub use batch::BatchInput;
pub use single::SingleInput;
