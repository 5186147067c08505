//! Rotary position encoding and its scalings, held in the form that llama.cpp computes.

use std::f64::consts::TAU;

use denforge_formats::{Context, Metadata, Result, Source, bail, ensure};
use denforge_kernels::{Pairing, Rope};

use crate::config::Config;
use crate::keys::Keys;

/// A divisor for each frequency.
pub const DIVISORS_TENSOR: &str = "rope_freqs.weight";
const SHARE: &str = "partial_rotary_factor";
const DEFAULT_BASE: f32 = 10_000.0;
/// The YaRN ramp that llama.cpp uses, whatever the file says.
pub const STANDARD_RAMP: Ramp = Ramp { beta_fast: 32.0, beta_slow: 1.0, truncate: true };

#[derive(Clone, Copy)]
enum Scaling {
    None,
    Linear { factor: f32 },
    Yarn { factor: f32, original_context: usize },
}

#[derive(Clone, Copy, PartialEq)]
pub struct Ramp {
    pub beta_fast: f32,
    pub beta_slow: f32,
    pub truncate: bool,
}

pub struct RopeConfig {
    head_dim: usize,
    /// How many of a head's values are rotated.
    pub dimensions: usize,
    pub pairing: Pairing,
    pub base: f32,
    scaling: Scaling,
    /// Multiplies cosines and sines, on top of YaRN's own correction.
    attention_factor: f32,
    /// The values of [`DIVISORS_TENSOR`], for scalings that no key can express.
    pub divisors: Option<Vec<f32>>,
}

fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.ln()
}

impl RopeConfig {
    /// Rotates whole heads in adjacent pairs, with no scaling.
    pub fn plain(dimensions: usize, base: f32) -> Self {
        let (pairing, scaling) = (Pairing::Adjacent, Scaling::None);
        Self {
            head_dim: dimensions,
            dimensions,
            pairing,
            base,
            scaling,
            attention_factor: 1.0,
            divisors: None,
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

    /// Reads `rope_theta` and `rope_scaling`, or their newer home, `rope_parameters`.
    pub fn from_config(config: Config, dimensions: usize, context: usize) -> Result<Self> {
        config.only(SHARE, &[1.into()])?;
        let (key, section) = Self::section(config)?;
        section.only(SHARE, &[1.into()]).within(key)?;
        Self::read(config, dimensions, context, &[])
    }

    /// As [`Self::from_config`], for the first `share` of a head [in halves](Self::in_halves), unless the
    /// config gives another share. The caller answers for `own_keys` of the section.
    pub fn from_partial_config(
        config: Config,
        (head_dim, share): (usize, f64),
        context: usize,
        own_keys: &[&str],
    ) -> Result<Self> {
        let share = Self::section(config)?.1.number(SHARE)?.or(config.number(SHARE)?).unwrap_or(share);
        ensure!(share <= 1.0, "{SHARE} is {share}, but must be at most 1; correct it");
        Self::read(config, (head_dim as f64 * share) as usize, context, own_keys)?.in_halves(head_dim)
    }

    /// Where the config keeps the scaling, and under which key. It may be empty.
    pub fn section(config: Config<'_>) -> Result<(&'static str, Config<'_>)> {
        Ok(match config.section("rope_scaling")? {
            Some(section) => ("rope_scaling", section),
            None => ("rope_parameters", config.section("rope_parameters")?.unwrap_or(Config::EMPTY)),
        })
    }

    fn read(config: Config, dimensions: usize, context: usize, own_keys: &[&str]) -> Result<Self> {
        let mut rope = Self::plain(dimensions, config.positive("rope_theta")?.unwrap_or(DEFAULT_BASE));
        let (key, section) = Self::section(config)?;
        rope.read_section(section, context, own_keys).within(key).map(|()| rope)
    }

    fn read_section(&mut self, section: Config, context: usize, own_keys: &[&str]) -> Result<()> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let only_keys = |of_type: &[&str]| {
            let common = ["rope_type", "type", "rope_theta", SHARE, "factor", ORIGINAL];
            section.only_keys(&[&common, of_type, own_keys].concat())
        };
        self.base = section.positive("rope_theta")?.unwrap_or(self.base);
        let original_context = section.size(ORIGINAL)?.unwrap_or(context);
        match section.text("rope_type")?.or(section.text("type")?).unwrap_or("default") {
            "default" => section.only("factor", &[1.into()]).and(only_keys(&[])),
            "linear" => {
                self.scaling = Scaling::Linear { factor: section.required_positive("factor")? };
                only_keys(&[])
            }
            "llama3" => {
                self.read_llama3(section, original_context)?;
                only_keys(&["low_freq_factor", "high_freq_factor"])
            }
            "yarn" => {
                self.read_yarn(section, original_context, context)?;
                only_keys(&[
                    "attention_factor",
                    "mscale",
                    "mscale_all_dim",
                    "beta_fast",
                    "beta_slow",
                    "truncate",
                    "finetuned",
                ])
            }
            other => bail!(
                "the type {other} is not implemented; use a model with linear, llama3, yarn or no scaling"
            ),
        }
    }

    fn read_llama3(&mut self, section: Config, original_context: usize) -> Result<()> {
        let number = |key| section.required_positive(key).map(f64::from);
        let (factor, low, high) =
            (number("factor")?, number("low_freq_factor")?, number("high_freq_factor")?);
        ensure!(high >= low, "high_freq_factor is below low_freq_factor; correct it");
        self.divisors = Some(self.blend(factor, |pair| {
            let turns = original_context as f64 * f64::from(self.plain_frequency(pair)) / TAU;
            (high - turns) / (high - low).max(1e-9)
        }));
        Ok(())
    }

    fn read_yarn(&mut self, section: Config, original_context: usize, context: usize) -> Result<()> {
        let factor = section.positive("factor")?.unwrap_or(context as f32 / original_context as f32);
        ensure!(factor >= 1.0, "factor is {factor}, but must be at least 1; correct it");
        let magnitude = match (
            section.positive("attention_factor")?,
            section.positive("mscale")?,
            section.positive("mscale_all_dim")?,
        ) {
            (Some(given), ..) => given,
            (None, Some(rotated), Some(all)) => yarn_magnitude(factor, rotated) / yarn_magnitude(factor, all),
            _ => yarn_magnitude(factor, 1.0),
        };
        let ramp = Ramp {
            beta_fast: section.positive("beta_fast")?.unwrap_or(STANDARD_RAMP.beta_fast),
            beta_slow: section.positive("beta_slow")?.unwrap_or(STANDARD_RAMP.beta_slow),
            truncate: section.flag("truncate")?.unwrap_or(STANDARD_RAMP.truncate),
        };
        if ramp == STANDARD_RAMP {
            self.scaling = Scaling::Yarn { factor, original_context };
            self.attention_factor = magnitude / yarn_magnitude(factor, 1.0);
        } else {
            self.divisors = Some(self.yarn_divisors(factor, original_context, ramp));
            self.attention_factor = magnitude;
        }
        Ok(())
    }

    pub fn from_keys(
        keys: Keys,
        dimensions: usize,
        context: usize,
        divisors: Option<Vec<f32>>,
    ) -> Result<Self> {
        let rotated = keys.size("rope.dimension_count")?.unwrap_or(dimensions);
        ensure!(
            rotated == dimensions,
            "{} is {rotated}, but heads have {dimensions}",
            keys.full("rope.dimension_count")
        );
        let factor =
            keys.positive("rope.scaling.factor")?.or(keys.positive("rope.scale_linear")?).unwrap_or(1.0);
        let original_context = keys.size("rope.scaling.original_context_length")?.unwrap_or(context);
        let scaling = match keys.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => Scaling::None,
            "linear" => Scaling::Linear { factor },
            "yarn" => Scaling::Yarn { factor, original_context },
            other => bail!("{} = {other} is not implemented", keys.full("rope.scaling.type")),
        };
        let base = keys.positive("rope.freq_base")?.unwrap_or(DEFAULT_BASE);
        let attention_factor = keys.positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        Ok(Self { scaling, attention_factor, divisors, ..Self::plain(dimensions, base) })
    }

    pub fn write_keys(&self, architecture: &str, metadata: &mut Metadata) {
        let key = |name: &str| format!("{architecture}.rope.{name}");
        metadata.set(key("dimension_count"), self.dimensions as u32);
        metadata.set(key("freq_base"), self.base);
        match self.scaling {
            Scaling::None | Scaling::Linear { factor: 1.0 } => {}
            Scaling::Linear { factor } => {
                metadata.set(key("scaling.type"), "linear");
                metadata.set(key("scaling.factor"), factor);
            }
            Scaling::Yarn { factor, original_context } => {
                metadata.set(key("scaling.type"), "yarn");
                metadata.set(key("scaling.factor"), factor);
                metadata.set(key("scaling.original_context_length"), original_context as u32);
            }
        }
        if self.attention_factor != 1.0 {
            metadata.set(key("scaling.attn_factor"), self.attention_factor);
        }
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

    fn yarn_divisors(&self, factor: f32, original_context: usize, ramp: Ramp) -> Vec<f32> {
        let dimensions = self.dimensions as f64;
        let pair_turning = |turns: f32| {
            dimensions * (original_context as f64 / (f64::from(turns) * TAU)).ln()
                / (2.0 * f64::from(self.base).ln())
        };
        let (low, high) = (pair_turning(ramp.beta_fast), pair_turning(ramp.beta_slow));
        let (low, high) = if ramp.truncate { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dimensions - 1.0));
        self.blend(factor.into(), |pair| (pair as f64 - low) / (high - low).max(0.001))
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.scaling, Scaling::None) && self.divisors.is_none()
    }

    /// Rotates only the last `dimensions` of a head. YaRN, if given, leaves the magnitude alone.
    pub fn trailing(head_dim: usize, dimensions: usize, base: f32, yarn: Option<(f32, usize, Ramp)>) -> Rope {
        let plain = Self::plain(dimensions, base);
        let divisors =
            yarn.map(|(factor, original_context, ramp)| plain.yarn_divisors(factor, original_context, ramp));
        let frequency =
            |pair| plain.plain_frequency(pair) / divisors.as_ref().map_or(1.0, |divisors| divisors[pair]);
        Rope {
            head_dim,
            pairing: Pairing::Adjacent,
            frequencies: (0..dimensions / 2).map(frequency).collect(),
            magnitude: 1.0,
        }
    }

    pub fn load(&self, source: &dyn Source) -> Result<Rope> {
        let pairs = self.dimensions / 2;
        let (scaled, magnitude) = match self.scaling {
            Scaling::None => (vec![1.0; pairs], 1.0),
            Scaling::Linear { factor } => (vec![factor; pairs], 1.0),
            Scaling::Yarn { factor, original_context } => {
                (self.yarn_divisors(factor, original_context, STANDARD_RAMP), yarn_magnitude(factor, 1.0))
            }
        };
        let stored =
            if self.divisors.is_some() { source.tensor(DIVISORS_TENSOR)?.to_f32() } else { vec![1.0; pairs] };
        let frequencies =
            (0..pairs).map(|pair| self.plain_frequency(pair) / scaled[pair] / stored[pair]).collect();
        Ok(Rope {
            head_dim: self.head_dim,
            pairing: self.pairing,
            frequencies,
            magnitude: magnitude * self.attention_factor,
        })
    }
}
