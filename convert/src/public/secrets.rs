//! Tokens, passwords, and addresses that hold either.

use std::sync::LazyLock;

use regex::Regex;

const HIDDEN: &str = "[private]";
/// A shorter value of a variable could be an ordinary word.
const SHORTEST_SECRET: usize = 8;
const VARIABLE_ENDINGS: [&str; 5] = ["TOKEN", "SECRET", "PASSWORD", "API_KEY", "ACCESS_KEY"];

const SHAPES: [&str; 8] = [
    // An address with a user, a password or a signature is private as a whole.
    r"[A-Za-z][A-Za-z0-9+.-]*://[^\s/]*@\S*",
    r"(?:[A-Za-z][A-Za-z0-9+.-]*://)?[^\s/:@]+:[^\s/@][^\s@]*@\S+",
    r"[A-Za-z][A-Za-z0-9+.-]*://\S*[?&][A-Za-z0-9_-]*(?i-u:token|key|sig|secret|auth|pass|credential)[A-Za-z_-]*=\S*",
    r"(?:hf|api_org|gh[pousr])_[A-Za-z0-9]{20,}",
    r"(?:hf_oauth_|hf_jwt_|github_pat_|glpat-)[A-Za-z0-9_.-]{20,}",
    r"sk-(?:proj|ant)-[A-Za-z0-9_-]{20,}",
    r"(?-u:\b)sk-[A-Za-z0-9]{32,}",
    r"AKIA[A-Z0-9]{16}",
];

/// The secrets in this process's environment, the longest first.
fn in_environment() -> Vec<String> {
    let mut secrets = Vec::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().to_uppercase();
        let value = value.to_string_lossy().trim().to_owned();
        // Such as EOS_TOKEN=<|im_end|>.
        let is_of_vocabulary = value.starts_with(['<', '[']);
        let is_secret = VARIABLE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        if is_secret && !is_of_vocabulary && value.len() >= SHORTEST_SECRET {
            secrets.push(value);
        }
    }
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    secrets
}

pub fn hide(text: &str) -> String {
    static BY_SHAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&SHAPES.join("|")).expect("they are valid"));
    static KNOWN: LazyLock<Vec<String>> = LazyLock::new(in_environment);
    let text = BY_SHAPE.replace_all(text, HIDDEN).into_owned();
    KNOWN.iter().fold(text, |text, secret| text.replace(secret, HIDDEN))
}

/// Whether a setting of this name is a secret, whatever it holds. `eos_token` and its like are not.
pub fn is_named(name: &str) -> bool {
    const WORDS: [&str; 9] = [
        "auth_token",
        "access_token",
        "api_token",
        "hf_token",
        "hub_token",
        "api_key",
        "password",
        "secret",
        "username",
    ];
    let name = name.to_lowercase();
    name == "token" || name == "authorization" || WORDS.iter().any(|word| name.ends_with(word))
}
