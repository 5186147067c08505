//! The environment variables that Hugging Face's own clients obey.

use std::path::PathBuf;
use std::{env, fs};

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

/// With `~` and variables expanded, which a shell does not do in quotes or in a service's settings.
fn path_setting(name: &str) -> Option<PathBuf> {
    let home = || user_home().into_os_string().into_string().ok();
    let path = setting(name)?;
    Some(shellexpand::full_with_context_no_errors(&path, home, |name| env::var(name).ok()).as_ref().into())
}

fn home() -> PathBuf {
    let cache = || path_setting("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path_setting("HF_HOME").unwrap_or_else(|| cache().join("huggingface"))
}

pub fn cache() -> PathBuf {
    let named = path_setting("HF_HUB_CACHE").or_else(|| path_setting("HUGGINGFACE_HUB_CACHE"));
    named.unwrap_or_else(|| home().join("hub"))
}

pub fn is_offline() -> bool {
    is_on(if setting("HF_HUB_OFFLINE").is_some() { "HF_HUB_OFFLINE" } else { "TRANSFORMERS_OFFLINE" })
}

pub fn endpoint() -> String {
    setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()).trim_end_matches('/').to_owned()
}

pub fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let stored =
        || fs::read_to_string(path_setting("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = setting("HF_TOKEN").or_else(|| setting("HUGGING_FACE_HUB_TOKEN")).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}
