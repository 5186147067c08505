//! The CPU back end: threaded through rayon, with the instruction set chosen at run time.
//!
//! Work is split so that no sum depends on the split: results are the same for any thread count.

mod attention;
mod buffer;
mod divergence;
pub mod lanes;
mod matmul;
mod rope;
mod rowwise;
mod simd;
mod tile;

use std::borrow::Cow;
use std::sync::Arc;

use denforge_formats::{Encoding, Result, Tensor, ensure};

use crate::{Activations, Backend, Divergence, HeadShape, Rope};
pub use attention::KvCache;
pub use buffer::Buffer;
pub use simd::Isa;

#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    activations: Activations,
    rotations: Arc<rope::Tables>,
}

impl Cpu {
    pub fn new(isa: Isa, activations: Activations) -> Self {
        Self { isa, activations, rotations: Arc::default() }
    }
}

impl Backend for Cpu {
    type Buf = Buffer;
    type Matrix = Tensor;
    type KvCache = KvCache;

    fn name(&self) -> String {
        "cpu".to_owned()
    }

    fn activations(&self) -> Activations {
        self.activations
    }

    fn with_activations(&self, activations: Activations) -> Self {
        Self { activations, ..self.clone() }
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Buffer> {
        Ok(Buffer::zeros(rows, columns))
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Buffer> {
        let mut x = Buffer::new(values.len() / columns, columns);
        x.copy_from_slice(values);
        Ok(x)
    }

    fn download<'a>(&self, x: &'a Buffer) -> Result<Cow<'a, [f32]>> {
        Ok(Cow::Borrowed(x))
    }

    fn copy(&self, x: &Buffer) -> Result<Buffer> {
        self.upload(x, x.columns())
    }

    fn select_rows(&self, x: &Buffer, rows: &[usize]) -> Result<Buffer> {
        let mut out = Buffer::new(rows.len(), x.columns());
        out.for_each_row(self.isa, |index, row| row.copy_from_slice(x.row(rows[index])));
        Ok(out)
    }

    fn matrix(&self, tensor: Tensor) -> Result<Tensor> {
        let encoding = tensor.encoding();
        ensure!(!matches!(encoding, Encoding::Other(_)), "denforge cannot compute with {encoding}");
        ensure!(tensor.shape().len() == 2, "its shape {:?} is not that of a matrix", tensor.shape());
        Ok(tensor)
    }

    fn kv_cache(&self, shape: HeadShape) -> KvCache {
        KvCache::new(shape)
    }

    fn embed(&self, table: &Tensor, tokens: &[u32]) -> Result<Buffer> {
        let mut out = Buffer::new(tokens.len(), table.columns());
        out.for_each_row(self.isa, |index, row| table.decode_rows(tokens[index] as usize, row));
        Ok(out)
    }

    fn matmul<const N: usize>(&self, x: &Buffer, weights: [&Tensor; N]) -> Result<[Buffer; N]> {
        Ok(matmul::multiply(self.isa, self.activations, x, weights))
    }

    fn rms_norm(&self, x: &Buffer, weight: &Buffer, epsilon: f32) -> Result<Buffer> {
        Ok(rowwise::rms_norm(self.isa, x, weight, epsilon))
    }

    fn add(&self, x: &mut Buffer, y: &Buffer) -> Result<()> {
        rowwise::add(self.isa, x, y, 1.0);
        Ok(())
    }

    fn subtract(&self, x: &mut Buffer, y: &Buffer) -> Result<()> {
        rowwise::add(self.isa, x, y, -1.0);
        Ok(())
    }

    fn transpose(&self, x: &Buffer) -> Result<Buffer> {
        Ok(matmul::dense::transpose(x))
    }

    fn add_product(&self, sum: &mut Buffer, left: &Buffer, right: &Buffer, upper_only: bool) -> Result<()> {
        matmul::dense::add_product(self.isa, sum, left, right, upper_only);
        Ok(())
    }

    fn swiglu(&self, gate: &mut Buffer, up: &Buffer) -> Result<()> {
        rowwise::swiglu(self.isa, gate, up);
        Ok(())
    }

    fn rope(&self, x: &mut Buffer, rope: &Rope, positions: &[u32]) -> Result<()> {
        self.rotations.rotate(self.isa, x, rope, positions);
        Ok(())
    }

    fn attention(
        &self,
        qkv: [&Buffer; 3],
        sequences: &mut [(usize, &mut KvCache)],
        scale: f32,
    ) -> Result<Buffer> {
        Ok(attention::attend(self.isa, qkv, sequences, scale))
    }

    fn divergence(&self, reference: &Buffer, candidate: &Buffer, next: &[u32]) -> Result<Vec<Divergence>> {
        Ok(divergence::compare(self.isa, reference, candidate, next))
    }
}
