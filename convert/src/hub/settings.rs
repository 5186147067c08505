//! The environment variables that Hugging Face's own clients obey.

use std::path::PathBuf;
use std::{env, fs};

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let cache = || {
        setting("XDG_CACHE_HOME")
            .map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
    };
    setting("HF_HOME").map_or_else(|| cache().join("huggingface"), PathBuf::from)
}

pub fn cache() -> PathBuf {
    setting("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from)
}

pub fn is_offline() -> bool {
    setting("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

pub fn endpoint() -> String {
    setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned())
}

pub fn token() -> Option<String> {
    let token = setting("HF_TOKEN").or_else(|| fs::read_to_string(home().join("token")).ok());
    token.map(|token| token.trim().to_owned())
}
