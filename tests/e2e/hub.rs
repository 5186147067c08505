//! Downloads, from a stand-in hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

use serde_json::json;

use crate::fixture::{Output, Scratch};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the scratch checkpoint as `org/tiny` to holders of the token `secret`, and returns the endpoint.
/// With `cut`, the weights stop halfway.
fn serve(scratch: &Scratch, cut: bool) -> String {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), scratch.path("tiny"));
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let names =
        folder.read_dir().unwrap().map(|entry| json!({ "rfilename": entry.unwrap().file_name().to_str() }));
    let listing = json!({ "sha": COMMIT, "siblings": names.collect::<Vec<_>>() }).to_string();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let body = match path.strip_prefix(&format!("/org/tiny/resolve/{COMMIT}/")) {
                Some(name) => fs::read(folder.join(name)).ok(),
                None => (path == "/api/models/org/tiny/revision/main").then(|| listing.clone().into_bytes()),
            };
            let (status, body) = match body {
                _ if !request.iter().any(|header| header.ends_with("Bearer secret")) => (401, Vec::new()),
                Some(body) => (200, body),
                None => (404, Vec::new()),
            };
            let sent = if cut && path.ends_with(".safetensors") { body.len() / 2 } else { body.len() };
            write!(
                stream,
                "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            )
            .unwrap();
            stream.write_all(&body[..sent]).unwrap();
        }
    });
    endpoint
}

#[track_caller]
fn online(scratch: &Scratch, endpoint: &str, token: &str, line: &str, code: i32) -> Output {
    let mut command = scratch.command(line);
    Output::of(
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", endpoint)
            .env("HF_TOKEN", token)
            .env("NO_PROXY", "127.0.0.1"),
        code,
    )
}

#[test]
fn a_sharded_model_is_downloaded_once_and_then_works_offline() {
    let scratch = Scratch::new();
    scratch.shard();
    let endpoint = serve(&scratch, false);
    scratch.run("convert org/tiny -o a.gguf", 3).says(&["not in the cache"]);
    online(&scratch, &endpoint, "secret", "convert org/tiny -o a.gguf", 0)
        .says(&["downloading part-2.safetensors"]);
    assert!(
        !online(&scratch, &endpoint, "secret", "convert org/tiny -o b.gguf", 0)
            .stderr
            .contains("downloading")
    );
    scratch.run(&format!("convert org/tiny@{COMMIT} -o c.gguf"), 0);
    assert!(scratch.read("a.gguf") == scratch.read("c.gguf"));
    let metadata = &scratch.json("inspect a.gguf", 0)["metadata"];
    assert!(metadata["denforge.source"] == "org/tiny" && metadata["denforge.revision"] == COMMIT);
}

#[test]
fn refusals_and_broken_downloads_are_told_apart_and_cache_nothing_partial() {
    let scratch = Scratch::new();
    let endpoint = serve(&scratch, true);
    online(&scratch, &endpoint, "wrong", "inspect org/tiny", 2).says(&["org/tiny", "401", "HF_TOKEN"]);
    online(&scratch, &endpoint, "secret", "inspect org/other", 2).says(&["org/other", "404"]);
    online(&scratch, &endpoint, "secret", "inspect org/tiny", 3).says(&["model.safetensors", "broke off"]);
    let cached = scratch.path(&format!("hf/hub/models--org--tiny/snapshots/{COMMIT}")).read_dir().unwrap();
    assert!(cached.flatten().all(|entry| entry.path().extension().unwrap() == "json"));
}
