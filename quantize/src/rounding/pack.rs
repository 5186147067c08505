//! Lays out rounded blocks in each type's bytes.

use denforge_formats::codebooks::IQ4_LEVELS;
use denforge_formats::{Encoding, fp4};
use denforge_kernels::rounding::{Grid, RoundedRows, SIGN_RUN};

use super::lattice::Codebook;
use super::numbers::{e4m3_code, e8m0_code, reciprocal};

pub struct Packer<'a> {
    pub encoding: Encoding,
    pub grid: &'a Grid,
    /// For every scale.
    pub stretch: f32,
}

impl Packer<'_> {
    /// Fills zeroed blocks with the weights from the one at `first` on.
    pub fn pack(&self, rows: &RoundedRows, first: usize, out: &mut [u8]) {
        let Self { encoding, grid, stretch } = *self;
        let codebook = Codebook::of(grid);
        let groups = grid.block / grid.group;
        let blocks = out.chunks_exact_mut(encoding.row_bytes(grid.block).unwrap_or(1));
        for (index, out) in (first / grid.block..).zip(blocks) {
            let own = index * groups..(index + 1) * groups;
            let block = Block {
                codes: &rows.codes[index * grid.block..][..grid.block],
                scales: [&rows.steps[own.clone()], rows.offsets.get(own).unwrap_or_default()],
                units: rows.units.get(index).copied().unwrap_or_default(),
                stretch,
            };
            block.pack(encoding, codebook, out);
        }
    }
}

struct Block<'a> {
    /// See [`RoundedRows::codes`].
    codes: &'a [i8],
    /// Each group's step, and each group's offset.
    scales: [&'a [f32]; 2],
    units: [f32; 2],
    stretch: f32,
}

/// From twice the level. Comparisons vectorise where a table would not.
#[inline(always)]
fn e2m1_code(double: i8) -> u8 {
    let size = double.unsigned_abs();
    (size.min(4) + u8::from(size >= 6) + u8::from(size >= 8) + u8::from(size >= 12))
        | u8::from(double < 0) << 3
}

#[inline(always)]
fn iq4_code(level: i8) -> u8 {
    IQ4_LEVELS.iter().map(|&lower| u8::from((lower as i8) < level)).sum()
}

impl Block<'_> {
    /// Fills a zeroed block. A lattice type needs its codebook.
    fn pack(&self, encoding: Encoding, codebook: Option<&Codebook>, out: &mut [u8]) {
        if let Some(codebook) = codebook {
            return self.lattice(encoding, codebook, out);
        }
        match encoding {
            Encoding::NVFP4 => self.nvfp4(out),
            Encoding::Mxfp4 => {
                out[0] = e8m0_code(self.scales[0][0]) as u8;
                self.nibbles(e2m1_code, out);
            }
            Encoding::Q4_0 => {
                self.put_scale(self.scales[0][0], out);
                self.nibbles(|level| level.wrapping_add(8) as u8, out);
            }
            Encoding::IQ4_NL => {
                self.put_scale(self.scales[0][0], out);
                self.nibbles(iq4_code, out);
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

    fn put_scale(&self, scale: f32, out: &mut [u8]) {
        out[..2].copy_from_slice(&half::f16::from_f32(self.stretch * scale).to_le_bytes());
    }

    /// Each group's step (kind 0) or offset (kind 1) in units, plus `bias`.
    fn multiples(&self, kind: usize, bias: f32) -> impl Iterator<Item = (usize, u8)> {
        let gain = reciprocal(self.units[kind]);
        self.scales[kind].iter().map(move |scale| (scale * gain + bias + 0.5) as u8).enumerate()
    }

    fn codes(&self, bias: i8) -> impl Iterator<Item = (usize, u8)> {
        self.codes.iter().map(move |level| level.wrapping_add(bias) as u8).enumerate()
    }

    /// At the block's end, 16 bytes for each 32 weights, whose first half takes the low nibbles.
    fn nibbles(&self, code: impl Fn(i8) -> u8, out: &mut [u8]) {
        let start = out.len() - self.codes.len() / 2;
        for (out, levels) in
            out[start..].as_chunks_mut::<16>().0.iter_mut().zip(self.codes.as_chunks::<32>().0)
        {
            let mut bytes = [0; 16];
            (0..16).for_each(|at| bytes[at] = code(levels[at]) & 0xF | code(levels[16 + at]) << 4);
            *out = bytes;
        }
    }

    fn nvfp4(&self, out: &mut [u8]) {
        for (group, (levels, &step)) in self.codes.as_chunks::<16>().0.iter().zip(self.scales[0]).enumerate()
        {
            let mut codes = [0; 16];
            codes.iter_mut().zip(levels).for_each(|(code, &level)| *code = e2m1_code(level));
            fp4::store_group(out, group, e4m3_code(step) as u8, &codes);
        }
    }

    fn q5_0(&self, out: &mut [u8]) {
        self.put_scale(self.scales[0][0], out);
        self.codes(16).for_each(|(at, code)| out[2 + at / 8] |= code >> 4 << (at % 8));
        self.nibbles(|level| level.wrapping_add(16) as u8, out);
    }

    fn iq4_xs(&self, out: &mut [u8]) {
        self.put_scale(self.units[0], out);
        for (group, six_bits) in self.multiples(0, 32.0) {
            out[2 + group / 4] |= six_bits >> 4 << (2 * (group % 4));
            out[4 + group / 2] |= (six_bits & 0xF) << (4 * (group % 2));
        }
        self.nibbles(iq4_code, out);
    }

    fn q2_k(&self, out: &mut [u8]) {
        for kind in 0..2 {
            self.multiples(kind, 0.0).for_each(|(group, nibble)| out[group] |= nibble << (4 * kind));
            self.put_scale(self.units[kind], &mut out[80 + 2 * kind..]);
        }
        self.codes(0).for_each(|(at, code)| out[16 + at / 128 * 32 + at % 32] |= code << (2 * (at / 32 % 4)));
    }

    fn q3_k(&self, out: &mut [u8]) {
        for (at, code) in self.codes(4) {
            out[at % 32] |= code >> 2 << (at / 32);
            out[32 + at / 128 * 32 + at % 32] |= (code & 3) << (2 * (at / 32 % 4));
        }
        for (group, six_bits) in self.multiples(0, 32.0) {
            out[96 + group % 8] |= (six_bits & 0xF) << (4 * (group / 8));
            out[104 + group % 4] |= six_bits >> 4 << (2 * (group / 4));
        }
        self.put_scale(self.units[0], &mut out[108..]);
    }

    /// Q4_K, and Q5_K with its fifth bits.
    fn with_offsets(&self, out: &mut [u8]) {
        for kind in 0..2 {
            self.put_scale(self.units[kind], &mut out[2 * kind..]);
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
        for (at, code) in self.codes(0) {
            out[nibbles_at + at / 64 * 32 + at % 32] |= (code & 0xF) << (4 * (at / 32 % 2));
            out[16 + at % 32] |= code >> 4 << (at / 32);
        }
    }

    fn q6_k(&self, out: &mut [u8]) {
        for (at, code) in self.codes(32) {
            out[at / 128 * 64 + at % 64] |= (code & 0xF) << (4 * (at / 64 % 2));
            out[128 + at / 128 * 32 + at % 32] |= code >> 4 << (2 * (at / 32 % 4));
        }
        self.multiples(0, 128.0).for_each(|(group, raised)| out[192 + group] = raised ^ 0x80);
        self.put_scale(self.units[0], &mut out[208..]);
    }

    fn lattice(&self, encoding: Encoding, codebook: &Codebook, out: &mut [u8]) {
        self.put_scale(self.units[0], out);
        let indices =
            |width: usize| self.codes.chunks(width).map(|point| codebook.index_of(point)).enumerate();
        let signs_of = |run: &[i8]| run.iter().rev().fold(0, |bits, &level| bits << 1 | u8::from(level < 0));
        let signs = || self.codes.chunks(SIGN_RUN).map(signs_of).enumerate();
        let nibbles = || self.multiples(0, -0.5);
        // The XXS types have a word for each group, with four runs' first seven signs and the step.
        let words = |out: &mut [u8], start: usize, stride: usize| {
            for (group, nibble) in nibbles() {
                let sevens = self.codes[32 * group..][..32].chunks(SIGN_RUN).map(|run| signs_of(run) & 0x7F);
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
        let start = out.len() - self.scales[0].len() / 2;
        nibbles().for_each(|(group, nibble)| out[start + group / 2] |= nibble << (4 * (group % 2)));
    }
}
