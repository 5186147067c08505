//! Lays out one rounded block in each type's bytes.

use denforge_formats::codebooks::IQ4_LEVELS;
use denforge_formats::{Encoding, fp4};
use denforge_kernels::rounding::SIGN_RUN;

use super::lattice::Codebook;
use super::numbers::{e4m3_code, e8m0_code, reciprocal};

pub struct Block<'a> {
    pub levels: &'a [f32],
    /// Each group's step and offset.
    pub scales: &'a [[f32; 2]],
    pub units: [f32; 2],
}

fn put_f16(value: f32, out: &mut [u8]) {
    out[..2].copy_from_slice(&half::f16::from_f32(value).to_le_bytes());
}

fn e2m1_code(level: f32) -> u8 {
    const CODE_OF_DOUBLE: [u8; 16] = [0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7];
    CODE_OF_DOUBLE[(2.0 * level.abs()) as usize & 15] | u8::from(level < 0.0) << 3
}

fn iq4_code(level: f32) -> u8 {
    IQ4_LEVELS.iter().filter(|&&lower| lower < level).count() as u8
}

impl Block<'_> {
    /// Fills a zeroed block. A lattice type needs its codebook.
    pub fn pack(&self, encoding: Encoding, codebook: Option<&Codebook>, out: &mut [u8]) {
        if let Some(codebook) = codebook {
            return self.lattice(encoding, codebook, out);
        }
        match encoding {
            Encoding::NVFP4 => self.nvfp4(out),
            Encoding::Mxfp4 => {
                out[0] = e8m0_code(self.scales[0][0]) as u8;
                self.nibbles(e2m1_code, out);
            }
            Encoding::Q4_0 | Encoding::IQ4_NL => {
                put_f16(self.scales[0][0], out);
                self.nibbles(
                    if encoding == Encoding::Q4_0 { |level| (level + 8.0) as u8 } else { iq4_code },
                    out,
                );
            }
            Encoding::Q5_0 => self.q5_0(out),
            Encoding::IQ4_XS => self.iq4_xs(out),
            Encoding::Q2_K => self.q2_k(out),
            Encoding::Q3_K => self.q3_k(out),
            Encoding::Q4_K | Encoding::Q5_K => self.with_offsets(out),
            Encoding::Q6_K => self.q6_k(out),
            other => unreachable!("{other} has no grid"),
        }
    }

    /// Each group's step (kind 0) or offset (kind 1) in units, plus `bias`.
    fn multiples(&self, kind: usize, bias: f32) -> impl Iterator<Item = (usize, u8)> {
        let gain = reciprocal(self.units[kind]);
        self.scales.iter().map(move |scale| (scale[kind] * gain + bias).round() as u8).enumerate()
    }

    fn codes(&self, bias: f32) -> impl Iterator<Item = (usize, u8)> {
        self.levels.iter().map(move |level| (level + bias) as u8).enumerate()
    }

    /// At the block's end, 16 bytes for each 32 weights, whose first half takes the low nibbles.
    fn nibbles(&self, code: fn(f32) -> u8, out: &mut [u8]) {
        let start = out.len() - self.levels.len() / 2;
        for (at, &level) in self.levels.iter().enumerate() {
            out[start + at / 32 * 16 + at % 16] |= (code(level) & 0xF) << (4 * (at / 16 % 2));
        }
    }

    fn nvfp4(&self, out: &mut [u8]) {
        for (group, (levels, scale)) in self.levels.as_chunks().0.iter().zip(self.scales).enumerate() {
            fp4::store_group(out, group, e4m3_code(scale[0]) as u8, &levels.map(e2m1_code));
        }
    }

    fn q5_0(&self, out: &mut [u8]) {
        put_f16(self.scales[0][0], out);
        self.codes(16.0).for_each(|(at, code)| out[2 + at / 8] |= code >> 4 << (at % 8));
        self.nibbles(|level| (level + 16.0) as u8, out);
    }

    fn iq4_xs(&self, out: &mut [u8]) {
        put_f16(self.units[0], out);
        for (group, six_bits) in self.multiples(0, 32.0) {
            out[2 + group / 4] |= six_bits >> 4 << (2 * (group % 4));
            out[4 + group / 2] |= (six_bits & 0xF) << (4 * (group % 2));
        }
        self.nibbles(iq4_code, out);
    }

    fn q2_k(&self, out: &mut [u8]) {
        for kind in 0..2 {
            self.multiples(kind, 0.0).for_each(|(group, nibble)| out[group] |= nibble << (4 * kind));
            put_f16(self.units[kind], &mut out[80 + 2 * kind..]);
        }
        self.codes(0.0)
            .for_each(|(at, code)| out[16 + at / 128 * 32 + at % 32] |= code << (2 * (at / 32 % 4)));
    }

    fn q3_k(&self, out: &mut [u8]) {
        for (at, code) in self.codes(4.0) {
            out[at % 32] |= code >> 2 << (at / 32);
            out[32 + at / 128 * 32 + at % 32] |= (code & 3) << (2 * (at / 32 % 4));
        }
        for (group, six_bits) in self.multiples(0, 32.0) {
            out[96 + group % 8] |= (six_bits & 0xF) << (4 * (group / 8));
            out[104 + group % 4] |= six_bits >> 4 << (2 * (group / 4));
        }
        put_f16(self.units[0], &mut out[108..]);
    }

    /// Q4_K, and Q5_K with its fifth bits.
    fn with_offsets(&self, out: &mut [u8]) {
        for kind in 0..2 {
            put_f16(self.units[kind], &mut out[2 * kind..]);
            for (group, six_bits) in self.multiples(kind, 0.0) {
                let own = 4 + 4 * kind + group % 4;
                if group < 4 {
                    out[own] |= six_bits;
                } else {
                    out[own] |= six_bits >> 4 << 6;
                    out[8 + group] |= (six_bits & 0xF) << (4 * kind);
                }
            }
        }
        let nibbles_at = out.len() - 128;
        for (at, code) in self.codes(0.0) {
            out[nibbles_at + at / 64 * 32 + at % 32] |= (code & 0xF) << (4 * (at / 32 % 2));
            out[16 + at % 32] |= code >> 4 << (at / 32);
        }
    }

    fn q6_k(&self, out: &mut [u8]) {
        for (at, code) in self.codes(32.0) {
            out[at / 128 * 64 + at % 64] |= (code & 0xF) << (4 * (at / 64 % 2));
            out[128 + at / 128 * 32 + at % 32] |= code >> 4 << (2 * (at / 32 % 4));
        }
        self.multiples(0, 128.0).for_each(|(group, raised)| out[192 + group] = raised ^ 0x80);
        put_f16(self.units[0], &mut out[208..]);
    }

    fn lattice(&self, encoding: Encoding, codebook: &Codebook, out: &mut [u8]) {
        put_f16(self.units[0], out);
        let indices =
            |width: usize| self.levels.chunks(width).map(|point| codebook.index_of(point)).enumerate();
        let signs_of =
            |run: &[f32]| run.iter().rev().fold(0, |bits, &level| bits << 1 | u8::from(level < 0.0));
        let signs = || self.levels.chunks(SIGN_RUN).map(signs_of).enumerate();
        let nibbles = || self.multiples(0, -0.5);
        // The XXS types have a word for each group, with four runs' first seven signs and the step.
        let words = |out: &mut [u8], start: usize, stride: usize| {
            for (group, nibble) in nibbles() {
                let sevens = self.levels[32 * group..][..32].chunks(SIGN_RUN).map(|run| signs_of(run) & 0x7F);
                let word = sevens.rev().fold(u32::from(nibble), |word, seven| word << 7 | u32::from(seven));
                out[start + stride * group..][..4].copy_from_slice(&word.to_le_bytes());
            }
        };
        match encoding {
            Encoding::IQ2_XXS => {
                indices(8).for_each(|(run, index)| out[2 + run / 4 * 8 + run % 4] = index as u8);
                return words(out, 6, 8);
            }
            Encoding::IQ3_XXS => {
                indices(4).for_each(|(at, index)| out[2 + at] = index as u8);
                return words(out, 66, 4);
            }
            Encoding::IQ2_XS => {
                for ((run, index), (_, signs)) in indices(8).zip(signs()) {
                    out[2 + 2 * run..][..2].copy_from_slice(&(index | u16::from(signs) << 9).to_le_bytes());
                }
            }
            Encoding::IQ2_S => {
                for (run, index) in indices(8) {
                    out[2 + run] = index as u8;
                    out[66 + run / 4] |= ((index >> 8) as u8) << (2 * (run % 4));
                }
                signs().for_each(|(run, signs)| out[34 + run] = signs);
            }
            _ => {
                for (at, index) in indices(4) {
                    out[2 + at] = index as u8;
                    out[66 + at / 8] |= ((index >> 8) as u8) << (at % 8);
                }
                signs().for_each(|(run, signs)| out[74 + run] = signs);
            }
        }
        let start = out.len() - self.scales.len() / 2;
        nibbles().for_each(|(group, nibble)| out[start + group / 2] |= nibble << (4 * (group % 2)));
    }
}
