//! The hub's HTTP interface: listings, whole files and the starts of files.

use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use denforge_formats::{Error, Result, invalid};
use denforge_runtime::Progress;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

use super::{Repository, is_commit, settings};
use crate::PendingFile;

pub struct Client {
    agent: ureq::Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds minutes sooner than aws-lc"
    )]
    pub fn new() -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("denforge/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)));
        Self { agent: config.build().into(), endpoint: settings::endpoint(), token: settings::token() }
    }

    fn get(&self, path: &str, first_bytes: Option<u64>) -> Result<Response<ureq::Body>> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint.trim_end_matches('/')));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(count) = first_bytes {
            request = request.header("Range", format!("bytes=0-{}", count - 1));
        }
        request.call().map_err(|error| match error {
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
    pub fn list(&self, repository: &Repository) -> Result<(String, Vec<String>)> {
        let path =
            format!("api/models/{}/revision/{}", repository.id, repository.revision.replace('/', "%2F"));
        let text =
            self.get(&path, None)?.into_body().read_to_string().map_err(|error| self.unreachable(error))?;
        let json: serde_json::Value = serde_json::from_str(&text).map_err(|error| self.unreachable(error))?;
        let commit = json["sha"]
            .as_str()
            .filter(|commit| is_commit(commit))
            .ok_or_else(|| self.unreachable("its answer names no commit"))?;
        let files =
            json["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.to_owned(), files.map(str::to_owned).collect()))
    }

    /// Up to `count` bytes from the start of a file, and its whole size. A server may ignore the range.
    pub fn start_of(&self, path: &str, count: u64) -> Result<(Vec<u8>, u64)> {
        let response = self.get(path, Some(count))?;
        let size = if response.status() == StatusCode::PARTIAL_CONTENT {
            let range = response.headers().get("Content-Range").and_then(|range| range.to_str().ok());
            range.and_then(|range| range.strip_prefix("bytes 0-")?.split_once('/')?.1.parse().ok())
        } else {
            response.body().content_length()
        };
        let size = size.ok_or_else(|| self.unreachable("its answer does not give the file's size"))?;
        let mut start = vec![0; count.min(size) as usize];
        response.into_body().into_reader().read_exact(&mut start).map_err(broke_off)?;
        Ok((start, size))
    }

    pub fn download(&self, path: &str, target: &Path, progress: &dyn Progress) -> Result<()> {
        if target.exists() {
            return Ok(());
        }
        let body = self.get(path, None)?.into_body();
        let name = target.file_name().unwrap_or_default().display();
        let bytes = body.content_length().unwrap_or(0);
        progress.begin(&format!("downloading {name}"), bytes);
        store(target, body.into_reader(), bytes, progress)
    }
}

/// Writes a file of the cache whole or not at all. `bytes` is its size, or 0 if that is unknown.
pub fn store(target: &Path, mut from: impl Read, bytes: u64, progress: &dyn Progress) -> Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target)).map_err(|error| Error::writing(target, &error))?;
    let (pending, mut buffer) = (PendingFile::beside(target, bytes)?, vec![0; 1 << 20]);
    loop {
        match from.read(&mut buffer).map_err(broke_off)? {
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

fn broke_off(error: io::Error) -> Error {
    Error::environment(format!("the download broke off ({error}); try again"))
}
