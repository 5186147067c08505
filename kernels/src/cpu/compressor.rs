//! Pools groups of tokens into entries, for attention or for an indexer.

use rayon::prelude::*;

use super::sequences::for_each_run;
use super::{Buffer, Isa, lanes, rowwise};
use crate::{Batch, Compressor, Norm, Run};

pub fn compress(
    isa: Isa,
    [values, gates]: [&Buffer; 2],
    compressor: &Compressor<Buffer>,
    batch: &Batch,
    states: &mut [[&mut Buffer; 2]],
) {
    let ratio = compressor.ratio;
    let width = compressor.rope.head_dim;
    let half = values.columns();
    for_each_run(batch, states, |run, [ring, entries]| {
        assert!((ring.rows(), ring.columns()) == compressor.ring_shape() && ring.columns() == 2 * half);
        let finished = run.positions.start / ratio..run.positions.end / ratio;
        let stride = entries.columns();
        let places = entries[finished.start * stride..finished.end * stride].par_chunks_exact_mut(stride);
        places.zip(finished).with_min_len(4).for_each(|(entry, group)| {
            isa.vectorize(
                #[inline(always)]
                || pool([values, gates, ring], compressor, run, group, &mut entry[..width]),
            );
        });
        run.remember(ring, |row, place| {
            place[..half].copy_from_slice(values.row(row));
            place[half..].copy_from_slice(gates.row(row));
        });
    });
}

#[inline(always)]
fn pool(
    [values, gates, ring]: [&Buffer; 3],
    compressor: &Compressor<Buffer>,
    run: &Run,
    group: usize,
    entry: &mut [f32],
) {
    let ratio = compressor.ratio;
    let width = entry.len();
    let start = group * ratio;
    let members = if compressor.overlaps { start.saturating_sub(ratio) } else { start }..start + ratio;
    let mut scratch = Buffer::zeros(4, width);
    let (zeros, rest) = scratch.split_at_mut(width);
    let (peaks, rest) = rest.split_at_mut(width);
    let (masses, sums) = rest.split_at_mut(width);
    let member = |position: usize| {
        let (values, gates) = match run.row_of(position) {
            Some(row) => (values.row(row), gates.row(row)),
            None => ring.recall(position).split_at(values.columns()),
        };
        let first = if compressor.overlaps && position >= start { width } else { 0 };
        match &compressor.position_bias {
            Some(bias) => [values, gates, bias.row(position % ratio)].map(|row| &row[first..][..width]),
            None => [&values[first..][..width], zeros, zeros],
        }
    };
    peaks.fill(f32::MIN);
    for [_, gates, bias] in members.clone().map(member) {
        for at in 0..width {
            peaks[at] = peaks[at].max(gates[at] + bias[at]);
        }
    }
    for [values, gates, bias] in members.map(member) {
        for at in 0..width {
            let mass = lanes::exp(gates[at] + bias[at] - peaks[at]);
            masses[at] += mass;
            sums[at] += mass * values[at];
        }
    }
    for (sum, mass) in sums.iter_mut().zip(masses) {
        *sum /= *mass;
    }
    let norm = Norm { width, epsilon: compressor.epsilon, centred: false };
    match &compressor.norm {
        Some(weight) => rowwise::normalise(sums, Some(weight), norm, entry),
        None => entry.copy_from_slice(sums),
    }
    compressor.rope.rotate_head(entry, compressor.rope.turns(start));
}
