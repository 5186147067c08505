//! NVFP4 encoders.

mod compensated;
mod mxfp4;
mod search;

use denforge_formats::{Encoding, Result, Tensor, fp4};
use denforge_kernels::Isa;
use rayon::prelude::*;

use crate::rows::{encode_rows, row_peaks};
pub use compensated::Solver;
pub use mxfp4::repack;
use search::{Groups, WIDTH};

fn tensor_peak(tensor: &Tensor) -> f32 {
    row_peaks(tensor).reduce(|| 0.0, f32::max)
}

/// Puts the largest weight's plain scale at 224, half the largest, so the search has room above it.
fn tensor_scale(peak: f32) -> f32 {
    if peak < 1e-20 { 1.0 } else { peak / (6.0 * 224.0) }
}

/// Gives each group the scale with the least squared error.
pub fn encode_data_free(tensor: &Tensor, scaled: bool) -> Result<Tensor> {
    let (isa, scale) = (Isa::best(), scaled.then(|| tensor_scale(tensor_peak(tensor))));
    let gain = 1.0 / scale.unwrap_or(1.0);
    // Rows are whole blocks, so a run of rows is one long row.
    let encode = |values: &[f32], out: &mut [u8]| {
        for (batch, groups) in values.as_chunks::<{ fp4::GROUP }>().0.chunks(WIDTH).enumerate() {
            let mut targets: Groups = [[0.0; WIDTH]; fp4::GROUP];
            for (lane, group) in groups.iter().enumerate() {
                targets.iter_mut().zip(group).for_each(|(target, value)| target[lane] = value * gain);
            }
            let found = search::best_scales(isa, &targets, None);
            for lane in 0..groups.len() {
                let codes = std::array::from_fn(|index| found.code(index, lane));
                fp4::store_group(out, batch * WIDTH + lane, found.scale_code(lane), &codes);
            }
        }
    };
    encode_rows(tensor, Encoding::NVFP4, encode)?.with_scales(scale.into_iter().collect())
}
