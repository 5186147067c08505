//! The mathematics of each operation's adjoint. A name that starts with `d_` is the loss's gradient for that value.

pub mod attention;
pub mod convolution;
pub mod delta;
pub mod host;
pub mod products;
pub mod routing;
pub mod rowwise;
pub mod scan;
