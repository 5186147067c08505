//! `x · Wᵀ` with `W` as stored: picks a kernel for each weight and shares the work among threads.
//!
//! Weights are never repacked in memory. Up to eight tokens stream the stored rows. More tokens run past a
//! few rows that are unpacked to bytes, or past a cache-sized block that is decoded to F32. The portable
//! kernels take the F32 routes throughout, and so does `Int16` on Arm, where NEON's 16-bit products are
//! no faster.

pub mod dense;
pub mod experts;
mod float;
pub mod fp4_rounding;
mod int16;
mod int8_batch;
mod int8_single;
#[cfg(target_arch = "x86_64")]
mod int8_single_avx2;
mod int8_steps;
#[cfg(target_arch = "aarch64")]
mod neon;
mod packed;
mod rough;
pub mod rounding;
mod stored;
mod tiles;

use std::ops::Range;

use denforge_formats::{Encoding, Layout, Tensor, fp4};
use rayon::prelude::*;

use crate::cpu::primitives::buffer::{Buffer, Window};

use crate::cpu::simd::Isa;
use crate::{Activations, InputRules};
use float::Left;

/// Up to this many tokens, weights are streamed as stored, and each token gets the bits that it would alone.
const FEW_TOKENS: usize = 1 + crate::MAX_GUESSES;
/// The unit in which rows are shared out; a multiple of every panel width.
const ROW_UNIT: usize = 64;
const ROWS_PER_BATCH_TASK: usize = 3 * ROW_UNIT;
/// Twice the E2M1 values, which makes them integers.
const DOUBLED_ELEMENTS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// One thread's share: some rows of a weight times some tokens.
struct Share<'a> {
    weight: &'a Tensor,
    rows: Range<usize>,
    tokens: Range<usize>,
    /// Whether to stream the weight once for each token.
    few: bool,
    /// `tokens × rows`.
    out: Window<'a>,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Float,
    Int16,
    Rough,
    /// Int8 activations where no integer kernel is faster: rounded, then multiplied in F32.
    RoundedFloat,
    /// Likewise, in long blocks.
    LongBlocks,
    Fp4Single(Layout),
    MxSingle,
    Q8Single,
    IntBatch,
    PackedSingle,
    PackedBatch,
    #[cfg(target_arch = "aarch64")]
    NeonSingle,
    #[cfg(target_arch = "aarch64")]
    NeonBatch,
}

impl Route {
    fn choose(isa: Isa, activations: Activations, few: bool, weight: &Tensor) -> Self {
        let columns = weight.columns();
        let activations = match activations {
            // Such weights are bytes already, and multiply as fast without being rounded again.
            Activations::Rough if has_byte_kernels(isa, weight) => Activations::Int8,
            // With 16-bit sums the bytes have too few steps: calibration's files would be worse.
            Activations::Rough if !few && isa.has_wide_byte_sums() && rough::takes(isa, columns) => {
                return Self::Rough;
            }
            Activations::Rough => Activations::Int16,
            other => other,
        };
        match weight.encoding() {
            _ if activations == Activations::Int16 && !few && isa.gains_from_int16() => Self::Int16,
            // FP8 is a source's type, which no runtime multiplies with int8.
            Encoding::Fp8 { .. } => Self::Float,
            encoding if encoding.is_float() || activations != Activations::Int8 => Self::Float,
            _ if !isa.has_int_kernels() || !columns.is_multiple_of(fp4::BLOCK) => Self::RoundedFloat,
            #[cfg(target_arch = "aarch64")]
            Encoding::Q8_0 | Encoding::Q4_K if few => Self::NeonSingle,
            #[cfg(target_arch = "aarch64")]
            encoding if !few && neon::BatchInput::takes(encoding) => Self::NeonBatch,
            encoding if few && packed::has_kernels(encoding) => Self::PackedSingle,
            encoding if packed::has_kernels(encoding) => Self::PackedBatch,
            Encoding::Nvfp4(layout) if few => Self::Fp4Single(layout),
            Encoding::Mxfp4 if few && columns.is_multiple_of(128) => Self::MxSingle,
            Encoding::Q8_0 if few => Self::Q8Single,
            Encoding::Nvfp4(_) | Encoding::Mxfp4 if !few => Self::IntBatch,
            Encoding::Q8_0 if isa.has_wide_byte_sums() => Self::IntBatch,
            _ => Self::RoundedFloat,
        }
    }
}

/// Whether many tokens' int8 activations meet the weight in integers.
fn has_byte_kernels(isa: Isa, weight: &Tensor) -> bool {
    !matches!(Route::choose(isa, Activations::Int8, false, weight), Route::Float | Route::RoundedFloat)
}

/// The length of blocks that cut a row evenly, in whole 64s and none over `most`.
fn even_depth(length: usize, most: usize) -> usize {
    length.div_ceil(length.div_ceil(most)).next_multiple_of(64)
}

/// Long runs stream best, but each thread needs a few to even out the finish.
fn rows_per_streaming_task(rows: usize, columns: usize) -> usize {
    let even = rows.div_ceil(4 * rayon::current_num_threads());
    even.min((1 << 20) / columns).max(1).next_multiple_of(8)
}

pub fn multiply<const N: usize>(
    isa: Isa,
    rules: InputRules,
    x: &Buffer,
    weights: [&Tensor; N],
) -> [Buffer; N] {
    let tokens = x.rows();
    let rows = weights.map(Tensor::rows);
    let threads = rayon::current_num_threads();
    let few = tokens <= FEW_TOKENS;
    let (rows_per_task, tokens_per_task) = if few {
        (rows_per_streaming_task(rows.iter().sum(), x.columns()), FEW_TOKENS)
    } else {
        let row_tasks: usize = rows.iter().map(|rows| rows.div_ceil(ROWS_PER_BATCH_TASK)).sum();
        // Each cut of the tokens unpacks the weights again, so cut only to keep the threads even.
        let cuts = if row_tasks >= 6 * threads { 1 } else { threads.max(2 * threads / row_tasks) };
        (ROWS_PER_BATCH_TASK, tokens.div_ceil(cuts).next_multiple_of(int8_batch::TOKEN_TILE).min(2048))
    };
    let part = |index: usize| (index * tokens_per_task..tokens.min((index + 1) * tokens_per_task), weights);
    Parts { count: tokens.div_ceil(tokens_per_task), part, few, rows_per_task }.multiply(isa, rules, x)
}

/// Disjoint runs of tokens, each with its weights. Every part's weights have the same types and shapes.
struct Parts<F> {
    count: usize,
    part: F,
    few: bool,
    rows_per_task: usize,
}

impl<'a, const N: usize, F: Fn(usize) -> (Range<usize>, [&'a Tensor; N]) + Sync> Parts<F> {
    fn multiply(self, isa: Isa, rules: InputRules, x: &Buffer) -> [Buffer; N] {
        let Self { count, few, rows_per_task, .. } = &self;
        let first = (self.part)(0).1;
        let has_long_blocks = rules.has_long_blocks && rules.activations == Activations::Int8;
        let routes =
            first.map(|weight| match has_long_blocks && rounding::meets_long_blocks(weight.encoding()) {
                true => Route::LongBlocks,
                false => Route::choose(isa, rules.activations, *few, weight),
            });
        let needs = |wanted: fn(&Route) -> bool| routes.iter().any(wanted);
        let rounded = needs(|route| *route == Route::RoundedFloat).then(|| rounding::round_trip(isa, x));
        let long = needs(|route| *route == Route::LongBlocks).then(|| rounding::long_round_trip(isa, x));
        let fp4 =
            needs(|route| matches!(route, Route::Fp4Single(_))).then(|| int8_single::Fp4Input::new(isa, x));
        let mx = needs(|route| *route == Route::MxSingle).then(|| int8_single::MxInput::new(isa, x));
        let q8 = needs(|route| *route == Route::Q8Single).then(|| int8_single::Q8Input::new(isa, x));
        let int16 = needs(|route| *route == Route::Int16).then(|| int16::Input::new(isa, x));
        let rough = needs(|route| *route == Route::Rough).then(|| rough::Input::of_rows(isa, x, rules.seed));
        let batch = needs(|route| *route == Route::IntBatch).then(|| int8_batch::Input::new(isa, x));
        let packed_single =
            needs(|route| *route == Route::PackedSingle).then(|| packed::SingleInput::new(isa, x));
        let packed_batch =
            needs(|route| *route == Route::PackedBatch).then(|| packed::BatchInput::new(isa, x));
        #[cfg(target_arch = "aarch64")]
        let neon_single = needs(|route| *route == Route::NeonSingle).then(|| neon::SingleInput::new(isa, x));
        #[cfg(target_arch = "aarch64")]
        let neon_batch = needs(|route| *route == Route::NeonBatch).then(|| neon::BatchInput::new(isa, x));

        let row_tasks = first.map(|weight| weight.rows().div_ceil(*rows_per_task));
        let tasks_per_part: usize = row_tasks.iter().sum();
        let mut results = first.map(|weight| Buffer::new(x.rows(), weight.rows()));
        let outs = results.each_mut().map(Buffer::share);
        (0..count * tasks_per_part).into_par_iter().with_max_len(1).for_each(|task| {
            let (tokens, weights) = (self.part)(task / tasks_per_part);
            let mut task = task % tasks_per_part;
            let mut index = 0;
            while task >= row_tasks[index] {
                task -= row_tasks[index];
                index += 1;
            }
            let weight = weights[index];
            assert!(weight.columns() == x.columns() && weight.encoding() == first[index].encoding());
            let rows = task * rows_per_task..weight.rows().min((task + 1) * rows_per_task);
            // SAFETY: the tasks partition each result into rectangles.
            let out = unsafe { outs[index].window(tokens.clone(), rows.clone()) };
            let share = Share { weight, rows, tokens, few: *few, out };
            const PREPARED: &str = "every route's input is prepared";
            match routes[index] {
                Route::Float => float::multiply(isa, Left::Floats(x), share),
                Route::Int16 => float::multiply(isa, Left::Int16(int16.as_ref().expect(PREPARED)), share),
                Route::Rough => float::multiply(isa, Left::Rough(rough.as_ref().expect(PREPARED)), share),
                Route::RoundedFloat => {
                    float::multiply(isa, Left::Floats(rounded.as_ref().expect(PREPARED)), share)
                }
                Route::LongBlocks => {
                    float::multiply(isa, Left::Floats(long.as_ref().expect(PREPARED)), share)
                }
                Route::Fp4Single(layout) => fp4.as_ref().expect(PREPARED).multiply(isa, layout, share),
                Route::MxSingle => mx.as_ref().expect(PREPARED).multiply(isa, share),
                Route::Q8Single => q8.as_ref().expect(PREPARED).multiply(isa, share),
                Route::PackedSingle => packed_single.as_ref().expect(PREPARED).multiply(isa, share),
                Route::PackedBatch => packed_batch.as_ref().expect(PREPARED).multiply(isa, share),
                Route::IntBatch => batch.as_ref().expect(PREPARED).multiply(isa, share),
                #[cfg(target_arch = "aarch64")]
                Route::NeonSingle => neon_single.as_ref().expect(PREPARED).multiply(isa, share),
                #[cfg(target_arch = "aarch64")]
                Route::NeonBatch => neon_batch.as_ref().expect(PREPARED).multiply(isa, share),
            }
        });
        results
    }
}
