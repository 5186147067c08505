//! Split GGUFs.

use std::fs;

use crate::fixture::{QUICK, Scratch};

fn split(scratch: &Scratch) -> Vec<String> {
    let report = scratch.json(&format!("quantize tiny -o a.gguf --method fast --split-size 80kB {QUICK}"), 0);
    let count = report["shards"].as_u64().unwrap();
    let names: Vec<_> = (1..=count).map(|number| format!("a-{number:05}-of-{count:05}.gguf")).collect();
    assert!(
        count > 2
            && report["file"] == names[0]
            && scratch.files() == [&names[..], &["tiny".to_owned()]].concat()
    );
    assert_eq!(report["bytes"], names.iter().map(|name| scratch.read(name).len()).sum::<usize>());
    names
}

#[test]
fn shards_keep_to_their_size_and_any_of_them_opens_the_whole() {
    let scratch = Scratch::new();
    let names = split(&scratch);
    assert!(names.iter().all(|name| scratch.read(name).len() <= 80_000));
    scratch.run("quantize tiny -o a.gguf --method fast --split-size 80kB", 2).says(&[&names[0], "--force"]);
    scratch.run("quantize tiny -o whole.gguf --method fast --split-size 1GB --no-verify", 0);
    scratch.run(&format!("convert {} -o joined.gguf", names[1]), 0);
    scratch.assert_same("joined.gguf", "whole.gguf");

    let second = scratch.read(&names[1]);
    scratch.run(&format!("edit {} --set general.name=other", names[2]), 0);
    assert!(scratch.read(&names[1]) == second);
    assert_eq!(scratch.json(&format!("inspect {}", names[1]), 0)["metadata"]["general.name"], "other");
    scratch.run("convert tiny -o a.den --split-size 80kB", 2).says(&["--split-size", ".gguf"]);
}

#[test]
fn a_missing_misplaced_or_damaged_shard_is_named() {
    let scratch = Scratch::new();
    let names = split(&scratch);
    let verify = |code| scratch.run(&format!("verify {}", names[0]), code);
    for name in &names {
        scratch.flip(name, 200);
        verify(1).says(&["checksum"]);
        scratch.flip(name, 200);
    }
    fs::rename(scratch.path(&names[1]), scratch.path("renamed.gguf")).unwrap();
    verify(2).says(&[&names[1], "missing"]);
    scratch.run("verify renamed.gguf", 2).says(&["shard 2 of", "-00002-of-"]);
    scratch.write(&names[1], scratch.read(&names[2]));
    verify(2).says(&[&names[1], "is not shard 2"]);
}

#[test]
fn a_flipped_bit_in_an_export_is_found() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o a --format compressed-tensors --method fast --no-verify", 0);
    scratch.flip("a/model.safetensors", 200);
    scratch.run("verify a", 1).says(&["checksum"]);
}
