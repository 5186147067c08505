//! What the operations that only calibration needs take and give.

use denforge_formats::{Result, ensure};

use crate::cuda::Parked;

/// `Σ x eᵀ`, and the `e` of some more tokens.
pub struct CrossSum<'a, Rows> {
    pub errors: &'a Rows,
    pub sum: &'a mut Rows,
}

/// A row of one of several buffers, times a weight.
#[derive(Clone, Copy)]
pub struct Pick {
    pub part: usize,
    pub row: usize,
    pub weight: f32,
}

/// How many draws from all tokens may miss the nucleus, before the likeliest token is taken.
pub(crate) const DRAWS: usize = 4;

/// The numbers from zero to one that decide a row's draws.
pub(crate) fn chances(seed: u64) -> [f32; DRAWS] {
    let mut random = fastrand::Rng::with_seed(seed);
    std::array::from_fn(|_| random.f32())
}

/// Each row's token, where `None` stands for logits that are not finite.
pub(crate) fn all_drawn(tokens: Option<Vec<u32>>) -> Result<Vec<u32>> {
    ensure!(tokens.is_some(), "the model's logits are not finite; check it with `denforge verify`");
    Ok(tokens.unwrap_or_default())
}

/// Keeps rows in the host's pinned memory. The copies run beside whatever the card computes.
pub trait Parking<Rows> {
    fn park(&self, rows: &Rows) -> Result<Parked>;
    fn fetch(&self, parked: &Parked) -> Result<Rows>;
}
