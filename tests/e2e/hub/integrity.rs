//! Nothing enters the cache, or is used from it, before it has matched the hub's hash.

use std::fs;
use std::time::Instant;

use super::server::{COMMIT, Hub, Quirk};
use crate::fixture::{Output, Scratch};

const REPOSITORY: &str = "hf/hub/models--org--tiny";
const CONVERT: &str = "convert org/tiny -o a.gguf --force";

#[test]
fn a_damaged_answer_is_never_cached() {
    for (quirk, name) in [
        (Quirk::ZeroesWeights, "model.safetensors"),
        (Quirk::ShortensSettings, "tokenizer_config.json"),
        (Quirk::LoginPage, "tokenizer_config.json"),
    ] {
        let scratch = Scratch::new();
        Hub::serve(&scratch, quirk).run(&scratch, CONVERT, 3).says(&[name, "is not kept"]);
        assert!(!scratch.path(&format!("{REPOSITORY}/snapshots/{COMMIT}/{name}")).exists());
        Hub::serve(&scratch, Quirk::None).run(&scratch, CONVERT, 0);
        scratch.run("verify a.gguf --reference tiny --ctx 16 --windows 1 --max-kld 0", 0);
    }
}

#[test]
fn damage_in_the_cache_is_found_and_mended() {
    for is_link in [true, false] {
        let scratch = Scratch::new();
        let hub = Hub::serve(&scratch, Quirk::None);
        hub.run(&scratch, CONVERT, 0);
        let cached = format!("{REPOSITORY}/snapshots/{COMMIT}/model.safetensors");
        if !is_link {
            let blob = scratch.path(&cached).canonicalize().unwrap();
            fs::rename(blob, scratch.path(&cached)).unwrap();
            assert!(!hub.run(&scratch, CONVERT, 0).stderr.contains("downloading"));
        }
        scratch.flip(&cached, 1000);
        if is_link {
            scratch.run(CONVERT, 3).says(&["model.safetensors does not match its hash"]);
        }
        hub.run(&scratch, CONVERT, 0).says(&["fetched again"]);
        scratch.assert_same(&cached, "tiny/model.safetensors");
    }
}

#[test]
fn a_hard_link_is_checked_like_a_symbolic_one() {
    let scratch = Scratch::new();
    let hub = Hub::serve(&scratch, Quirk::None);
    hub.run(&scratch, CONVERT, 0);
    let cached = format!("{REPOSITORY}/snapshots/{COMMIT}/model.safetensors");
    fs::hard_link(scratch.path(&cached).canonicalize().unwrap(), scratch.path("link")).unwrap();
    fs::remove_file(scratch.path(&cached)).unwrap();
    fs::rename(scratch.path("link"), scratch.path(&cached)).unwrap();
    scratch.run(CONVERT, 0);
    scratch.flip(&cached, 1000);
    scratch.run(CONVERT, 3).says(&["model.safetensors does not match its hash"]);
    hub.run(&scratch, CONVERT, 0).says(&["fetched again"]);
    scratch.assert_same(&cached, "tiny/model.safetensors");
}

#[test]
fn a_new_commit_reuses_the_blobs_of_any_client() {
    let scratch = Scratch::new();
    Hub::serve(&scratch, Quirk::None).run(&scratch, CONVERT, 0);
    // What is left is what Python's client would have made.
    fs::remove_dir_all(scratch.path(&format!("{REPOSITORY}/.denforge-checked"))).unwrap();
    scratch.write("tiny/README.md", "---\nlicense: mit\n---\n");
    let hub = Hub::serve(&scratch, Quirk::NewCommit);
    hub.run(&scratch, CONVERT, 0);
    assert_eq!(hub.bytes_served(""), scratch.read("tiny/README.md").len());
    assert_eq!(scratch.json("inspect a.gguf", 0)["metadata"]["general.license"], "mit");
}

#[test]
fn a_rate_limit_is_waited_out() {
    let scratch = Scratch::new();
    let started = Instant::now();
    Hub::serve(&scratch, Quirk::BusyUntil(started + std::time::Duration::from_secs(4)))
        .run(&scratch, CONVERT, 0)
        .says(&["limits the rate", "waiting"]);
}

#[test]
fn the_home_and_the_token_are_found_as_huggingface_hub_finds_them() {
    let scratch = Scratch::new();
    scratch.write("my-token", "secret\n");
    let mut command = Hub::serve(&scratch, Quirk::None).command(&scratch, CONVERT);
    command
        .env(if cfg!(windows) { "USERPROFILE" } else { "HOME" }, scratch.path(""))
        .env("HF_HOME", "~/$PLACE")
        .env("PLACE", "x")
        .env("HF_TOKEN_PATH", "~/my-token");
    Output::of(&mut command, 0);
    assert!(scratch.path("x/hub/models--org--tiny").is_dir() && !scratch.path("~").exists());
}
