//! Rows that are made of heads.

use denforge_formats::Result;
use denforge_kernels::Backend;

/// Each head's values from `front`, followed by its values from `back`.
pub(super) fn join_heads<B: Backend>(
    backend: &B,
    front: B::Buf,
    back: B::Buf,
    heads: usize,
) -> Result<B::Buf> {
    let [front, back] = [front, back].map(|part| {
        let head_dim = backend.shape(&part).1 / heads;
        backend.reshape(part, head_dim)
    });
    let joined = backend.join_columns(&[&front, &back])?;
    let head_dim = backend.shape(&joined).1;
    Ok(backend.reshape(joined, heads * head_dim))
}
