//! Unusable input gets an error that names the file and the cause, and leaves nothing behind.

use std::fs;

use serde_json::json;

use crate::fixture::{QUICK, Scratch};

#[track_caller]
fn refused(scratch: &Scratch, line: &str, parts: &[&str]) {
    let before = scratch.files();
    let output = scratch.run(line, 2);
    assert!(!output.says(parts).stderr.contains("calibration text..."), "long work had started");
    assert_eq!(scratch.files(), before);
}

#[track_caller]
fn checkpoint_refused(scratch: &Scratch, parts: &[&str]) {
    refused(scratch, "quantize tiny -o out.gguf", parts);
    refused(scratch, "convert tiny -o out.den", parts);
}

#[test]
fn missing_cut_and_foreign_files() {
    let scratch = Scratch::new();
    refused(&scratch, "convert nowhere -o out.gguf", &["nowhere", "no such file"]);
    refused(&scratch, "verify sub/none.gguf", &["sub/none.gguf", "no such file"]);
    refused(&scratch, "run tiny/config.json", &["config.json", "neither GGUF nor .den"]);
    for file in ["a.gguf", "a.den"] {
        scratch.run(&format!("convert tiny -o {file}"), 0);
        let bytes = scratch.read(file);
        for length in [10, 5000, bytes.len() - 1000] {
            scratch.write(file, &bytes[..length]);
            for command in ["verify", "inspect", "run", "bench"] {
                refused(&scratch, &format!("{command} {file}"), &[file, "cut short"]);
            }
        }
    }
    assert!(scratch.json("inspect a.den", 2)["error"].as_str().unwrap().contains("cut short"));
}

#[test]
fn damaged_checkpoint_files() {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let scratch = Scratch::new();
        let path = format!("tiny/{file}");
        let bytes = scratch.read(&path);
        scratch.write(&path, &bytes[..bytes.len() / 2]);
        checkpoint_refused(&scratch, &[file, "download it again"]);
        scratch.write(&path, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n");
        checkpoint_refused(&scratch, &[file, "git lfs pull"]);
        fs::remove_file(scratch.path(&path)).unwrap();
        checkpoint_refused(&scratch, &[file]);
    }
}

#[test]
fn damaged_shards() {
    let scratch = Scratch::new();
    scratch.shard();
    let bytes = scratch.read("tiny/part-1.safetensors");
    scratch.write("tiny/part-1.safetensors", &bytes[..9000]);
    checkpoint_refused(
        &scratch,
        &["part-1.safetensors", &format!("expected {} bytes, found 9000", bytes.len())],
    );
    scratch.edit_json("tiny/model.safetensors.index.json", |index| {
        index["weight_map"]["x"] = json!("../other.safetensors")
    });
    checkpoint_refused(&scratch, &["index.json", "not a file in the same folder"]);
}

#[test]
fn unknown_architectures_and_options() {
    for (key, value, part) in [
        ("architectures", json!(["GPT2LMHeadModel"]), "GPT2LMHeadModel is not supported"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("quantization_config", json!({ "quant_method": "gptq" }), "quantization_config"),
        ("rope_scaling", json!({ "rope_type": "dynamic", "factor": 2 }), "dynamic"),
        ("rope_scaling", json!({ "rope_type": "yarn", "factor": 2, "novel": 1 }), "novel"),
        ("num_key_value_heads", json!(3), "evenly"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("hidden_size", json!("128"), "hidden_size"),
        ("intermediate_size", json!(256), "gate_proj.weight has the shape [320, 128]"),
        ("num_hidden_layers", json!(1), "model.layers.1."),
        ("attention_bias", json!(true), "q_proj.bias is missing"),
    ] {
        let scratch = Scratch::new();
        scratch.edit_json("tiny/config.json", |config| config[key] = value);
        checkpoint_refused(&scratch, &["config.json", part]);
    }
}

#[test]
fn tokenizers_that_gguf_cannot_describe() {
    let split = json!({ "type": "Split", "pattern": { "Regex": "[a-z]+novel" }, "behavior": "Isolated", "invert": false });
    for (pointer, value, part) in [
        ("/pre_tokenizer", split, "[a-z]+novel"),
        ("/added_tokens/1/id", json!(999), "[999]"),
        ("/model/type", json!("Unigram"), "Unigram"),
    ] {
        let scratch = Scratch::new();
        scratch.edit_json("tiny/tokenizer.json", |tokenizer| {
            let old = tokenizer.pointer_mut(pointer).unwrap();
            *old = if old.is_object() {
                json!({ "type": "Sequence", "pretokenizers": [value, old] })
            } else {
                value
            };
        });
        checkpoint_refused(&scratch, &["tokenizer.json", part]);
    }
}

#[test]
fn weights_that_are_missing_not_finite_or_out_of_range() {
    let scratch = Scratch::new();
    let name = "model.layers.1.self_attn.q_proj.weight";
    let set = |value| scratch.edit_weights(|weights| weights.get_mut(name).unwrap().1[300] = value);
    for value in [f32::NAN, f32::INFINITY] {
        set(value);
        checkpoint_refused(&scratch, &[name, "1 value(s) are not finite", "index 300"]);
    }
    set(1e5);
    refused(&scratch, "convert tiny -o out.gguf --type f16", &["blk.1.attn_q.weight", "index 300", "bf16"]);
    scratch.edit_weights(|weights| drop(weights.remove("lm_head.weight")));
    checkpoint_refused(&scratch, &["lm_head.weight is missing"]);
}

#[test]
fn wrong_usage() {
    let scratch = Scratch::new();
    scratch.write("short.txt", "Too short.");
    scratch.write("binary.txt", [0xC3, 0x28]);
    scratch.write("long.txt", (0..999).map(|number| format!("{number} ")).collect::<String>());
    for (flags, part) in [
        ("--type q9_k", "nvfp4"),
        ("--tensor-type ffn", "REGEX=TYPE"),
        ("--tensor-type (=f16", "unclosed"),
        ("--tensor-type q_proj=f16", "matches no matrix"),
        ("--windows 0", "--windows"),
        ("--max-kld nan", "--max-kld"),
        ("--method fast --calib long.txt", "no calibration"),
        ("--text short.txt", "short.txt: has 10 tokens"),
        ("--text binary.txt", "binary.txt: is not UTF-8"),
        ("--calib short.txt", "short.txt: has 10 tokens"),
        ("--calib none.txt", "none.txt"),
        ("--calib long.txt --text long.txt", "overlap"),
    ] {
        refused(&scratch, &format!("quantize tiny -o out.gguf {flags}"), &[part]);
    }
    refused(&scratch, "convert tiny -o out.bin", &[".gguf or .den"]);
    refused(&scratch, "convert tiny -o none/out.gguf", &["none does not exist"]);
    scratch.write("ids.i32", (-1_i32).to_le_bytes());
    refused(&scratch, "logits tiny --tokens ids.i32 -o out.f32", &["ids.i32", "-1"]);
    scratch.run("run tiny --device cuda", 3).says(&["--device cpu"]);
}

#[test]
fn inputs_are_never_overwritten_and_outputs_only_with_force() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    let original = scratch.read("a.gguf");
    fs::hard_link(scratch.path("a.gguf"), scratch.path("link.gguf")).unwrap();
    scratch.write("ids.i32", [0; 4]);
    refused(&scratch, "convert tiny -o a.gguf --type f32", &["--force"]);
    refused(&scratch, "convert a.gguf -o ./a.gguf --force", &["never overwritten"]);
    refused(&scratch, "convert a.gguf -o link.gguf --force", &["never overwritten"]);
    refused(&scratch, "logits tiny --tokens ids.i32 -o tiny/config.json", &["never overwritten"]);
    assert!(scratch.read("a.gguf") == original);
    scratch.run(&format!("convert tiny -o a.gguf --type q8_0 --force {QUICK}"), 0);
    assert!(scratch.read("a.gguf").len() < original.len());
}

#[cfg(unix)]
#[test]
fn a_job_that_is_interrupted_before_it_finishes_anything_leaves_nothing() {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let scratch = Scratch::new();
    let mut job = scratch
        .command("quantize tiny -o a.gguf --calib-tokens 4000000")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    assert!(
        BufReader::new(job.stderr.as_mut().unwrap())
            .lines()
            .any(|line| line.unwrap().contains("calibration text"))
    );
    assert_eq!(scratch.files().len(), 2);
    Command::new("sh").args(["-c", &format!("kill -TERM {}", job.id())]).status().unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(130));
    assert_eq!(scratch.files(), ["tiny"]);
}

#[test]
fn token_settings_of_the_wrong_type() {
    let scratch = Scratch::new();
    scratch.write("tiny/generation_config.json", r#"{"eos_token_id": [0, "5"]}"#);
    checkpoint_refused(&scratch, &["generation_config.json", "eos_token_id"]);
    scratch.write("tiny/generation_config.json", r#"{"eos_token_id": [0, 5.0, -1]}"#);
    assert_eq!(scratch.json("inspect tiny", 0)["metadata"]["tokenizer.ggml.eot_token_id"], 5);
    scratch.edit_json("tiny/tokenizer_config.json", |settings| settings["add_bos_token"] = json!("true"));
    checkpoint_refused(&scratch, &["tokenizer_config.json", "add_bos_token"]);
}
