//! Runs the source on the built-in text, to find how large each input of its matrices is.

use denforge_archs::{Batch, Pass, Tapped, TensorSpec};
use denforge_formats::{Result, invalid};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Progress, sweep};

use crate::texts::embedded_windows;

/// Sizes need far fewer tokens than correlations do. An expert sees only some of them.
const DENSE_WINDOWS: usize = 32;
const SPARSE_WINDOWS: usize = 64;

/// For each column of a matrix's input.
#[derive(Clone)]
pub struct Energies {
    pub sums: Vec<f32>,
    pub tokens: usize,
}

impl Energies {
    fn add(&mut self, row: &[f32], weight: f32) {
        self.sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += (weight * value).powi(2));
        self.tokens += 1;
    }
}

/// An input to listen to.
pub struct Listener<'a> {
    /// One of the weights that read it.
    pub spec: &'a TensorSpec,
    /// One, or one for each expert.
    pub energies: Vec<Energies>,
}

impl<'a> Listener<'a> {
    pub fn new(spec: &'a TensorSpec, parts: usize) -> Self {
        let none = Energies { sums: vec![0.0; spec.shape[spec.shape.len() - 1]], tokens: 0 };
        Self { spec, energies: vec![none; parts] }
    }

    fn add<B: Backend>(&mut self, backend: &B, tapped: &Tapped<B>, batch: &Batch) -> Result<()> {
        let (rows, width) = backend.shape(&tapped.input);
        let routes = match tapped.routes.as_ref().filter(|_| self.energies.len() > 1) {
            Some(routes) => Some([backend.download(&routes.experts)?, backend.download(&routes.weights)?]),
            None => None,
        };
        let rows_per_token = rows / batch.tokens.len();
        for (index, row) in backend.download(&tapped.input)?.chunks(width).enumerate() {
            match &routes {
                // A first token's huge values would crush the weights beside their channels.
                _ if batch.positions[index / rows_per_token] == 0 => {}
                Some([experts, weights]) => self.energies[experts[index] as usize].add(row, weights[index]),
                None => self.energies[0].add(row, 1.0),
            }
        }
        Ok(())
    }
}

pub fn surveyed_windows(model: &Model) -> usize {
    if model.has_experts() { SPARSE_WINDOWS } else { DENSE_WINDOWS }
}

pub fn run<B: Backend>(
    backend: &B,
    model: &Model,
    listeners: &mut [Listener],
    progress: &dyn Progress,
) -> Result<()> {
    let Some(last) = listeners.iter().map(|listener| listener.spec.stage).max() else { return Ok(()) };
    let backend = &backend.with_activations(Activations::Int16);
    let batches = sweep::batches(&embedded_windows(model, surveyed_windows(model))?);
    let mut streams = batches.iter().map(|_| sweep::no_input(backend)).collect::<Result<Vec<_>>>()?;
    progress.begin("measuring activations", last as u64 + 1);
    for index in 0..=last {
        let stage = model.stage(index, backend)?;
        for (batch, x) in batches.iter().zip(&mut streams) {
            for listener in listeners.iter_mut().filter(|listener| listener.spec.stage == index) {
                let name = &listener.spec.name;
                let mut pass = Pass::new(backend, batch).tapping(name, true);
                pass.run_fresh(&*stage, backend.copy(x)?)?;
                let tapped = pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {name}"))?;
                listener.add(backend, &tapped, batch)?;
            }
            *x = sweep::forward(backend, &*stage, batch, backend.copy(x)?)?;
        }
        model.release_stage(index);
        progress.step(1)?;
    }
    Ok(())
}
