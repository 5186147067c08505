//! Measures an importance matrix on the calibration text, in the form that llama-imatrix saves.

use std::collections::BTreeMap;

use denforge_archs::{Pass, Role, Tapped, TensorSpec};
use denforge_formats::{Metadata, Result, Tensor, Value, ValueType, invalid};
use denforge_kernels::{Activations, Backend};
use denforge_runtime::{Model, Progress, sweep};

/// The mean of a square settles long before the sums that calibration solves with.
const MOST_TOKENS: usize = 65_536;

/// For each matrix that reads one input: each column's sum of squares, and the tokens.
struct Squares {
    sums: Vec<f32>,
    counts: Vec<f32>,
    columns: usize,
}

impl Squares {
    fn new(spec: &TensorSpec) -> Self {
        let columns = spec.shape[spec.shape.len() - 1];
        Self { sums: vec![0.0; spec.matrices() * columns], counts: vec![0.0; spec.matrices()], columns }
    }

    fn add<B: Backend>(&mut self, backend: &B, tapped: &Tapped<B>) -> Result<()> {
        let input = backend.download(&tapped.input)?;
        let rows = input.len() / self.columns;
        let matrices: Vec<usize> = match &tapped.routes {
            Some(routes) => {
                backend.download(&routes.experts)?.iter().map(|&expert| expert as usize).collect()
            }
            // With no router, the slices of each row go to the matrices in turn.
            None => (0..self.counts.len()).cycle().take(rows).collect(),
        };
        // The experts of one token may share its row.
        let sharing = matrices.len() / rows;
        for (slot, matrix) in matrices.into_iter().enumerate() {
            let row = &input[slot / sharing * self.columns..][..self.columns];
            let sums = &mut self.sums[matrix * self.columns..][..self.columns];
            sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
            self.counts[matrix] += 1.0;
        }
        Ok(())
    }
}

/// The keys and the tensors of a GGUF.
pub struct Importance {
    pub metadata: Metadata,
    pub tensors: Vec<(String, Tensor)>,
}

/// A stage's matrices, by their input.
fn readers(model: &Model, stage: usize) -> Vec<Vec<&TensorSpec>> {
    let mut inputs: BTreeMap<usize, Vec<&TensorSpec>> = BTreeMap::new();
    for spec in model.specs.iter().filter(|spec| spec.stage == stage) {
        if let Role::Linear { group } | Role::Experts { group } | Role::Grouped { group, .. } = spec.role {
            inputs.entry(group).or_default().push(spec);
        }
    }
    inputs.into_values().collect()
}

impl Importance {
    /// Like llama-imatrix, it leaves out the embedding and the head.
    pub fn measure<B: Backend>(
        backend: &B,
        model: &Model,
        windows: &[Vec<u32>],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let backend = &backend.with_activations(Activations::Int16);
        let length = windows.first().map_or(1, Vec::len);
        let windows = Vec::from_iter(
            windows.iter().step_by((windows.len() * length).div_ceil(MOST_TOKENS).max(1)).cloned(),
        );
        let stages = sweep::steps_per_token(model) as usize;
        progress.begin("measuring importance", (stages * windows.iter().map(Vec::len).sum::<usize>()) as u64);
        let mut all: Vec<Vec<(Vec<&TensorSpec>, Squares)>> = Vec::new();
        for stage in 0..stages {
            let with_squares = |specs: Vec<_>| (specs.clone(), Squares::new(specs[0]));
            all.push(readers(model, stage).into_iter().map(with_squares).collect());
        }
        for windows in windows.chunks(sweep::windows_per_sweep(model, length)) {
            let batches = sweep::batches(windows);
            let mut streams = batches.iter().map(|_| sweep::no_input(backend)).collect::<Result<Vec<_>>>()?;
            for (index, inputs) in all.iter_mut().enumerate() {
                let stage = model.stage(index, backend)?;
                for (batch, stream) in batches.iter().zip(&mut streams) {
                    let mut output = None;
                    let last = inputs.len().saturating_sub(1);
                    for (number, (specs, squares)) in inputs.iter_mut().enumerate() {
                        let name = &specs[0].name;
                        let mut pass = Pass::new(backend, batch).tapping(name, number < last);
                        output = pass.run_fresh(&*stage, backend.copy(stream)?)?;
                        squares.add(
                            backend,
                            &pass.tapped.ok_or_else(|| invalid!("the forward pass never uses {name}"))?,
                        )?;
                    }
                    *stream = output
                        .map_or_else(|| sweep::forward(backend, &*stage, batch, backend.copy(stream)?), Ok)?;
                    progress.step(batch.tokens.len() as u64)?;
                }
                model.release_stage(index);
            }
        }
        Self::of(all.into_iter().flatten(), &windows)
    }

    fn of<'a>(
        inputs: impl Iterator<Item = (Vec<&'a TensorSpec>, Squares)>,
        windows: &[Vec<u32>],
    ) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (specs, Squares { sums, counts, columns }) in inputs {
            // llama.cpp's converter may fuse matrices that share an input.
            for name in specs.iter().flat_map(|spec| [Some(spec.name.as_str()), spec.fused_name()]).flatten()
            {
                tensors
                    .insert(format!("{name}.in_sum2"), Tensor::from_f32(vec![counts.len(), columns], &sums)?);
                tensors.insert(format!("{name}.counts"), Tensor::from_f32(vec![counts.len(), 1], &counts)?);
            }
        }
        let mut metadata = Metadata::default();
        metadata.set("general.type", "imatrix");
        metadata.set("imatrix.datasets", Value::array(ValueType::String, ["denforge calibration"]));
        metadata.set("imatrix.chunk_count", windows.len() as u32);
        metadata.set("imatrix.chunk_size", windows.first().map_or(0, Vec::len) as u32);
        Ok(Self { metadata, tensors: tensors.into_iter().collect() })
    }
}
