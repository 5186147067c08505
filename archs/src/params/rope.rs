//! Rotary position encoding and its scalings, held in the form that llama.cpp computes.

use std::f64::consts::TAU;

use denforge_formats::{Context, Result, Tensor, bail, ensure};
use denforge_kernels::{Growth, Pairing, Rope};

use super::*;
use crate::config::Config;

/// A divisor for each frequency.
pub const DIVISORS_TENSOR: &str = "rope_freqs.weight";
pub const SHARE: &str = "partial_rotary_factor";
pub const ORIGINAL: &str = "original_max_position_embeddings";
/// What a config's section may have, whatever its type of scaling.
pub const SECTION_KEYS: [&str; 6] = ["rope_type", "type", "rope_theta", SHARE, "factor", ORIGINAL];

pub const SCALING_TYPE_KEY: &str = "rope.scaling.type";
pub const SCALING_FACTOR: Param<f32> = positive("rope.scaling.factor");
pub const YARN_WEIGHT: Param<f32> = positive("rope.scaling.yarn_log_multiplier");
pub const ORIGINAL_CONTEXT: Param<usize> = size("rope.scaling.original_context_length");
pub(super) const ATTENTION_FACTOR: Param<f32> = positive("rope.scaling.attn_factor").usually(1.0);

/// What a family adds to the usual settings.
#[derive(Clone, Copy)]
pub struct RopeSettings {
    /// Its [`ROPE_BASE`], with its default.
    pub base: Param<f32>,
    /// Those of the config's section that the caller answers for.
    pub own_keys: &'static [&'static str],
    /// Whether its files have YaRN's `mscale_all_dim`, by which llama.cpp then shortens the rotated values.
    pub has_yarn_weight: bool,
}

impl RopeSettings {
    pub const USUAL: Self = Self::with_base(ROPE_BASE);

    pub const fn with_base(base: Param<f32>) -> Self {
        Self { base, own_keys: &[], has_yarn_weight: false }
    }
}

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear { factor: f32 },
    Yarn(Yarn),
}

#[derive(Clone)]
pub struct RopeConfig {
    head_dim: usize,
    /// How many of a head's values are rotated.
    pub dimensions: usize,
    pub pairing: Pairing,
    pub base: f32,
    scaling: Scaling,
    /// Multiplies cosines and sines, on top of YaRN's own correction.
    pub(super) attention_factor: f32,
    /// The values of [`DIVISORS_TENSOR`], for scalings that no key can express.
    pub divisors: Option<Vec<f32>>,
    pub long: Option<LongRope>,
    /// It applies to queries alone.
    pub growth: Growth,
}

/// Where the config keeps the scaling, and under which key. It may be empty.
pub fn scaling_section(config: Config<'_>) -> Result<(&'static str, Config<'_>)> {
    let has_scaling = config.section_or_empty("rope_scaling")?.keys().next().is_some();
    let key = if has_scaling { "rope_scaling" } else { "rope_parameters" };
    Ok((key, config.section_or_empty(key)?))
}

pub fn scaling_type(section: Config<'_>) -> Result<&str> {
    Ok(section.first(&["rope_type", "type"], Config::text)?.unwrap_or("default"))
}

/// The context before it was stretched. As in transformers, this key outranks the section's when it is beside it.
pub fn original_context(params: &Params, section: Config) -> Result<usize> {
    Ok(params.config.size(ORIGINAL)?.or(section.size(ORIGINAL)?).unwrap_or(params.outline.context))
}

/// How many of a head's values are rotated, where a config that does not say means this share.
pub fn rotated_dimensions(params: &mut Params, head_dim: usize, usual_share: f64) -> Result<usize> {
    params.derive(ROPE_DIM.file_default(head_dim), |params| {
        let (_, section) = scaling_section(params.config)?;
        let share = section.number(SHARE)?.or(params.config.number(SHARE)?).unwrap_or(usual_share);
        ensure!(share <= 1.0, "{SHARE} is {share}, but must be at most 1; correct it");
        Ok((head_dim as f64 * share) as usize)
    })
}

fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.ln()
}

impl RopeConfig {
    /// Rotates whole heads in adjacent pairs, with no scaling.
    pub fn plain(dimensions: usize, base: f32) -> Self {
        Self {
            head_dim: dimensions,
            dimensions,
            pairing: Pairing::Adjacent,
            base,
            scaling: Scaling::None,
            attention_factor: 1.0,
            divisors: None,
            long: None,
            growth: Growth::NONE,
        }
    }

    /// Pairs the two halves of the rotated values, which start a head of this size.
    pub fn in_halves(self, head_dim: usize) -> Result<Self> {
        let rotated = self.dimensions;
        ensure!(
            (2..=head_dim).contains(&rotated) && rotated.is_multiple_of(2),
            "{rotated} of a head's {head_dim} values cannot be rotated in pairs; correct {SHARE} or the head size"
        );
        Ok(Self { head_dim, pairing: Pairing::Halves, ..self })
    }

    /// Rotates whole heads.
    pub fn read(params: &mut Params, head_dim: usize, settings: RopeSettings) -> Result<Self> {
        Self::check_whole_heads(params, head_dim)?;
        Self::read_scaled(params, head_dim, settings)
    }

    pub fn check_whole_heads(params: &mut Params, head_dim: usize) -> Result<()> {
        let (key, section) = scaling_section(params.config)?;
        params.config.only(SHARE, [1])?;
        section.only(SHARE, [1]).within(key)?;
        params.fixed(ROPE_DIM, head_dim).map(drop)
    }

    /// Reads the base alone, for a family with a scaling of its own.
    pub fn read_plain(params: &mut Params, dimensions: usize, base: Param<f32>) -> Result<Self> {
        let (key, section) = scaling_section(params.config)?;
        let found = section.positive("rope_theta").within(key)?.unwrap_or(params.require(base)?);
        Ok(Self::plain(dimensions, params.set(ROPE_BASE, found)))
    }

    /// Rotates so many of a head's values.
    pub fn read_scaled(params: &mut Params, dimensions: usize, settings: RopeSettings) -> Result<Self> {
        let mut rope = Self::read_plain(params, dimensions, settings.base)?;
        if params.is_file() {
            rope.read_keys(params, params.outline.context)?;
        } else {
            let (key, section) = scaling_section(params.config)?;
            rope.read_section(params, section, settings.own_keys).within(key)?;
        }
        rope.write_scaling(params);
        let shortening = if settings.has_yarn_weight { rope.yarn_shortening(params)? } else { 1.0 };
        if params.is_file() {
            params.set(ATTENTION_FACTOR, rope.attention_factor);
            rope.attention_factor /= shortening;
        } else {
            let stated = rope.attention_factor * shortening;
            params.set(ATTENTION_FACTOR, if (stated - 1.0).abs() < 1e-6 { 1.0 } else { stated });
        }
        Ok(rope)
    }

    /// What llama.cpp divides the rotated values by, where a file has [`YARN_WEIGHT`].
    fn yarn_shortening(&self, params: &mut Params) -> Result<f32> {
        let Scaling::Yarn(yarn) = self.scaling else { return Ok(1.0) };
        let (_, section) = scaling_section(params.config)?;
        let weight = section.positive("mscale_all_dim")?.or(params.find(YARN_WEIGHT)?);
        Ok(weight.map_or(1.0, |weight| yarn_magnitude(yarn.factor, params.set(YARN_WEIGHT, weight))))
    }

    pub fn scaled_by_yarn(self, yarn: Yarn) -> Self {
        Self { scaling: Scaling::Yarn(yarn), ..self }
    }

    /// The tensors that a file holds it in, each with the values that a checkpoint's config gives.
    pub fn tensors(&self) -> Vec<(&'static str, &[f32])> {
        let divisors = self.divisors.as_deref().map(|values| (DIVISORS_TENSOR, values));
        divisors.into_iter().chain(self.long.iter().flat_map(LongRope::tensors)).collect()
    }

    pub(super) fn scaled_linearly(self, factor: f32) -> Self {
        Self { scaling: Scaling::Linear { factor }, ..self }
    }

    pub(super) fn write_scaling(&self, params: &mut Params) {
        match self.scaling {
            Scaling::None | Scaling::Linear { factor: 1.0 } => {}
            Scaling::Linear { factor } => {
                params.write(SCALING_TYPE_KEY, "linear");
                params.set(SCALING_FACTOR, factor);
            }
            Scaling::Yarn(yarn) => yarn.write(params),
        }
    }

    fn read_keys(&mut self, params: &Params, context: usize) -> Result<()> {
        let older_factor = params.keys.positive("rope.scale_linear")?.unwrap_or(1.0);
        let factor = params.require(SCALING_FACTOR.or(older_factor))?;
        let original_context = params.require(ORIGINAL_CONTEXT.or(context))?;
        self.scaling = match params.keys.get(SCALING_TYPE_KEY)?.unwrap_or("linear") {
            "none" => Scaling::None,
            "linear" => Scaling::Linear { factor },
            "yarn" => Scaling::Yarn(Yarn { factor, original_context, ramp: Ramp::STANDARD }),
            other => return Err(params.keys.not_implemented(SCALING_TYPE_KEY, other)),
        };
        self.attention_factor = params.require(ATTENTION_FACTOR)?;
        self.divisors = params.file_tensor(DIVISORS_TENSOR).map(Tensor::to_f32);
        Ok(())
    }

    fn read_section(&mut self, params: &Params, section: Config, own_keys: &[&str]) -> Result<()> {
        let original_context = original_context(params, section)?;
        let keys_of_type: &[&str] = match scaling_type(section)? {
            "default" => {
                section.only("factor", [1])?;
                &[]
            }
            "linear" => {
                self.scaling = Scaling::Linear { factor: section.required_positive("factor")? };
                &[]
            }
            "llama3" => {
                self.read_llama3(section, original_context)?;
                &["low_freq_factor", "high_freq_factor"]
            }
            "yarn" => {
                self.read_yarn(section, original_context, params.outline.context)?;
                &[
                    "attention_factor",
                    "mscale",
                    "mscale_all_dim",
                    "beta_fast",
                    "beta_slow",
                    "truncate",
                    "finetuned",
                ]
            }
            other => bail!(
                "the type {other} is not implemented; use a model with linear, llama3, yarn or no scaling"
            ),
        };
        section.only_keys(&[&SECTION_KEYS, keys_of_type, own_keys].concat())
    }

    fn read_llama3(&mut self, section: Config, original_context: usize) -> Result<()> {
        let factor = section.required_positive("factor")?;
        let low = f64::from(section.required_positive("low_freq_factor")?);
        let high = f64::from(section.required_positive("high_freq_factor")?);
        ensure!(high >= low, "high_freq_factor is below low_freq_factor; correct it");
        self.divisors = Some(self.blend(factor.into(), |pair| {
            let turns = original_context as f64 * f64::from(self.plain_frequency(pair)) / TAU;
            (high - turns) / (high - low).max(1e-9)
        }));
        Ok(())
    }

    fn read_yarn(&mut self, section: Config, original_context: usize, context: usize) -> Result<()> {
        let factor = section.positive("factor")?.unwrap_or(context as f32 / original_context as f32);
        ensure!(factor >= 1.0, "factor is {factor}, but must be at least 1; correct it");
        let derived = match section.positive("mscale")?.zip(section.positive("mscale_all_dim")?) {
            Some((rotated, all)) => yarn_magnitude(factor, rotated) / yarn_magnitude(factor, all),
            None => yarn_magnitude(factor, 1.0),
        };
        let magnitude = section.positive("attention_factor")?.unwrap_or(derived);
        let yarn = Yarn { factor, original_context, ramp: Ramp::from_config(section)? };
        if yarn.ramp == Ramp::STANDARD {
            self.scaling = Scaling::Yarn(yarn);
            self.attention_factor = magnitude / yarn_magnitude(factor, 1.0);
        } else {
            self.divisors = Some(self.yarn_divisors(yarn));
            self.attention_factor = magnitude;
        }
        Ok(())
    }

    /// In F32, as transformers computes it.
    fn plain_frequency(&self, pair: usize) -> f32 {
        1.0 / self.base.powf((2 * pair) as f32 / self.dimensions as f32)
    }

    /// Divisors that move each frequency the given share, clamped to 0..=1, of the way to `1 / factor` of itself.
    fn blend(&self, factor: f64, share: impl Fn(usize) -> f64) -> Vec<f32> {
        let divisor = |pair| 1.0 / (1.0 - (1.0 - 1.0 / factor) * share(pair).clamp(0.0, 1.0));
        (0..self.dimensions / 2).map(|pair| divisor(pair) as f32).collect()
    }

    pub fn yarn_divisors(&self, yarn: Yarn) -> Vec<f32> {
        let dimensions = self.dimensions as f64;
        let pair_turning = |turns: f32| {
            dimensions * (yarn.original_context as f64 / (f64::from(turns) * TAU)).ln()
                / (2.0 * f64::from(self.base).ln())
        };
        let mut low = pair_turning(yarn.ramp.beta_fast).max(0.0);
        let mut high = pair_turning(yarn.ramp.beta_slow).min(dimensions - 1.0);
        if yarn.ramp.truncate {
            low = low.floor();
            high = high.ceil();
        }
        self.blend(yarn.factor.into(), |pair| (pair as f64 - low) / (high - low).max(0.001))
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.scaling, Scaling::None) && self.divisors.is_none()
    }

    /// Each frequency is also divided by its item of `divisors`, if it has one.
    pub fn rotation(&self, divisors: &[f32]) -> Rope {
        let pairs = self.dimensions / 2;
        let (scaled, magnitude) = match self.scaling {
            Scaling::None => (vec![1.0; pairs], 1.0),
            Scaling::Linear { factor } => (vec![factor; pairs], 1.0),
            Scaling::Yarn(yarn) => (self.yarn_divisors(yarn), yarn_magnitude(yarn.factor, 1.0)),
        };
        let frequency = |pair| self.plain_frequency(pair) / scaled[pair] / divisors.get(pair).unwrap_or(&1.0);
        Rope {
            head_dim: self.head_dim,
            pairing: self.pairing,
            frequencies: (0..pairs).map(frequency).collect(),
            magnitude: magnitude * self.attention_factor,
            growth: Growth::NONE,
        }
    }
}
