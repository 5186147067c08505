//! The text model inside a release that also takes images or sound.

use denforge_formats::Result;

use crate::config::Config;
use crate::params::Params;

pub const VISION_RULE: &str = "the vision tower is not part of the text model";
const AUDIO_RULE: &str = "the audio tower is not part of the text model";
pub const TOWER_RULES: [&str; 2] = [VISION_RULE, AUDIO_RULE];

const VISION_TOWERS: [&str; 7] = [
    "visual",
    "vision_tower",
    "embed_vision",
    "multi_modal_projector",
    "mm_projector",
    "vision_adapter",
    "vision_projection",
];
const AUDIO_TOWERS: [&str; 2] = ["audio_tower", "embed_audio"];

pub fn is_in_tower(name: &str) -> bool {
    name.split('.')
        .nth(1)
        .is_some_and(|module| VISION_TOWERS.contains(&module) || AUDIO_TOWERS.contains(&module))
}

/// The text model's part of a config, which may be all of it.
pub fn text_config(config: Config) -> Result<Config> {
    Ok(config.section("text_config")?.unwrap_or(config))
}

/// Leaves the towers out, and narrows the config to the text model's unless that is all there is.
/// Gives the whole config.
pub fn enter_text_model<'a>(params: &mut Params<'a>) -> Result<Config<'a>> {
    for tower in VISION_TOWERS {
        params.extras.leave_out(&format!("model.{tower}.*"), VISION_RULE);
    }
    for tower in AUDIO_TOWERS {
        params.extras.leave_out(&format!("model.{tower}.*"), AUDIO_RULE);
    }
    let outer = params.config;
    params.config = text_config(outer)?;
    params.tie_head(params.is_tied_in_config);
    Ok(outer)
}

/// Whether the head is tied, if the config says. Releases set the flag on either level, or on both.
pub fn tie_flag(config: Config) -> Result<Option<bool>> {
    let outer = config.flag("tie_word_embeddings")?;
    let inner = text_config(config)?.flag("tie_word_embeddings")?;
    Ok(outer.max(inner))
}

/// For a family whose head is its own unless the config ties it.
pub fn ties_head_if_told(config: Config) -> Result<bool> {
    Ok(tie_flag(config)?.unwrap_or(false))
}

pub fn ties_head_unless_told(config: Config) -> Result<bool> {
    Ok(tie_flag(config)?.unwrap_or(true))
}

/// The name that a tensor has in a release of the text model alone.
pub fn text_name(name: &str) -> String {
    name.strip_prefix("model.language_model.").map_or_else(|| name.to_owned(), |rest| format!("model.{rest}"))
}
