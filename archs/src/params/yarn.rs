//! The parameters of YaRN, which stretches the slow rotations for a longer context.

use denforge_formats::{Result, bail};

use super::*;

pub const BETA_FAST: Param<f32> = positive("rope.scaling.yarn_beta_fast").or(Ramp::STANDARD.beta_fast);
pub const BETA_SLOW: Param<f32> = positive("rope.scaling.yarn_beta_slow").or(Ramp::STANDARD.beta_slow);

#[derive(Clone, Copy)]
pub struct Yarn {
    pub factor: f32,
    pub original_context: usize,
    pub ramp: Ramp,
}

impl Yarn {
    /// For a model that has no other kind of scaling. The caller answers for `own_keys` of the section.
    pub fn read(params: &Params, section: Config, own_keys: &[&str]) -> Result<Option<Self>> {
        section.only("truncate", [true])?;
        Self::read_with_any_ramp(params, section, own_keys)
    }

    /// The same, where a config may have the ramp between two whole pairs. No usual key says so of a file.
    pub fn read_with_any_ramp(params: &Params, section: Config, own_keys: &[&str]) -> Result<Option<Self>> {
        if params.is_file() {
            return Self::from_keys(params);
        }
        section
            .only_keys(&[&SECTION_KEYS[..], &["truncate", "beta_fast", "beta_slow"], own_keys].concat())?;
        match scaling_type(section)? {
            "default" => section.only("factor", [1]).map(|()| None),
            "yarn" => Ok(Some(Self {
                factor: section.required_positive("factor")?,
                original_context: original_context(params, section)?,
                ramp: Ramp::from_config(section)?,
            })),
            other => bail!("the type {other} is not implemented; use a model with yarn or no scaling"),
        }
    }

    fn from_keys(params: &Params) -> Result<Option<Self>> {
        let factor = params.require(SCALING_FACTOR.or(1.0))?;
        match params.keys.get(SCALING_TYPE_KEY)? {
            Some("none") => Ok(None),
            None | Some("linear") if factor == 1.0 => Ok(None),
            // ds4's own reader takes a factor for YaRN without asking the type.
            None | Some("yarn") => Ok(Some(Self {
                factor,
                original_context: params.require(ORIGINAL_CONTEXT.or(params.outline.context))?,
                ramp: Ramp {
                    beta_fast: params.require(BETA_FAST)?,
                    beta_slow: params.require(BETA_SLOW)?,
                    truncate: true,
                },
            })),
            Some(other) => Err(params.keys.not_implemented(SCALING_TYPE_KEY, other)),
        }
    }

    /// All but the ramp, which llama.cpp does not read.
    pub fn write(self, params: &mut Params) {
        params.write(SCALING_TYPE_KEY, "yarn");
        params.set(SCALING_FACTOR, self.factor);
        params.set(ORIGINAL_CONTEXT, self.original_context);
    }

    pub fn write_with_ramp(self, params: &mut Params) {
        self.write(params);
        params.set(BETA_FAST, self.ramp.beta_fast);
        params.set(BETA_SLOW, self.ramp.beta_slow);
        params.not_for_gguf(
            Ramp { truncate: true, ..self.ramp } != Ramp::STANDARD,
            "YaRN's beta_fast and beta_slow are not 32 and 1, which llama.cpp would silently use",
        );
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Ramp {
    pub beta_fast: f32,
    pub beta_slow: f32,
    pub truncate: bool,
}

impl Ramp {
    /// The one that llama.cpp uses, whatever the file says.
    pub const STANDARD: Self = Self { beta_fast: 32.0, beta_slow: 1.0, truncate: true };

    pub fn from_config(section: Config) -> Result<Self> {
        Ok(Self {
            beta_fast: section.positive("beta_fast")?.unwrap_or(Self::STANDARD.beta_fast),
            beta_slow: section.positive("beta_slow")?.unwrap_or(Self::STANDARD.beta_slow),
            truncate: section.flag("truncate")?.unwrap_or(Self::STANDARD.truncate),
        })
    }
}
