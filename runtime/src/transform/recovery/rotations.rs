//! Recovers rotations of the residual stream and of the heads of values.

use denforge_archs::{Channels, Role, TensorSpec, bias_of};
use denforge_formats::{Fault, Result};
use faer::MatRef;

use super::{Pair, Recovery};
use crate::transform::{Fit, Rotation, Transform, matrix, product};

/// The rows of each table that the stream's rotation is fitted to, for each of its channels.
const ROWS_PER_CHANNEL: usize = 32;
/// A fit's error is only known roughly.
const ERROR_MARGIN: f32 = 1.5;
/// With more error than this, a rotation would excuse too much.
const MOST_ERROR: f32 = 0.2;
const MOST_ROUNDS: usize = 20;

fn add(sums: &mut [f32], more: &[f32], factor: f32) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += factor * more);
}

/// `aᵀ b`.
fn cross(a: MatRef<f32>, b: MatRef<f32>) -> Vec<f32> {
    product(a.transpose(), b)
}

/// Multiplies each row by a norm's weights, and gives it a mean square of one.
fn normalise(values: &mut [f32], weights: &[f32]) {
    for row in values.chunks_mut(weights.len()) {
        row.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight);
        let size = (row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32).sqrt();
        row.iter_mut().for_each(|value| *value = if size.is_normal() { *value / size } else { 0.0 });
    }
}

/// One head's share of the values' and the output's matrices, with a column for each of its channels.
struct Head {
    /// `aᵀ b` for the values and for the output, each over the variance of its noise.
    values: Vec<f32>,
    output: Vec<f32>,
    /// `aᵀ a` for the values, and the diagonal of `bᵀ b`.
    gram: Vec<f32>,
    energies: Vec<f32>,
}

impl Head {
    /// Scales that follow the rotation would bias it, so the two are fitted in turn.
    fn fit(&self) -> Option<(Rotation, f32)> {
        let size = self.energies.len();
        let mut gains = vec![1.0; size];
        for round in 1.. {
            let unscaled = |index: usize| {
                let gain: f32 = gains[index % size];
                self.values[index] / gain + self.output[index] * gain
            };
            let fit = Rotation::fit(&Vec::from_iter((0..size * size).map(unscaled)))?;
            let turn = fit.rotation.as_matrix();
            let gram = cross(turn, matrix(&product(matrix(&self.gram, size), turn), size));
            let gain = |channel: usize| (self.energies[channel] / gram[channel * size + channel]).sqrt();
            let next: Vec<f32> =
                (0..size).map(gain).map(|gain| if gain.is_normal() { gain } else { 1.0 }).collect();
            if round == MOST_ROUNDS
                || next.iter().zip(&gains).all(|(new, old)| (new / old - 1.0).abs() < 3e-4)
            {
                return Some((fit.rotation, ERROR_MARGIN * fit.error));
            }
            gains = next;
        }
        None
    }
}

/// Both sides, and one over the variance of each value's noise.
fn decoded(pair: &Pair) -> ([Vec<f32>; 2], f32) {
    let sides = [&pair.expected, &pair.found].map(|side| side.to_f32());
    let energy: f64 = sides[0].iter().map(|&value| f64::from(value).powi(2)).sum();
    let precision = sides[0].len() as f32 / (energy as f32 * pair.noise);
    (sides, precision)
}

impl Recovery<'_> {
    /// Adds to the sum that [`Rotation::fit`] takes, from the first rows of the embedding or of the head. Gives
    /// what they add to its trace if the two sides are equal.
    fn add_table(&self, spec: &TensorSpec, sums: &mut [f32]) -> Result<f32> {
        let Some(source_spec) = self.source.counterpart(spec) else { return Ok(0.0) };
        let width = spec.shape[1];
        let channels = &self.file.arch.symmetries().channels;
        let norm = channels.iter().find(|channels| channels.readers.contains(&spec.name));
        let mut weights = [vec![1.0; width], vec![1.0; width]];
        for (weights, model) in weights.iter_mut().zip([self.source, self.file]) {
            if let Some(norm) = norm.and_then(|norm| model.spec(&norm.producer)) {
                *weights = model.part(norm, 0)?.to_f32();
            }
        }
        let precision = self.noise(&spec.name)?.recip();
        let mut rows = 0;
        let mut trace = 0.0;
        for run in self.source.runs_beside(source_spec, self.file, spec) {
            let mut expected = self.source.run(source_spec, 0, run.clone())?.to_f32();
            let mut found = self.file.run(spec, 0, run)?.to_f32();
            normalise(&mut expected, &weights[0]);
            normalise(&mut found, &weights[1]);
            add(sums, &cross(matrix(&expected, width), matrix(&found, width)), precision);
            trace += precision * matrix(&expected, width).squared_norm_l2();
            rows += expected.len() / width;
            if rows >= ROWS_PER_CHANNEL * width {
                break;
            }
        }
        Ok(trace)
    }

    /// No other symmetry touches the rows of the embedding and the head, so they show the rotation alone.
    pub(super) fn find_stream_rotation(&mut self) -> Result<Option<Fault>> {
        let Some(stream) = &self.file.arch.symmetries().stream else { return Ok(None) };
        let is_table = |spec: &&TensorSpec| {
            matches!(spec.role, Role::Embedding | Role::Head) && spec.stage != TensorSpec::DRAFT
        };
        let tables: Vec<&TensorSpec> = self.file.specs.iter().filter(is_table).collect();
        let width = self.file.arch.dimensions().stream_width;
        let mut sums = vec![0.0; width * width];
        let mut most = self.add_table(tables[0], &mut sums)?;
        // Most damage leaves the embedding's channels where they were, which spares a long decomposition.
        if matrix(&sums, width).diagonal().column_vector().sum() > (1.0 - self.noise(&tables[0].name)?) * most
        {
            return Ok(None);
        }
        for spec in &tables[1..] {
            most += self.add_table(spec, &mut sums)?;
        }
        let Some(Fit { rotation, error, trace }) = Rotation::fit(&sums) else { return Ok(None) };
        let error = ERROR_MARGIN * error;
        let order = rotation.as_permutation();
        let is_identity =
            |(origins, signs): &(Vec<usize>, Vec<f32>)| origins.is_sorted() && !signs.contains(&-1.0);
        // Rows that have nothing in common still give some rotation, but one that fits poorly.
        if trace < 0.75 * most || order.as_ref().map_or(error > MOST_ERROR, is_identity) {
            return Ok(None);
        }
        match Transform::of_stream(self.source, self.file, stream, &rotation)? {
            Ok(transform) => self.found = transform,
            Err(norm) => {
                let problem = "a tied head or a draft head reads this norm, so the file's rotation of the residual \
                               stream changes what it computes; untie the head, or leave out the draft head";
                return Ok(Some(Fault::new(norm, problem)));
            }
        }
        for (name, edit) in self.found.edits.iter_mut().filter(|_| order.is_none()) {
            // The tables' own noise is part of the fit, and so excuses nothing in them.
            if !stream.norms.contains(name) && tables.iter().all(|spec| spec.name != *name) {
                edit.uncertainty = error;
            }
        }
        Ok(None)
    }

    pub(super) fn find_head_rotations(&mut self, heads: &Channels) -> Result<()> {
        let pairs = self.pair(&heads.producer, 0)?.zip(self.pair(&heads.readers[0], 0)?);
        let Some((values, output)) = pairs else { return Ok(()) };
        let size = heads.run;
        let (value_sides, value_precision) = decoded(&values);
        let (output_sides, output_precision) = decoded(&output);
        let [value_sides, output_sides] = [(&value_sides, &values), (&output_sides, &output)]
            .map(|(sides, pair)| sides.each_ref().map(|side| matrix(side, pair.found.columns())));
        let mut rotations = Vec::new();
        let mut worst_error: f32 = 0.0;
        let mut is_rotated = false;
        for index in 0..values.found.rows() / size {
            let [expected, found] = value_sides.map(|side| side.subrows(index * size, size).transpose());
            let mut head = Head {
                values: vec![0.0; size * size],
                output: vec![0.0; size * size],
                gram: cross(expected, expected),
                energies: (0..size).map(|channel| found.col(channel).squared_norm_l2()).collect(),
            };
            add(&mut head.values, &cross(expected, found), value_precision);
            for reader in index * heads.repeats..(index + 1) * heads.repeats {
                let [expected, found] = output_sides.map(|side| side.subcols(reader * size, size));
                add(&mut head.output, &cross(expected, found), output_precision);
            }
            let Some((rotation, error)) = head.fit() else { return Ok(()) };
            is_rotated |= rotation.moved_share() > (2.0 * error).powi(2).max(1e-3);
            worst_error = worst_error.max(error);
            rotations.push(rotation);
        }
        if is_rotated {
            self.found.rotate_heads(self.file, heads, &rotations);
            // The two matrices' own noise is part of the fit, but not the bias's.
            let bias = self.found.edits.get_mut(&bias_of(&heads.producer));
            bias.into_iter().for_each(|edit| edit.uncertainty = worst_error.min(MOST_ERROR));
        }
        Ok(())
    }
}
