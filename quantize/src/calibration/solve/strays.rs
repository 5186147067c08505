//! Pulls back an expert's rows that calibration has moved far from the source.
//!
//! An expert sees few tokens, and those differ from text to text. A row that moves far has been fitted to a
//! handful of them, and on another text its output is worse than plain rounding's.

use denforge_formats::{Result, Tensor};
use denforge_kernels::Isa;
use denforge_kernels::cpu::lanes;
use denforge_runtime::precision::Precision;
use rayon::prelude::*;

use crate::rounding::{Target, round};
use crate::tuning::Tuning;

/// A row that has strayed, and the weights to round in its place.
struct Stray {
    row: usize,
    weights: Vec<f32>,
}

fn strays(source: &Tensor, rounded: &Tensor) -> Vec<Stray> {
    let isa = Isa::best();
    let precision = Precision::of(rounded.encoding(), !rounded.scales().is_empty());
    let buffers = || [(); 2].map(|()| vec![0.0; source.columns()]);
    let rows = (0..source.rows()).into_par_iter().with_min_len(64);
    let strays = rows.map_init(buffers, |[weights, moves], row| {
        source.decode_rows(row, weights);
        rounded.decode_rows(row, moves);
        let distance = isa.vectorize(
            #[inline(always)]
            || {
                moves.iter_mut().zip(&*weights).for_each(|(value, weight)| *value -= weight);
                let plain =
                    precision.expected_error(weights, lanes::sum_of(weights, |weight| weight * weight));
                (lanes::sum_of(moves, |value| value * value) / plain).sqrt()
            },
        );
        let share = Tuning::PULLED_DISTANCE / distance;
        let pulled = weights.iter().zip(&*moves).map(|(weight, value)| weight + share * value);
        (distance > Tuning::STRAY_DISTANCE).then(|| Stray { row, weights: pulled.collect() })
    });
    strays.flatten().collect()
}

/// `scaled_peak` is the one that `rounded` was made with.
pub fn pull_back(source: &Tensor, rounded: Tensor, scaled_peak: Option<f32>) -> Result<Tensor> {
    let strays = strays(source, &rounded);
    if strays.is_empty() {
        return Ok(rounded);
    }
    let weights: Vec<f32> = strays.iter().flat_map(|stray| &stray.weights).copied().collect();
    let weights = Tensor::from_f32(vec![strays.len(), source.columns()], &weights)?;
    let again = round(&weights, &Target::new(&weights, rounded.encoding(), scaled_peak)?, None)?;
    let mut data = rounded.data().to_vec();
    for (index, Stray { row, .. }) in strays.iter().enumerate() {
        data[row * rounded.row_bytes()..][..rounded.row_bytes()].copy_from_slice(again.row(index));
    }
    Tensor::new(rounded.encoding(), rounded.shape().to_vec(), data)?.with_scales(rounded.scales().to_vec())
}

#[cfg(test)]
mod tests {
    use denforge_formats::Encoding;

    use super::*;

    #[test]
    fn a_row_that_has_moved_far_keeps_a_part_of_its_move_and_the_others_their_bytes() {
        const COLUMNS: usize = 256;
        let mut random = fastrand::Rng::with_seed(1);
        let values = Vec::from_iter((0..3 * COLUMNS).map(|_| random.f32() + random.f32() - 1.0));
        let source = Tensor::from_f32(vec![3, COLUMNS], &values).unwrap();
        // The middle row moves by its own length, where NVFP4's error is a tenth of that.
        let mut moved = values.clone();
        (0..COLUMNS).for_each(|column| moved[COLUMNS + column] += values[column]);
        let moved = Tensor::from_f32(vec![3, COLUMNS], &moved).unwrap();
        let rounded = round(&moved, &Target::new(&moved, Encoding::NVFP4, Some(1.0)).unwrap(), None).unwrap();

        let pulled = pull_back(&source, rounded.clone(), Some(1.0)).unwrap();
        assert!(pulled.row(0) == rounded.row(0) && pulled.row(2) == rounded.row(2));
        let found = pulled.to_f32();
        let along: f32 =
            (0..COLUMNS).map(|at| (found[COLUMNS + at] - values[COLUMNS + at]) * values[at]).sum();
        let share = along / values[..COLUMNS].iter().map(|value| value * value).sum::<f32>();
        assert!((0.17..0.27).contains(&share) && strays(&source, &pulled).is_empty(), "{share}");
    }
}
