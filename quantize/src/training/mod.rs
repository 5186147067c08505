//! Trains a calibrated file's block scales on its KLD from the source, with the codes as they are.
//!
//! Calibration judges each layer by its own output. Training sees what reaches the logits, and so takes out the
//! errors that add up over layers. The file's tensors are [`held`] back until it is done.

mod adam;
mod checkpoint;
mod held;
mod needs;
mod scales;
mod step;
mod student;
mod teacher;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::Result;
use denforge_kernels::{Activations, Backend, InputRules};
use denforge_runtime::gate::looks_damaged;
use denforge_runtime::{Model, Progress, sweep};

use crate::calibration::{input_of, is_tied_head};
use crate::overlay::Overlay;
use crate::tuning::Tuning;
use crate::{Choice, WorkFiles};
use adam::Schedule;
use checkpoint::Saver;
pub use held::Held;
pub use needs::TrainingNeeds;
use step::Stepper;
use student::{Key, Student};
use teacher::Lesson;

/// So many windows go through a model together where no gradient is wanted.
const WINDOWS_PER_SWEEP: usize = 16;
/// A file is trained if at least this share of its weights has scales for it.
const LEAST_TRAINED_SHARE: f64 = 0.1;

fn is_calibrated(model: &Model, spec: &TensorSpec, choice: &Choice) -> bool {
    input_of(spec, choice).is_some() || (is_tied_head(model, spec) && choice.is_searched())
}

/// Whether training would gain anything on a file with these choices, one for each of the model's specs.
pub fn is_trainable(model: &Model, choices: &[Choice]) -> bool {
    let (mut trained, mut all) = (0, 0);
    for (spec, choice) in model.specs.iter().zip(choices).filter(|(spec, _)| spec.role != Role::Table) {
        let target = &choice.target;
        all += target.elements();
        if is_calibrated(model, spec, choice) && scales::span(target.encoding, target.columns()).is_some() {
            trained += target.elements();
        }
    }
    model.arch.has_one_stream() && trained as f64 >= LEAST_TRAINED_SHARE * all as f64
}

/// Trains each file on these windows, and puts out its tensors. It goes on where an earlier run was stopped.
pub fn train<B: Backend>(
    backend: &B,
    model: &Model,
    windows: &[Vec<u32>],
    files: Vec<Held>,
    progress: &dyn Progress,
) -> Result<()> {
    let Some(first) = files.first() else { return Ok(()) };
    let backend = &backend.with_activations(Activations::Rough);
    let tokens: usize = windows.iter().map(Vec::len).sum();
    progress.begin("running the source", tokens as u64 * sweep::steps_per_token(model));
    let lessons = teacher::lessons(backend, model, windows, first.work_files, progress)?;
    let (held_out, lessons) = lessons.split_at(lessons.len().div_ceil(Tuning::HELD_OUT_ONE_IN));
    progress.begin("training the scales", (files.len() * lessons.len()) as u64);
    for mut file in files {
        let mut student = student_of(model, &file, progress)?;
        let kld = |student: &Student| Stepper { backend, student, progress }.kld(held_out);
        let before = kld(&student)?;
        learn(backend, &mut student, lessons, file.work_files, progress)?;
        let has_gained = kld(&student)? < before;
        if !has_gained {
            student.forget();
            progress.warn(
                "training did not lower a file's KLD on held-out text, so that file keeps its calibrated scales; \
                 a higher --train-tokens may help, and 0 saves the time",
            );
        }
        put_out(&student, &mut file, progress)?;
        drop(student);
        file.discard();
    }
    Ok(())
}

fn student_of<'a>(model: &'a Model, file: &Held, progress: &dyn Progress) -> Result<Student<'a>> {
    let mut rounded = Overlay { model, finished: file.tensors()? };
    let calibrated = Vec::from_iter(rounded.finished.keys().cloned());
    for (spec, choice) in model.specs.iter().zip(file.choices) {
        let is_loaded = spec.stage != TensorSpec::DRAFT && spec.role != Role::Table;
        if is_loaded && !rounded.finished.contains_key(&spec.name) {
            rounded.encode(spec, choice, progress, file.work_files)?;
        }
    }
    Ok(Student::new(rounded, calibrated.iter().map(String::as_str)))
}

fn learn<B: Backend>(
    backend: &B,
    student: &mut Student,
    lessons: &[Lesson],
    work_files: &WorkFiles,
    progress: &dyn Progress,
) -> Result<()> {
    let done = checkpoint::restore(student, work_files);
    progress.step(done as u64)?;
    let mut saver = Saver::new(work_files);
    for (step, lesson) in lessons.iter().enumerate().skip(done) {
        // With one seed, rough products would have the same error at every step.
        let backend = &backend.with_input_rules(InputRules { seed: step as u64, ..backend.input_rules() });
        let gradients = Stepper { backend, student, progress }.gradients(lesson)?;
        let schedule = Schedule { step, steps: lessons.len() };
        for (key, adam) in &mut student.learners {
            gradients.get(key).into_iter().for_each(|gradients| adam.update(gradients, schedule));
        }
        saver.save_if_due(student, schedule)?;
        progress.step(1)?;
    }
    Ok(())
}

fn put_out(student: &Student, file: &mut Held, progress: &dyn Progress) -> Result<()> {
    let model = student.rounded.model;
    for spec in file.still_to_come() {
        for (part, rounded) in student.rounded.finished[&spec.name].iter().enumerate() {
            let trained = student.matrix(&Key { name: spec.name.clone(), part }, rounded.clone())?;
            // A matrix that calibration left near the gate's limits may now be past them.
            let is_sound = !looks_damaged(&model.part(spec, part)?, &trained, spec.rows_per_head);
            file.output.put(&spec.name, if is_sound { &trained } else { rounded })?;
            progress.step(0)?;
        }
        model.release(spec);
    }
    Ok(())
}
