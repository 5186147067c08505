//! One model's residual stream, for each batch, at the start of a stage. It lies on disk.

use std::ops::Range;

use denforge_archs::{Batch, Joins, Pass, Probes, Stage, Tapped};
use denforge_formats::{Result, Tensor, invalid};
use denforge_kernels::Backend;
use denforge_runtime::sweep;

use crate::WorkFiles;

pub struct ResidualStream<'a, B: Backend> {
    pub backend: &'a B,
    pub work_files: &'a WorkFiles,
    pub batches: &'a [Batch],
    pub name: &'static str,
}

fn last_tap_names(batch: usize) -> [String; 2] {
    ["input", "stream"].map(|part| format!("last-{part}-{batch}"))
}

impl<B: Backend> ResidualStream<'_, B> {
    fn file(&self, index: usize, batch: usize) -> String {
        format!("{}-{index}-{batch}", self.name)
    }

    fn batches(&self) -> Range<usize> {
        0..self.batches.len()
    }

    /// What the stage with this index is given.
    fn input(&self, index: usize, batch: usize) -> Result<B::Buf> {
        if index == 0 {
            return sweep::no_input(self.backend);
        }
        self.work_files.rows(&self.file(index, batch), self.backend)
    }

    fn put(&self, index: usize, batch: usize, input: &B::Buf) -> Result<()> {
        self.work_files.put_rows(&self.file(index, batch), self.backend, input)
    }

    fn through(&self, index: usize, batch: usize, stage: &dyn Stage<B>) -> Result<B::Buf> {
        sweep::forward(self.backend, stage, &self.batches[batch], self.input(index, batch)?)
    }

    pub fn has(&self, index: usize) -> bool {
        self.batches().all(|batch| self.work_files.is_intact(&self.file(index, batch)))
    }

    pub fn discard(&self, index: usize) {
        self.batches().for_each(|batch| self.work_files.discard(&self.file(index, batch)));
    }

    pub fn copy(&self, other: &Self, index: usize) -> Result<()> {
        self.batches().try_for_each(|batch| self.put(index, batch, &other.input(index, batch)?))
    }

    /// What the layer with this weight is given. With `advance`, the stream also moves past the stage.
    pub fn tap(
        &self,
        index: usize,
        batch: usize,
        stage: &dyn Stage<B>,
        weight: &str,
        advance: bool,
    ) -> Result<Tapped<B>> {
        let mut pass = Pass::new(self.backend, &self.batches[batch]).tapping(weight, !advance);
        if let Some(out) = pass.run_fresh(stage, self.input(index, batch)?)? {
            self.put(index + 1, batch, &out)?;
        }
        pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {weight}"))
    }

    pub fn probes(&self, index: usize, batch: usize, stage: &dyn Stage<B>) -> Result<Vec<Probes>> {
        stage.probes(self.backend, &self.batches[batch], &self.input(index, batch)?)
    }

    pub fn advance(&self, index: usize, stage: &dyn Stage<B>) -> Result<()> {
        self.batches().try_for_each(|batch| self.put(index + 1, batch, &self.through(index, batch, stage)?))
    }

    /// Keeps what a stage's last layer was given, if it is dense and adds to the stream, and gives its multiplier.
    pub fn keep_last_tap(&self, batch: usize, tapped: &Tapped<B>) -> Result<Option<f32>> {
        let Some(Joins { stream, scale }) =
            tapped.joins.as_ref().filter(|_| tapped.routes.is_none() && tapped.gates.is_none())
        else {
            return Ok(None);
        };
        for (name, rows) in last_tap_names(batch).iter().zip([&tapped.input, stream]) {
            self.work_files.put_rows(name, self.backend, rows)?;
        }
        Ok(Some(*scale))
    }

    /// Advances without running the stage again. That works if the stage ends by adding its last layer's
    /// product to the stream, which the first batch shows.
    pub fn advance_from_last_taps(
        &self,
        index: usize,
        stage: &dyn Stage<B>,
        weight: Tensor,
        scale: f32,
    ) -> Result<()> {
        let backend = self.backend;
        let weight = backend.matrix(weight)?;
        for batch in self.batches() {
            let [input, stream] = last_tap_names(batch).map(|name| {
                let rows = self.work_files.rows(&name, backend);
                self.work_files.discard(&name);
                rows
            });
            let mut stream = stream?;
            backend.add(&mut stream, &backend.matmul(&input?, [&weight])?[0], scale)?;
            if batch == 0
                && backend.download(&self.through(index, batch, stage)?)? != backend.download(&stream)?
            {
                return self.advance(index, stage);
            }
            self.put(index + 1, batch, &stream)?;
        }
        Ok(())
    }
}
