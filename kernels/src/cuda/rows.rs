//! Launches for the operations that treat each row on its own.

use denforge_formats::Result;

use super::launch::{Argument, Arguments};
use super::{Buffer, Cuda};
use crate::calibration::{DRAWS, all_drawn, chances};
use crate::{ExpertGroups, Gating, Pick, Rope, Router, Routes};

/// `MAX_PAIRS` in sequences.cuh.
const MAX_PAIRS: usize = 256;

/// `Rope` in sequences.cuh.
pub struct Rotation<'a>(&'a Rope);

impl Argument for Rotation<'_> {
    fn push(&self, arguments: &mut Arguments) {
        let Rope { head_dim, frequencies, magnitude, growth, .. } = self.0;
        let mut padded = [0.0; MAX_PAIRS];
        padded[..frequencies.len()].copy_from_slice(frequencies);
        arguments.structure(&[
            head_dim,
            &frequencies.len(),
            &growth.period,
            &growth.weight,
            magnitude,
            &padded,
        ]);
    }
}

impl Cuda {
    pub(super) fn rotation<'a>(&self, rope: &'a Rope) -> Result<Rotation<'a>> {
        self.check_limit("a rotated size", 2 * rope.frequencies.len(), 2 * MAX_PAIRS).map(|()| Rotation(rope))
    }

    /// Fills the start of `out` with `count` rows of `x`, from `first` on.
    pub(super) fn copy_rows(&self, x: &Buffer, first: usize, count: usize, out: &Buffer) -> Result<()> {
        assert!(first + count <= x.rows && count <= out.rows && x.columns == out.columns);
        self.copy_values(x.at(first * x.columns), out.address, [count, x.columns])
    }

    /// So many rows and columns, from one address to another.
    pub(super) fn copy_values(&self, from: u64, to: u64, size: [usize; 2]) -> Result<()> {
        self.by_rows("copy_rows", size, &[&from, &None, &to, &size[1]])
    }

    pub(super) fn picked(&self, parts: &[&Buffer], picks: &[Pick]) -> Result<Buffer> {
        let out = self.buffer(picks.len(), parts[0].columns)?;
        // `Pick` in rows.cu.
        let words = picks.iter().flat_map(|&Pick { part, row, weight }| {
            assert!(row < parts[part].rows && parts[part].columns == out.columns);
            let address = parts[part].at(row * out.columns);
            [address as u32, (address >> 32) as u32, weight.to_bits(), 0]
        });
        let picks = self.send(&words.collect::<Vec<_>>(), 4)?;
        self.elementwise("pick_rows", &out, &[&picks, &out, &out.columns]).map(|()| out)
    }

    pub(super) fn drawn(&self, logits: &Buffer, top_p: f32, seeds: &[u64]) -> Result<Vec<u32>> {
        assert_eq!(logits.rows, seeds.len());
        let chances = self.send(&seeds.iter().flat_map(|&seed| chances(seed)).collect::<Vec<_>>(), DRAWS)?;
        let tokens = self.buffer(seeds.len(), 1)?;
        self.for_each(
            "draw_token",
            seeds.len(),
            &[logits, &chances, &tokens, &logits.columns, &DRAWS, &top_p],
        )?;
        all_drawn(self.receive::<i32>(&tokens)?.into_iter().map(|token| token.try_into().ok()).collect())
    }

    /// Copies all of `x` into `out`, with its corner at the `first` value there.
    pub(super) fn paste(&self, x: &Buffer, out: &Buffer, first: usize) -> Result<()> {
        self.elementwise("copy_columns", x, &[x, &out.at(first), &x.columns, &x.columns, &out.columns])
    }

    pub(super) fn gather(&self, x: &Buffer, rows: &[usize]) -> Result<Buffer> {
        let out = self.buffer(rows.len(), x.columns)?;
        // Adjacent rows need no upload, which keeps a step fit to be captured.
        if rows.is_sorted_by(|earlier, later| earlier + 1 == *later) {
            self.copy_rows(x, rows.first().copied().unwrap_or(0), rows.len(), &out)?;
        } else {
            assert!(rows.iter().all(|&row| row < x.rows));
            let rows = self.send(&rows.iter().map(|&row| row as u32).collect::<Vec<_>>(), 1)?;
            self.elementwise("copy_rows", &out, &[x, &rows, &out, &x.columns])?;
        }
        Ok(out)
    }

    /// The result's rows are padded with zeros to `columns`.
    pub(super) fn transposed(&self, x: &Buffer, columns: usize) -> Result<Buffer> {
        let out = self.buffer(x.columns, columns)?;
        let kernel = self.kernel("transpose")?;
        let grid = [columns.div_ceil(kernel.rows), x.columns.div_ceil(kernel.rows), 1];
        self.launch(&kernel, grid, &[x, &out, &x.rows, &x.columns, &columns]).map(|()| out)
    }

    pub(super) fn choose_experts(
        &self,
        logits: &Buffer,
        router: &Router<Buffer>,
        fixed: Option<Buffer>,
    ) -> Result<Routes<Buffer>> {
        let &Buffer { rows, columns, .. } = logits;
        let Router { top_k, normalised, scale, .. } = router;
        let gating: usize = match router.gating {
            Gating::Softmax => 0,
            Gating::Sigmoid => 1,
            Gating::SqrtSoftplus => 2,
        };
        let is_fixed = fixed.is_some();
        let bias = router.bias.as_ref();
        let experts = fixed.map_or_else(|| self.buffer(rows, *top_k), Ok)?;
        assert!(experts.rows == rows && experts.columns == *top_k);
        assert!(bias.is_none_or(|bias| bias.len() == columns));
        let weights = self.buffer(rows, *top_k)?;
        let ranks = self.buffer(rows, columns)?;
        let groups = router.groups.unwrap_or(ExpertGroups { count: 0, used: 0 });
        self.check_limit("a number of expert groups", groups.count, 32)?;
        let sizes = [columns, *top_k, gating, groups.count, groups.used];
        let arguments: &[&dyn Argument] =
            &[logits, &bias, &ranks, &experts, &weights, &sizes, &is_fixed, normalised, scale];
        self.for_each("route", rows, arguments)?;
        Ok(Routes { experts, weights })
    }
}
