//! A stand-in hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{fs, thread};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

use crate::fixture::{Output, Scratch};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    None,
    /// No answer goes past the middle of a safetensors file.
    CutsWeights,
    /// Every other request for a file fails, and a long answer stops after 200 kB.
    Flaky,
    IgnoresRanges,
    /// Part of the weights is zeros, at the right length.
    ZeroesWeights,
    ShortensSettings,
    /// A proxy answers for the tokenizer's settings, with no hash.
    LoginPage,
    NewCommit,
    BusyUntil(Instant),
}

/// Serves each folder of the scratch folder as `org/<folder>`, to holders of the token `secret`.
#[derive(Clone)]
pub struct Hub {
    root: PathBuf,
    endpoint: String,
    quirk: Quirk,
    /// Each file that was asked for, with the number of bytes in the answer.
    served: Arc<Mutex<Vec<(String, usize)>>>,
}

fn send(mut stream: TcpStream, status: u16, header: &str, body: &[u8], length: usize) {
    let head =
        format!("HTTP/1.1 {status} -\r\n{header}Content-Length: {length}\r\nConnection: close\r\n\r\n");
    // A client that has what it wants may hang up early.
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}

/// As the hub gives them: SHA-256 for a large file, and Git's hash for a small one.
fn hash_headers(name: &str, file: &[u8]) -> String {
    let hash = match [".safetensors", ".bin", ".gguf"].iter().any(|ending| name.ends_with(ending)) {
        true => digest(&SHA256, file),
        false => {
            digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", file.len()).as_bytes(), file].concat())
        }
    };
    let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("X-Linked-Etag: \"{hex}\"\r\nX-Linked-Size: {}\r\n", file.len())
}

fn names_in(folder: &Path) -> Vec<String> {
    let names = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        match entry.path().is_dir() {
            true => names_in(&entry.path()).iter().map(|inner| format!("{name}/{inner}")).collect(),
            false => vec![name],
        }
    };
    folder.read_dir().unwrap().flatten().flat_map(names).collect()
}

impl Hub {
    pub fn serve(scratch: &Scratch, quirk: Quirk) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { root: scratch.path(""), endpoint, quirk, served: Arc::default() };
        let server = hub.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|stream| server.answer(stream)));
        hub
    }

    fn answer(&self, stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = request[0].split(' ').nth(1).unwrap();
        let range = request.iter().find_map(|line| {
            let (first, last) = line.split_once(": bytes=")?.1.split_once('-')?;
            Some((first.parse().unwrap(), last.parse().ok()))
        });
        let code = |status, code: &str| (status, format!("X-Error-Code: {code}\r\n"), Vec::new());
        let commit =
            if self.quirk == Quirk::NewCommit { COMMIT.replace('0', "f") } else { COMMIT.to_owned() };
        let (status, header, body) = match path.split('/').collect::<Vec<_>>()[1..] {
            _ if matches!(self.quirk, Quirk::BusyUntil(end) if Instant::now() < end) => {
                (429, "Retry-After: 4\r\n".to_owned(), Vec::new())
            }
            [.., "tokenizer_config.json"] if self.quirk == Quirk::LoginPage => {
                (200, String::new(), b"<!DOCTYPE html><title>Sign in</title>".to_vec())
            }
            ["api", "models", "org", model, ..] if !self.root.join(model).is_dir() => {
                code(401, "RepoNotFound")
            }
            _ if !request.iter().any(|line| line.ends_with("Bearer secret")) => code(401, "GatedRepo"),
            ["api", "models", "org", model, "revision", asked] if asked == "main" || asked == commit => {
                let names = names_in(&self.root.join(model));
                let names: Vec<_> = names.iter().map(|name| json!({ "rfilename": name })).collect();
                (200, String::new(), json!({ "sha": commit, "siblings": names }).to_string().into_bytes())
            }
            // The real hub redirects too, and a range has to survive that.
            ["org", model, "resolve", asked, ref name @ ..] if asked == commit => {
                let name = &name.join("/");
                let file = fs::read(self.root.join(model).join(name)).unwrap_or_default();
                (302, format!("Location: /store/{model}/{name}\r\n{}", hash_headers(name, &file)), Vec::new())
            }
            ["api", ..] => code(404, "RevisionNotFound"),
            ["store", model, ref name @ ..] => return self.send_file(stream, model, &name.join("/"), range),
            _ => (404, String::new(), Vec::new()),
        };
        send(stream, status, &header, &body, body.len());
    }

    fn send_file(&self, stream: TcpStream, model: &str, name: &str, range: Option<(usize, Option<usize>)>) {
        let Ok(mut file) = fs::read(self.root.join(model).join(name)) else {
            return send(stream, 404, "", &[], 0);
        };
        match (self.quirk, name) {
            (Quirk::ZeroesWeights, "model.safetensors" | "tiny-Q8_0.gguf") => {
                file[100_000..][..256 << 10].fill(0)
            }
            (Quirk::ShortensSettings, "tokenizer_config.json") => file.truncate(20),
            _ => {}
        }
        let size = file.len();
        let range = range.filter(|_| self.quirk != Quirk::IgnoresRanges);
        let mut served = self.served.lock().unwrap();
        let (first, end) =
            range.map_or((0, size), |(first, last)| (first, last.map_or(size, |last| size.min(last + 1))));
        let fails = self.quirk == Quirk::Flaky && served.len() % 2 == 1;
        let sent = match self.quirk {
            _ if fails => first,
            Quirk::CutsWeights if name.ends_with(".safetensors") || name.ends_with(".gguf") => {
                end.min(size / 2).max(first)
            }
            Quirk::Flaky => end.min(first + 200_000),
            _ => end,
        };
        served.push((format!("{model}/{name}"), sent - first));
        let header = format!("Content-Range: bytes {first}-{}/{size}\r\n", end.saturating_sub(1));
        match range {
            _ if fails => send(stream, 503, "", &[], 0),
            Some(_) => send(stream, 206, &header, &file[first..sent], end - first),
            None => send(stream, 200, "", &file[..sent], size),
        }
    }

    /// The bytes served so far from files whose `folder/name` ends in `suffix`.
    pub fn bytes_served(&self, suffix: &str) -> usize {
        self.served.lock().unwrap().iter().filter(|(name, _)| name.ends_with(suffix)).map(|file| file.1).sum()
    }

    #[track_caller]
    pub fn run(&self, scratch: &Scratch, line: &str, code: i32) -> Output {
        self.run_with_token(scratch, "secret", line, code)
    }

    #[track_caller]
    pub fn run_with_token(&self, scratch: &Scratch, token: &str, line: &str, code: i32) -> Output {
        Output::of(self.command(scratch, line).env("HF_TOKEN", token), code)
    }

    /// Temporary files go to the scratch folder, where a test can see what is left.
    pub fn command(&self, scratch: &Scratch, line: &str) -> Command {
        let mut command = scratch.command(line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint);
        command.env("NO_PROXY", "127.0.0.1").env("TMPDIR", &self.root);
        command
    }
}
