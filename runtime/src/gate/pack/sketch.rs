//! A few sums of a matrix's weights under random signs. Two matrices' sketches lie about as far apart as they do.

use denforge_archs::TensorSpec;
use denforge_formats::Result;
use rayon::prelude::*;

use crate::Model;
use crate::precision::Precision;

pub const SUMS: usize = 64;
/// Weights are taken in blocks of so many. Each block has its own sign, and starts at its own sum.
const BLOCK: usize = 4096;
/// A sketch is stored in BF16.
const LEAST_ERROR: f64 = 0.005;
/// What chance may add to the error that so few sums show.
const CHANCE: f64 = 1.6;
/// Unrelated sketches have a cosine of 0 ± 0.125.
const LEAST_COSINE: f64 = 0.45;

pub type Sketch = [f32; SUMS];

/// SplitMix64's mixer. Stored sketches depend on it.
fn hash(number: usize) -> u64 {
    let bits = (number as u64).wrapping_add(0x9E37_79B9_7F4A_7C15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ (bits >> 31)
}

fn sign(number: usize) -> f32 {
    if hash(number) >> 63 == 0 { 1.0 } else { -1.0 }
}

/// Adds weights of which the first has the index `start` in its matrix.
fn add(sketch: &mut Sketch, signs: &[f32], mut start: usize, mut weights: &[f32]) {
    while !weights.is_empty() {
        let within = start % BLOCK;
        let (own, rest) = weights.split_at(weights.len().min(BLOCK - within));
        let mut lanes = [0.0; SUMS];
        for (weights, signs) in own.chunks(SUMS).zip(signs[within..].chunks(SUMS)) {
            lanes
                .iter_mut()
                .zip(weights.iter().zip(signs))
                .for_each(|(lane, (weight, sign))| *lane += weight * sign);
        }
        let block = BLOCK + start / BLOCK;
        let first = within + (hash(block) % SUMS as u64) as usize;
        let sign = sign(block);
        lanes.iter().enumerate().for_each(|(lane, sum)| sketch[(first + lane) % SUMS] += sign * sum);
        start += own.len();
        weights = rest;
    }
}

/// Of one expert, or of a whole tensor.
pub fn of(model: &Model, spec: &TensorSpec, part: usize) -> Result<Sketch> {
    const ROWS_AT_ONCE: usize = 64;
    let signs: Vec<f32> = (0..BLOCK).map(sign).collect();
    let mut total = [0.0; SUMS];
    let mut start = 0;
    for run in spec.runs() {
        let tensor = model.run(spec, part, run)?;
        let columns = tensor.columns();
        let of_rows = |first: usize| {
            let mut sketch = [0.0; SUMS];
            let mut row = vec![0.0; columns];
            for index in first..tensor.rows().min(first + ROWS_AT_ONCE) {
                tensor.decode_rows(index, &mut row);
                add(&mut sketch, &signs, start + index * columns, &row);
            }
            sketch
        };
        // They are added in order, so that the threads do not change the result.
        let sketches: Vec<Sketch> =
            (0..tensor.rows()).into_par_iter().step_by(ROWS_AT_ONCE).map(of_rows).collect();
        for sketch in sketches {
            total.iter_mut().zip(sketch).for_each(|(total, sum)| *total += sum);
        }
        start += tensor.rows() * columns;
        tensor.release();
    }
    Ok(total)
}

/// What is wrong with a matrix of so many weights.
pub fn problem(expected: &Sketch, found: &Sketch, precision: Precision, weights: usize) -> Option<String> {
    let dot =
        |a: &Sketch, b: &Sketch| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let [source, file, shared] = [dot(expected, expected), dot(found, found), dot(expected, found)];
    let error = (source + file - 2.0 * shared).max(0.0);
    let gain = (file / source).sqrt();
    let relative = (error / source).sqrt();
    if error <= CHANCE * CHANCE * f64::from(precision.floor_energy(weights)) {
        None
    } else if file == 0.0 {
        Some("is all zeros, and the source's is not".to_owned())
    } else if shared <= LEAST_COSINE * (source * file).sqrt() {
        Some("is unrelated to the source's".to_owned())
    } else if !(1.0 / CHANCE..CHANCE).contains(&gain) {
        Some(format!("is about {gain:.2} times the source's"))
    } else {
        let most = CHANCE * precision.most_errors()[0].max(LEAST_ERROR);
        (relative > most).then(|| {
            format!("is about {:.0}% off, which {} does not explain", 100.0 * relative, precision.name)
        })
    }
}
