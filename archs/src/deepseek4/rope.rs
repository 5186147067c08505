//! DeepSeek V4's two rotations: a plain one, and one for every rotation in a layer that compresses.

use denforge_formats::{Context, Result, ensure};
use denforge_kernels::Rope;

use crate::params::*;

const COMPRESSED_BASE: Param<f32> =
    positive("attention.compress_rope_freq_base").config(&["compress_rope_theta"]).default(160_000.0);

pub struct Rotations {
    base: f32,
    compressed_base: f32,
    /// For layers that compress. It leaves the magnitude alone.
    yarn: Option<Yarn>,
}

impl Rotations {
    pub fn read(params: &mut Params) -> Result<Self> {
        let (key, section) = scaling_section(params.config)?;
        // `save_pretrained` writes a section for each rotation, and the release one for both.
        let apart = section.section("main")?.zip(section.section("compress")?);
        let (main, compress) = apart.unwrap_or((section, section));
        let base = main.positive("rope_theta")?.unwrap_or(params.require(ROPE_BASE)?);
        let mut compressed_base = params.require(COMPRESSED_BASE)?;
        if apart.is_some() {
            main.only("attention_factor", [1]).within(key)?;
            ensure!(
                Yarn::read(params, main, &["attention_factor"]).within(key)?.is_none(),
                "{key}: scaling in `main` is not implemented; use a model without it"
            );
            compressed_base = compress.positive("rope_theta")?.unwrap_or(compressed_base);
        }
        params.set(ROPE_BASE, base);
        params.set(COMPRESSED_BASE, compressed_base);
        compress.only("attention_factor", [1]).within(key)?;
        let yarn = Yarn::read(params, compress, &["attention_factor"]).within(key)?;
        Ok(Self { base, compressed_base, yarn })
    }

    pub fn write_scaling(&self, params: &mut Params) {
        if let Some(yarn) = self.yarn {
            yarn.write_with_ramp(params);
        }
    }

    /// Rotates only the last `dimensions` of a head.
    pub fn of_layer(&self, compresses: bool, head_dim: usize, dimensions: usize) -> Rope {
        let plain = RopeConfig::plain(dimensions, if compresses { self.compressed_base } else { self.base });
        let divisors = self.yarn.filter(|_| compresses).map(|yarn| plain.yarn_divisors(yarn));
        Rope { head_dim, ..plain.rotation(&divisors.unwrap_or_default()) }
    }
}
