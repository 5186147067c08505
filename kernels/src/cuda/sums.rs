//! Calibration's sums over tokens.

use denforge_formats::Result;

use super::{Buffer, Cuda};
use crate::CrossSum;

impl Cuda {
    pub(super) fn sum_over_rows(
        &self,
        x: &Buffer,
        gram: &Buffer,
        cross: Option<CrossSum<Buffer>>,
    ) -> Result<()> {
        let turned = self.transposed(x, x.rows)?;
        self.accumulate(gram, &turned, x, true)?;
        cross.map_or(Ok(()), |CrossSum { errors, sum }| self.accumulate(sum, &turned, errors, false))
    }
}
