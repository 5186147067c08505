//! Saves what a student has learnt, so that a run that is stopped can go on from there.

use std::time::Instant;

use denforge_formats::Result;

use super::adam::Schedule;
use super::student::Student;
use crate::WorkFiles;
use crate::calibration::BYTES_PER_SECOND;

/// It holds the number of steps that are done, and then each matrix's state.
const NAME: &str = "training";

/// Gives the number of steps that an earlier run has done. With none, the student is as new.
pub fn restore(student: &mut Student, work_files: &WorkFiles) -> usize {
    let mut read = || {
        let mut saved = work_files.open(NAME)?;
        let mut done = [0; size_of::<u64>()];
        saved.read(&mut done)?;
        for adam in student.learners.values_mut() {
            saved.read(bytemuck::cast_slice_mut(&mut adam.state))?;
        }
        saved.was_intact().then_some(u64::from_le_bytes(done) as usize)
    };
    read().unwrap_or_else(|| {
        student.forget();
        0
    })
}

pub struct Saver<'a> {
    work_files: &'a WorkFiles,
    last: Instant,
}

impl<'a> Saver<'a> {
    pub fn new(work_files: &'a WorkFiles) -> Self {
        Self { work_files, last: Instant::now() }
    }

    /// `schedule` is that of the step that has just ended. The last is always saved.
    pub fn save_if_due(&mut self, student: &Student, schedule: Schedule) -> Result<()> {
        let done = schedule.step + 1;
        let bytes: usize = student.learners.values().map(|adam| size_of_val(&adam.state[..])).sum();
        if done < schedule.steps && self.last.elapsed().as_secs_f64() * BYTES_PER_SECOND < bytes as f64 {
            return Ok(());
        }
        let mut draft = self.work_files.create(NAME)?;
        draft.write(&(done as u64).to_le_bytes())?;
        student.learners.values().try_for_each(|adam| draft.write(bytemuck::cast_slice(&adam.state)))?;
        self.last = Instant::now();
        draft.finish()
    }
}
