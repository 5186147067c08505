//! A few rows, unpacked to bytes and turned so that each lane is a row.

use std::marker::PhantomData;
use std::ops::Range;

use denforge_formats::Tensor;

use super::{Packed, TILE};
use crate::cpu::primitives::buffer::Buffer;
use crate::cpu::simd::{ByteKernel, ByteSimd, IntSimd, Isa, MAX_LANES};

/// Half a tile, unpacked, is 32 words of codes, then 8 steps and 8 offsets.
pub const STEPS_AT: usize = 32;
pub const OFFSETS_AT: usize = 40;
pub const HALF_WORDS: usize = 48;

/// Unpacks one row of some type.
#[derive(Clone, Copy)]
pub struct Unpacker(fn(Isa, &[u8], &mut [f32]));

impl Unpacker {
    pub(super) fn of<P: Packed>() -> Self {
        Self(|isa, row, out| isa.run_bytes(Unpack { row, out, kind: PhantomData::<P> }))
    }
}

pub struct Panel {
    unpacker: Unpacker,
    unpacked: Buffer,
    turned: Buffer,
}

impl Panel {
    pub fn new(unpacker: Unpacker, rows: usize, columns: usize) -> Self {
        let words = columns.div_ceil(TILE) * 2 * HALF_WORDS;
        Self { unpacker, unpacked: Buffer::zeros(rows, words), turned: Buffer::new(words, rows) }
    }

    #[inline(always)]
    pub fn fill<S: IntSimd>(&mut self, simd: S, isa: Isa, weight: &Tensor, rows: Range<usize>) {
        let words = self.unpacked.columns();
        for (row, out) in rows.zip(self.unpacked.chunks_exact_mut(words)) {
            self.unpacker.0(isa, weight.row(row), out);
        }
        turn(simd, &self.unpacked, &mut self.turned);
    }

    /// Each word of half a tile, for every row.
    #[inline(always)]
    pub fn half(&self, index: usize) -> &[f32] {
        let length = HALF_WORDS * self.turned.columns();
        &self.turned[index * length..][..length]
    }
}

struct Unpack<'a, P> {
    row: &'a [u8],
    out: &'a mut [f32],
    kind: PhantomData<P>,
}

impl<P: Packed> ByteKernel for Unpack<'_, P> {
    #[inline(always)]
    fn run<S: ByteSimd>(self, simd: S) {
        P::for_each_half(
            simd,
            self.row,
            #[inline(always)]
            |at, half| {
                let out = self.out[at * HALF_WORDS..][..HALF_WORDS].as_mut_ptr();
                // SAFETY: `out` has room for six vectors of eight lanes.
                unsafe {
                    for run in 0..4 {
                        simd.store_ints(out.add(8 * run).cast(), half.codes[run]);
                    }
                    simd.store(out.add(STEPS_AT), half.steps);
                    simd.store(out.add(OFFSETS_AT), half.offsets);
                }
            },
        );
    }
}

/// Transposes. Both sizes are whole vectors.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
fn turn<S: IntSimd>(simd: S, from: &Buffer, to: &mut Buffer) {
    let [rows, columns] = [from.rows(), from.columns()];
    assert!(rows.is_multiple_of(S::LANES) && columns.is_multiple_of(S::LANES) && to.len() == from.len());
    let mut square = [simd.splat(0.0); MAX_LANES];
    for column in (0..columns).step_by(S::LANES) {
        for row in (0..rows).step_by(S::LANES) {
            // SAFETY: the square lies within both, as checked above.
            unsafe {
                for lane in 0..S::LANES {
                    square[lane] = simd.load(from.as_ptr().add((row + lane) * columns + column));
                }
                simd.transpose(&mut square);
                for lane in 0..S::LANES {
                    simd.store(to.as_mut_ptr().add((column + lane) * rows + row), square[lane]);
                }
            }
        }
    }
}
