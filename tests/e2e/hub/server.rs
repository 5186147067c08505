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
    /// Safetensors files stop halfway.
    CutsWeights,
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

impl Hub {
    pub fn serve(scratch: &Scratch, quirk: Quirk) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { root: scratch.path(""), endpoint, quirk, served: Arc::default() };
        let server = hub.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|stream| server.answer(stream)));
        hub
    }

    fn answer(&self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let path = request[0].split(' ').nth(1).unwrap();
        let last_byte =
            request.iter().find_map(|line| line.to_lowercase().strip_prefix("range: bytes=0-")?.parse().ok());
        let (status, header, body) = match path.split('/').collect::<Vec<_>>()[1..] {
            _ if !request.iter().any(|line| line.ends_with("Bearer secret")) => {
                (401, String::new(), Vec::new())
            }
            ["api", "models", "org", model, "revision", "main"] if self.root.join(model).is_dir() => {
                let files = self.root.join(model).read_dir().unwrap().flatten();
                let names: Vec<_> =
                    files.map(|file| json!({ "rfilename": file.file_name().to_str() })).collect();
                (200, String::new(), json!({ "sha": COMMIT, "siblings": names }).to_string().into_bytes())
            }
            // The real hub redirects too, and a range has to survive that.
            ["org", model, "resolve", COMMIT, name] => {
                (302, format!("Location: /store/{model}/{name}\r\n"), Vec::new())
            }
            ["store", model, name] => self.file(model, name, last_byte),
            _ => (404, String::new(), Vec::new()),
        };
        let is_cut = self.quirk == Quirk::CutsWeights && path.ends_with(".safetensors");
        let head = format!(
            "HTTP/1.1 {status} -\r\n{header}Content-Length: {}\r\nConnection: close\r\n\r\n",
            body.len()
        );
        // A client that has what it wants may hang up early.
        let _ = stream.write_all(&[head.as_bytes(), &body[..body.len() >> u8::from(is_cut)]].concat());
    }

    fn file(&self, model: &str, name: &str, last_byte: Option<usize>) -> (u16, String, Vec<u8>) {
        let Ok(mut body) = fs::read(self.root.join(model).join(name)) else {
            return (404, String::new(), Vec::new());
        };
        let (size, range) = (body.len(), last_byte.filter(|_| self.quirk != Quirk::IgnoresRanges));
        body.truncate(range.map_or(size, |last| last + 1));
        self.served.lock().unwrap().push((format!("{model}/{name}"), body.len()));
        match range {
            Some(_) => (206, format!("Content-Range: bytes 0-{}/{size}\r\n", body.len() - 1), body),
            None => (200, String::new(), body),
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
