//! A few rows of a matrix while they are rounded, group by group in any order, and then packed.

use std::marker::PhantomData;
use std::ops::Range;

use denforge_formats::Tensor;
use denforge_kernels::Isa;

use super::grid::{Grid, Scale, Span};
use super::search::{Feedback, Groups, Lanes, MAX_GROUP, Rounded, WIDTH, best_scales};

pub struct Panel<G> {
    isa: Isa,
    pub columns: usize,
    /// Row after row: weights, which turn into levels as their groups are rounded.
    pub values: Vec<f32>,
    scales: Vec<Scale>,
    /// For each block.
    units: Vec<[Lanes; 2]>,
    rounded: Box<Rounded>,
    grid: PhantomData<G>,
}

impl<G: Grid> Panel<G> {
    /// At most [`WIDTH`] rows, times `gain`.
    pub fn new(tensor: &Tensor, rows: Range<usize>, gain: f32) -> Self {
        let (columns, mut values) = (tensor.columns(), vec![0.0; rows.len() * tensor.columns()]);
        tensor.decode_rows(rows.start, &mut values);
        values.iter_mut().for_each(|value| *value *= gain);
        let (mut units, mut spans) = (vec![[[0.0; WIDTH]; 2]; columns / G::BLOCK], Vec::new());
        // Only the types with blocks of 256 have units.
        for (index, block) in values.chunks_exact(G::BLOCK).enumerate().filter(|_| G::BLOCK == 256) {
            let span = |group: &[f32]| {
                let widen =
                    |span: Span, &value: &f32| Span { low: span.low.min(value), high: span.high.max(value) };
                group.iter().fold(Span { low: 0.0, high: 0.0 }, widen)
            };
            spans.clear();
            spans.extend(block.chunks_exact(G::GROUP).map(span));
            let (lane, block) = (index / units.len(), index % units.len());
            [units[block][0][lane], units[block][1][lane]] = G::units(&spans);
        }
        let rounded = Box::new(Rounded { scales: [[0.0; WIDTH]; 2], levels: [[0.0; WIDTH]; MAX_GROUP] });
        let scales = vec![[0.0; 2]; values.len() / G::GROUP];
        Self { isa: Isa::best(), columns, values, scales, units, rounded, grid: PhantomData }
    }

    /// Rounds one group of every row. `order` holds the column of each of the targets.
    pub fn round(&mut self, order: &[usize], targets: &Groups, feedback: &Feedback) -> &Rounded {
        let (group, rounded) = (order[0] / G::GROUP, &mut *self.rounded);
        best_scales::<G>(self.isa, targets, &self.units[order[0] / G::BLOCK], feedback, rounded);
        let rows = self
            .values
            .chunks_exact_mut(self.columns)
            .zip(self.scales.chunks_exact_mut(self.columns / G::GROUP));
        for ((levels, scales), lane) in rows.zip(0..WIDTH) {
            scales[group] = [rounded.scales[0][lane], rounded.scales[1][lane]];
            order[..G::GROUP]
                .iter()
                .zip(&rounded.levels)
                .for_each(|(&column, found)| levels[column] = found[lane]);
        }
        rounded
    }

    /// Rounds each group on its own, with its costs if there are any.
    pub fn round_in_order(&mut self, costs: &[Feedback]) {
        let mut targets = [[0.0; WIDTH]; MAX_GROUP];
        for first in (0..self.columns).step_by(G::GROUP) {
            for (row, lane) in self.values.chunks_exact(self.columns).zip(0..WIDTH) {
                targets
                    .iter_mut()
                    .zip(&row[first..][..G::GROUP])
                    .for_each(|(target, &value)| target[lane] = value);
            }
            let order: [usize; MAX_GROUP] = std::array::from_fn(|index| first + index);
            self.round(&order, &targets, costs.get(first / G::GROUP).unwrap_or(Feedback::UNIFORM));
        }
    }

    pub fn pack<'a>(&self, rows: impl Iterator<Item = &'a mut [u8]>) {
        let mut blocks =
            self.values.chunks_exact(G::BLOCK).zip(self.scales.chunks_exact(G::BLOCK / G::GROUP));
        for (lane, row) in rows.enumerate() {
            let places = row.chunks_exact_mut(row.len() / self.units.len()).zip(&self.units);
            for ((out, units), (levels, scales)) in places.zip(&mut blocks) {
                G::pack(levels, scales, [units[0][lane], units[1][lane]], out);
            }
        }
    }
}
