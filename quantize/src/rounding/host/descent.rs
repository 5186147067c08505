//! Coordinate descent: each group is rounded again with the others fixed, and kept where that lowers the loss.
//!
//! Few weights change. So the slopes of the loss come from one dense product, and from then on only the
//! changes are multiplied with the Gram matrix, a row at a time.

use std::ops::Range;

use denforge_kernels::Isa;
use denforge_kernels::rounding::{MAX_GROUP, SPAN, runs};

use super::factor::{Entries, Gram};
use super::first_pass::Trace;
use super::panel::Panel;
use super::products::{Products, Pull};
use super::search::{Costs, Search, Shortlist, where_below};
use crate::rounding::numbers::{Lanes, WIDTH, add_scaled, lanes};
use crate::rounding::square::Square;

/// The changes of so many visits are taken together. Their rows of a strip stay in the level 2 cache.
const VISITS_AT_ONCE: usize = 16;

/// What was added to one weight's error.
#[derive(Clone, Copy)]
struct Change {
    column: u32,
    by: f32,
}

/// A place in each row's log.
type Mark = [usize; WIDTH];

/// One panel. Descent *visits* one strip of [`WIDTH`] columns after another.
struct Descending<'a> {
    panel: &'a mut Panel,
    shortlists: Vec<Shortlist>,
    /// For each strip and each row, the errors times the Gram matrix, as of the strip's last visit.
    slopes: Vec<Lanes>,
    /// For each row, all of its changes.
    logs: [Vec<Change>; WIDTH],
    /// The logs' ends when each visit began.
    marks: Vec<Mark>,
}

pub struct Descent<'a> {
    gram: &'a Gram,
    columns: usize,
    panels: Vec<Descending<'a>>,
}

fn transpose(tile: &mut [Lanes; WIDTH]) {
    let columns = *tile;
    for (row, values) in tile.iter_mut().enumerate() {
        *values = lanes(|column| columns[column][row]);
    }
}

#[inline(always)]
fn add_changes(isa: Isa, slopes: &mut Lanes, changes: &[Change], strip: &[Entries]) {
    if !changes.is_empty() {
        let terms = changes.iter().map(|change| (&strip[change.column as usize].0, change.by));
        *slopes = add_scaled(isa, *slopes, terms);
    }
}

impl<'a> Descent<'a> {
    pub fn new(lower: &Square, gram: &'a Gram, panels: &'a mut [Panel], traces: Vec<Trace>) -> Self {
        let columns = lower.size;
        let mut products = Products::default();
        // The errors are of no more use, so the slopes take their place.
        panels.iter_mut().for_each(|panel| panel.values.fill([0.0; WIDTH]));
        for span in runs(0..columns, SPAN) {
            let pulls = panels.iter_mut().zip(&traces).map(|(panel, trace)| Pull {
                rows: panel.rows.len(),
                known: &trace.felt[..span.end],
                sums: &mut panel.values[span.clone()],
            });
            products.add(
                &mut Vec::from_iter(pulls),
                lower.view().get(span.clone(), ..span.end).transpose(),
                1.0,
            );
        }
        let begin = |(panel, Trace { mut shortlists, .. }): (&'a mut Panel, Trace)| {
            let mut slopes = std::mem::take(&mut panel.values);
            slopes.resize(columns.next_multiple_of(WIDTH), [0.0; WIDTH]);
            slopes.as_chunks_mut().0.iter_mut().for_each(transpose);
            shortlists.reverse();
            Descending { panel, shortlists, slopes, logs: [const { Vec::new() }; WIDTH], marks: Vec::new() }
        };
        Self { gram, columns, panels: panels.iter_mut().zip(traces).map(begin).collect() }
    }

    pub fn run(mut self, search: &mut Search, passes: usize) {
        let strips = self.gram.strips.len();
        let columns = self.columns;
        for (visit, span) in (0..passes).flat_map(|_| runs(0..columns, WIDTH)).enumerate() {
            let strip = &self.gram.strips[span.start / WIDTH];
            self.panels.iter_mut().for_each(|panel| panel.marks.push(panel.log_ends()));
            for missed in runs((visit + 1).saturating_sub(strips)..visit, VISITS_AT_ONCE) {
                for panel in &mut self.panels {
                    panel.catch_up(search.isa, span.start, strip, missed.clone());
                }
            }
            for panel in &mut self.panels {
                for group in runs(span.clone(), search.grid.group) {
                    panel.round_group(search, self.gram, group);
                }
            }
        }
    }
}

impl Descending<'_> {
    fn log_ends(&self) -> Mark {
        std::array::from_fn(|row| self.logs[row].len())
    }

    /// Adds the changes of some visits to the slopes of the strip that starts at `first`.
    fn catch_up(&mut self, isa: Isa, first: usize, strip: &[Entries], visits: Range<usize>) {
        let (from, to) = (&self.marks[visits.start], &self.marks[visits.end]);
        let slopes = &mut self.slopes[first..][..WIDTH];
        isa.vectorize(
            #[inline(always)]
            || {
                for row in 0..WIDTH {
                    add_changes(isa, &mut slopes[row], &self.logs[row][from[row]..to[row]], strip);
                }
            },
        );
    }

    fn round_group(&mut self, search: &mut Search, gram: &Gram, group: Range<usize>) {
        let (isa, grid) = (search.isa, search.grid);
        let number = group.start / grid.group;
        let feedback = &gram.feedback[number];
        let slopes = &self.slopes.as_chunks::<WIDTH>().0[group.start / WIDTH];
        for (targets, column) in search.targets().iter_mut().zip(group.clone()) {
            *targets = lanes(|row| slopes[row][column % WIDTH]);
        }
        isa.vectorize(
            #[inline(always)]
            || {
                let values = &mut [[0.0; WIDTH]; MAX_GROUP][..group.len()];
                self.panel.found.decode(grid, group.start, values);
                let targets = search.targets();
                let falls = feedback.moves_from_slopes(isa, targets);
                for (targets, values) in targets.iter_mut().zip(&*values) {
                    *targets = lanes(|lane| values[lane] + targets[lane]);
                }
                let costs = Costs { each: &feedback.cost[..group.len()], carry: Some(&feedback.carry) };
                let best = search.best_among(&self.shortlists[number], self.panel.units_of(number), costs);
                let share = grid.share_to_beat();
                let masks = where_below(&best.losses, &lanes(|lane| share * falls[lane]));
                self.panel.found.keep_where(grid, group.clone(), best, &masks);

                // A bit for each weight of a row that has changed.
                let mut changed = [0; WIDTH];
                for (index, values) in values.iter_mut().enumerate() {
                    let rounded = best.values(index);
                    *values = lanes(|lane| values[lane] - rounded[lane]);
                    for lane in 0..WIDTH {
                        changed[lane] |= if values[lane] != 0.0 { masks[lane] & 1 << index } else { 0 };
                    }
                }
                self.log(isa, &gram.strips[group.start / WIDTH], group.start, changed, values);
            },
        );
    }

    /// Logs one group's changes, and adds them to the slopes of its own strip.
    #[inline(always)]
    fn log(&mut self, isa: Isa, strip: &[Entries], first: usize, changed: [u32; WIDTH], changes: &[Lanes]) {
        let slopes = &mut self.slopes.as_chunks_mut::<WIDTH>().0[first / WIDTH];
        for (row, mut bits) in changed.into_iter().enumerate().filter(|&(_, bits)| bits != 0) {
            let start = self.logs[row].len();
            while bits != 0 {
                let index = bits.trailing_zeros();
                self.logs[row]
                    .push(Change { column: first as u32 + index, by: changes[index as usize][row] });
                bits &= bits - 1;
            }
            add_changes(isa, &mut slopes[row], &self.logs[row][start..], strip);
        }
    }
}
