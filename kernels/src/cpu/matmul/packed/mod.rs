//! The integer, K and IQ types times int8 activations.
//!
//! Each type only says how to unpack 128 weights into bytes, and all share the products.

mod batch;
mod bits;
mod lattices;
pub mod panel;
mod scalars;
mod single;

use denforge_formats::Encoding;

pub use batch::BatchInput;
pub use single::SingleInput;

use crate::cpu::simd::ByteSimd;

/// A *tile* is so many weights of a row: one block, or eight short ones.
const TILE: usize = 256;
const MAX_TILE_BYTES: usize = 210;

/// Half a tile. A weight is `step * code + offset`.
struct Unpacked<S: ByteSimd> {
    /// Four runs of 32, in the order of their columns.
    codes: [S::Ints; 4],
    /// For the first sixteen weights of each run, and then for the others.
    steps: S::Floats,
    offsets: S::Floats,
}

/// What the products must know to keep their 16-bit sums from overflowing.
#[derive(Clone, Copy, PartialEq)]
enum Codes {
    UpTo32,
    UpTo64,
    UpTo128,
    /// Signed bytes, with no offsets.
    Signed,
}

trait Packed {
    const TILE_BYTES: usize;
    const CODES: Codes;
    /// The weights that share a step: 16 or 32.
    const GROUP: usize;

    /// `half` is 0 or 1, and a constant wherever this is inlined.
    fn unpack<S: ByteSimd>(simd: S, tile: &[u8], half: usize) -> Unpacked<S>;

    /// Calls `visit` with each half of a row's tiles. A last tile that is short is filled up with zeros.
    #[inline(always)]
    fn for_each_half<S: ByteSimd>(simd: S, row: &[u8], mut visit: impl FnMut(usize, Unpacked<S>)) {
        let mut padded = [0; MAX_TILE_BYTES];
        for (index, mut tile) in row.chunks(Self::TILE_BYTES).enumerate() {
            for line in 0..Self::TILE_BYTES.div_ceil(64) {
                simd.prefetch(tile.as_ptr().wrapping_add(super::stored::PREFETCH_BYTES + 64 * line));
            }
            if tile.len() < Self::TILE_BYTES {
                padded[..tile.len()].copy_from_slice(tile);
                tile = &padded;
            }
            let tile = &tile[..Self::TILE_BYTES];
            visit(2 * index, Self::unpack(simd, tile, 0));
            visit(2 * index + 1, Self::unpack(simd, tile, 1));
        }
    }
}

/// Work that is generic over the type.
trait ForType {
    fn run<P: Packed>(self);
}

/// Returns whether the type has kernels here.
fn dispatch(encoding: Encoding, work: impl ForType) -> bool {
    match encoding {
        Encoding::Q4_0 => work.run::<scalars::Q4>(),
        Encoding::Q5_0 => work.run::<scalars::Q5>(),
        Encoding::IQ4_NL => work.run::<scalars::Iq4Nl>(),
        Encoding::IQ4_XS => work.run::<scalars::Iq4Xs>(),
        Encoding::Q2_K => work.run::<scalars::Q2K>(),
        Encoding::Q3_K => work.run::<scalars::Q3K>(),
        Encoding::Q4_K => work.run::<scalars::WithOffsets<144>>(),
        Encoding::Q5_K => work.run::<scalars::WithOffsets<176>>(),
        Encoding::Q6_K => work.run::<scalars::Q6K>(),
        Encoding::IQ3_S => work.run::<lattices::Iq3S>(),
        Encoding::IQ3_XXS => work.run::<lattices::Iq3Xxs>(),
        Encoding::IQ2_S => work.run::<lattices::Iq2S>(),
        Encoding::IQ2_XS => work.run::<lattices::Iq2Xs>(),
        Encoding::IQ2_XXS => work.run::<lattices::Iq2Xxs>(),
        Encoding::IQ1_S => work.run::<lattices::Iq1S>(),
        Encoding::IQ1_M => work.run::<lattices::Iq1M>(),
        _ => return false,
    }
    true
}

pub fn has_kernels(encoding: Encoding) -> bool {
    struct Nothing;
    impl ForType for Nothing {
        fn run<P: Packed>(self) {}
    }
    dispatch(encoding, Nothing)
}

/// What a product must know of a type, whichever it is.
#[cfg(target_arch = "aarch64")]
pub struct Description {
    pub unpacker: panel::Unpacker,
    /// The weights that share a step: 16 or 32.
    pub group: usize,
    pub has_offsets: bool,
}

#[cfg(target_arch = "aarch64")]
pub fn describe(encoding: Encoding) -> Option<Description> {
    struct Describe<'a>(&'a mut Option<Description>);
    impl ForType for Describe<'_> {
        fn run<P: Packed>(self) {
            let unpacker = panel::Unpacker::of::<P>();
            *self.0 = Some(Description { unpacker, group: P::GROUP, has_offsets: P::CODES != Codes::Signed });
        }
    }
    let mut found = None;
    dispatch(encoding, Describe(&mut found));
    found
}
