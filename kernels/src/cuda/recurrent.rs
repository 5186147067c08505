//! Launches for the convolution, Mamba-2's scan and the gated delta rule.

use denforge_formats::Result;

use super::launch::Fields;
use super::sequences::RingRows;
use super::{Buffer, Cuda};
use crate::{Batch, Convolution, DeltaRule, DeltaShape, Scan};

/// `MAX_KEY_DIM` in delta.cu.
const MAX_KEY_DIM: usize = 128;

impl Cuda {
    pub(super) fn convolved(
        &self,
        x: &Buffer,
        convolution: &Convolution<Buffer>,
        batch: &Batch,
        rings: &[&mut Buffer],
    ) -> Result<Buffer> {
        let Convolution { first_column, taps, bias } = convolution;
        let channels = taps.columns;
        let first = x.at(*first_column);
        assert!(first_column + channels <= x.columns && rings.iter().all(|ring| ring.len() == taps.len()));
        let groups = self.sequences(batch, rings.iter().map(|ring| [Some(&**ring), None]))?;
        let out = self.buffer(x.rows, channels)?;
        let kernel = self.kernel("convolve")?;
        for group in &groups {
            let grid = [group.rows, channels.div_ceil(kernel.rows), group.count];
            let sizes = [x.columns, channels, taps.rows];
            self.launch(&kernel, grid, &[&first, taps, bias, &out, &sizes, group])?;
        }
        let rows = RingRows { first, second: 0, width: channels, stride: x.columns };
        self.remember(rows, channels, &groups).map(|()| out)
    }

    pub(super) fn scanned(
        &self,
        [projected, convolved]: [&Buffer; 2],
        scan: &Scan<Buffer>,
        batch: &Batch,
        states: &[&mut Buffer],
    ) -> Result<Buffer> {
        let &Scan { heads, head_dim, groups, state_size, .. } = scan;
        let Scan { step_bias, decay, skip, step_limits, .. } = scan;
        self.check_limit("a state size", state_size, 256)?;
        let kernel = self.kernel(if state_size <= 128 { "scan_128" } else { "scan_256" })?;
        assert_eq!(convolved.columns, heads * head_dim + 2 * groups * state_size);
        assert!(states.iter().all(|state| state.len() == heads * head_dim * state_size));
        let out = self.buffer(projected.rows, heads * head_dim)?;
        // Each entry of the state decays, is written to, and is read.
        self.device.card.counters.other_multiplications.add(3 * out.len() * state_size);
        let sizes = [projected.columns, heads, head_dim, groups, state_size];
        let scan = Fields(&[projected, convolved, step_bias, decay, skip, &out, &sizes, step_limits]);
        for group in self.sequences(batch, states.iter().map(|state| [Some(&**state), None]))? {
            self.launch(&kernel, [heads, head_dim.div_ceil(kernel.rows), group.count], &[&scan, &group])?;
        }
        Ok(out)
    }

    pub(super) fn follow_delta_rule(
        &self,
        [mixed, alpha, beta]: [&Buffer; 3],
        rule: &DeltaRule<Buffer>,
        batch: &Batch,
        states: &[&mut Buffer],
    ) -> Result<Buffer> {
        let shape @ DeltaShape { key_heads, value_heads, key_dim, value_dim } = rule.shape;
        self.check_limit("a delta-net key size", key_dim, MAX_KEY_DIM)?;
        let by_row = rule.step_bias.len() != value_heads;
        let steps = value_heads * if by_row { key_dim } else { 1 };
        assert_eq!([mixed, alpha, beta].map(|x| x.columns), [shape.channels(), steps, value_heads]);
        assert!(states.iter().all(|state| state.len() == shape.values() * key_dim));
        let out = self.buffer(mixed.rows, shape.values())?;
        let kernel = self.kernel(if by_row { "delta_rule_by_row" } else { "delta_rule" })?;
        // Each entry of the state decays, is read for the key, is written to, and is read for the query.
        self.device.card.counters.other_multiplications.add(4 * out.len() * key_dim);
        let sizes = [key_heads, value_heads, key_dim, value_dim, rule.key_run];
        let numbers = [rule.epsilon, rule.lower_bound.unwrap_or(0.0)];
        let rule = Fields(&[mixed, alpha, beta, &rule.step_bias, &rule.decay, &out, &sizes, &numbers]);
        for group in self.sequences(batch, states.iter().map(|state| [Some(&**state), None]))? {
            let grid = [value_heads, value_dim.div_ceil(kernel.rows), group.count];
            self.launch(&kernel, grid, &[&rule, &group])?;
        }
        Ok(out)
    }
}
