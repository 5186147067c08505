//! Checkpoints as repositories really hold them.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{Output, QUICK, Scratch};

fn keys(scratch: &Scratch, name: &str) -> Value {
    scratch.json(&format!("inspect {name}"), 0)["metadata"].take()
}

fn rename(scratch: &Scratch, from: &str, to: &str) {
    fs::create_dir_all(scratch.path(to).parent().unwrap()).unwrap();
    fs::rename(scratch.path(from), scratch.path(to)).unwrap();
}

#[test]
fn other_sets_of_weights_are_named() {
    let scratch = Scratch::new();
    scratch.write("tiny/consolidated.safetensors", "never read");
    scratch
        .run("convert tiny -o a.gguf", 0)
        .says(&["using model.safetensors", "not consolidated.safetensors"]);
    fs::remove_file(scratch.path("tiny/model.safetensors")).unwrap();
    scratch.run("convert tiny -o b.gguf", 2).says(&["no tensors", "consolidated.safetensors"]);
    rename(&scratch, "tiny/consolidated.safetensors", "tiny/adapter_model.safetensors");
    scratch.run("convert tiny -o b.gguf", 2).says(&["LoRA", "adapter_config.json"]);
}

#[test]
fn shards_in_a_subfolder_or_with_no_index_change_nothing() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o clean.gguf", 0);
    let same = || {
        scratch.run("convert tiny -o a.gguf --force", 0);
        scratch.assert_same("a.gguf", "clean.gguf");
    };
    scratch.shard();
    let index = "tiny/model.safetensors.index.json";
    scratch.write(index, String::from_utf8(scratch.read(index)).unwrap().replace("part-", "./deep/part-"));
    (0..3).for_each(|n| {
        rename(&scratch, &format!("tiny/part-{n}.safetensors"), &format!("tiny/deep/part-{n}.safetensors"))
    });
    same();
    fs::remove_file(scratch.path(index)).unwrap();
    let numbered = |n: usize| format!("tiny/model-{:05}-of-00003.safetensors", n + 1);
    (0..3).for_each(|n| rename(&scratch, &format!("tiny/deep/part-{n}.safetensors"), &numbered(n)));
    scratch.write("tiny/._model-00001-of-00003.safetensors", "what macOS leaves");
    same();
    rename(&scratch, &numbered(1), "aside");
    scratch.run("convert tiny -o b.gguf", 2).says(&["model-00002-of-00003.safetensors", "no such file"]);
    rename(&scratch, "aside", "tiny/model-00001-of-00002.safetensors");
    scratch.run("convert tiny -o b.gguf", 2).says(&["several sets"]);
}

#[cfg(unix)]
#[test]
fn cache_folders_with_links_and_paths_in_any_script_work() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o clean.gguf", 0);
    let repository = "мои модели 模型/models--org--tiny";
    let commit = "a".repeat(40);
    rename(&scratch, "tiny", &format!("{repository}/blobs"));
    let folder = scratch.path(repository);
    let snapshot = folder.join("snapshots").join(&commit);
    fs::create_dir_all(&snapshot).unwrap();
    for name in folder.join("blobs").read_dir().unwrap().flatten().map(|entry| entry.file_name()) {
        std::os::unix::fs::symlink(std::path::Path::new("../../blobs").join(&name), snapshot.join(&name))
            .unwrap();
    }
    for source in [&folder, &snapshot] {
        let output = scratch.path("мои модели 模型/выход 1.gguf");
        Output::of(scratch.command("convert --force").arg(source).arg("-o").arg(&output), 0);
        fs::copy(output, scratch.path("a.gguf")).unwrap();
        let keys = keys(&scratch, "a.gguf");
        assert!(keys["denforge.source"] == "org/tiny" && keys["denforge.revision"] == commit);
        assert_eq!(scratch.json("diff clean.gguf a.gguf", 0)["tensors"], json!([]));
    }
    fs::remove_file(folder.join("blobs/model.safetensors")).unwrap();
    Output::of(scratch.command("convert -o b.gguf").arg(&folder), 2)
        .says(&["model.safetensors", "no such file"]);
}

#[test]
fn a_model_card_is_recorded_and_never_stops_a_conversion() {
    let scratch = Scratch::new();
    let convert = |card: &str| {
        scratch.write("tiny/README.md", card);
        let said = scratch.run("convert tiny -o a.gguf --force", 0).stderr;
        let keys = keys(&scratch, "a.gguf");
        (json!([keys["general.license"], keys["general.tags"], keys["general.languages"]]), said)
    };
    let (found, said) = convert(
        "---\r\nx: {license: no}\r\nlicense: mit\r\ntags:\r\n- a\r\n- b\r\nlanguage: no\r\n---\r\n# Tiny",
    );
    assert!(found == json!(["mit", ["a", "b"], ["no"]]) && !said.contains("warning"), "{found} {said}");
    let (found, said) = convert("---\nlicense: null\ntags: []\nlanguage: [en, ~]\n---\n");
    assert!(
        found == json!([null, null, ["en"]])
            && said.contains("`license` is empty")
            && said.contains("`tags` is empty")
    );
    let (found, said) = convert("---\nlicense: mit\ntags: [a\n---\n");
    assert!(found == json!([null, null, null]) && said.contains("YAML is broken"));
    assert_eq!(convert(&format!("---\nx:\n {}a\nlicense: mit\n---\n", "- ".repeat(50_000))).0[0], "mit");
}

#[test]
fn a_new_splitter_is_printed_and_can_be_overridden() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/tokenizer.json", |tokenizer| {
        let split =
            json!({ "type": "Split", "pattern": { "Regex": "he" }, "behavior": "Isolated", "invert": false });
        tokenizer["pre_tokenizer"] =
            json!({ "type": "Sequence", "pretokenizers": [split, tokenizer["pre_tokenizer"]] });
    });
    scratch.run("convert tiny -o a.gguf", 2).says(&["\"he\"", "--splitter", "gpt-2"]);
    scratch.run("convert tiny -o a.gguf --splitter novel", 2).says(&["novel", "llama-bpe"]);
    scratch
        .run(&format!("convert tiny -o a.gguf --splitter gpt-2 {QUICK}"), 0)
        .says(&["warning: with this --splitter"]);
    assert_eq!(keys(&scratch, "a.gguf")["tokenizer.ggml.pre"], "gpt-2");
    scratch.run(&format!("verify a.gguf --reference tiny --splitter gpt-2 {QUICK}"), 0);
}

#[test]
fn a_vocabulary_and_merges_stand_for_tokenizer_json() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o clean.gguf", 0);
    let tokenizer: Value = serde_json::from_slice(&scratch.read("tiny/tokenizer.json")).unwrap();
    fs::remove_file(scratch.path("tiny/tokenizer.json")).unwrap();
    scratch.write("tiny/vocab.json", tokenizer["model"]["vocab"].to_string());
    let merges = tokenizer["model"]["merges"].as_array().unwrap().iter().map(|merge| merge.as_str().unwrap());
    scratch.write(
        "tiny/merges.txt",
        ["#version: 0.2"].into_iter().chain(merges).collect::<Vec<_>>().join("\r\n"),
    );
    scratch.run("convert tiny -o a.gguf", 2).says(&["vocab.json", "--splitter"]);
    scratch.edit_json("tiny/tokenizer_config.json", |settings| {
        settings["tokenizer_class"] = json!("GPT2TokenizerFast");
        settings["added_tokens_decoder"] = json!({ "1": { "content": "<|user|>", "special": true } });
    });
    scratch.run(&format!("convert tiny -o a.gguf {QUICK}"), 0);
    scratch.assert_same("a.gguf", "clean.gguf");
}

#[test]
fn a_turn_that_ends_in_no_stop_token_is_warned_of() {
    let scratch = Scratch::new();
    scratch.write("tiny/chat_template.jinja", "{% for m in messages %}{{ m.content }}<|user|>{% endfor %}");
    assert!(!scratch.run("convert tiny -o a.gguf", 0).stderr.contains("warning"));
    scratch.run("edit a.gguf --stop-token <|end|>", 0).says(&["ends a turn with <|user|> (id 1)"]);
}

#[test]
fn channels_that_calibration_never_excites_and_blocks_of_zeros_are_harmless() {
    let scratch = Scratch::new();
    scratch.edit_weights(|weights| {
        for (_, (_, values)) in weights.iter_mut().filter(|(name, _)| name.contains("layers")) {
            values[..48].fill(0.0);
        }
    });
    let kld = |flags: &str| {
        scratch.json(&format!("quantize tiny -o a.gguf --force {flags} {QUICK}"), 0)["kld"]["mean"]
            .as_f64()
            .unwrap()
    };
    assert!(kld("--calib-tokens 2048") < kld("--method fast"));
}

#[test]
fn the_systems_temporary_folder_is_not_needed() {
    let scratch = Scratch::new();
    let mut command =
        scratch.command(&format!("quantize tiny -o a.gguf --calib-tokens 256 --report a.md {QUICK}"));
    Output::of(command.env("TMPDIR", scratch.path("absent")), 0);
    assert_eq!(scratch.files(), ["a.gguf", "a.md", "tiny"]);
}
