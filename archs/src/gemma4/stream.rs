//! What passes from stage to stage: the residual, each layer's own input, and then the keys and values that
//! earlier layers lend to later ones. So a stage needs nothing but its row, and can be loaded and run alone.

use std::ops::Range;

use denforge_formats::Result;
use denforge_kernels::Backend;

use super::Gemma4;
use crate::pass::Few;

pub fn lends(model: &Gemma4, layer: usize) -> bool {
    lenders(model).any(|lender| lender == layer)
}

/// At most one for each kind of layer.
fn lenders(model: &Gemma4) -> impl Iterator<Item = usize> {
    let sharer_of = |slides| model.sharers().find(|&sharer| model.slides[sharer] == slides);
    [false, true].map(sharer_of).into_iter().filter_map(|sharer| model.lender(sharer?))
}

/// The width of the stream that reaches a layer, which is also where that layer puts what it lends.
pub fn width_before(model: &Gemma4, layer: usize) -> usize {
    let lent =
        lenders(model).filter(|&lender| lender < layer).map(|lender| 2 * model.kind(lender).key_width());
    model.width + model.slides.len() * model.layer_input + lent.sum::<usize>()
}

pub fn layer_input(model: &Gemma4, layer: usize) -> Range<usize> {
    let first = model.width + layer * model.layer_input;
    first..first + model.layer_input
}

pub fn read<B: Backend>(backend: &B, stream: &B::Buf, columns: Range<usize>) -> Result<B::Buf> {
    backend.select_columns(stream, columns, backend.shape(stream).1)
}

/// The stream with a new residual, and with `lent` at its end.
pub fn updated<B: Backend>(
    backend: &B,
    stream: &B::Buf,
    residual: B::Buf,
    lent: &[&B::Buf],
) -> Result<B::Buf> {
    let carried = backend.shape(&residual).1..backend.shape(stream).1;
    if carried.is_empty() && lent.is_empty() {
        return Ok(residual);
    }
    let carried = (!carried.is_empty()).then(|| read(backend, stream, carried)).transpose()?;
    let parts: Few<_> = [&residual].into_iter().chain(&carried).chain(lent.iter().copied()).collect();
    backend.join_columns(&parts)
}
