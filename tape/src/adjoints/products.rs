//! Products with weights, which go backward on the device. A matrix is decoded a few rows at a time.

use denforge_formats::{Result, Tensor, row_runs};
use denforge_kernels::{Activations, Backend, Batch, CrossSum, Gate, Pick, Routes};
use rayon::prelude::*;

use crate::recording::Backward;

/// Runs of rows are multiples of this, which suits the kernels.
const ROW_UNIT: usize = 64;

/// How the loss changes as parts of a matrix grow.
pub struct WeightGradient {
    /// A view of some rows of the matrix, as the tape was given it.
    pub rows: Tensor,
    /// For each span of each row, the gradient of the logarithm of a factor for its weights.
    pub spans: Vec<f32>,
}

/// A matrix on the device, and as it is stored.
pub struct Weights<B: Backend> {
    pub matrix: B::Matrix,
    pub stored: Tensor,
}

impl<B: Backend> Weights<B> {
    pub fn load(backend: &B, stored: Tensor) -> Result<Self> {
        Ok(Self { matrix: backend.matrix(stored.clone())?, stored })
    }
}

fn sums_of_spans<B: Backend>(backend: &B, values: B::Buf, span: usize) -> Result<Vec<f32>> {
    let ones = backend.matrix(Tensor::from_f32(vec![1, span], &vec![1.0; span])?)?;
    let [sums] =
        backend.with_activations(Activations::F32).matmul(&backend.reshape(values, span), [&ones])?;
    Ok(backend.download(&sums)?.into_owned())
}

/// Those of one product.
struct ProductGradients<B: Backend> {
    input: B::Buf,
    weights: Vec<WeightGradient>,
}

impl<B: Backend> Backward<'_, B> {
    fn gradients(&self, x: &B::Buf, weights: &Weights<B>, d_out: &B::Buf) -> Result<ProductGradients<B>> {
        let backend = self.backend;
        let (tokens, columns) = backend.shape(x);
        let rows = weights.stored.rows();
        let mut d_x = backend.zeros(tokens, columns)?;
        let mut of_weights = Vec::new();
        for run in row_runs(rows, columns, ROW_UNIT) {
            let mut wanted = Batch::default();
            wanted.push(&Vec::from_iter(run.start as u32..run.end as u32), 0);
            let decoded = backend.embed(&weights.matrix, &wanted, 1)?;
            let d_out = backend.select_columns(d_out, run.clone(), rows)?;
            backend.add_sums(
                &backend.transpose(&d_out)?,
                None,
                Some(CrossSum { errors: &decoded, sum: &mut d_x }),
            )?;
            let Some(span) = (self.span_of)(&weights.stored) else { continue };
            let mut d_weights = backend.zeros(run.len(), columns)?;
            backend.add_sums(&d_out, None, Some(CrossSum { errors: x, sum: &mut d_weights }))?;
            backend.gate(&mut d_weights, &decoded, Gate::Linear)?;
            let spans = sums_of_spans(backend, d_weights, span)?;
            of_weights.push(WeightGradient { rows: weights.stored.slice(run), spans });
        }
        Ok(ProductGradients { input: d_x, weights: of_weights })
    }

    /// For `x · Wᵀ`. It gives the gradient of `x`, and notes that of the weights.
    pub fn product(&mut self, x: &B::Buf, weights: &Weights<B>, d_out: &B::Buf) -> Result<B::Buf> {
        let found = self.gradients(x, weights, d_out)?;
        self.weights.extend(found.weights);
        Ok(found.input)
    }

    /// The same where each slot has one of these matrices. `x` has a row for each slot, or for each run of slots.
    pub fn routed_product(
        &mut self,
        x: &B::Buf,
        matrices: &[Tensor],
        matrix_of_slot: &[usize],
        d_out: &B::Buf,
    ) -> Result<B::Buf> {
        let backend = self.backend;
        let rows = backend.shape(x).0;
        let slots_per_row = matrix_of_slot.len() / rows;
        let mut visitors = vec![Vec::new(); matrices.len()];
        matrix_of_slot.iter().enumerate().for_each(|(slot, &matrix)| visitors[matrix].push(slot));
        let visited = Vec::from_iter(matrices.iter().zip(&visitors).filter(|(_, slots)| !slots.is_empty()));
        let of_matrix = |&(matrix, slots): &(&Tensor, &Vec<usize>)| {
            let own =
                backend.select_rows(x, &Vec::from_iter(slots.iter().map(|slot| slot / slots_per_row)))?;
            self.gradients(
                &own,
                &Weights::load(backend, matrix.clone())?,
                &backend.select_rows(d_out, slots)?,
            )
        };
        // A card has one queue, which one thread feeds.
        let found: Result<Vec<_>> = match B::QUEUES_WORK {
            true => visited.iter().map(of_matrix).collect(),
            false => visited.par_iter().map(of_matrix).collect(),
        };
        let mut parts = Vec::new();
        let mut picks = vec![Pick { part: 0, row: 0, weight: 1.0 }; matrix_of_slot.len()];
        for (part, (found, (_, slots))) in found?.into_iter().zip(visited).enumerate() {
            slots.iter().enumerate().for_each(|(row, &slot)| picks[slot] = Pick { part, row, weight: 1.0 });
            parts.push(found.input);
            self.weights.extend(found.weights);
        }
        let of_slots = backend.pick_rows(&Vec::from_iter(&parts), &picks)?;
        let weights = backend.upload(&vec![1.0; picks.len()], slots_per_row)?;
        backend.join_slots(&of_slots, &Routes { experts: backend.zeros(rows, slots_per_row)?, weights })
    }
}
