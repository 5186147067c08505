//! Files that a release wrote still open, and compute what they did then.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::fixture::Scratch;

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().flatten() {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

fn released(commit: &str) -> Scratch {
    let scratch = Scratch::new();
    copy_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(commit), &scratch.path(""));
    scratch
}

#[track_caller]
fn assert_logits(scratch: &Scratch, file: &str, recorded: &str) {
    scratch.run(&format!("logits {file} --tokens ids.i32 -o now.f32 --force --activations f32"), 0);
    let now = scratch.floats("now.f32");
    let then = scratch.floats(recorded);
    assert!(now.len() == then.len() && now.iter().zip(&then).all(|(a, b)| (a - b).abs() < 1e-4), "{file}");
}

#[test]
fn every_kind_of_file_passes_and_has_its_recorded_logits() {
    let scratch = released("0962f2b");
    for (file, recorded) in [
        ("model.gguf", "model.f32"),
        ("shards-00001-of-00002.gguf", "model.f32"),
        ("model.den", "model.f32"),
        ("update.den", "update.f32"),
        ("export", "export.f32"),
    ] {
        scratch.run(&format!("verify {file} --reference source --ctx 32 --windows 4"), 0);
        assert_logits(&scratch, file, recorded);
    }
}

#[test]
fn the_same_source_and_plan_give_the_same_tensors() {
    let scratch = released("0962f2b");
    for (flags, then) in [("", "model.gguf"), (" --plan plan.json", "update.den")] {
        scratch.run(&format!("quantize source -o now.gguf --force --method fast --no-verify{flags}"), 0);
        assert_eq!(scratch.json(&format!("diff {then} now.gguf"), 0)["tensors"], json!([]));
    }
}

#[test]
fn a_released_differential_opens_after_its_parent_is_edited() {
    let scratch = released("0962f2b");
    scratch.run("edit model.gguf --set general.name=Other", 0).says(&["update.den", "is replaced"]);
    assert_logits(&scratch, "update.den", "update.f32");
}

#[test]
fn files_with_fp4_marks_and_unrecorded_scales_pass_and_have_their_recorded_logits() {
    let scratch = released("f1c85f4");
    for (file, recorded, share) in [("fp4.gguf", "fp4.f32", 8.0 / 15.0), ("export", "export.f32", 1.0)] {
        let report = scratch.json(&format!("verify {file} --reference source --ctx 32 --windows 4"), 0);
        assert!((report["fp4_share"].as_f64().unwrap() - share).abs() < 1e-6);
        assert_logits(&scratch, file, recorded);
    }
    scratch.run("verify mmproj-fp4-F16.gguf --reference source", 0);
}

#[test]
fn plans_keep_their_labels_and_their_fp4_lists() {
    let scratch = released("f1c85f4");
    for plan in ["fp4.json", "mix.json"] {
        scratch.run(
            &format!("quantize source -o a.gguf --dry-run --plan {plan} --save-plan now.json --force"),
            0,
        );
        let [then, now] = [plan, "now.json"]
            .map(|plan| serde_json::from_slice::<serde_json::Value>(&scratch.read(plan)).unwrap());
        assert_eq!(then, now);
    }
}

#[test]
fn a_pack_of_version_1_gives_the_kld_of_its_source() {
    let scratch = released("0962f2b");
    scratch.write("pack", include_bytes!("../fixtures/pack-1/source.reference"));
    let [full, packed] = ["source --ctx 16 --windows 1", "pack"].map(|reference| {
        scratch.json(&format!("verify model.gguf --reference {reference}"), 0)["kld"]["mean"].as_f64()
    });
    assert!((packed.unwrap() / full.unwrap() - 1.0).abs() < 0.03, "{packed:?} {full:?}");
}
