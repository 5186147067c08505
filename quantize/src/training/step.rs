//! One window's way forward through the student, and back. Only one stage is loaded, and on the tape, at a time.

use std::collections::BTreeMap;

use denforge_archs::Batch;
use denforge_formats::Result;
use denforge_kernels::cpu::lanes;
use denforge_kernels::{Backend, Isa};
use denforge_runtime::sweep::{self, Head, Network};
use denforge_runtime::{Progress, Silent};
use denforge_tape::Tape;
use rayon::prelude::*;

use super::scales::span_of;
use super::student::{Key, Lender, Student};
use super::teacher::Lesson;

/// For each matrix that the tokens reached, the gradient of their summed KLD for each span's logarithm.
pub type ScaleGradients = BTreeMap<Key, Vec<f32>>;

#[inline(always)]
fn add_probabilities(sums: &mut [f32], sign: f32, logits: &[f32]) {
    let peak = lanes::max(logits);
    // Smaller ones change nothing, and their products would be slow subnormals.
    let mass = |logit: f32| lanes::exp((logit - peak).max(-30.0));
    let gain = sign / lanes::sum_of(logits, mass);
    sums.iter_mut().zip(logits).for_each(|(sum, &logit)| *sum += gain * mass(logit));
}

/// The gradient of the KLD for the student's logits: its probabilities less the teacher's.
fn of_logits<B: Backend>(backend: &B, expected: &B::Buf, found: &B::Buf) -> Result<B::Buf> {
    let vocabulary = backend.shape(found).1;
    let [expected, found] = [backend.download(expected)?, backend.download(found)?];
    let mut gradient = vec![0.0; found.len()];
    let rows =
        (gradient.par_chunks_mut(vocabulary), expected.par_chunks(vocabulary), found.par_chunks(vocabulary));
    rows.into_par_iter().for_each(|(gradient, expected, found)| {
        Isa::best().vectorize(
            #[inline(always)]
            || {
                add_probabilities(gradient, 1.0, found);
                add_probabilities(gradient, -1.0, expected);
            },
        );
    });
    backend.upload(&gradient, vocabulary)
}

pub struct Stepper<'a, B: Backend> {
    pub backend: &'a B,
    pub student: &'a Student<'a>,
    pub progress: &'a dyn Progress,
}

impl<B: Backend> Stepper<'_, B> {
    fn last_stage(&self) -> usize {
        sweep::steps_per_token(self.student.rounded.model) as usize
    }

    fn row_runs(&self, lesson: &Lesson) -> Vec<Vec<usize>> {
        let rows = Vec::from_iter(0..lesson.batch.tokens.len());
        rows.chunks(sweep::rows_per_head_call(self.student.rounded.model)).map(<[usize]>::to_vec).collect()
    }

    /// The student's KLD, summed over all tokens.
    pub fn kld(&self, lessons: &[Lesson]) -> Result<f64> {
        let backend = self.backend;
        let lender = Lender::new(self.student);
        let mut sum = 0.0;
        for lessons in lessons.chunks(super::WINDOWS_PER_SWEEP) {
            let batches = Vec::from_iter(lessons.iter().map(|lesson| lesson.batch.clone()));
            let hidden = sweep::hidden_states(backend, &lender, &batches, &Silent)?;
            let (teacher, student) = (Head::load(backend, lender.model())?, Head::load(backend, &lender)?);
            for (lesson, found) in lessons.iter().zip(&hidden) {
                let expected = lesson.hidden(backend)?;
                for rows in self.row_runs(lesson) {
                    let (expected, found) =
                        (teacher.logits(&expected, &rows)?, student.logits(found, &rows)?);
                    let tokens = backend.divergence(&expected, &found, &vec![0; rows.len()])?;
                    sum += tokens.iter().map(|token| token.kld).sum::<f64>();
                    self.progress.step(0)?;
                }
            }
            lender.release(self.last_stage());
        }
        Ok(sum)
    }

    /// What each stage gives, up to the head's input.
    fn forward(&self, lender: &Lender, batch: &Batch) -> Result<Vec<B::Buf>> {
        let backend = self.backend;
        let mut outputs = Vec::new();
        for index in 0..self.last_stage() {
            let input = outputs.last().map_or_else(|| sweep::no_input(backend), |last| backend.copy(last))?;
            outputs.push(sweep::forward(
                backend,
                &*sweep::load_stage(backend, lender, index)?,
                batch,
                input,
            )?);
            lender.release(index);
            self.progress.step(0)?;
        }
        Ok(outputs)
    }

    /// Gives the gradient of the head's input.
    fn through_head(
        &self,
        lender: &Lender,
        lesson: &Lesson,
        hidden: &B::Buf,
        sums: &mut ScaleGradients,
    ) -> Result<B::Buf> {
        let backend = self.backend;
        let tape = Tape::new(backend, span_of);
        let head = sweep::load_stage(&tape, lender, self.last_stage())?;
        let teacher = Head::load(backend, lender.model())?;
        let expected = lesson.hidden(backend)?;
        let mut gradient = Vec::new();
        for rows in self.row_runs(lesson) {
            let input = tape.begin(backend.select_rows(hidden, &rows)?);
            let logits = sweep::forward(&tape, &*head, &Batch::default(), input)?;
            let of_logits = of_logits(backend, &teacher.logits(&expected, &rows)?, logits.value())?;
            let found = tape.backward(logits, of_logits)?;
            lender.add_to(sums, found.weights);
            gradient.extend_from_slice(&backend.download(&found.input)?);
        }
        lender.release(self.last_stage());
        backend.upload(&gradient, backend.shape(hidden).1)
    }

    pub fn gradients(&self, lesson: &Lesson) -> Result<ScaleGradients> {
        let lender = Lender::new(self.student);
        let mut sums = ScaleGradients::new();
        let mut outputs = self.forward(&lender, &lesson.batch)?;
        let Some(hidden) = outputs.pop() else { return Ok(sums) };
        let mut gradient = self.through_head(&lender, lesson, &hidden, &mut sums)?;
        let tape = Tape::new(self.backend, span_of);
        for (before, input) in outputs.into_iter().enumerate().rev() {
            let stage = sweep::load_stage(&tape, &lender, before + 1)?;
            let output = sweep::forward(&tape, &*stage, &lesson.batch, tape.begin(input))?;
            let found = tape.backward(output, gradient)?;
            lender.add_to(&mut sums, found.weights);
            gradient = found.input;
            lender.release(before + 1);
            self.progress.step(0)?;
        }
        Ok(sums)
    }
}
