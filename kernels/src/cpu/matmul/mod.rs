//! `x · Wᵀ` with `W` as stored: picks a kernel for each weight and shares the work among threads.

pub mod dense;
mod float;
mod int8_batch;
mod int8_single;
mod rounding;
mod stored;

use std::ops::Range;

use denforge_formats::{Encoding, Layout, Tensor, fp4};
use rayon::prelude::*;

use super::buffer::Window;
use super::tile::spans;
use super::{Buffer, Isa};
use crate::Activations;

/// Up to this many tokens, weights are streamed once for each; above it, unpacking them pays.
const FEW_TOKENS: usize = 4;
/// The unit in which rows are shared out; a multiple of every panel width.
const ROW_UNIT: usize = 64;
/// Twice the E2M1 values, which makes them integers.
const DOUBLED_ELEMENTS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// One thread's share: some rows of a weight times some tokens.
struct Share<'a> {
    weight: &'a Tensor,
    rows: Range<usize>,
    tokens: Range<usize>,
    /// `tokens × rows`.
    out: Window<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Float,
    /// Int8 activations where no integer kernel is faster: rounded, then multiplied in F32.
    RoundedFloat,
    Fp4Single(Layout),
    Q8Single,
    Fp4Batch(Layout),
}

impl Route {
    fn choose(isa: Isa, activations: Activations, tokens: usize, weight: &Tensor) -> Self {
        let integer = isa.has_int_kernels() && weight.columns().is_multiple_of(fp4::BLOCK);
        match weight.encoding() {
            encoding if encoding.is_float() || activations == Activations::F32 => Self::Float,
            Encoding::Nvfp4(layout) if integer && tokens <= FEW_TOKENS => Self::Fp4Single(layout),
            Encoding::Nvfp4(layout) if integer => Self::Fp4Batch(layout),
            Encoding::Q8_0 if integer && tokens <= FEW_TOKENS => Self::Q8Single,
            _ => Self::RoundedFloat,
        }
    }
}

/// How many rows and tokens one task takes.
fn task_size(tokens: usize, columns: usize, rows: &[usize]) -> (usize, usize) {
    let threads = rayon::current_num_threads();
    if tokens <= FEW_TOKENS {
        // Long runs stream best, but each thread needs a few to even out the finish.
        let even = rows.iter().sum::<usize>().div_ceil(4 * threads);
        return (even.min((1 << 20) / columns).max(1).next_multiple_of(8), tokens);
    }
    let rows_per_task = 3 * ROW_UNIT;
    let row_tasks: usize = rows.iter().map(|rows| rows.div_ceil(rows_per_task)).sum();
    // Each cut of the tokens unpacks the weights again, so cut only to keep the threads even.
    let cuts = if row_tasks >= 6 * threads { 1 } else { threads.max(2 * threads / row_tasks) };
    (rows_per_task, tokens.div_ceil(cuts).next_multiple_of(int8_batch::TOKEN_TILE).min(2048))
}

pub fn multiply<const N: usize>(
    isa: Isa,
    activations: Activations,
    x: &Buffer,
    weights: [&Tensor; N],
) -> [Buffer; N] {
    assert!(weights.iter().all(|weight| weight.columns() == x.columns()));
    let routes = weights.map(|weight| Route::choose(isa, activations, x.rows(), weight));
    let needs = |wanted: fn(&Route) -> bool| routes.iter().any(wanted);
    let rounded = needs(|route| *route == Route::RoundedFloat).then(|| rounding::round_trip(isa, x));
    let fp4_single =
        needs(|route| matches!(route, Route::Fp4Single(_))).then(|| int8_single::Fp4Input::new(isa, x));
    let q8_single = needs(|route| *route == Route::Q8Single).then(|| int8_single::Q8Input::new(isa, x));
    let fp4_batch =
        needs(|route| matches!(route, Route::Fp4Batch(_))).then(|| int8_batch::Input::new(isa, x));

    let (rows_per_task, tokens_per_task) = task_size(x.rows(), x.columns(), &weights.map(Tensor::rows));
    let mut tasks = Vec::new();
    for tokens in spans(0..x.rows(), tokens_per_task) {
        for (index, weight) in weights.iter().enumerate() {
            tasks.extend(spans(0..weight.rows(), rows_per_task).map(|rows| (index, rows, tokens.clone())));
        }
    }

    let mut results = weights.map(|weight| Buffer::new(x.rows(), weight.rows()));
    let outs = results.each_mut().map(Buffer::share);
    tasks.into_par_iter().with_max_len(1).for_each(|(index, rows, tokens)| {
        // SAFETY: the tasks partition each result into rectangles.
        let out = unsafe { outs[index].window(tokens.clone(), rows.clone()) };
        let share = Share { weight: weights[index], rows, tokens, out };
        const PREPARED: &str = "every route's input is prepared";
        match routes[index] {
            Route::Float => float::multiply(isa, x, share),
            Route::RoundedFloat => float::multiply(isa, rounded.as_ref().expect(PREPARED), share),
            Route::Fp4Single(layout) => fp4_single.as_ref().expect(PREPARED).multiply(isa, layout, share),
            Route::Q8Single => q8_single.as_ref().expect(PREPARED).multiply(isa, share),
            Route::Fp4Batch(layout) => fp4_batch.as_ref().expect(PREPARED).multiply(isa, layout, share),
        }
    });
    results
}
