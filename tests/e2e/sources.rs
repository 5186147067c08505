//! What a checkpoint says in any of its files reaches the output.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch, Weights, weights};

fn converted_keys(scratch: &Scratch) -> Value {
    scratch.run(&format!("convert tiny -o a.gguf --force {QUICK}"), 0);
    scratch.json("inspect a.gguf", 0)["metadata"].take()
}

#[test]
fn a_token_that_only_the_settings_list_has_one_id() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o without.gguf", 0);
    scratch.edit_json("tiny/tokenizer_config.json", |json| {
        json["added_tokens_decoder"] = json!({ "266": { "content": "<think>", "special": false } });
    });
    assert_eq!(converted_keys(&scratch)["tokenizer.ggml.tokens"][266], "<think>");
    assert_eq!(scratch.json("run a.gguf -n 0 -p <think>", 0)["prompt_ids"], json!([266]));
    scratch.run(&format!("verify without.gguf --reference tiny {QUICK}"), 1).says(&["<think>"]);
}

#[test]
fn named_templates_are_kept_and_an_empty_one_does_not_win() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("tiny/additional_chat_templates")).unwrap();
    scratch.write("tiny/additional_chat_templates/tool_use.jinja", "tools");
    scratch.write("tiny/chat_template.jinja", "\n");
    let keys = converted_keys(&scratch);
    assert!(keys["tokenizer.chat_template"].as_str().unwrap().starts_with("<|user|>"));
    assert!(
        keys["tokenizer.chat_template.tool_use"] == "tools"
            && keys["tokenizer.chat_templates"][0] == "tool_use"
    );
    scratch.run("quantize tiny -o out --format compressed-tensors --method fast --no-verify", 0);
    assert_eq!(scratch.read("out/additional_chat_templates/tool_use.jinja"), b"tools");
}

#[test]
fn a_model_with_no_template_gets_a_warning() {
    let scratch = Scratch::new();
    scratch.write("tiny/tokenizer_config.json", json!({ "eos_token": "<|end|>" }).to_string());
    let warnings = scratch.json("convert tiny -o a.gguf", 0)["warnings"].to_string();
    assert!(warnings.contains("no chat template"), "{warnings}");
}

#[test]
fn sampling_settings_and_the_base_model_are_written_and_run_follows_them() {
    let scratch = Scratch::new();
    let generate =
        |flags: &str| scratch.json(&format!("run {flags} -p the -n 12"), 0)["generated_ids"].clone();
    let greedy = generate("tiny --temp 0");
    scratch.write("tiny/README.md", "---\nbase_model: meta-llama/Llama-3.1-8B-v0.2\n---\n");
    scratch.write(
        "tiny/generation_config.json",
        json!({ "temperature": 5.0, "top_k": 1, "top_p": 0.5 }).to_string(),
    );
    let keys = converted_keys(&scratch);
    assert!(keys["general.sampling.temp"] == 5.0 && keys["general.sampling.top_p"] == 0.5);
    assert_eq!(keys["general.base_model.0.organization"], "Meta Llama");
    assert_eq!(keys["general.base_model.0.version"], "v0.2");
    assert!(generate("a.gguf") == greedy && generate("a.gguf --top-k 0") != greedy);

    scratch.write("tiny/generation_config.json", json!({ "suppress_tokens": [greedy[0]] }).to_string());
    assert_eq!(converted_keys(&scratch)["tokenizer.ggml.suppress_tokens"], json!([greedy[0]]));
    assert!(!generate("a.gguf --temp 0").as_array().unwrap().contains(&greedy[0]));
}

#[test]
fn a_tokenizer_that_appends_eos_gives_a_file_that_does_not() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/tokenizer_config.json", |json| json["add_eos_token"] = json!(true));
    scratch.run("convert tiny -o b.gguf", 0).says(&["warning", "EOS"]);
    assert_ne!(converted_keys(&scratch)["tokenizer.ggml.add_eos_token"], true);
}

#[test]
fn an_index_that_names_the_single_file_decides() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    let (main, more): (Weights, Weights) =
        weights(128).into_iter().partition(|(name, _)| name != "lm_head.weight");
    let mut map = json!({ "lm_head.weight": "model_mtp.safetensors" });
    main.keys().for_each(|name| map[name] = json!("model.safetensors"));
    scratch.save("tiny/model.safetensors", &main);
    scratch.save("tiny/model_mtp.safetensors", &more);
    scratch.write("tiny/model.safetensors.index.json", json!({ "weight_map": map }).to_string());
    scratch.run("convert tiny -o b.gguf", 0);
    scratch.assert_same("a.gguf", "b.gguf");
}

#[test]
fn names_without_the_prefix_convert_and_other_names_are_shown() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    let rename = |prefix: &str| {
        let renamed =
            weights(128).into_iter().map(|(name, tensor)| (name.replacen("model.", prefix, 1), tensor));
        scratch.save("tiny/model.safetensors", &renamed.collect());
    };
    rename("");
    scratch.run("convert tiny -o b.gguf", 0);
    scratch.assert_same("a.gguf", "b.gguf");
    rename("_orig_mod.model.");
    scratch.run("convert tiny -o c.gguf", 2).says(&["_orig_mod.model.embed_tokens.weight"]);
}

#[test]
fn infinity_in_a_tokenizer_is_refused() {
    let scratch = Scratch::new();
    let text = String::from_utf8(scratch.read("tiny/tokenizer.json")).unwrap();
    scratch.write(
        "tiny/tokenizer.json",
        text.replacen('{', r#"{"decoder":{"type":"Strip","start":Infinity},"#, 1),
    );
    scratch.run(&format!("quantize tiny -o a.gguf --method fast {QUICK}"), 2).says(&["tokenizer.json"]);
}

/// An importance matrix in llama.cpp's older form, with these entries and their numbers of values.
fn importance(entries: &[(&str, usize)]) -> Vec<u8> {
    let number = |number: usize| (number as u32).to_le_bytes();
    let mut bytes = number(entries.len()).to_vec();
    for (kind, values) in entries {
        let name = format!("blk.0.{kind}.weight");
        bytes.extend([&number(name.len()), name.as_bytes(), &number(1), &number(*values)].concat());
        bytes.extend((0..*values).flat_map(|index| (1.0 + (index % 7).pow(4) as f32).to_le_bytes()));
    }
    bytes
}

#[test]
fn each_part_of_a_fused_tensor_takes_its_importance() {
    for (architecture, fused, parts, values) in [
        ("qwen35", "attn_qkv_gate", &["attn_qkv", "attn_gate"][..], 128),
        ("qwen35", "ssm_beta_alpha", &["ssm_beta", "ssm_alpha"], 128),
        ("qwen35moe", "ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"], 6 * 128),
        ("qwen2", "attn_qkv", &["attn_q", "attn_k", "attn_v"], 128),
    ] {
        let scratch = Scratch::of(architecture);
        let apart: Vec<_> = parts.iter().map(|&part| (part, values)).collect();
        scratch.write("apart.dat", importance(&apart));
        scratch.write("fused.dat", importance(&[(fused, values)]));
        let flags = format!("--type q4_0 --tensor-type {}=q4_0 --no-verify --mmproj none", parts.join("|"));
        scratch.run(&format!("quantize tiny -o apart.gguf --calib apart.dat {flags}"), 0);
        scratch.run(&format!("quantize tiny -o fused.gguf --calib fused.dat {flags}"), 0);
        scratch.run(&format!("quantize tiny -o none.gguf --method fast {flags}"), 0);
        let changed = |other: &str| scratch.json(&format!("diff fused.gguf {other}"), 0)["tensors"].take();
        assert_eq!(changed("apart.gguf"), json!([]));
        assert_eq!(changed("none.gguf").as_array().unwrap().len(), parts.len());
    }
}
