//! The F16 scales in a type's blocks, which can take any value while the codes stay as they are.

use denforge_formats::{Encoding, Result, Tensor};
use half::f16;
use rayon::prelude::*;

/// So many weights share a factor, where they divide a row. Shorter blocks have too little to learn from.
const SPAN: usize = 256;
const SHORT_BLOCK: usize = 32;

/// Where a block's scales lie. There are none in types whose scales have only eight bits.
fn places(encoding: Encoding) -> &'static [usize] {
    match encoding {
        Encoding::IQ2_XXS | Encoding::IQ2_XS | Encoding::IQ2_S | Encoding::IQ3_XXS | Encoding::IQ3_S => &[0],
        Encoding::IQ4_XS | Encoding::IQ4_NL | Encoding::Q4_0 | Encoding::Q5_0 => &[0],
        Encoding::Q2_K => &[80, 82],
        Encoding::Q3_K => &[108],
        Encoding::Q4_K | Encoding::Q5_K => &[0, 2],
        Encoding::Q6_K => &[208],
        _ => &[],
    }
}

/// How many weights of a row share a factor. `None` if the type has no scales to train.
pub fn span(encoding: Encoding, columns: usize) -> Option<usize> {
    let mut spans = (SHORT_BLOCK..=SPAN).rev().step_by(SHORT_BLOCK);
    spans.find(|&span| columns.is_multiple_of(span)).filter(|_| !places(encoding).is_empty())
}

pub fn span_of(tensor: &Tensor) -> Option<usize> {
    span(tensor.encoding(), tensor.columns())
}

/// About the relative error of rounding to this type, which is a quarter at two and a half bits.
pub fn coarseness(encoding: Encoding) -> f32 {
    1.45 * 0.5_f32.powf(encoding.bits() as f32)
}

/// Multiplies each span by the exponential of its own of `logarithms`.
pub fn rescaled(tensor: &Tensor, logarithms: &[f32]) -> Result<Tensor> {
    let encoding = tensor.encoding();
    let block_bytes = encoding.row_bytes(SHORT_BLOCK).or(encoding.row_bytes(SPAN)).unwrap_or(1);
    let mut data = tensor.data().to_vec();
    let spans = data.par_chunks_exact_mut(tensor.data().len() / logarithms.len()).with_min_len(1024);
    spans.zip(logarithms).for_each(|(span, logarithm)| {
        let factor = logarithm.exp();
        for block in span.chunks_exact_mut(block_bytes) {
            for &place in places(encoding) {
                let scale = factor * f16::from_le_bytes([block[place], block[place + 1]]).to_f32();
                let scale = f16::from_f32(scale).clamp(f16::MIN, f16::MAX);
                block[place..place + 2].copy_from_slice(&scale.to_le_bytes());
            }
        }
    });
    Ok(Tensor::new(encoding, tensor.shape().to_vec(), data)?.with_mark(tensor.mark()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rounding::{Target, round};

    #[test]
    fn each_span_of_each_type_grows_by_its_own_factor() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut tried = 0;
        for (encoding, columns) in Encoding::SUPPORTED.into_iter().flat_map(|own| [(own, 512), (own, 576)]) {
            let Some(span) = span(encoding, columns).filter(|_| encoding.row_bytes(columns).is_some()) else {
                continue;
            };
            let values = Vec::from_iter((0..3 * columns).map(|_| random.f32() - 0.4));
            let source = Tensor::from_f32(vec![3, columns], &values).unwrap();
            let rounded = round(&source, &Target::new(&source, encoding, None).unwrap(), None).unwrap();
            let logarithms = Vec::from_iter((0..values.len() / span).map(|_| random.f32() - 0.5));

            let found = rescaled(&rounded, &logarithms).unwrap().to_f32();
            for (at, (found, before)) in found.iter().zip(rounded.to_f32()).enumerate() {
                let expected = before * logarithms[at / span].exp();
                assert!((found - expected).abs() < 2e-3, "{encoding}, weight {at}: {found} for {expected}");
            }
            tried += 1;
        }
        assert_eq!(tried, 14 + 3);
    }
}
