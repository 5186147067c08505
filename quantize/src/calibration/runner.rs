//! Takes the calibration text through one model, a stage at a time. Its residual stream lies on disk.

use std::cell::Cell;

use denforge_archs::{Batch, Joins, Pass, Stage, Tapped};
use denforge_formats::{Result, Source, invalid};
use denforge_kernels::Backend;
use denforge_runtime::sweep;

use crate::WorkFiles;
use crate::overlay::Overlay;

pub struct Runner<'a, B: Backend> {
    pub name: &'static str,
    pub backend: B,
    /// With the tensors of the current stage that are rounded so far.
    pub weights: Overlay<'a>,
    pub work_files: &'a WorkFiles,
    pub batches: &'a [Batch],
    /// The current stage. The stream is its input.
    pub index: usize,
    pub last_stage: usize,
    pub shortcut: Cell<Option<Shortcut>>,
}

/// What taps have left on disk that spares a run of the stage.
pub enum Shortcut {
    Output,
    /// The input of the stage's last layer, and the stream that `scale` times its output joins.
    LastLayer {
        weight: String,
        scale: f32,
    },
}

fn last_tap_names(batch: usize) -> [String; 2] {
    ["input", "stream"].map(|part| format!("last-{part}-{batch}"))
}

impl<B: Backend> Runner<'_, B> {
    fn file(&self, index: usize, batch: usize) -> String {
        format!("{}-{index}-{batch}", self.name)
    }

    pub fn stage(&self) -> Result<Box<dyn Stage<B>>> {
        sweep::load_stage(&self.backend, &self.weights, self.index)
    }

    pub fn goes_on(&self) -> bool {
        self.index < self.last_stage
    }

    /// What the current stage is given.
    pub fn input(&self, batch: usize) -> Result<B::Buf> {
        if self.index == 0 {
            return sweep::no_input(&self.backend);
        }
        self.work_files.rows(&self.file(self.index, batch), &self.backend)
    }

    fn put(&self, index: usize, batch: usize, input: &B::Buf) -> Result<()> {
        self.work_files.put_rows(&self.file(index, batch), &self.backend, input)
    }

    /// Whether the input of this stage is on disk.
    pub fn has(&self, index: usize) -> bool {
        (0..self.batches.len()).all(|batch| self.work_files.is_intact(&self.file(index, batch)))
    }

    pub fn discard(&self, index: usize) {
        (0..self.batches.len()).for_each(|batch| self.work_files.discard(&self.file(index, batch)));
    }

    pub fn copy(&self, other: &Self) -> Result<()> {
        (0..self.batches.len()).try_for_each(|batch| self.put(other.index, batch, &other.input(batch)?))
    }

    /// What the layer with this weight is given. Unless it `halts` there, the stage's output is kept.
    pub fn tap(&self, batch: usize, stage: &dyn Stage<B>, weight: &str, halts: bool) -> Result<Tapped<B>> {
        let mut pass = Pass::new(&self.backend, &self.batches[batch]).tapping(weight, halts);
        if let Some(output) = pass.run_fresh(stage, self.input(batch)?)? {
            self.put(self.index + 1, batch, &output)?;
            self.shortcut.set(Some(Shortcut::Output));
        }
        pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {weight}"))
    }

    /// Keeps what the stage's last layer was given, if it is dense and adds to the stream.
    pub fn keep_last_tap(&self, batch: usize, weight: &str, tapped: &Tapped<B>) -> Result<()> {
        let Tapped { input, joins: Some(Joins { stream, scale }), routes: None, gates: None } = tapped else {
            return Ok(());
        };
        for (name, rows) in last_tap_names(batch).iter().zip([input, stream]) {
            self.work_files.put_rows(name, &self.backend, rows)?;
        }
        self.shortcut.set(Some(Shortcut::LastLayer { weight: weight.to_owned(), scale: *scale }));
        Ok(())
    }

    /// Moves on to the next stage. The input of this one stays on disk.
    pub fn advance(&mut self) -> Result<()> {
        match self.shortcut.take() {
            Some(Shortcut::Output) => {}
            Some(Shortcut::LastLayer { weight, scale }) => self.run_last_layer(&weight, scale)?,
            None => self.run(&*self.stage()?)?,
        }
        self.weights.finished.clear();
        self.index += 1;
        Ok(())
    }

    fn through(&self, batch: usize, stage: &dyn Stage<B>) -> Result<B::Buf> {
        sweep::forward(&self.backend, stage, &self.batches[batch], self.input(batch)?)
    }

    fn run(&self, stage: &dyn Stage<B>) -> Result<()> {
        (0..self.batches.len())
            .try_for_each(|batch| self.put(self.index + 1, batch, &self.through(batch, stage)?))
    }

    /// It is enough if the stage ends by adding this layer's product to the stream, which the first batch shows.
    fn run_last_layer(&self, weight: &str, scale: f32) -> Result<()> {
        let backend = &self.backend;
        let stage = self.stage()?;
        let weight = backend.matrix(self.weights.tensor(weight)?)?;
        for batch in 0..self.batches.len() {
            let names = last_tap_names(batch);
            let [product] = backend.matmul(&self.work_files.rows(&names[0], backend)?, [&weight])?;
            let mut stream = self.work_files.rows(&names[1], backend)?;
            names.iter().for_each(|name| self.work_files.discard(name));
            backend.add(&mut stream, &product, scale)?;
            if batch == 0 && backend.download(&self.through(0, &*stage)?)? != backend.download(&stream)? {
                return self.run(&*stage);
            }
            self.put(self.index + 1, batch, &stream)?;
        }
        Ok(())
    }
}
