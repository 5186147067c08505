//! The hub's HTTP interface: listings, whole files and the starts of files.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use denforge_formats::{Error, Result, invalid};
use denforge_runtime::Progress;
use ureq::RequestBuilder;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;

use super::hash::Hash;
use super::{Repository, is_commit, settings};

/// Tries in a row that may bring nothing. The wait between them doubles.
const TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// A stalled connection is given up after this long. A slow one is cut too, and goes on where it was.
const BODY_TIME: Duration = Duration::from_secs(300);

/// A server that asks for more patience than this in all is given up.
const MOST_WAITING: Duration = Duration::from_secs(900);
const MOST_REDIRECTS: usize = 5;
const REMEDY: &str = "check the network and try again";

pub enum Failure {
    Final(Error),
    /// Another try may succeed.
    Passing {
        cause: String,
        remedy: &'static str,
    },
    /// The server has said when to come back.
    Busy(Duration),
}

impl Failure {
    pub fn broke_off(cause: impl Display) -> Self {
        let cause = format!("the download broke off ({cause})");
        Self::Passing { cause, remedy: "the same command goes on from there" }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// A try after which `fetched` is larger than ever does not count.
pub fn retrying<T>(
    progress: &dyn Progress,
    fetched: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut tries = 0;
    let mut most = fetched();
    let mut waited = Duration::ZERO;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Busy(wait)) => {
                let problem =
                    format!("the hub limits the rate of requests, and asks for {} s", wait.as_secs());
                waited = waited.saturating_add(wait);
                if waited > MOST_WAITING {
                    let remedy = "try again later, or set HF_TOKEN for a higher limit";
                    return Err(Error::environment(format!("{problem}; {remedy}")));
                }
                progress.warn(&format!("{problem}; waiting"));
                for _ in 0..wait.as_secs() {
                    progress.step(0)?;
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
            Err(Failure::Passing { .. }) if fetched() > most => {
                most = fetched();
                tries = 0;
            }
            Err(Failure::Passing { cause, remedy }) => {
                tries += 1;
                if tries == TRIES {
                    return Err(Error::environment(format!("{cause}; {remedy}")));
                }
                progress.warn(&format!("{cause}; trying again"));
                std::thread::sleep(FIRST_WAIT * (1 << tries) / 2);
            }
        }
    }
}

/// From `Retry-After`, in seconds or as a date, or from the hub's `RateLimit: "api";r=0;t=55`.
fn wait_asked(response: &Response<ureq::Body>) -> Option<Duration> {
    let retry_after = header(response, "Retry-After");
    let until_date = || {
        let date = jiff::fmt::rfc2822::parse(retry_after).ok()?;
        Some((date.timestamp().as_second() - jiff::Timestamp::now().as_second()).max(0) as u64)
    };
    let until_reset = || {
        let mut fields = header(response, "RateLimit").split(';');
        let seconds = fields.find_map(|field| field.trim().strip_prefix("t=")?.parse().ok());
        seconds.filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS)
    };
    let seconds = retry_after.parse().ok().or_else(until_date).or_else(until_reset)?;
    Some(Duration::from_secs(seconds.max(1)))
}

/// What the hub says of a file before it is fetched. A mirror may say nothing.
#[derive(Default)]
pub struct Description {
    pub hash: Option<Hash>,
    pub size: Option<u64>,
}

/// Some of a file, up to its end.
pub struct Answer {
    pub start: u64,
    /// Of the whole file.
    pub size: Option<u64>,
    pub body: ureq::BodyReader<'static>,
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
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={range}"));
        }
        self.send(request)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<ureq::Body>, Failure> {
        let is_hub =
            request.uri_ref().is_some_and(|uri| uri.to_string().starts_with(&format!("{}/", self.endpoint)));
        if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let passing =
            |cause: &dyn Display| Failure::Passing { cause: self.cannot_download(cause), remedy: REMEDY };
        let response = request.call().map_err(|error| {
            use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
            // With no network at all, or nobody listening, waiting is of no use.
            let is_passing = matches!(&error, ureq::Error::Io(cause)
                if matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof));
            if is_passing { passing(&error) } else { self.unreachable(error).into() }
        })?;
        match response.status().as_u16() {
            200..=399 | 416 => Ok(response),
            // Some mirrors know no HEAD.
            405 | 501 => Ok(response),
            status @ (401 | 403 | 404) => Err(self.refusal(status, header(&response, "X-Error-Code")).into()),
            status @ (408 | 429 | 500..) => {
                Err(wait_asked(&response).map_or_else(|| passing(&format!("HTTP {status}")), Failure::Busy))
            }
            status => Err(self.unreachable(format!("HTTP {status}")).into()),
        }
    }

    /// The hub gives a large file's hash as it redirects to its store, whose own tags mean something else.
    pub fn describe(&self, path: &str) -> Result<Description, Failure> {
        let mut address = format!("{}/{path}", self.endpoint);
        for _ in 0..MOST_REDIRECTS {
            let request = self.agent.head(&address).config().max_redirects(0).build();
            let response = self.send(request)?;
            let size = |name| header(&response, name).parse().ok();
            if let hash @ Some(_) = Hash::parse(header(&response, "X-Linked-Etag")) {
                return Ok(Description { hash, size: size("X-Linked-Size") });
            }
            if response.status().is_success() {
                let size = size("Content-Length").filter(|&size| size > 0);
                return Ok(Description { hash: Hash::parse(header(&response, "ETag")), size });
            }
            let location = header(&response, "Location");
            if location.starts_with('/') {
                let origin: Vec<&str> = address.split('/').take(3).collect();
                address = origin.join("/") + location;
            } else if matches!(response.status().as_u16(), 301 | 307 | 308) {
                address = location.to_owned();
            } else {
                break;
            }
        }
        Ok(Description::default())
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

    fn cannot_download(&self, cause: impl Display) -> String {
        format!("cannot download from {} ({cause})", self.endpoint)
    }

    fn unreachable(&self, cause: impl Display) -> Error {
        Error::environment(format!("{}; {REMEDY}", self.cannot_download(cause)))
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

    /// A file from `offset` or from before.
    pub fn rest_of(&self, path: &str, offset: u64) -> Result<Answer, Failure> {
        // Asking for the last byte again keeps the range valid if the file is whole already.
        let mut response = self.get(path, offset.checked_sub(1).map(|start| format!("{start}-")))?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            response = self.get(path, None)?;
        }
        match span(&response).filter(|&(start, _)| start <= offset && response.status().is_success()) {
            Some((start, size)) => Ok(Answer { start, size, body: response.into_body().into_reader() }),
            None => Err(self.unreachable("it answers with another range than was asked for").into()),
        }
    }
}
