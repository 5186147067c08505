//! Tells how much KLD a small change of a stage's output adds, with one backward pass through the source.
//!
//! A small change `d` of the logits adds a KLD of `dᵀ F d / 2`, where `F` is the Fisher matrix of their softmax.
//! For a random vector `g` whose covariance is `F`, that is the mean of `(g · d)² / 2`. Going backward from `g`
//! gives a vector at each stage's output that does the same for a change there.

use denforge_archs::Batch;
use denforge_formats::{Result, Tensor};
use denforge_kernels::Backend;
use denforge_kernels::cpu::lanes;
use denforge_runtime::{Model, Progress, sweep};
use denforge_tape::Tape;
use rayon::prelude::*;

use super::Windows;
use crate::WorkFiles;

/// Replaces logits with a random vector whose covariance is their Fisher matrix.
fn draw_gradient(logits: &mut [f32], seed: u64) {
    let peak = lanes::max(logits);
    // Smaller ones change nothing, and their products would be slow subnormals.
    let root_mass = |logit: f32| lanes::exp(0.5 * (logit - peak).max(-30.0));
    let gain = lanes::sum_of(logits, |logit| root_mass(logit).powi(2)).sqrt().recip();
    let mut random = fastrand::Rng::with_seed(seed);
    for logit in logits.iter_mut() {
        *logit = if random.bool() { gain } else { -gain } * root_mass(*logit);
    }
    let sum = lanes::sum_of(logits, |root| root);
    logits.iter_mut().for_each(|root| *root -= *root * *root * sum);
}

/// Each stage's rows, batch by batch, on disk.
type Rows = Vec<Tensor>;

struct Sweeper<'a, B: Backend> {
    backend: &'a B,
    model: &'a Model,
    batches: &'a [Batch],
    work_files: &'a WorkFiles,
    progress: &'a dyn Progress,
}

impl<B: Backend> Sweeper<'_, B> {
    /// Keeps what `make` gives for each batch.
    fn store(&self, mut make: impl FnMut(usize, &Batch) -> Result<Vec<f32>>) -> Result<Rows> {
        let mut spool = self.work_files.spool()?;
        for (number, batch) in self.batches.iter().enumerate() {
            let values = make(number, batch)?;
            // In F32, since a stream may also carry the positions that an earlier layer has chosen.
            spool.push(&Tensor::from_f32(
                vec![batch.tokens.len(), values.len() / batch.tokens.len()],
                &values,
            )?)?;
            self.progress.step(0)?;
        }
        spool.finish()
    }

    fn load(&self, rows: &Tensor) -> Result<B::Buf> {
        let loaded = self.backend.upload(&rows.to_f32(), rows.columns());
        rows.release();
        loaded
    }

    /// What each stage gives, up to the head's input.
    fn forward(&self) -> Result<Vec<Rows>> {
        let Self { backend, model, .. } = *self;
        let mut outputs: Vec<Rows> = Vec::new();
        for index in 0..sweep::steps_per_token(model) as usize {
            let stage = sweep::load_stage(backend, model, index)?;
            outputs.push(self.store(|number, batch| {
                let input = match outputs.last() {
                    Some(rows) => self.load(&rows[number])?,
                    None => sweep::no_input(backend)?,
                };
                Ok(backend.download(&sweep::forward(backend, &*stage, batch, input)?)?.into_owned())
            })?);
            model.release_stage(index);
            self.progress.step(1)?;
        }
        Ok(outputs)
    }

    fn through_head(&self, index: usize, hidden: &Rows) -> Result<Rows> {
        let Self { backend, model, .. } = *self;
        let tape = Tape::new(backend, |_| None);
        let head = sweep::load_stage(&tape, model, index)?;
        let gradients = self.store(|number, batch| {
            let width = hidden[number].columns();
            let hidden = self.load(&hidden[number])?;
            let mut all = vec![0.0; batch.tokens.len() * width];
            for rows in Windows::FOR_GRADIENTS.scored_rows(batch).chunks(sweep::rows_per_head_call(model)) {
                let input = tape.begin(backend.select_rows(&hidden, rows)?);
                let logits = sweep::forward(&tape, &*head, &Batch::default(), input)?;
                let vocabulary = backend.shape(logits.value()).1;
                let mut drawn = backend.download(logits.value())?.into_owned();
                drawn.par_chunks_mut(vocabulary).zip(rows).for_each(|(logits, row)| {
                    draw_gradient(logits, (number * sweep::CHUNK_TOKENS + row) as u64)
                });
                let found = tape.backward(logits, backend.upload(&drawn, vocabulary)?)?;
                for (row, found) in rows.iter().zip(backend.download(&found.input)?.chunks(width)) {
                    all[row * width..][..width].copy_from_slice(found);
                }
            }
            Ok(all)
        });
        model.release_stage(index);
        gradients
    }

    fn backward(&self, index: usize, inputs: &Rows, gradients: &Rows) -> Result<Rows> {
        let Self { backend, model, .. } = *self;
        let tape = Tape::new(backend, |_| None);
        let stage = sweep::load_stage(&tape, model, index)?;
        let found = self.store(|number, batch| {
            let output = sweep::forward(&tape, &*stage, batch, tape.begin(self.load(&inputs[number])?))?;
            let found = tape.backward(output, self.load(&gradients[number])?)?;
            Ok(backend.download(&found.input)?.into_owned())
        })?;
        model.release_stage(index);
        self.progress.step(1)?;
        Ok(found)
    }
}

pub struct Gradients {
    /// Of each stage's output.
    stages: Vec<Rows>,
    scored_tokens: usize,
}

impl Gradients {
    pub fn disk_bytes(model: &Model, tokens: usize) -> usize {
        let rows = (sweep::steps_per_token(model) as usize + 1) * tokens;
        size_of::<f32>() * rows * model.arch.dimensions().stream_width
    }

    /// It takes two steps of progress for each stage before the head.
    pub fn of<B: Backend>(
        backend: &B,
        model: &Model,
        batches: &[Batch],
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let sweeper = Sweeper { backend, model, batches, work_files, progress };
        // From the last on, each stage's output gives way to its gradient.
        let mut stages = sweeper.forward()?;
        let last = stages.len() - 1;
        stages[last] = sweeper.through_head(last + 1, &stages[last])?;
        progress.step(1)?;
        for index in (0..last).rev() {
            stages[index] = sweeper.backward(index + 1, &stages[index], &stages[index + 1])?;
        }
        Ok(Self {
            stages,
            scored_tokens: batches.iter().map(|batch| Windows::FOR_GRADIENTS.scored_rows(batch).len()).sum(),
        })
    }

    /// The mean KLD that it adds if this stage gives `found` in place of `expected`, for the rows of all batches.
    pub fn kld(&self, stage: usize, found: &[f32], expected: &[f32]) -> f64 {
        let mut changes = found.iter().zip(expected).map(|(found, expected)| found - expected);
        let mut sum = 0.0;
        for batch in &self.stages[stage] {
            for gradient in batch.to_f32().chunks(batch.columns()) {
                let effect: f32 =
                    gradient.iter().zip(&mut changes).map(|(slope, change)| slope * change).sum();
                // The effects of two tokens are nearly independent, so each token is a draw of its own.
                sum += f64::from(effect).powi(2);
            }
            batch.release();
        }
        0.5 * sum / self.scored_tokens as f64
    }
}

#[cfg(test)]
mod tests {
    use super::draw_gradient;

    #[test]
    fn the_mean_square_of_a_drawn_gradient_gives_the_kld_of_a_small_change() {
        let logits = [2.0_f32, 0.5, -1.0, 1.0, -80.0];
        let change = [0.31_f32, 0.28, 0.33, 0.3, 0.9];
        let log_softmax = |logits: [f64; 5]| {
            let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
            logits.map(|logit| logit - sum.ln())
        };
        let before = log_softmax(logits.map(f64::from));
        let after = log_softmax(std::array::from_fn(|at| f64::from(logits[at]) + f64::from(change[at])));
        let kld: f64 = before.iter().zip(after).map(|(before, after)| before.exp() * (before - after)).sum();

        let estimate = |seed| {
            let mut gradient = logits;
            draw_gradient(&mut gradient, seed);
            let effect: f32 = gradient.iter().zip(change).map(|(slope, change)| slope * change).sum();
            0.5 * f64::from(effect).powi(2)
        };
        let mean = (0..20_000).map(estimate).sum::<f64>() / 20_000.0;
        assert!((mean / kld - 1.0).abs() < 0.04, "{mean} for {kld}");
    }
}
