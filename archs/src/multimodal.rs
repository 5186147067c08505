//! The text model inside a release that also takes images or sound.

use denforge_formats::Result;

use crate::Checkpoint;
use crate::config::Config;

pub const SOURCE_EMBEDDING: &str = "model.embed_tokens.weight";
pub const SOURCE_HEAD: &str = "lm_head.weight";

/// A release of the text model alone has no nesting.
pub fn text_config(config: Config) -> Result<Config> {
    Ok(config.section("text_config")?.unwrap_or(config))
}

/// The name that a tensor has in a release of the text model alone.
pub fn text_name(name: &str) -> String {
    name.strip_prefix("model.language_model.").map_or_else(|| name.to_owned(), |rest| format!("model.{rest}"))
}

/// Releases set the flag on either level of the config, or on both.
pub fn is_tied(config: Config, checkpoint: &Checkpoint, by_default: bool) -> Result<bool> {
    const KEY: &str = "tie_word_embeddings";
    let flags = [config.flag(KEY)?, text_config(config)?.flag(KEY)?];
    let is_set = flags.contains(&Some(true)) || (by_default && flags == [None; 2]);
    Ok(is_set && checkpoint.repeats(SOURCE_HEAD, SOURCE_EMBEDDING))
}

pub fn drop_rule(name: &str, tied: bool) -> Option<&'static str> {
    match name.strip_prefix("model.").unwrap_or(name).split('.').next()? {
        "visual" | "vision_tower" | "vision_embedder" | "embed_vision" => {
            Some("the vision tower is not part of the text model")
        }
        "audio_tower" | "embed_audio" => Some("the audio tower is not part of the text model"),
        _ => (tied && name == SOURCE_HEAD).then_some("the head equals the embedding"),
    }
}
