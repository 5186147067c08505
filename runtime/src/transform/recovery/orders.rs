//! Recovers the order of neurons, heads and experts, by matching the rows of one matrix.

use denforge_archs::Order;
use denforge_formats::Result;
use rayon::prelude::*;

use super::gains::Sums;
use super::{Pair, Recovery};
use crate::transform::{matrix, product};

/// So many of a unit's weights are enough to tell it from the others.
const MOST_FEATURES: usize = 512;
/// The units whose likenesses to all others are held at once.
const CHUNK_UNITS: usize = 1024;

/// Of these units, a row of unit length each.
fn features(values: &[f32], length: usize, units: &[usize]) -> Vec<f32> {
    // An odd stride meets every column of a unit that has several rows.
    let stride = length.div_ceil(MOST_FEATURES) | 1;
    let of_unit = |&unit: &usize| {
        let sample = values[unit * length..][..length].iter().step_by(stride);
        let norm = sample.clone().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        sample.map(move |value| value / norm)
    };
    units.iter().flat_map(of_unit).collect()
}

/// For each of the file's units, the source's that it is. Those that match none keep their places if they can.
fn origins(pair: &Pair, units: usize) -> Vec<usize> {
    let [expected, found] = [&pair.expected, &pair.found].map(|side| side.to_f32());
    let length = found.len() / units;
    let most = f64::from(4.0 * pair.noise).min(0.5);
    let is_in_place = |&unit: &usize| {
        Sums::of(&expected[unit * length..][..length], &found[unit * length..][..length]).unexplained() < most
    };
    let open: Vec<usize> = (0..units).into_par_iter().filter(|unit| !is_in_place(unit)).collect();
    let mut origins: Vec<usize> = (0..units).collect();
    if open.len() < 2 {
        return origins;
    }
    let [expected, found] = [expected, found].map(|values| features(&values, length, &open));
    let width = found.len() / open.len();
    let mut matches = Vec::new();
    for chunk in found.chunks(CHUNK_UNITS * width) {
        for cosines in product(matrix(chunk, width), matrix(&expected, width).transpose()).chunks(open.len())
        {
            let likeness = |other: usize| cosines[other].abs();
            let best = (0..open.len()).max_by(|&a, &b| likeness(a).total_cmp(&likeness(b))).unwrap_or(0);
            matches.push((likeness(best), open[matches.len()], open[best]));
        }
    }
    matches.retain(|&(likeness, ..)| likeness > 0.4);
    // Each swap settles one place, and the best matches come last, so that they have the final say.
    matches.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut places = origins.clone();
    for (_, place, origin) in matches {
        let other = places[origin];
        origins.swap(place, other);
        places[origins[place]] = place;
        places[origins[other]] = other;
    }
    origins
}

impl Recovery<'_> {
    pub(super) fn find_order(&mut self, order: &Order) -> Result<()> {
        let witness = &order.members[0].tensor;
        let mut all = Vec::new();
        for part in 0..self.parts(witness) {
            all.extend(self.pair(witness, part)?.map(|pair| origins(&pair, order.units)));
        }
        if !all.iter().all(|origins| origins.is_sorted()) {
            self.found.reorder(self.file, order, &all);
        }
        Ok(())
    }
}
