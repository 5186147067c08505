//! `--part` and `merge`.

use std::fs;

use crate::fixture::{QUICK, Scratch};
use crate::models::ARCHITECTURES;

#[test]
fn merged_parts_equal_a_single_run() {
    // The others' fixtures have one block.
    let deep = ARCHITECTURES.into_iter().filter(|name| !["qwen2", "qwen3", "qwen3moe"].contains(name));
    for (architecture, container) in deep.zip(["gguf", "den"].into_iter().cycle()) {
        let scratch = Scratch::of(architecture);
        let quantize = |name: &str, flags: &str| {
            scratch.run(&format!("quantize tiny -o {name}.{container} --method fast {flags}"), 0);
        };
        quantize("whole", "--no-verify");
        quantize("1", "--part 1/2");
        quantize("2", "--part 2/2");
        let merged = scratch
            .json(&format!("merge 2.{container} 1.{container} -o a.{container} {QUICK} --max-kld 9"), 0);
        assert!(merged["kld"]["mean"].as_f64().unwrap() > 0.0);
        scratch.assert_same(&format!("a.{container}"), &format!("whole.{container}"));
    }
}

#[test]
fn calibrated_parts_beat_fast_and_the_merge_is_gated() {
    let scratch = Scratch::new();
    let kld = |line: &str| scratch.json(&format!("{line} {QUICK}"), 0)["kld"]["mean"].as_f64().unwrap();
    for part in 1..=2 {
        scratch.run(&format!("quantize tiny -o {part}.gguf --part {part}/2 --calib-tokens 2048"), 0);
    }
    assert!(kld("merge 1.gguf 2.gguf -o a.gguf") < 0.9 * kld("quantize tiny -o fast.gguf --method fast"));
    scratch.run(&format!("merge 1.gguf 2.gguf -o b.gguf {QUICK} --max-kld 1e-9"), 1);
    assert!(!scratch.path("b.gguf").exists() && scratch.path("b.gguf.rejected").exists());
    fs::rename(scratch.path("tiny"), scratch.path("moved")).unwrap();
    scratch.run("merge 1.gguf 2.gguf -o c.gguf", 2).says(&["--reference"]);
    scratch.run(&format!("merge 1.gguf 2.gguf -o c.gguf --reference moved {QUICK}"), 0);
}

#[test]
fn a_missing_foreign_or_damaged_part_is_named() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o 1.gguf --part 1/2", 0);
    scratch.run("convert tiny -o 2.gguf --part 2/2", 0);
    scratch.run("convert tiny -o whole.gguf", 0);
    scratch.run("convert tiny -o wide.gguf --part 2/2 --type f32", 0);
    scratch
        .edit_weights(|weights| weights.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1[999] = 1.0);
    scratch.run("convert tiny -o tuned.gguf --part 2/2", 0);
    scratch.flip("2.gguf", 1000);
    for (parts, causes) in [
        ("1.gguf", ["missing", "part 2 of 2"]),
        ("1.gguf wide.gguf", ["wide.gguf: is part 2", "another job"]),
        ("1.gguf tuned.gguf", ["tuned.gguf: is part 2", "another job"]),
        ("1.gguf whole.gguf", ["whole.gguf", "not a part"]),
        ("1.gguf 1.gguf", ["1.gguf", "both part 1"]),
        ("1.gguf 2.gguf", ["2.gguf", "checksum"]),
    ] {
        scratch.run(&format!("merge {parts} -o a.gguf"), 2).says(&causes);
        assert!(!scratch.path("a.gguf").exists());
    }
    scratch.run("verify 2.gguf", 1).says(&["checksum"]);
    scratch.run("run 1.gguf", 2).says(&["part 1 of 2", "merge"]);
    scratch.run("convert tiny -o a.gguf --part 1/3", 2).says(&["2 blocks"]);
    scratch.run("convert tiny -o a.gguf --part 0/2", 2).says(&["from 1 to N"]);
}
