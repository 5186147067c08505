//! What each command does with good input.

use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch, VOCABULARY};

fn kld(report: &Value) -> f64 {
    report["kld"]["mean"].as_f64().unwrap()
}

fn tensor<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name).unwrap()
}

#[test]
fn quantize_reports_the_agreed_fields_and_calibration_beats_fast() {
    let scratch = Scratch::new();
    let best = scratch.json(&format!("quantize tiny -o best.gguf --calib-tokens 4096 {QUICK}"), 0);
    let fast = scratch.json(&format!("quantize tiny -o fast.gguf --method fast {QUICK}"), 0);
    assert!(0.0 < kld(&best) && kld(&best) < 0.9 * kld(&fast), "{best} {fast}");
    assert_eq!(
        [&best["passed"], &best["device"], &best["activations"], &best["scored_tokens"]],
        [&json!(true), &json!("cpu"), &json!("f32"), &json!(8 * 31)]
    );
    assert_eq!(best["bytes"], scratch.read("best.gguf").len());
    for field in "/bits_per_weight /kld/stderr /kld/median /kld/p99 /kld/max /same_top_token /perplexity/reference /perplexity/candidate".split(' ') {
        assert!(best.pointer(field).unwrap().as_f64().unwrap() > 0.0, "{field}");
    }
    assert_eq!(scratch.json(&format!("verify best.gguf --reference tiny {QUICK}"), 0)["kld"], best["kld"]);
    let int8 = scratch.json(&format!("verify best.gguf --reference tiny --activations int8 {QUICK}"), 0);
    assert!(
        int8["activations"] == "int8"
            && kld(&int8) != kld(&best)
            && int8["perplexity"]["reference"] == best["perplexity"]["reference"]
    );
    assert_eq!(scratch.files(), ["best.gguf", "fast.gguf", "tiny"]);
}

#[test]
fn the_bytes_depend_on_neither_thread_count_nor_container() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o one.gguf --calib-tokens 1500 --no-verify --threads 1", 0);
    scratch.run("quantize tiny -o three.den --calib-tokens 1500 --no-verify --threads 3", 0);
    scratch.run("convert three.den -o three.gguf", 0);
    scratch.run("convert one.gguf -o one.den", 0);
    assert!(
        scratch.read("one.gguf") == scratch.read("three.gguf")
            && scratch.read("one.den") == scratch.read("three.den")
    );
}

#[test]
fn types_follow_roles_and_overrides_and_scales_go_where_llama_cpp_applies_them() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o a.den --calib-tokens 256 --no-verify", 0);
    let overrides =
        "--tensor-type blk.1.ffn=f16 --tensor-type ffn_up=bf16 --tensor-type ^(token_embd|output)=nvfp4";
    scratch.run(&format!("quantize tiny -o b.gguf --calib-tokens 1024 {QUICK} {overrides}"), 0);
    for (file, name, kind, scaled) in [
        ("a.den", "token_embd", "Q8_0", false),
        ("a.den", "output", "Q8_0", false),
        ("a.den", "blk.0.attn_q", "NVFP4", true),
        ("b.gguf", "token_embd", "NVFP4", false),
        ("b.gguf", "output", "NVFP4", true),
        ("b.gguf", "blk.0.ffn_up", "BF16", false),
        ("b.gguf", "blk.1.ffn_up", "F16", false),
        ("b.gguf", "blk.1.ffn_norm", "F32", false),
    ] {
        let report = scratch.json(&format!("inspect {file}"), 0);
        let found = tensor(&report, &format!("{name}.weight"));
        assert!(found["type"] == kind && found["scaled"] == scaled, "{file} {found}");
    }
    scratch.run("inspect a.den", 0).says(&["denforge.method", "\"best\"", "layout S", "bits per weight"]);
}

#[test]
fn rows_that_do_not_fit_fall_back_and_the_plan_has_the_true_size() {
    for (width, fallback) in [(96, "Q8_0"), (72, "BF16")] {
        let scratch = Scratch::with_width(width);
        let line = format!("quantize tiny -o a.gguf --calib-tokens 1024 {QUICK}");
        scratch
            .run(&format!("{line} --dry-run"), 0)
            .says(&[&format!("rows of {width} do not fit NVFP4, so {fallback}")]);
        let plan = scratch.json(&format!("{line} --dry-run"), 0);
        assert_eq!(scratch.files(), ["tiny"]);
        assert_eq!(tensor(&plan, "blk.0.ffn_down.weight")["type"], "NVFP4");
        assert_eq!(scratch.json(&line, 0)["bytes"], plan["bytes"]);
    }
}

#[test]
fn convert_keeps_precision_and_gates_only_when_it_rounds() {
    let scratch = Scratch::new();
    assert!(scratch.json("convert tiny -o a.gguf", 0)["kld"].is_null());
    assert_eq!(tensor(&scratch.json("inspect a.gguf", 0), "blk.0.attn_q.weight")["type"], "BF16");
    let rounded = scratch.json("convert tiny -o b.gguf --type q8_0", 0);
    assert!(kld(&rounded) > 0.0 && rounded["max_kld"].as_f64().is_some_and(|limit| limit < 0.02));
}

#[test]
fn shards_windows_line_ends_and_an_equal_tied_head_change_nothing() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o single.gguf", 0);
    scratch.shard();
    let config = String::from_utf8(scratch.read("tiny/config.json")).unwrap();
    scratch.write("tiny/config.json", format!("\u{FEFF}{}", config.replace(',', ",\r\n")));
    scratch.run("convert tiny -o sharded.gguf", 0);
    assert!(scratch.read("single.gguf") == scratch.read("sharded.gguf"));

    let scratch = Scratch::new();
    scratch.edit_json("tiny/config.json", |config| config["tie_word_embeddings"] = json!(true));
    scratch.edit_weights(|weights| {
        drop(weights.insert("lm_head.weight".to_owned(), weights["model.embed_tokens.weight"].clone()))
    });
    scratch.run("convert tiny -o equal.gguf", 0).says(&["lm_head.weight: the head equals the embedding"]);
    scratch.edit_weights(|weights| drop(weights.remove("lm_head.weight")));
    scratch.run("convert tiny -o absent.gguf", 0);
    assert!(scratch.read("equal.gguf") == scratch.read("absent.gguf"));
}

#[test]
fn run_is_seeded_formats_chats_and_stops_at_every_stop_token() {
    let scratch = Scratch::new();
    let run = |flags: &str| scratch.json(&format!("run tiny -p the -n 12 {flags}"), 0);
    let sampled = run("--temp 1 --seed 1");
    assert!(sampled == run("--temp 1 --seed 1") && sampled != run("--temp 1 --seed 2"));
    assert_eq!(run("--chat")["prompt_ids"], json!([1, 85, 259, 0]));

    let greedy = run("--temp 0");
    assert_eq!(greedy["generated_ids"].as_array().unwrap().len(), 12);
    scratch.write(
        "tiny/generation_config.json",
        json!({ "eos_token_id": [317, 318, 319, greedy["generated_ids"][0]] }).to_string(),
    );
    scratch.run("convert tiny -o a.den", 0);
    let stopped = scratch.json("run a.den -p the --temp 0", 0);
    assert!(stopped["stop"] == "stop_token" && stopped["generated_ids"] == json!([]));
}

#[test]
fn logits_agree_between_containers_and_between_batch_and_steps() {
    let scratch = Scratch::new();
    scratch.write(
        "ids.i32",
        (0..150_u32).flat_map(|index| (index * 37 % 320).to_le_bytes()).collect::<Vec<_>>(),
    );
    scratch.run("quantize tiny -o a.gguf --method fast --no-verify", 0);
    scratch.run("convert a.gguf -o a.den", 0);
    let logits = |source: &str| {
        scratch.run(&format!("logits {source} --tokens ids.i32 --ctx 100 -o out.f32 --force"), 0);
        scratch
            .read("out.f32")
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_le_bytes(bytes))
            .collect::<Vec<_>>()
    };
    let batch = logits("a.gguf");
    assert!(batch.len() == 150 * VOCABULARY && batch == logits("a.den"));
    for other in [logits("a.den --token-by-token"), logits("a.gguf --isa portable")] {
        assert!(other.len() == batch.len() && batch.iter().zip(other).all(|(a, b)| (a - b).abs() < 1e-4));
    }
}

#[test]
fn bench_reports_both_rates() {
    let report = Scratch::new().json("bench tiny --repetitions 1", 0);
    assert!(
        ["prefill_tokens_per_second", "decode_tokens_per_second"]
            .iter()
            .all(|&rate| report[rate].as_f64().unwrap() > 0.0)
    );
}

#[test]
fn text_from_a_model_cannot_drive_the_terminal() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/tokenizer_config.json", |settings| {
        settings["chat_template"] = json!("{{ raise_exception('\u{1b}[2J\u{9b}') }}")
    });
    for output in [
        scratch.run("inspect tiny", 0),
        scratch.run("inspect tiny --json", 0),
        scratch.run("run tiny --chat", 2),
    ] {
        assert!(!format!("{}{}", output.stdout, output.stderr).contains(['\u{1b}', '\u{9b}']));
        output.says(&["[2J"]);
    }
}

#[test]
fn a_texts_encoding_and_line_ends_do_not_change_the_score() {
    let scratch = Scratch::new();
    let text = "Thé line\nand another\n".repeat(4);
    scratch.run("convert tiny -o a.gguf --type q8_0 --no-verify", 0);
    let score = |bytes: &[u8]| {
        scratch.write("text", bytes);
        kld(&scratch.json("verify a.gguf --reference tiny --text text --ctx 32", 0))
    };
    let utf16 = format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for variant in [text.replace('\n', "\r\n").into_bytes(), text.replace('\n', "\r").into_bytes(), utf16] {
        assert_eq!(score(&variant), score(text.as_bytes()));
    }
}
