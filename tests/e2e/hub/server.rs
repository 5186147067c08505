//! A stand-in hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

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
        let (status, header, body) = match path.split('/').collect::<Vec<_>>()[1..] {
            ["api", "models", "org", model, ..] if !self.root.join(model).is_dir() => {
                code(401, "RepoNotFound")
            }
            _ if !request.iter().any(|line| line.ends_with("Bearer secret")) => code(401, "GatedRepo"),
            ["api", "models", "org", model, "revision", "main"] => {
                let files = self.root.join(model).read_dir().unwrap().flatten();
                let names: Vec<_> =
                    files.map(|file| json!({ "rfilename": file.file_name().to_str() })).collect();
                (200, String::new(), json!({ "sha": COMMIT, "siblings": names }).to_string().into_bytes())
            }
            // The real hub redirects too, and a range has to survive that.
            ["org", model, "resolve", COMMIT, name] => {
                (302, format!("Location: /store/{model}/{name}\r\n"), Vec::new())
            }
            ["api", ..] => code(404, "RevisionNotFound"),
            ["store", model, name] => return self.send_file(stream, model, name, range),
            _ => (404, String::new(), Vec::new()),
        };
        send(stream, status, &header, &body, body.len());
    }

    fn send_file(&self, stream: TcpStream, model: &str, name: &str, range: Option<(usize, Option<usize>)>) {
        let Ok(file) = fs::read(self.root.join(model).join(name)) else {
            return send(stream, 404, "", &[], 0);
        };
        let (size, range, mut served) =
            (file.len(), range.filter(|_| self.quirk != Quirk::IgnoresRanges), self.served.lock().unwrap());
        let (first, end) =
            range.map_or((0, size), |(first, last)| (first, last.map_or(size, |last| size.min(last + 1))));
        let fails = self.quirk == Quirk::Flaky && served.len() % 2 == 1;
        let sent = match self.quirk {
            _ if fails => first,
            Quirk::CutsWeights if name.ends_with(".safetensors") => end.min(size / 2).max(first),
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

    /// Temporary files go to the scratch folder, where a test can see what is left.
    #[track_caller]
    pub fn run_with_token(&self, scratch: &Scratch, token: &str, line: &str, code: i32) -> Output {
        let mut command = scratch.command(line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint).env("HF_TOKEN", token);
        Output::of(command.env("NO_PROXY", "127.0.0.1").env("TMPDIR", &self.root), code)
    }
}
