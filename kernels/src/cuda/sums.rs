//! Calibration's sums over tokens. Each is a product whose "weights" are the columns of some rows.

use denforge_formats::{Result, fp4};

use super::matmul::{Product, Summing};
use super::weights::{Format, View};
use super::{Buffer, Cuda};
use crate::CrossSum;

/// The columns of `x`, which lie in `turned` as rows of this format.
fn view_of(turned: &Buffer, x: &Buffer, format: Format, scales: Option<&Buffer>) -> View {
    View {
        data: turned.address,
        scales: scales.map_or(0, |scales| scales.address),
        codebook: 0,
        format,
        matrices: 1,
        rows: x.columns,
        columns: x.rows,
        pitch: turned.columns * size_of::<f32>(),
    }
}

impl Cuda {
    pub(super) fn sum_over_rows(
        &self,
        x: &Buffer,
        gram: Option<&Buffer>,
        cross: Option<CrossSum<Buffer>>,
    ) -> Result<()> {
        let cross = cross.map(|CrossSum { errors, sum }| (errors, &*sum));
        for (right, sum) in gram.map(|gram| (x, gram)).into_iter().chain(cross) {
            assert!(right.rows == x.rows && (sum.rows, sum.columns) == (x.columns, right.columns));
        }
        match x.rows {
            0 => Ok(()),
            _ if self.rules.activations.allows_half() => self.sum_in_halves(x, gram, cross),
            _ => self.sum_in_f32(x, gram, cross),
        }
    }

    fn sum_in_f32(&self, x: &Buffer, gram: Option<&Buffer>, cross: Option<(&Buffer, &Buffer)>) -> Result<()> {
        let left = self.transposed(x, x.rows)?;
        let add = |right: &Buffer, sum: &Buffer, summing: Summing| {
            let turned = self.transposed(right, right.rows.next_multiple_of(fp4::GROUP))?;
            self.in_f32(Product::new(view_of(&turned, right, Format::F32, None), &left, sum, None), summing)
        };
        gram.map_or(Ok(()), |gram| add(x, gram, Summing::AddUpper))?;
        cross.map_or(Ok(()), |(errors, sum)| add(errors, sum, Summing::Add))
    }

    fn sum_in_halves(
        &self,
        x: &Buffer,
        gram: Option<&Buffer>,
        cross: Option<(&Buffer, &Buffer)>,
    ) -> Result<()> {
        let kernel = self.kernel("add_sums")?;
        let turner = self.kernel("turn_to_halves")?;
        let blocks = x.rows.div_ceil(fp4::BLOCK);
        let words = blocks * fp4::BLOCK / 2;
        let tiles = x.columns.div_ceil(kernel.tokens);
        let packed = self.buffer(tiles * kernel.tokens, words)?;
        let ones = self.buffer(tiles * kernel.tokens, 1)?;
        // With `left`, the rows are also laid out as the left side of both products.
        let turn = |rows: &Buffer, left: Option<&Buffer>| -> Result<Buffer> {
            let turned = self.buffer(rows.columns, words)?;
            let grid = [rows.columns.div_ceil(turner.rows), blocks, 1];
            self.launch(
                &turner,
                grid,
                &[rows, &rows.rows, &rows.columns, &turned, &left, &kernel.tokens, &ones],
            )?;
            Ok(turned)
        };
        let add = |right: &Buffer, turned: Buffer, sum: &Buffer, summing: Summing| {
            let product = Product::new(view_of(&turned, right, Format::Bf16, Some(&ones)), x, sum, None);
            self.device.card.counters.tensor_core_multiplications.add(product.multiplications(summing));
            let grid = [tiles, right.columns.div_ceil(kernel.rows), 1];
            self.launch(&kernel, grid, &[&product, &packed, &ones, &(summing as usize)])
        };
        let turned = turn(x, Some(&packed))?;
        gram.map_or(Ok(()), |gram| add(x, turned, gram, Summing::AddUpper))?;
        cross.map_or(Ok(()), |(errors, sum)| add(errors, turn(errors, None)?, sum, Summing::Add))
    }
}
