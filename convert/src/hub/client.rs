//! The hub's HTTP interface: listings, whole files and the starts of files.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use denforge_formats::{Error, Result, invalid};
use denforge_runtime::Progress;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

use super::{Repository, is_commit, settings};

/// Tries in a row that may bring nothing. The wait between them doubles.
const TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// A stalled connection is given up after this long. A slow one is cut too, and goes on where it was.
const BODY_TIME: Duration = Duration::from_secs(300);

pub struct Failure {
    error: Error,
    /// Whether another try may succeed.
    is_passing: bool,
}

impl Failure {
    pub fn broke_off(cause: impl Display) -> Self {
        let message = format!("the download broke off ({cause}); the same command goes on from there");
        Self { error: Error::environment(message), is_passing: true }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_passing: false }
    }
}

/// A try after which `fetched` is larger than ever does not count.
pub fn retrying<T>(
    progress: &dyn Progress,
    fetched: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let (mut tries, mut most) = (0, fetched());
    loop {
        let Failure { error, is_passing } = match attempt() {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        tries = if fetched() > most { 0 } else { tries + 1 };
        most = most.max(fetched());
        if !is_passing || tries == TRIES {
            return Err(error);
        }
        if tries > 0 {
            progress
                .warn(&format!("{}; trying again", error.to_string().split(';').next().unwrap_or_default()));
            std::thread::sleep(FIRST_WAIT * (1 << tries) / 2);
        }
    }
}

fn header<'a>(response: &'a Response<ureq::Body>, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Where the answer starts in the file, and the file's size. A server may ignore a range.
fn span(response: &Response<ureq::Body>) -> Option<(u64, Option<u64>)> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some((0, response.body().content_length()));
    }
    let (start, rest) = header(response, "Content-Range").strip_prefix("bytes ")?.split_once('-')?;
    Some((start.parse().ok()?, rest.split_once('/')?.1.parse().ok()))
}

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
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(BODY_TIME))
            .timeout_recv_body(Some(BODY_TIME));
        Self { agent: config.build().into(), endpoint: settings::endpoint(), token: settings::token() }
    }

    fn get(&self, path: &str, range: Option<String>) -> Result<Response<ureq::Body>, Failure> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint.trim_end_matches('/')));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={range}"));
        }
        let response = request.call().map_err(|error| {
            use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
            // With no network at all, or nobody listening, waiting is of no use.
            let is_passing = matches!(&error, ureq::Error::Io(cause)
                if matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof));
            Failure { error: self.unreachable(error), is_passing }
        })?;
        match response.status().as_u16() {
            200..300 | 416 => Ok(response),
            status @ (401 | 403 | 404) => Err(self.refusal(status, header(&response, "X-Error-Code")).into()),
            status => Err(Failure {
                error: self.unreachable(format!("HTTP {status}")),
                is_passing: matches!(status, 408 | 429 | 500..),
            }),
        }
    }

    /// The hub answers 401 for a private model and for a missing one alike, and tells them apart in `code`.
    fn refusal(&self, status: u16, code: &str) -> Error {
        let access = match self.token {
            Some(_) => "accept its terms on its page, and check that HF_TOKEN is valid and of that account",
            None => "accept its terms on its page, and set HF_TOKEN",
        };
        match (code, status) {
            ("RevisionNotFound", _) => invalid!("has no such revision; check what follows the @"),
            ("EntryNotFound", _) => invalid!("is not in the repository; name another revision"),
            ("RepoNotFound", _) | ("", 404) => invalid!(
                "is no local path, and was not found on Hugging Face (HTTP {status}); check the name, and for a \
                 private model set HF_TOKEN"
            ),
            _ => invalid!("is gated, and access was refused (HTTP {status}); {access}"),
        }
    }

    fn unreachable(&self, cause: impl Display) -> Error {
        Error::environment(format!(
            "cannot download from {} ({cause}); check the network and try again",
            self.endpoint
        ))
    }

    /// The commit that a revision names, and the files in it.
    pub fn list(&self, repository: &Repository, progress: &dyn Progress) -> Result<(String, Vec<String>)> {
        let path =
            format!("api/models/{}/revision/{}", repository.id, repository.revision.replace('/', "%2F"));
        let fetch = || self.get(&path, None)?.into_body().read_to_string().map_err(Failure::broke_off);
        let text = retrying(progress, || 0, fetch)?;
        let json: serde_json::Value = serde_json::from_str(&text).map_err(|error| self.unreachable(error))?;
        let commit = json["sha"]
            .as_str()
            .filter(|commit| is_commit(commit))
            .ok_or_else(|| self.unreachable("its answer names no commit"))?;
        let files =
            json["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.to_owned(), files.map(str::to_owned).collect()))
    }

    /// Up to `count` bytes from the start of a file, and its whole size.
    pub fn start_of(&self, path: &str, count: u64) -> Result<(Vec<u8>, u64), Failure> {
        let response = self.get(path, Some(format!("0-{}", count - 1)))?;
        let Some((0, Some(size))) = span(&response) else {
            return Err(self.unreachable("its answer does not give the file's size").into());
        };
        let mut start = vec![0; count.min(size) as usize];
        response.into_body().into_reader().read_exact(&mut start).map_err(Failure::broke_off)?;
        Ok((start, size))
    }

    /// A file from `offset` or from before: where the answer starts, the file's size if known, and the bytes.
    pub fn rest_of(&self, path: &str, offset: u64) -> Result<(u64, Option<u64>, impl Read + use<>), Failure> {
        // Asking for the last byte again keeps the range valid if the file is whole already.
        let mut response = self.get(path, offset.checked_sub(1).map(|start| format!("{start}-")))?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            response = self.get(path, None)?;
        }
        match span(&response).filter(|&(start, _)| start <= offset && response.status().is_success()) {
            Some((start, size)) => Ok((start, size, response.into_body().into_reader())),
            None => Err(self.unreachable("it answers with another range than was asked for").into()),
        }
    }
}
