//! The causal convolution before a recurrence, with its SiLU.

use denforge_kernels::{Batch, Convolution};

use super::host::{Host, silu_slope};

#[inline(always)]
fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
}

/// The gradient of `x`.
pub fn backward(x: &Host, convolution: &Convolution<Host>, batch: &Batch, d_out: &Host) -> Host<'static> {
    let Convolution { first_column, taps, bias } = convolution;
    let tap_for = |distance: usize| taps.row(taps.rows() - 1 - distance);
    // Whether the token at this row sees the one so far before it.
    let sees = |row: usize, distance| batch.positions.get(row).is_some_and(|&own| own as usize >= distance);
    let d_sums = d_out.each_row(
        #[inline(always)]
        |row, sums| {
            sums.copy_from_slice(&bias.values);
            for distance in (0..taps.rows()).filter(|&distance| sees(row, distance)) {
                add_products(sums, tap_for(distance), &x.row(row - distance)[*first_column..]);
            }
            sums.iter_mut().zip(d_out.row(row)).for_each(|(sum, d_out)| *sum = d_out * silu_slope(*sum));
        },
    );
    x.each_row(|row, d_x| {
        for distance in (0..taps.rows()).filter(|&distance| sees(row + distance, distance)) {
            add_products(&mut d_x[*first_column..], tap_for(distance), d_sums.row(row + distance));
        }
    })
}
