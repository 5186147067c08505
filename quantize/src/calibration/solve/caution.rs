//! Rounds a matrix again, and more cautiously, if the gate would call it damaged.
//!
//! Error feedback may turn a row or a column into another one where calibration's tokens hardly feel it. The gate
//! cannot tell that from damage, and other texts may feel it.

use denforge_formats::Result;
use denforge_kernels::rounding::RowSolver;
use denforge_runtime::gate::looks_damaged;

use super::members::{Members, Prepared, Rounded};
use crate::tuning::Tuning;

/// The members that look damaged in one matrix of a wave.
struct Open {
    matrix: usize,
    members: Vec<usize>,
}

/// As [`Members::round`]. If even the greatest caution does not help, the gate has the last word.
pub fn round_soundly<S: RowSolver + ?Sized>(
    members: Members,
    solver: &S,
    wave: &[Prepared<S::Sums>],
) -> Result<Vec<Rounded>> {
    let specs = Vec::from_iter(members.group.members.iter().map(|(spec, _)| spec));
    let mut rounded = members.round(solver, &Vec::from_iter(wave))?;
    let calibrated = (0..wave.len()).filter(|&matrix| !rounded[matrix].is_data_free);
    let mut open =
        Vec::from_iter(calibrated.map(|matrix| Open { matrix, members: (0..specs.len()).collect() }));
    for &caution in &Tuning::CAUTIONS[1..] {
        for Open { matrix, members } in &mut open {
            let (source, found) = (wave[*matrix].weights, &rounded[*matrix].matrices);
            members.retain(|&own| looks_damaged(&source[own], &found[own], specs[own].rows_per_head));
        }
        open.retain(|open| !open.members.is_empty());
        if open.is_empty() {
            break;
        }
        let again = Vec::from_iter(open.iter().map(|open| &wave[open.matrix]));
        let again = Members { caution, ..members }.round(solver, &again)?;
        for (Open { matrix, members }, again) in open.iter().zip(again) {
            members.iter().for_each(|&own| rounded[*matrix].matrices[own] = again.matrices[own].clone());
        }
    }
    Ok(rounded)
}
