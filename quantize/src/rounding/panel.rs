//! A few rows of a matrix while they are rounded, group by group in any order, and then packed.

use std::marker::PhantomData;

use denforge_formats::Tensor;
use denforge_kernels::Isa;

use super::feedback::Feedback;
use super::grid::{Grid, Scale, Span};
use super::search::{Groups, Lanes, MAX_GROUP, Rounded, WIDTH, best_scales};

/// A rounding that is found again differs from its own loss in the last bits, and is not worth storing.
const CLEARLY_BELOW: f32 = 0.9999;

pub struct Panel<G> {
    pub isa: Isa,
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
    pub fn new(tensor: &Tensor, rows: &[usize], gain: f32) -> Self {
        let columns = tensor.columns();
        let mut values = vec![0.0; rows.len() * tensor.columns()];
        values.chunks_exact_mut(columns).zip(rows).for_each(|(values, &row)| tensor.decode_rows(row, values));
        values.iter_mut().for_each(|value| *value *= gain);
        let mut units = vec![[[0.0; WIDTH]; 2]; columns / G::BLOCK];
        let mut spans = Vec::new();
        // Only the types with blocks of 256 have units.
        for (index, block) in values.chunks_exact(G::BLOCK).enumerate().filter(|_| G::BLOCK == 256) {
            let span = |group: &[f32]| {
                let widen =
                    |span: Span, &value: &f32| Span { low: span.low.min(value), high: span.high.max(value) };
                group.iter().fold(Span { low: 0.0, high: 0.0 }, widen)
            };
            spans.clear();
            spans.extend(block.chunks_exact(G::GROUP).map(span));
            let lane = index / units.len();
            let block = index % units.len();
            [units[block][0][lane], units[block][1][lane]] = G::units(&spans);
        }
        let rounded = Box::new(Rounded {
            scales: [[0.0; WIDTH]; 2],
            levels: [[0.0; WIDTH]; MAX_GROUP],
            losses: [0.0; WIDTH],
        });
        let scales = vec![[0.0; 2]; values.len() / G::GROUP];
        Self { isa: Isa::best(), columns, values, scales, units, rounded, grid: PhantomData }
    }

    /// Rounds one group of every row. `order` holds the column of each of the targets.
    pub fn round(&mut self, order: &[usize], targets: &Groups, feedback: &Feedback) -> &Rounded {
        self.search(order, targets, feedback);
        self.keep(order, &[true; WIDTH]);
        &self.rounded
    }

    /// The same, but only for the rows whose loss falls below their limit. It tells which those are.
    pub fn round_below(
        &mut self,
        order: &[usize],
        targets: &Groups,
        feedback: &Feedback,
        limits: &Lanes,
    ) -> (&Rounded, [bool; WIDTH]) {
        self.search(order, targets, feedback);
        let kept = std::array::from_fn(|lane| self.rounded.losses[lane] < CLEARLY_BELOW * limits[lane]);
        self.keep(order, &kept);
        (&self.rounded, kept)
    }

    fn search(&mut self, order: &[usize], targets: &Groups, feedback: &Feedback) {
        best_scales::<G>(self.isa, targets, &self.units[order[0] / G::BLOCK], feedback, &mut self.rounded);
    }

    fn keep(&mut self, order: &[usize], kept: &[bool; WIDTH]) {
        let group = order[0] / G::GROUP;
        let rounded = &self.rounded;
        let scales = self.scales.chunks_exact_mut(self.columns / G::GROUP);
        let rows = self.values.chunks_exact_mut(self.columns).zip(scales);
        for ((levels, scales), lane) in rows.zip(0..WIDTH).filter(|&(_, lane)| kept[lane]) {
            scales[group] = [rounded.scales[0][lane], rounded.scales[1][lane]];
            for (&column, found) in order[..G::GROUP].iter().zip(&rounded.levels) {
                levels[column] = found[lane];
            }
        }
    }

    /// Rounds each group on its own, with its costs if there are any.
    pub fn round_in_order(&mut self, costs: &[Feedback]) {
        let mut targets = [[0.0; WIDTH]; MAX_GROUP];
        for first in (0..self.columns).step_by(G::GROUP) {
            for (row, lane) in self.values.chunks_exact(self.columns).zip(0..WIDTH) {
                for (target, &value) in targets.iter_mut().zip(&row[first..][..G::GROUP]) {
                    target[lane] = value;
                }
            }
            let order: [usize; MAX_GROUP] = std::array::from_fn(|index| first + index);
            self.round(&order, &targets, costs.get(first / G::GROUP).unwrap_or(Feedback::UNIFORM));
        }
    }

    pub fn pack(&self, lane: usize, row: &mut [u8]) {
        let groups = self.columns / G::GROUP;
        let blocks = self.values[lane * self.columns..].chunks_exact(G::BLOCK);
        let blocks = blocks.zip(self.scales[lane * groups..].chunks_exact(G::BLOCK / G::GROUP));
        let places = row.chunks_exact_mut(row.len() / self.units.len()).zip(&self.units);
        for ((out, units), (levels, scales)) in places.zip(blocks) {
            G::pack(levels, scales, [units[0][lane], units[1][lane]], out);
        }
    }
}
