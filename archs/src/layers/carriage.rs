//! Takes an indexer's choice to the later layers that share it. It travels in columns after the residual, so
//! that a stage needs nothing but its rows, and can be loaded and run alone.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch};

use crate::pass::{BoxedStage, Flow, Pass, Probes, Stage, State};

/// Positions travel so much smaller, or whatever measures a stream would see little else. It loses no bit.
const SHRINKING: f32 = (1u64 << 60) as f32;

pub struct Carriage<B: Backend> {
    pub stage: BoxedStage<B>,
    /// Of the residual.
    pub width: usize,
    /// Whether a later stage needs the choice.
    pub continues: bool,
}

impl<B: Backend> Stage<B> for Carriage<B> {
    fn forward(&self, pass: &mut Pass<B>, mut x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let all = backend.shape(&x).1;
        if all > self.width {
            let mut selected = backend.select_columns(&x, self.width..all, all)?;
            backend.scale(&mut selected, SHRINKING)?;
            pass.selected = Some(selected);
            x = backend.select_columns(&x, 0..self.width, all)?;
        }
        let x = self.stage.forward(pass, x, states)?;
        let Some(mut selected) = pass.selected.take().filter(|_| self.continues) else { return Ok(x) };
        backend.scale(&mut selected, 1.0 / SHRINKING)?;
        Ok(backend.join_columns(&[&x, &selected])?)
    }

    fn probes(&self, backend: &B, batch: &Batch, x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        self.stage.probes(backend, batch, &backend.select_columns(x, 0..self.width, backend.shape(x).1)?)
    }
}
