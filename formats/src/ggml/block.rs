//! What the block decoders share: the loop over a row, and reading packed fields.

use half::f16;

/// Defines the row decoder of a type from the code that decodes one block, of so many bytes and weights.
macro_rules! row_decoder {
    (
        $(#[$doc:meta])*
        $name:ident($block:ident: $bytes:literal, $out:ident: $weights:literal) $body:block
    ) => {
        $(#[$doc])*
        pub fn $name(row: &[u8], out: &mut [f32]) {
            $crate::ggml::block::decode_blocks(
                row,
                out,
                #[inline(always)]
                |$block: &[u8; $bytes], $out: &mut [f32; $weights]| $body,
            );
        }
    };
}
pub(super) use row_decoder;

#[inline(always)]
pub fn decode_blocks<const BYTES: usize, const WEIGHTS: usize>(
    row: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; WEIGHTS]),
) {
    let blocks = row.as_chunks().0;
    let (whole, rest) = out.as_chunks_mut();
    decode_whole(blocks, whole, &decode);
    if !rest.is_empty() {
        let mut last = [[0.0; WEIGHTS]];
        decode_whole(blocks.get(whole.len()..).unwrap_or_default(), &mut last, &decode);
        rest.copy_from_slice(&last[0][..rest.len()]);
    }
}

/// Wider vectors give the same bits, because Rust never fuses a multiplication with an addition.
fn decode_whole<Block, Values>(blocks: &[Block], out: &mut [Values], decode: &impl Fn(&Block, &mut Values)) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<Block, Values>(blocks: &[Block], out: &mut [Values], decode: &impl Fn(&Block, &mut Values)) {
            for (block, out) in blocks.iter().zip(out) {
                (*decode)(block, out);
            }
        }
        // SAFETY: the processor has AVX2, as checked just above.
        return unsafe { wide(blocks, out, decode) };
    }
    for (block, out) in blocks.iter().zip(out) {
        (*decode)(block, out);
    }
}

/// Runs of `N` values, each with its index.
#[inline(always)]
pub fn groups<const N: usize>(out: &mut [f32]) -> impl Iterator<Item = (usize, &mut [f32; N])> {
    out.as_chunks_mut().0.iter_mut().enumerate()
}

#[inline(always)]
pub fn fill<const N: usize>(out: &mut [f32; N], value: impl Fn(usize) -> f32) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = value(index);
    }
}

/// `N` bytes from `at` on. Working on a copy lets the compiler drop bounds checks and vectorise.
#[inline(always)]
pub fn bytes<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&block[at..at + N]);
    bytes
}

#[inline(always)]
pub fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes(block, at))
}

#[inline(always)]
pub fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes(block, at))
}

#[inline(always)]
pub fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32_const()
}

/// The `index`th field of `width` bits, counted from the low end.
#[inline(always)]
pub fn field(word: impl Into<u32>, width: usize, index: usize) -> i32 {
    (word.into() >> (width * index) & ((1 << width) - 1)) as i32
}

/// The `index`th of the fields of `width` bits that fill consecutive bytes.
#[inline(always)]
pub fn packed(bytes: &[u8], width: usize, index: usize) -> i32 {
    field(bytes[index / (8 / width)], width, index % (8 / width))
}
