//! Several sizes or types in one command, and mixes by llama.cpp's names.

use serde_json::Value;

use crate::fixture::{QUICK, Scratch};

fn each<'a>(report: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> {
    report[list].as_array().unwrap().iter()
}

#[test]
fn a_ladder_has_the_bytes_of_single_runs_and_one_report() {
    for architecture in ["llama", "granitemoe"] {
        let scratch = Scratch::of(architecture);
        let flags = format!("--calib-tokens 512 --max-kld 9 {QUICK}");
        let ladder =
            scratch.json(&format!("quantize tiny -o a.gguf --bits 5.5,7 --report r.html {flags}"), 0);
        let report = String::from_utf8(scratch.read("r.html")).unwrap();
        for (file, bits) in each(&ladder, "files").zip(["5.5", "7"]) {
            let name = file["file"].as_str().unwrap();
            assert!(name.starts_with(&format!("a-{bits}bpw-")) && report.contains(name), "{name}");
            let single = scratch.json(&format!("quantize tiny -o b.gguf --force --bits {bits} {flags}"), 0);
            scratch.assert_same(name, "b.gguf");
            assert_eq!(single["kld"], file["kld"]);
        }
        assert_eq!(scratch.files().len(), 6, "{:?}", scratch.files());
    }
}

#[test]
fn names_in_any_case_give_labelled_files_in_a_folder() {
    let scratch = Scratch::with_width(256);
    let line = "quantize tiny -o out --type q2_K,Q4_k_m,nvfp4 --method fast --no-verify";
    let plans = scratch.json(&format!("{line} --dry-run"), 0);
    assert_eq!(scratch.files(), ["tiny"]);
    scratch.run(line, 0);
    assert_eq!(each(&plans, "plans").count(), 3);
    for (plan, (label, number)) in each(&plans, "plans").zip([("Q2_K", 10), ("Q4_K_M", 15), ("NVFP4", 39)]) {
        let name = format!("out{}tiny-{label}.gguf", std::path::MAIN_SEPARATOR);
        assert_eq!(plan["file"], name);
        assert_eq!(plan["bytes"], scratch.read(&name).len());
        assert_eq!(each(plan, "tensors").any(|tensor| tensor["type"] == "NVFP4"), label == "NVFP4");
        assert_eq!(scratch.json(&format!("inspect {name}"), 0)["metadata"]["general.file_type"], number);
    }
    scratch.run(line, 2).says(&["tiny-Q2_K.gguf", "--force"]);
}

#[test]
fn one_file_that_fails_leaves_the_others() {
    let scratch = Scratch::with_width(256);
    let line = format!("quantize tiny -o a.gguf --type q2_k,q8_0 --method fast --max-kld 0.02 {QUICK}");
    assert_eq!(scratch.json(&line, 1)["passed"], false);
    assert_eq!(scratch.files(), ["a-Q2_K.gguf.rejected", "a-Q8_0.gguf", "a.reference", "tiny"]);
}

#[test]
fn what_cannot_be_a_ladder_is_refused() {
    let scratch = Scratch::new();
    for (flags, message) in [
        ("--bits 6,6", "twice"),
        ("--bits 6,7 --part 1/2", "one file"),
        ("--bits 6,7 --save-plan p.json", "one file"),
        ("--bits 6 --type q4_k_m", "one tensor type"),
        ("--type q4_k_m --pure", "not a mix"),
        ("--type q4_k_x", "Q4_K_M"),
    ] {
        scratch.run(&format!("quantize tiny -o a.gguf {flags}"), 2).says(&[message]);
    }
    scratch.run("convert tiny -o a.gguf --type q4_k_m", 2).says(&["denforge quantize"]);
    assert_eq!(scratch.files(), ["tiny"]);
}

#[test]
fn a_source_that_is_already_quantized_is_calibrated_when_it_goes_lower() {
    let scratch = Scratch::with_width(256);
    for source in ["nvfp4", "mxfp4"] {
        scratch.run(&format!("convert tiny -o source.gguf --type {source} --no-verify --force"), 0);
        let [fast, best] = ["--method fast", "--calib-tokens 4096"].map(|flags| {
            let line =
                format!("quantize source.gguf -o a.gguf --force --type q2_k --pure --max-kld 9 {flags}");
            scratch.json(&format!("{line} {QUICK}"), 0)["kld"]["mean"].as_f64().unwrap()
        });
        assert!(0.0 < best && best < 0.8 * fast, "{source}: {best} and {fast}");
    }
}

#[test]
fn a_file_that_keeps_queries_and_keys_wide_changes_no_other() {
    // Rows of 128 fit Q5_0 and no K type, so the last file has Q8_0 wherever attention reads the stream.
    let scratch = Scratch::new();
    let flags = "--calib-tokens 256 --no-verify --tensor-type attn_v=q4_0";
    scratch.run(&format!("quantize tiny -o a.gguf --type q5_0,q6_k {flags}"), 0);
    scratch.run(&format!("quantize tiny -o b.gguf --type q6_k,q5_0 {flags}"), 0);
    for label in ["Q5_0", "Q6_K"] {
        scratch.run(&format!("quantize tiny -o {label}.gguf --type {label} {flags}"), 0);
        for ladder in ["a", "b"] {
            scratch.assert_same(&format!("{ladder}-{label}.gguf"), &format!("{label}.gguf"));
        }
    }
}
