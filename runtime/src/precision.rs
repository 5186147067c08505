//! What a type can hold: the error that rounding to it explains, and a plain rounding with that error.

use denforge_formats::fp4::{self, ELEMENTS, GROUP, SCALES};
use denforge_formats::integers::Width;
use denforge_formats::{Encoding, Q8_BLOCK, Q8_BLOCK_BYTES, Result, Tensor};
use denforge_kernels::Isa;
use denforge_kernels::cpu::nearest_scale_code;
use half::{bf16, f16};
use rayon::prelude::*;

/// How many standard deviations of rounding noise are more than chance.
pub(crate) const SIGNIFICANCE: f64 = 6.0;
/// How much larger than its root mean square the largest of 32 normal weights usually is.
const USUAL_PEAK: f32 = 2.4;

#[derive(Clone, Copy)]
enum Grid {
    /// Floating point, with this error relative to each weight.
    Relative(f32),
    /// So many even steps from zero to the largest of 32 weights.
    Steps(f32),
}

#[derive(Clone, Copy)]
pub struct Precision {
    /// For a checkpoint's integers, the type that is most like them.
    pub encoding: Encoding,
    /// What reports call it.
    pub name: &'static str,
    has_tensor_scale: bool,
    grid: Grid,
    /// The error that any weight may have, because the type's scales cannot be smaller.
    floor: f32,
    /// The relative error that the source itself has, where its transform is not known exactly.
    pub uncertainty: f32,
}

/// The number of steps that has the error of llama.cpp's encoder on normally distributed weights.
fn steps(encoding: Encoding) -> f32 {
    match encoding.name() {
        "Q8_0" | "Q8_1" | "Q8_K" => 127.0,
        "Q6_K" => 32.0,
        "FP8" | "F8_E4M3" => 24.0,
        "Q5_0" | "Q5_1" | "Q5_K" => 16.0,
        "Q4_0" | "Q4_1" | "Q4_K" | "IQ4_NL" | "IQ4_XS" => 8.0,
        "MXFP4" => 6.0,
        "Q3_K" => 4.0,
        // IQ3_S has Q3_K's error, but with no importance matrix that error costs far more KLD.
        "IQ3_S" | "IQ3_XXS" => 3.0,
        "Q2_K" | "IQ2_S" | "IQ2_XS" | "IQ2_XXS" => 2.0,
        _ => 1.0,
    }
}

/// Magnitudes keep their order as integers, which the compiler compares several at a time.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |bits, value| value.abs().to_bits().max(bits)))
}

impl Precision {
    pub fn of(encoding: Encoding, has_tensor_scale: bool) -> Self {
        let (grid, floor) = match encoding.canonical() {
            Encoding::F16 => (Grid::Relative(5e-4), 5e-8),
            Encoding::Bf16 => (Grid::Relative(2e-3), 1e-10),
            Encoding::NVFP4 if has_tensor_scale => (Grid::Relative(0.1), 1e-5),
            Encoding::NVFP4 => (Grid::Relative(0.1), 2e-3),
            Encoding::Q8_0 => (Grid::Steps(127.0), 2e-6),
            other if other.is_integer() || other.bits() >= 32.0 => (Grid::Relative(5e-7), 1e-10),
            other => (Grid::Steps(steps(other)), 1e-4),
        };
        Self { encoding, name: encoding.name(), has_tensor_scale, grid, floor, uncertainty: 0.0 }
    }

    /// Of GPTQ, AWQ and the like.
    pub fn of_integers(Width { bits, group }: Width) -> Self {
        let name = ["INT2", "INT3", "INT4", "INT5", "INT6", "INT7", "INT8"][bits - 2];
        let alike = [Encoding::Q2_K, Encoding::Q3_K, Encoding::Q4_0, Encoding::Q5_0, Encoding::Q6_K];
        // A longer group has a larger peak, which grows as the root of the logarithm of its length.
        let length = group.unwrap_or(Q8_BLOCK).max(Q8_BLOCK);
        let widening = ((2 * length) as f32).log((2 * Q8_BLOCK) as f32).sqrt();
        let steps = ((1 << (bits - 1)) as f32 / widening).floor().clamp(1.0, 127.0);
        Self { name, grid: Grid::Steps(steps), ..Self::of(alike[bits.min(6) - 2], false) }
    }

    /// The share of the energy that plain rounding adds to normally distributed weights.
    pub fn usual_noise(self) -> f32 {
        match self.grid {
            Grid::Relative(share) => share * share,
            Grid::Steps(_) => self.step_noise(USUAL_PEAK),
        }
    }

    /// The squared error of a small weight beside this one, the largest of its block.
    #[inline(always)]
    pub fn step_noise(self, peak: f32) -> f32 {
        let steps = match self.grid {
            Grid::Steps(steps) => steps,
            // Its values lie closest around zero.
            Grid::Relative(_) if matches!(self.encoding, Encoding::Nvfp4(_)) => 12.0,
            Grid::Relative(_) => return 0.0,
        };
        // An error that is spread evenly over one step has a twelfth of its square.
        peak * peak / (12.0 * steps * steps)
    }

    /// The most error of a matrix relative to its weights, and of one weight relative to the largest.
    pub fn most_errors(self) -> [f64; 2] {
        let encoding = self.encoding;
        match encoding.canonical() {
            Encoding::F16 => [1e-3, 1e-3],
            Encoding::Bf16 => [4e-3, 4e-3],
            Encoding::Q8_0 => [0.03, 0.01],
            _ if encoding.is_integer() || encoding.bits() >= 32.0 => [1e-6, 1e-6],
            _ if encoding.bits() >= 5.0 => [0.2, 0.5],
            _ if encoding.bits() >= 3.0 => [0.7, 2.0],
            _ => [0.95, 2.0],
        }
    }

    /// Whether it takes several weights at a time from a codebook.
    pub fn has_codebook(self) -> bool {
        ["IQ1", "IQ2", "IQ3"].iter().any(|start| self.encoding.name().starts_with(start))
    }

    /// Whether it has at most one step on each side of zero.
    pub fn is_ternary(self) -> bool {
        matches!(self.grid, Grid::Steps(1.0))
    }

    /// The squared error that the floor alone gives so many weights.
    pub fn floor_energy(self, weights: usize) -> f32 {
        self.floor * self.floor * weights as f32
    }

    /// The squared error that plain rounding is expected to give a row whose squares sum to `energy`.
    #[inline(always)]
    pub fn expected_error(self, row: &[f32], energy: f32) -> f32 {
        let rounding = match self.grid {
            Grid::Relative(share) => share * share * energy,
            Grid::Steps(_) => {
                let (blocks, rest) = row.as_chunks::<Q8_BLOCK>();
                let peaks: f32 = blocks.iter().map(|block| largest_magnitude(block).powi(2)).sum();
                Q8_BLOCK as f32 * self.step_noise((peaks + largest_magnitude(rest).powi(2)).sqrt())
            }
        };
        rounding + self.uncertainty.powi(2) * energy + self.floor_energy(row.len())
    }

    /// The same for the row's outputs, on inputs with these sums of squares.
    pub fn expected_output_error(self, row: &[f32], input_energies: &[f32]) -> f32 {
        let of_block = |(weights, energies): (&[f32], &[f32])| {
            let weighted: f32 =
                weights.iter().zip(energies).map(|(weight, energy)| weight * weight * energy).sum();
            let energy: f32 = energies.iter().sum();
            let rounding = match self.grid {
                Grid::Relative(share) => share * share * weighted,
                Grid::Steps(_) => 0.0,
            };
            let least = (self.step_noise(largest_magnitude(weights)) + self.floor_energy(1)) * energy;
            rounding.max(least) + self.uncertainty.powi(2) * weighted
        };
        row.chunks(Q8_BLOCK).zip(input_energies.chunks(Q8_BLOCK)).map(of_block).sum()
    }

    /// Takes each weight to its nearest value, with no search and no data. Types with even steps are held as
    /// Q8_0 that leaves codes unused, so this needs no encoder for each of them.
    pub fn round(self, original: &Tensor) -> Result<Tensor> {
        let columns = original.columns();
        match (self.encoding.canonical(), self.grid) {
            (Encoding::NVFP4, _) if columns.is_multiple_of(fp4::BLOCK) => self.round_to_nvfp4(original),
            (_, Grid::Steps(steps)) if columns.is_multiple_of(Q8_BLOCK) => encode_rows(
                original,
                Encoding::Q8_0,
                #[inline(always)]
                |row, out| round_to_steps(row, steps, out),
            ),
            // What passed through an unknown transform may also have passed through BF16.
            (Encoding::F16 | Encoding::F32, _) if self.uncertainty > 0.0 => {
                Self::of(Encoding::Bf16, false).round(original)
            }
            (Encoding::F16, _) => encode_each(original, Encoding::F16, |x| f16::from_f32(x).to_le_bytes()),
            (Encoding::Bf16, _) => encode_each(original, Encoding::Bf16, |x| bf16::from_f32(x).to_le_bytes()),
            _ => Ok(original.clone()),
        }
    }

    fn round_to_nvfp4(self, original: &Tensor) -> Result<Tensor> {
        let row_peak = |row: &mut Vec<f32>, index| {
            original.decode_rows(index, row);
            largest_magnitude(row)
        };
        let rows = (0..original.rows()).into_par_iter();
        let peak = rows.map_init(|| vec![0.0; original.columns()], row_peak).reduce(|| 0.0, f32::max);
        let tensor_scale = self.has_tensor_scale.then_some(peak.max(1e-20) / (6.0 * 448.0));
        let gain = 1.0 / tensor_scale.unwrap_or(1.0);
        let rounded = encode_rows(
            original,
            Encoding::NVFP4,
            #[inline(always)]
            |row, out| round_to_fp4_groups(row, gain, out),
        )?;
        rounded.with_scales(Vec::from_iter(tensor_scale))
    }
}

#[inline(always)]
fn round_to_steps(row: &[f32], steps: f32, out: &mut [u8]) {
    let blocks = out.as_chunks_mut::<Q8_BLOCK_BYTES>().0;
    for (weights, block) in row.as_chunks::<Q8_BLOCK>().0.iter().zip(blocks) {
        let step = f16::from_f32(largest_magnitude(weights) / steps).min(f16::MAX);
        let gain = if step.to_f32() > 0.0 { 1.0 / step.to_f32() } else { 0.0 };
        block[..2].copy_from_slice(&step.to_le_bytes());
        for (code, weight) in block[2..].iter_mut().zip(weights) {
            // Adding 1.5 × 2²³ leaves the nearest integer in the low bits.
            *code = ((weight * gain).clamp(-127.0, 127.0) + 12_582_912.0).to_bits() as u8;
        }
    }
}

#[inline(always)]
fn round_to_fp4_groups(row: &[f32], gain: f32, out: &mut [u8]) {
    for (group, weights) in row.as_chunks::<GROUP>().0.iter().enumerate() {
        let scale_code = nearest_scale_code(gain * largest_magnitude(weights) / 6.0) as u8;
        let to_elements = gain / SCALES[usize::from(scale_code)].max(f32::MIN_POSITIVE.sqrt());
        let mut codes = [0; GROUP];
        for (code, weight) in codes.iter_mut().zip(weights) {
            let size = weight.abs() * to_elements;
            let passed = (0..7).map(|below| u8::from(2.0 * size > ELEMENTS[below] + ELEMENTS[below + 1]));
            *code = passed.sum::<u8>() + 8 * u8::from(*weight < 0.0);
        }
        fp4::store_group(out, group, scale_code, &codes);
    }
}

fn encode_each<const N: usize>(
    original: &Tensor,
    encoding: Encoding,
    encode: impl Fn(f32) -> [u8; N] + Sync,
) -> Result<Tensor> {
    encode_rows(original, encoding, |row, out| {
        for (out, &weight) in out.as_chunks_mut().0.iter_mut().zip(row) {
            *out = encode(weight);
        }
    })
}

fn encode_rows(
    original: &Tensor,
    encoding: Encoding,
    encode: impl Fn(&[f32], &mut [u8]) + Sync,
) -> Result<Tensor> {
    let isa = Isa::best();
    let row_bytes = encoding.row_bytes(original.columns()).unwrap_or(1);
    let mut data = vec![0; original.rows() * row_bytes];
    data.par_chunks_mut(row_bytes).enumerate().for_each_init(
        || vec![0.0; original.columns()],
        |row, (index, out)| {
            original.decode_rows(index, row);
            isa.vectorize(
                #[inline(always)]
                || encode(row, out),
            );
        },
    );
    Tensor::new(encoding, original.shape().to_vec(), data)
}

#[cfg(test)]
mod tests {
    use denforge_formats::{Encoding, Tensor};

    use super::Precision;

    #[test]
    fn plain_rounding_has_the_error_that_is_expected_of_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut normal = || 0.05 * ((0..12).map(|_| random.f32()).sum::<f32>() - 6.0);
        let weights: Vec<f32> = (0..64 * 256).map(|_| normal()).collect();
        let tensor = Tensor::from_f32(vec![64, 256], &weights).unwrap();
        let energy = weights.iter().map(|weight| weight * weight).sum();
        let ggml_types = (1..43).filter_map(Encoding::from_ggml_id);
        for encoding in ggml_types.filter(|encoding| !encoding.is_integer() && encoding.bits() < 32.0) {
            let precision = Precision::of(encoding, encoding == Encoding::NVFP4);
            let rounded = precision.round(&tensor).unwrap().to_f32();
            let error: f32 = rounded.iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();
            let ratio = (error / precision.expected_error(&weights, energy)).sqrt();
            assert!((0.4..1.1).contains(&ratio), "{encoding}: {ratio}");
        }
    }
}
