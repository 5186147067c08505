//! Estimates how long calibration takes, from the model's shapes and the speed of a few matrix products.

use std::collections::BTreeSet;
use std::time::Instant;

use denforge_archs::TensorSpec;
use denforge_formats::{Result, Tensor};
use denforge_kernels::rounding::Grid;
use denforge_kernels::{Activations, Backend, Cpu, Isa};
use denforge_runtime::Model;

use super::job::input_of;
use crate::Choice;

// Costs are in multiplications of the timed product. They were fitted to runs on a CPU.
/// For each token and each weight that it meets: sampling, and the passes of both models.
const FORWARD: f64 = 6.5;
/// For each token and each entry of a Gram matrix that it joins.
const SUMS: f64 = 2.5;
/// For each weight: the search, and the feedback for each input of its row.
const SEARCH: f64 = 1500.0;
const CODEBOOK_SEARCH: f64 = 6000.0;
const FEEDBACK: f64 = 8.0;
/// For each weight: reading it into a panel, and packing its level.
const PACKING: f64 = 500.0;
/// For each token and each value of the stream at each group, which passes through the host and its disk.
const TRAFFIC: f64 = 600.0;

/// Multiplications a second, on the smallest square matrices that take a measurable time.
fn speed<B: Backend>(backend: &B) -> Result<f64> {
    let backend = backend.with_activations(Activations::Int16);
    let mut size = 32;
    loop {
        let values = vec![1.0; size * size];
        let weight = backend.matrix(Tensor::from_f32(vec![size, size], &values)?)?;
        let x = backend.upload(&values, size)?;
        let mut seconds = f64::INFINITY;
        for _ in 0..2 {
            let started = Instant::now();
            let [product] = backend.matmul(&x, [&weight])?;
            backend.download(&backend.select_rows(&product, &[0])?)?;
            seconds = seconds.min(started.elapsed().as_secs_f64());
        }
        // Larger matrices on the CPU would show in a small job's memory.
        if seconds > 0.02 || size >= if B::HAS_OWN_MEMORY { 4096 } else { 1024 } {
            return Ok((size as f64).powi(3) / seconds);
        }
        size *= 2;
    }
}

pub fn estimate_seconds<'a, B: Backend>(
    backend: &B,
    model: &Model,
    tensors: impl Iterator<Item = (&'a TensorSpec, &'a Choice)>,
    tokens: usize,
) -> Result<f64> {
    let tokens = tokens as f64;
    let mut on_device = 0.0;
    let mut on_host = 0.0;
    let mut groups = BTreeSet::new();
    for (spec, choice) in tensors {
        let Some(input) = input_of(spec, choice) else { continue };
        let weights = choice.target.elements() as f64;
        let columns = choice.target.columns() as f64;
        let matrices = spec.matrices() as f64;
        let seen = tokens * model.arch.share_of_tokens(spec);
        on_device += FORWARD * seen * weights;
        let has_codebook = Grid::of(choice.target.encoding).is_some_and(|grid| grid.run() > 1);
        let search = if has_codebook { CODEBOOK_SEARCH } else { SEARCH };
        on_device += weights * (search + FEEDBACK * columns);
        on_host += PACKING * weights;
        if groups.insert((spec.stage, input)) {
            on_device += SUMS * seen * matrices * columns.powi(2);
            on_host +=
                matrices * columns.powi(3) + TRAFFIC * tokens * model.arch.dimensions().stream_width as f64;
        }
    }
    let device = speed(backend)?;
    let host = if B::HAS_OWN_MEMORY { speed(&Cpu::new(Isa::best(), Activations::F32))? } else { device };
    Ok(on_device / device + on_host / host)
}
