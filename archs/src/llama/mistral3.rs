//! Mistral 3: Mistral beside a vision tower. In Ministral 3, queries also grow with their position.

use denforge_formats::Result;
use denforge_kernels::Growth;

use super::decoder::{self, NORM_EPSILON, Variation};
use super::{ORIGINAL, window};
use crate::config::Config;
use crate::family::Family;
use crate::layers::Block;
use crate::multimodal;
use crate::params::*;

pub const FAMILY: Family = Family {
    respell: multimodal::text_name,
    ties_head: multimodal::ties_head_unless_told,
    ..Family::new("mistral3", &["Mistral3ForConditionalGeneration", "mistral3"])
};
pub const TEXT: Family = Family::new("mistral3", &["Ministral3ForCausalLM", "ministral3"]);

const GROWTH_IN_CONFIG: &str = "llama_4_scaling_beta";
const GROWTH: Param<f32> = positive("attention.temperature_scale");
const SETTINGS: RopeSettings = RopeSettings {
    own_keys: &[GROWTH_IN_CONFIG, "max_position_embeddings"],
    has_yarn_weight: true,
    ..RopeSettings::USUAL
};

pub fn read(params: &mut Params) -> Result<Vec<Block>> {
    let outer = multimodal::enter_text_model(params)?;
    let config = params.config;
    config.only("model_type", ["mistral", "ministral3"])?;
    config.refuse("layer_types")?;
    let is_ministral = !outer.mentions("text_config") || config.text("model_type")? == Some("ministral3");
    let variation = if is_ministral {
        // Its defaults here are those of one release, and a config that was saved whole has them.
        if !params.is_file() && scaling_section(config)?.1.keys().next().is_none() {
            return Err(crate::config::missing("rope_parameters"));
        }
        let windows = |config: Config, layers| Ok(vec![config.size("sliding_window")?; layers]);
        Variation {
            context: 262_144,
            head_dim: HEAD_DIM.default(128),
            epsilon: NORM_EPSILON.default(1e-5),
            windows,
            ..ORIGINAL
        }
    } else {
        Variation {
            context: 131_072,
            windows: |config, layers| Ok(vec![window(config)?; layers]),
            ..ORIGINAL
        }
    };
    decoder::read(params, Variation { rope, ..variation })
}

fn rope(params: &mut Params, head_dim: usize) -> Result<RopeConfig> {
    // llama.cpp takes other ramps from these keys. Those of a checkpoint become a table of divisors.
    params.keys.only(BETA_FAST.key, Ramp::STANDARD.beta_fast)?;
    params.keys.only(BETA_SLOW.key, Ramp::STANDARD.beta_slow)?;
    let mut rope = RopeConfig::read(params, head_dim, SETTINGS)?;
    let (_, section) = scaling_section(params.config)?;
    let in_config = section.number(GROWTH_IN_CONFIG)?.map(|weight| weight as f32);
    if let Some(weight) = in_config.filter(|&weight| weight > 0.0).or(params.find(GROWTH)?) {
        let usual = ORIGINAL_CONTEXT.file_default(params.outline.context);
        let period = params.derive(usual, |params| original_context(params, section))?;
        rope.growth = Growth { weight: params.set(GROWTH, weight), period };
    }
    Ok(rope)
}
