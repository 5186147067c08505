//! Random inputs. Each device draws its own from the same seed.

use denforge_formats::scaled::{FP8_BLOCK_BYTES, MX_BLOCK_BYTES};
use denforge_formats::{Encoding, Q8_BLOCK_BYTES, Result, Tensor, fp4};

use crate::cuda::weights::PACKED;
use crate::{Backend, Batch, Growth, Pairing, Rope};

pub struct Inputs<'a, B> {
    pub backend: &'a B,
    random: fastrand::Rng,
}

impl<'a, B: Backend> Inputs<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, random: fastrand::Rng::with_seed(1) }
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.random.usize(..limit)
    }

    /// `shape` turns each value from between -1 and 1.
    pub fn shaped(&mut self, rows: usize, columns: usize, shape: impl Fn(f32) -> f32) -> Result<B::Buf> {
        let values: Vec<f32> = (0..rows * columns).map(|_| shape(2.0 * self.random.f32() - 1.0)).collect();
        self.backend.upload(&values, columns)
    }

    /// Most values are small, as in a model.
    pub fn values(&mut self, rows: usize, columns: usize) -> Result<B::Buf> {
        self.shaped(rows, columns, |value| 3.0 * value * value.abs())
    }

    /// Their sums are exact in any order, and often tie.
    pub fn integers(&mut self, rows: usize, columns: usize) -> Result<B::Buf> {
        self.shaped(rows, columns, |value| (1.5 * value).round())
    }

    /// Rows of `width` integers, padded as the fused kernels want them.
    pub fn entries(&mut self, rows: usize, width: usize) -> Result<B::Buf> {
        let columns = crate::padded(width);
        let draw = |index| if index % columns < width { self.random.i8(-1..=1).into() } else { 0.0 };
        self.backend.upload(&(0..rows * columns).map(draw).collect::<Vec<f32>>(), columns)
    }

    /// Every code occurs, under scales that span a few powers of two.
    pub fn matrix(&mut self, encoding: Encoding, rows: usize, columns: usize) -> Result<Tensor> {
        let row_bytes = encoding.row_bytes(columns).unwrap_or(0);
        let mut data = vec![0; rows * row_bytes];
        self.random.fill(&mut data);
        // Keeps the bits of `free` in one byte of every block, and sets those of `fixed`.
        let mut limit = |block: usize, at: usize, free: u8, fixed: u8| {
            data.chunks_exact_mut(block).for_each(|block| block[at] = block[at] & free | fixed);
        };
        match encoding {
            Encoding::F32 => limit(4, 3, 0x81, 0x3C),
            Encoding::Bf16 => limit(2, 1, 0x81, 0x3C),
            Encoding::F16 => limit(2, 1, 0x8F, 0x20),
            Encoding::Q8_0 => limit(Q8_BLOCK_BYTES, 1, 0x07, 0x10),
            Encoding::Mxfp4 => limit(MX_BLOCK_BYTES, 0, 0x03, 120),
            Encoding::Fp8 { .. } => {
                limit(FP8_BLOCK_BYTES, 3, 0, 0x39);
                let codes = data.chunks_exact_mut(FP8_BLOCK_BYTES).flat_map(|block| &mut block[4..]);
                codes.for_each(|code| *code -= u8::from(*code & 0x7F == 0x7F));
            }
            Encoding::Nvfp4(layout) => {
                for row in data.chunks_exact_mut(row_bytes) {
                    (0..columns.div_ceil(fp4::GROUP))
                        .for_each(|group| row[layout.group_offsets(group).0] &= 0x1F);
                }
            }
            // Each F16 unit's top byte. IQ1_M keeps the nibbles of that byte in those of its last two words.
            Encoding::IQ1_M => [(55, 0x0F, 0x10), (53, 0x7F, 0)]
                .into_iter()
                .for_each(|(at, free, fixed)| limit(56, at, free, fixed)),
            _ if PACKED.contains(&encoding) => {
                let block = encoding.row_bytes(32).or(encoding.row_bytes(256)).unwrap_or(1);
                let tops: &[usize] = match encoding {
                    Encoding::Q2_K => &[81, 83],
                    Encoding::Q3_K | Encoding::Q6_K => &[block - 1],
                    Encoding::Q4_K | Encoding::Q5_K => &[1, 3],
                    _ => &[1],
                };
                tops.iter().for_each(|&at| limit(block, at, 0x07, 0x10));
            }
            Encoding::Other(_) => {}
        }
        let scaled = matches!(encoding, Encoding::Nvfp4(_));
        Tensor::new(encoding, vec![rows, columns], data)?
            .with_scales(scaled.then(|| 0.5 + self.random.f32()).into_iter().collect())
    }
}

pub fn rope(head_dim: usize, pairs: usize) -> Rope {
    let frequencies = (0..pairs).map(|pair| 1e4_f32.powf(-(pair as f32) / pairs as f32)).collect();
    Rope {
        head_dim,
        pairing: Pairing::Adjacent,
        frequencies,
        magnitude: 1.1,
        growth: Growth { weight: 0.1, period: 9 },
    }
}

/// Batches in which each sequence goes on from `start`, by the given lengths.
pub fn batches(start: usize, steps: &[&[usize]]) -> Vec<Batch> {
    let mut positions = vec![start; steps[0].len()];
    let batch = |lengths: &&[usize]| {
        let mut batch = Batch::default();
        for (position, &length) in positions.iter_mut().zip(*lengths) {
            batch.push(&vec![0; length], *position);
            *position += length;
        }
        batch
    };
    steps.iter().map(batch).collect()
}
