//! Launches for the operations that treat each row on its own.

use denforge_formats::Result;

use super::launch::{Argument, Arguments};
use super::{Buffer, Cuda};
use crate::{Batch, Divergence, Gating, Norm, Pairing, Rope, Router, Routes};

/// `MAX_PAIRS` in sequences.cuh.
const MAX_PAIRS: usize = 256;

/// `Rope` in sequences.cuh.
pub struct Rotation<'a>(&'a Rope);

impl Argument for Rotation<'_> {
    fn push(&self, arguments: &mut Arguments) {
        let (Rope { head_dim, frequencies, magnitude, .. }, mut padded) = (self.0, [0.0; MAX_PAIRS]);
        padded[..frequencies.len()].copy_from_slice(frequencies);
        arguments.structure(&[head_dim, &frequencies.len(), magnitude, &padded]);
    }
}

impl Cuda {
    pub(super) fn rotation<'a>(&self, rope: &'a Rope) -> Result<Rotation<'a>> {
        self.check_limit("a rotated size", 2 * rope.frequencies.len(), 2 * MAX_PAIRS).map(|()| Rotation(rope))
    }

    /// Fills the start of `out` with `count` rows of `x`, from `first` on.
    pub(super) fn copy_rows(&self, x: &Buffer, first: usize, count: usize, out: &Buffer) -> Result<()> {
        assert!(first + count <= x.rows && count <= out.rows && x.columns == out.columns);
        self.elementwise("copy_rows", (count, x.columns), &[&x.at(first * x.columns), &None, out, &x.columns])
    }

    /// Copies a rectangle. Each side is the address of its corner, and the distance between its rows.
    pub(super) fn copy_columns(
        &self,
        size: (usize, usize),
        from: (u64, usize),
        to: (u64, usize),
    ) -> Result<()> {
        self.elementwise("copy_columns", size, &[&from.0, &to.0, &size.1, &from.1, &to.1])
    }

    pub(super) fn gather(&self, x: &Buffer, rows: &[usize]) -> Result<Buffer> {
        let out = self.buffer(rows.len(), x.columns)?;
        // Adjacent rows need no upload, which keeps a step fit to be captured.
        if rows.is_sorted_by(|earlier, later| earlier + 1 == *later) {
            self.copy_rows(x, rows.first().copied().unwrap_or(0), rows.len(), &out)?;
        } else {
            assert!(rows.iter().all(|&row| row < x.rows));
            let rows = self.send(&rows.iter().map(|&row| row as u32).collect::<Vec<_>>(), 1)?;
            self.elementwise("copy_rows", (out.rows, out.columns), &[x, &rows, &out, &x.columns])?;
        }
        Ok(out)
    }

    /// The result's rows are padded with zeros to `columns`.
    pub(super) fn transposed(&self, x: &Buffer, columns: usize) -> Result<Buffer> {
        let (out, kernel) = (self.buffer(x.columns, columns)?, self.kernel("transpose")?);
        let grid = [columns.div_ceil(kernel.rows), x.columns.div_ceil(kernel.rows), 1];
        self.launch(&kernel, grid, &[x, &out, &x.rows, &x.columns, &columns]).map(|()| out)
    }

    pub(super) fn normalised(&self, x: &Buffer, weight: Option<&Buffer>, norm: Norm) -> Result<Buffer> {
        assert!(
            x.columns.is_multiple_of(norm.width) && weight.is_none_or(|weight| weight.len() == x.columns)
        );
        let (out, runs) = (self.buffer(x.rows, x.columns)?, x.columns / norm.width);
        let Norm { width, epsilon, centred } = &norm;
        self.for_each("normalise", x.rows * runs, &[x, &weight, &out, width, &runs, epsilon, centred])
            .map(|()| out)
    }

    pub(super) fn rotate(&self, x: &Buffer, rope: &Rope, batch: &Batch) -> Result<()> {
        assert!(x.rows == batch.positions.len() && x.columns.is_multiple_of(rope.head_dim));
        let kernel = self.kernel(if rope.pairing == Pairing::Halves { "rotate_halves" } else { "rotate" })?;
        let heads = x.columns / rope.head_dim;
        let grid = [x.rows, (heads * rope.frequencies.len()).div_ceil(kernel.threads), 1];
        self.launch(&kernel, grid, &[x, &self.send_batch(batch)?.positions, &heads, &self.rotation(rope)?])
    }

    pub(super) fn choose_experts(
        &self,
        logits: &Buffer,
        router: &Router<Buffer>,
        fixed: Option<Buffer>,
    ) -> Result<Routes<Buffer>> {
        let (&Buffer { rows, columns, .. }, Router { top_k, normalised, scale, .. }) = (logits, router);
        let gating: usize = match router.gating {
            Gating::Softmax => 0,
            Gating::Sigmoid => 1,
            Gating::SqrtSoftplus => 2,
        };
        let (is_fixed, bias) = (fixed.is_some(), router.bias.as_ref());
        let experts = fixed.map_or_else(|| self.buffer(rows, *top_k), Ok)?;
        assert!(
            (experts.rows, experts.columns) == (rows, *top_k)
                && bias.is_none_or(|bias| bias.len() == columns)
        );
        let (weights, ranks) = (self.buffer(rows, *top_k)?, self.buffer(rows, columns)?);
        self.for_each(
            "route",
            rows,
            &[
                logits, &bias, &ranks, &experts, &weights, &columns, top_k, &gating, &is_fixed, normalised,
                scale,
            ],
        )?;
        Ok(Routes { experts, weights })
    }

    pub(super) fn compare(
        &self,
        reference: &Buffer,
        candidate: &Buffer,
        next: &[u32],
    ) -> Result<Vec<Divergence>> {
        assert!(reference.len() == candidate.len() && next.len() == reference.rows);
        assert!(next.iter().all(|&token| (token as usize) < reference.columns));
        let (next, out) =
            (self.send(next, 1)?, self.buffer(next.len(), size_of::<[f64; 4]>() / size_of::<f32>())?);
        self.for_each("divergence", out.rows, &[reference, candidate, &next, &out, &reference.columns])?;
        let divergence = |[kld, same, reference_loss, candidate_loss]: [f64; 4]| Divergence {
            kld,
            same_top_token: same == 1.0,
            reference_loss,
            candidate_loss,
        };
        Ok(self.receive(&out)?.into_iter().map(divergence).collect())
    }
}
