//! Downloads checkpoints into the cache that Hugging Face's own clients use, under their settings.

use std::env;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use denforge_archs::Architecture;
use denforge_formats::safetensors::{INDEX_FILE, SINGLE_FILE, shard_names};
use denforge_formats::{Context, Error, Result, ensure, file, invalid};
use denforge_runtime::Progress;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

use crate::PendingFile;

const SMALL_FILES: [&str; 8] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];

pub struct Repository {
    pub id: String,
    revision: String,
}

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

/// Safe as one part of a URL and of a path.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Repository {
    /// Reads `org/name` or `org/name@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = id.split_once('/')?;
        let valid = [owner, name].into_iter().chain(revision.split('/')).all(is_plain_name);
        valid.then(|| Self { id: id.to_owned(), revision: revision.to_owned() })
    }

    fn folder(&self) -> PathBuf {
        let cache = setting("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        cache.join(format!("models--{}", self.id.replace('/', "--")))
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    fn reference_file(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    fn cached(&self) -> Option<(PathBuf, String)> {
        let commit = if is_commit(&self.revision) {
            self.revision.clone()
        } else {
            fs::read_to_string(self.reference_file()).ok()?
        };
        let snapshot = self.snapshot(commit.trim());
        let has_weights = [SINGLE_FILE, INDEX_FILE].iter().any(|name| snapshot.join(name).exists());
        has_weights.then(|| (snapshot, commit.trim().to_owned()))
    }

    /// The checkpoint's folder and its commit.
    pub fn fetch(&self, progress: &dyn Progress) -> Result<(PathBuf, String)> {
        if setting("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
        {
            let absent = || {
                Error::environment(format!(
                    "{}: is not in the cache and HF_HUB_OFFLINE is set; unset it",
                    self.id
                ))
            };
            return self.cached().ok_or_else(absent);
        }
        let client = Client::new();
        let (commit, files) = match (client.list(self).within(&self.id), self.cached()) {
            (Err(error), Some(cached)) => {
                progress.warn(&format!("{error}. Using the cached copy"));
                return Ok(cached);
            }
            (listing, _) => listing?,
        };
        let snapshot = self.snapshot(&commit);
        let has = |name: &str| files.iter().any(|file| file == name);
        let get = |name: &str| {
            client
                .download(&format!("{}/resolve/{commit}/{name}", self.id), &snapshot.join(name), progress)
                .within(format!("{}: {name}", self.id))
        };

        ensure!(has("config.json"), "{}: has no config.json; name a transformers checkpoint", self.id);
        get("config.json")?;
        Architecture::recognise(&file::read_json(&snapshot.join("config.json"))?).within(&self.id)?;
        ensure!(
            has(SINGLE_FILE) || has(INDEX_FILE),
            "{}: has no safetensors weights; name a repository that does",
            self.id
        );
        SMALL_FILES.into_iter().filter(|name| has(name)).try_for_each(get)?;
        if has(SINGLE_FILE) {
            get(SINGLE_FILE)?;
        } else {
            get(INDEX_FILE)?;
            shard_names(&snapshot.join(INDEX_FILE))?.iter().try_for_each(|name| get(name))?;
        }
        if self.revision != commit {
            store(&self.reference_file(), commit.as_bytes(), 0, progress)?;
        }
        Ok((snapshot, commit))
    }
}

struct Client {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds minutes sooner than aws-lc"
    )]
    fn new() -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("denforge/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)));
        let token = setting("HF_TOKEN").or_else(|| fs::read_to_string(home().join("token")).ok());
        Self {
            agent: config.build().into(),
            endpoint: setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()),
            token: token.map(|token| token.trim().to_owned()),
        }
    }

    fn get(&self, path: &str) -> Result<ureq::Body> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint.trim_end_matches('/')));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        request.call().map(ureq::http::Response::into_body).map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => invalid!(
                "is no local path, and Hugging Face does not serve it (HTTP {status}); check the name, and for a \
                 gated or private model accept its terms and set HF_TOKEN"
            ),
            other => self.unreachable(other),
        })
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::environment(format!(
            "cannot download from {} ({cause}); check the network and try again",
            self.endpoint
        ))
    }

    /// The commit that a revision names, and the files in it.
    fn list(&self, repository: &Repository) -> Result<(String, Vec<String>)> {
        let path =
            format!("api/models/{}/revision/{}", repository.id, repository.revision.replace('/', "%2F"));
        let text = self.get(&path)?.read_to_string().map_err(|error| self.unreachable(error))?;
        let json: serde_json::Value = serde_json::from_str(&text).map_err(|error| self.unreachable(error))?;
        let commit = json["sha"]
            .as_str()
            .filter(|commit| is_commit(commit))
            .ok_or_else(|| self.unreachable("its answer names no commit"))?;
        let files =
            json["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.to_owned(), files.map(str::to_owned).collect()))
    }

    fn download(&self, path: &str, target: &Path, progress: &dyn Progress) -> Result<()> {
        if target.exists() {
            return Ok(());
        }
        let body = self.get(path)?;
        let name = target.file_name().unwrap_or_default().display();
        let bytes = body.content_length().unwrap_or(0);
        progress.begin(&format!("downloading {name}"), bytes);
        store(target, body.into_reader(), bytes, progress)
    }
}

/// Writes a file of the cache whole or not at all. `bytes` is its size, or 0 if that is unknown.
fn store(target: &Path, mut from: impl Read, bytes: u64, progress: &dyn Progress) -> Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target)).map_err(|error| Error::writing(target, &error))?;
    let (pending, mut buffer) = (PendingFile::beside(target, bytes)?, vec![0; 1 << 20]);
    loop {
        let broken = |error| Error::environment(format!("the download broke off ({error}); try again"));
        match from.read(&mut buffer).map_err(broken)? {
            0 => return pending.keep_as(target),
            length => {
                pending
                    .file()
                    .write_all(&buffer[..length])
                    .map_err(|error| Error::writing(target, &error))?;
                progress.advance(length as u64);
            }
        }
    }
}
