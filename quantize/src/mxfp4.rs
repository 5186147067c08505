//! MXFP4 to NVFP4 without rounding: the elements are the same, and each scale is used twice.

use denforge_formats::fp4::{self, GROUP};
use denforge_formats::scaled::{MX_BLOCK, MX_BLOCK_BYTES, e8m0};
use denforge_formats::{Encoding, Result, Tensor, invalid};
use rayon::prelude::*;

/// E4M3 holds the powers of two from 2⁻⁹ to 2⁸.
const TOP_POWER: u8 = 8;
const POWERS: u8 = 18;

/// The scale byte of `2^(TOP_POWER - below)`.
fn scale_code(below: u8) -> u8 {
    if below < 15 { (15 - below) << 3 } else { 1 << (POWERS - 1 - below) }
}

/// The code nearest to `code`'s value over `2^shift`, and whether that is exact.
fn shrink(code: u8, shift: u8) -> (u8, bool) {
    let wanted = fp4::ELEMENTS[usize::from(code & 7)] * 0.5_f32.powi(shift.into());
    let miss = |&nearest: &u8| (fp4::ELEMENTS[usize::from(nearest)] - wanted).abs();
    let nearest = (0..8).min_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap_or(0);
    (code & 8 | nearest, miss(&nearest) == 0.0)
}

/// Returns the matrix and whether it is exact. Only blocks more than 2¹⁷ below the largest are rounded.
pub fn repack(matrix: &Tensor) -> Result<(Tensor, bool)> {
    let columns = matrix.columns();
    let row_bytes =
        Encoding::NVFP4.row_bytes(columns).ok_or_else(|| invalid!("NVFP4 cannot hold rows of {columns}"))?;
    let rows = || matrix.data().par_chunks_exact(matrix.row_bytes()).with_min_len(16);
    let is_used =
        |block: &&[u8; MX_BLOCK_BYTES]| block[1..].iter().fold(0, |all, byte| all | byte) & 0x77 != 0;
    let top =
        rows().filter_map(|row| row.as_chunks().0.iter().filter(is_used).map(|block| block[0]).max()).max();
    let top = top.unwrap_or(127).max(TOP_POWER + 1);

    let mut data = vec![0; matrix.rows() * row_bytes];
    let repack_row = |row: &[u8], out: &mut [u8]| {
        let mut exact = true;
        for (index, block) in row.as_chunks::<MX_BLOCK_BYTES>().0.iter().enumerate() {
            let below = top.saturating_sub(block[0]);
            for half in 0..MX_BLOCK / GROUP {
                let mut codes: [u8; GROUP] = std::array::from_fn(|j| block[1 + j] >> (4 * half) & 0xF);
                if below >= POWERS {
                    let shrunk = codes.map(|code| shrink(code, (below - POWERS + 1).min(8)));
                    codes = shrunk.map(|(code, _)| code);
                    exact = exact && shrunk.iter().all(|&(_, same)| same);
                }
                fp4::store_group(out, 2 * index + half, scale_code(below.min(POWERS - 1)), &codes);
            }
        }
        exact
    };
    let pairs = rows().zip(data.par_chunks_exact_mut(row_bytes));
    let exact = pairs.map(|(row, out)| repack_row(row, out)).reduce(|| true, |a, b| a & b);
    let scale = e8m0(top - TOP_POWER) * matrix.scale_of_row(0);
    Ok((Tensor::new(Encoding::NVFP4, matrix.shape().to_vec(), data)?.with_scales(vec![scale])?, exact))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Random elements, with every exponent of the range in use.
    fn matrix(exponents: std::ops::Range<u8>) -> Tensor {
        let mut random = fastrand::Rng::with_seed(exponents.start.into());
        let block =
            |exponent| [exponent].into_iter().chain((0..16).map(|_| random.u8(..))).collect::<Vec<_>>();
        let mut data: Vec<u8> = exponents.cycle().take(80).flat_map(block).collect();
        // An empty block's exponent means nothing.
        data[79 * MX_BLOCK_BYTES..].copy_from_slice(&[[250].as_slice(), &[0x80; 16]].concat());
        Tensor::new(Encoding::Mxfp4, vec![20, 128], data).unwrap()
    }

    #[test]
    fn eighteen_exponents_are_exact_wherever_they_lie() {
        for exponents in [120..121, 110..128, 20..38, 200..218] {
            let source = matrix(exponents);
            let (repacked, exact) = repack(&source).unwrap();
            assert!(exact && repacked.to_f32() == source.to_f32());
        }
    }

    #[test]
    fn past_them_only_the_smallest_blocks_are_rounded() {
        let source = matrix(100..128);
        let (repacked, exact) = repack(&source).unwrap();
        assert!(!exact);
        for (index, (found, expected)) in repacked.to_f32().into_iter().zip(source.to_f32()).enumerate() {
            let allowed = if index / MX_BLOCK % 28 < 10 { 0.25 * e8m0(110) } else { 0.0 };
            assert!((found - expected).abs() <= allowed, "{found} for {expected}");
        }
    }
}
