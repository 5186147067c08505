//! DeepSeek V4's two rotations: a plain one, and one for every rotation in a layer that compresses.

use denforge_formats::{Context, Result, bail, ensure};
use denforge_kernels::Rope;

use crate::config::Config;
use crate::params::*;

const COMPRESSED_BASE: Param<f32> =
    positive("attention.compress_rope_freq_base").config(&["compress_rope_theta"]).default(160_000.0);
const BETA_FAST: Param<f32> = positive("rope.scaling.yarn_beta_fast").or(Ramp::STANDARD.beta_fast);
const BETA_SLOW: Param<f32> = positive("rope.scaling.yarn_beta_slow").or(Ramp::STANDARD.beta_slow);

pub struct Rotations {
    base: f32,
    compressed_base: f32,
    /// For layers that compress. It leaves the magnitude alone.
    yarn: Option<Yarn>,
}

impl Rotations {
    pub fn read(params: &mut Params) -> Result<Self> {
        let context = params.outline.context;
        let (key, section) = scaling_section(params.config)?;
        // `save_pretrained` writes a section for each rotation, and the release one for both.
        let apart = section.section("main")?.zip(section.section("compress")?);
        let (main, compress) = apart.unwrap_or((section, section));
        let base = main.positive("rope_theta")?.unwrap_or(params.require(ROPE_BASE)?);
        let mut compressed_base = params.require(COMPRESSED_BASE)?;
        if apart.is_some() {
            ensure!(
                yarn_in_config(main, context).within(key)?.is_none(),
                "{key}: scaling in `main` is not implemented; use a model without it"
            );
            compressed_base = compress.positive("rope_theta")?.unwrap_or(compressed_base);
        }
        params.set(ROPE_BASE, base);
        params.set(COMPRESSED_BASE, compressed_base);
        let yarn = yarn_in_config(compress, context).within(key)?.or(yarn_in_file(params, context)?);
        Ok(Self { base, compressed_base, yarn })
    }

    pub fn write_scaling(&self, params: &mut Params) {
        let Some(yarn) = self.yarn else { return };
        yarn.write(params);
        params.set(BETA_FAST, yarn.ramp.beta_fast);
        params.set(BETA_SLOW, yarn.ramp.beta_slow);
        params.not_for_gguf(
            yarn.ramp != Ramp::STANDARD,
            "YaRN's beta_fast and beta_slow are not 32 and 1, which llama.cpp would silently use",
        );
    }

    /// Rotates only the last `dimensions` of a head.
    pub fn of_layer(&self, compresses: bool, head_dim: usize, dimensions: usize) -> Rope {
        let plain = RopeConfig::plain(dimensions, if compresses { self.compressed_base } else { self.base });
        let divisors = self.yarn.filter(|_| compresses).map(|yarn| plain.yarn_divisors(yarn));
        Rope { head_dim, ..plain.rotation(&divisors.unwrap_or_default()) }
    }
}

fn yarn_in_config(section: Config, context: usize) -> Result<Option<Yarn>> {
    section.only("attention_factor", [1])?;
    section.only("truncate", [true])?;
    section.only_keys(
        &[&SECTION_KEYS[..], &["attention_factor", "truncate", "beta_fast", "beta_slow"]].concat(),
    )?;
    match scaling_type(section)? {
        "default" => section.only("factor", [1]).map(|()| None),
        "yarn" => Ok(Some(Yarn {
            factor: section.required_positive("factor")?,
            original_context: section.size(ORIGINAL)?.unwrap_or(context),
            ramp: Ramp::from_config(section)?,
        })),
        other => bail!("the type {other} is not implemented; use a model with yarn or no scaling"),
    }
}

fn yarn_in_file(params: &Params, context: usize) -> Result<Option<Yarn>> {
    let factor = params.require(SCALING_FACTOR.or(1.0))?;
    match params.keys.get(SCALING_TYPE_KEY)? {
        Some("none") => Ok(None),
        None | Some("linear") if factor == 1.0 => Ok(None),
        // ds4's own reader takes a factor for YaRN without asking the type.
        None | Some("yarn") => Ok(Some(Yarn {
            factor,
            original_context: params.require(ORIGINAL_CONTEXT.or(context))?,
            ramp: Ramp {
                beta_fast: params.require(BETA_FAST)?,
                beta_slow: params.require(BETA_SLOW)?,
                truncate: true,
            },
        })),
        Some(other) => Err(params.keys.not_implemented(SCALING_TYPE_KEY, other)),
    }
}
