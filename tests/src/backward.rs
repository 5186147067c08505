//! A whole model's backward pass, on one tape.

use denforge_archs::Batch;
use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::{Model, sweep};
use denforge_tape::Tape;

/// The gradients of the first layer's input, and of a factor for each row of each matrix. `loss` has a weight for
/// each logit.
pub fn gradients<B: Backend>(
    backend: &B,
    model: &Model,
    windows: &[Vec<u32>],
    loss: &[f32],
) -> Result<[Vec<f32>; 2]> {
    let mut batch = Batch::default();
    windows.iter().for_each(|window| batch.push(window, 0));
    let embedding = sweep::load_stage(backend, model, 0)?;
    let tape = Tape::new(backend, |matrix| Some(matrix.columns()));
    let mut x = tape.begin(sweep::forward(backend, &*embedding, &batch, sweep::no_input(backend)?)?);
    for index in 1..model.arch.stage_names().len() {
        x = sweep::forward(&tape, &*sweep::load_stage(&tape, model, index)?, &batch, x)?;
    }
    let found = tape.backward(x, backend.upload(loss, model.arch.dimensions().vocabulary)?)?;
    let rows = found.weights.into_iter().flat_map(|weights| weights.spans).collect();
    Ok([backend.download(&found.input)?.into_owned(), rows])
}
