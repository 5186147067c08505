//! LongRoPE, which has one table of divisors for short sequences and another for long ones.

use denforge_formats::{Context, Result, Tensor, ensure};

use super::*;

#[derive(Clone)]
pub struct LongRope {
    /// A sequence that is meant to grow past this takes the long table from its start.
    pub original_context: usize,
    short: Vec<f32>,
    long: Vec<f32>,
}

impl LongRope {
    pub const SHORT_TENSOR: &str = "rope_factors_short.weight";
    pub const LONG_TENSOR: &str = "rope_factors_long.weight";

    pub fn tensors(&self) -> [(&'static str, &[f32]); 2] {
        [(Self::LONG_TENSOR, &self.long), (Self::SHORT_TENSOR, &self.short)]
    }
}

impl RopeConfig {
    /// Rotates so many of a head's values, with LongRoPE if the model has it.
    pub fn read_long(params: &mut Params, dimensions: usize, original_context: usize) -> Result<Self> {
        let (key, section) = scaling_section(params.config)?;
        // Early releases call it by the other two names.
        let is_in_config = ["longrope", "su", "yarn"].contains(&scaling_type(section)?);
        let tensors = [LongRope::SHORT_TENSOR, LongRope::LONG_TENSOR].map(|name| params.file_tensor(name));
        let [short, long] = match tensors {
            [None, None] if is_in_config => tables(section, dimensions / 2).within(key)?,
            [None, None] => return Self::read_scaled(params, dimensions, RopeSettings::USUAL),
            _ => tensors.map(|tensor| tensor.map(Tensor::to_f32).unwrap_or_default()),
        };
        let mut rope = Self::read_plain(params, dimensions, ROPE_BASE)?;
        rope.attention_factor = params.derive(ATTENTION_FACTOR, |params| {
            let original = original_context as f64;
            let factor = section.number("factor")?.unwrap_or(params.outline.context as f64 / original);
            let derived = (1.0 + factor.max(1.0).ln() / original.max(2.0).ln()).sqrt();
            Ok(section.positive("attention_factor")?.unwrap_or(derived as f32))
        })?;
        rope.long = Some(LongRope { original_context, short, long });
        Ok(rope)
    }
}

/// The short one and the long one.
fn tables(section: Config, pairs: usize) -> Result<[Vec<f32>; 2]> {
    section.only_keys(&[&SECTION_KEYS[..], &["short_factor", "long_factor", "attention_factor"]].concat())?;
    let table = |key: &str| {
        let listed = section.list(key)?.unwrap_or_default();
        let numbers = listed.iter().map(|number| number.as_f64().unwrap_or(0.0) as f32);
        let divisors = Vec::from_iter(numbers);
        ensure!(
            divisors.len() == pairs && divisors.iter().all(config::is_positive),
            "{key} must be a list of {pairs} positive numbers; correct it"
        );
        Ok(divisors)
    };
    Ok([table("short_factor")?, table("long_factor")?])
}
