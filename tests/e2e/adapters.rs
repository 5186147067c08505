//! LoRA adapters as sources. The conformance suite compares every kind with PEFT.

use std::fs;

use serde_json::json;

use crate::fixture::{QUICK, Scratch, Weights, weights};
use crate::hub::server::{Hub, Quirk};

const MODULE: &str = "model.layers.1.self_attn.q_proj";

/// The folder `lora`, whose adapter adds an eighth to every weight of one matrix.
fn with_adapter(base: &str) -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("lora")).unwrap();
    let config = json!({ "peft_type": "LORA", "base_model_name_or_path": base, "r": 2, "lora_alpha": 4 });
    scratch.write("lora/adapter_config.json", config.to_string());
    save_factors(&scratch, MODULE, 0.125);
    scratch
}

fn save_factors(scratch: &Scratch, module: &str, value: f32) {
    let factors = [("A", vec![2, 128], 0.25), ("B", vec![128, 2], value)].map(|(factor, shape, value)| {
        (format!("base_model.model.{module}.lora_{factor}.weight"), (shape, vec![value; 256]))
    });
    scratch.save("lora/adapter_model.safetensors", &Weights::from(factors));
}

#[test]
fn the_gate_measures_against_the_merged_model() {
    let scratch = with_adapter("tiny");
    let plan = scratch.json("convert lora -o a.gguf --dry-run", 0);
    assert!(
        plan["tensors"]
            .as_array()
            .unwrap()
            .iter()
            .all(|tensor| tensor["type"] == "BF16" || tensor["shape"][1].is_null())
    );
    let written = scratch.json(&format!("quantize lora -o a.gguf --calib-tokens 256 {QUICK}"), 0);
    assert_eq!(scratch.json(&format!("verify a.gguf --reference lora {QUICK}"), 0)["kld"], written["kld"]);
    scratch.run(&format!("verify a.gguf --reference tiny {QUICK}"), 1).says(&["blk.1.attn_q.weight"]);

    let mut merged = weights(128);
    merged.get_mut(&format!("{MODULE}.weight")).unwrap().1.iter_mut().for_each(|weight| *weight += 0.125);
    scratch.run("convert lora -o b.gguf --type q8_0 --no-verify", 0);
    scratch.save("tiny/model.safetensors", &merged);
    scratch.run(&format!("verify b.gguf --reference tiny {QUICK}"), 0);
}

#[test]
fn its_template_wins_and_its_card_shows_no_path() {
    let scratch = with_adapter("/gone/base");
    scratch.write("tiny/README.md", "---\nlicense: mit\nbase_model: org/older\n---");
    scratch.write(
        "lora/README.md",
        "---\nbase_model: /gone/base\ntags: ['base_model:adapter:/gone/base', lora]\n---",
    );
    scratch.write("lora/chat_template.jinja", "Q: {{ messages[0].content }}");
    scratch.run("convert lora -o a.gguf", 2).says(&["the base of lora", "/gone/base", "--base"]);
    scratch.run("convert lora --base tiny -o a.gguf", 0);
    let keys = &scratch.json("inspect a.gguf", 0)["metadata"];
    assert_eq!(keys["tokenizer.chat_template"], "Q: {{ messages[0].content }}");
    assert_eq!(keys["general.license"], "mit");
    assert!(!keys.to_string().contains("gone") && !keys.to_string().contains("Older"), "{keys}");

    scratch.run("quantize lora --base tiny -o out --format compressed-tensors --method fast --no-verify", 0);
    scratch.assert_same("out/chat_template.jinja", "lora/chat_template.jinja");
    scratch.assert_same("out/tokenizer.json", "tiny/tokenizer.json");
}

#[test]
fn an_adapter_beside_whole_weights_is_never_ignored() {
    let scratch = with_adapter("org/tiny");
    scratch.run("convert lora --base tiny -o expected.gguf", 0);
    for name in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::rename(scratch.path("lora").join(name), scratch.path("tiny").join(name)).unwrap();
    }
    scratch.run("convert tiny -o a.gguf", 2).says(&["both an adapter and a whole model", "--base tiny"]);
    scratch.run("convert tiny --base tiny -o a.gguf", 0);
    assert_eq!(scratch.json("diff a.gguf expected.gguf", 0)["tensors"], json!([]));
}

#[test]
fn an_adapter_and_its_base_come_from_the_hub_and_parts_find_both_again() {
    let scratch = with_adapter("org/tiny");
    scratch.run("convert lora --base tiny -o local.gguf", 0);
    Hub::serve(&scratch, Quirk::None).run(&scratch, "convert org/lora -o a.gguf --report card.md", 0);
    assert_eq!(scratch.json("diff a.gguf local.gguf", 0)["tensors"], json!([]));
    let card = String::from_utf8(scratch.read("card.md")).unwrap();
    assert!(
        card.starts_with("---\nbase_model: \"org/lora\"\nbase_model_relation: \"quantized\"\n"),
        "{card}"
    );
    scratch.run("convert org/lora -o offline.gguf", 0);

    scratch.run("convert lora --base tiny -o 1.gguf --part 1/2", 0);
    scratch.run("convert lora --base tiny -o 2.gguf --part 2/2", 0);
    scratch.run(&format!("merge 1.gguf 2.gguf -o b.gguf {QUICK}"), 0);
    scratch.edit_json("lora/adapter_config.json", |config| config["lora_alpha"] = json!(5));
    scratch.run("convert lora --base tiny -o 2.gguf --part 2/2 --force", 0);
    scratch.run("merge 1.gguf 2.gguf -o c.gguf", 2).says(&["another job"]);
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    for (key, value, message) in [
        ("peft_type", json!("LOHA"), "LOHA"),
        ("task_type", json!("SEQ_CLS"), "SEQ_CLS"),
        ("use_newer_lora", json!(true), "use_newer_lora"),
        ("use_dora", json!(true), "use_dora"),
        ("r", json!(3), "shapes"),
        ("r", json!(0), "shapes"),
        ("alpha_pattern", json!({ "(": 1 }), "alpha_pattern"),
        ("base_model_name_or_path", json!(null), "--base"),
    ] {
        let scratch = with_adapter("tiny");
        scratch.edit_json("lora/adapter_config.json", |config| config[key] = value);
        scratch.run("convert lora -o a.gguf", 2).says(&["lora", message]);
    }
    let scratch = with_adapter("tiny");
    scratch.run("convert tiny --base tiny -o a.gguf", 2).says(&["leave out --base"]);
    save_factors(&scratch, "model.layers.7.mlp.up_proj", 0.1);
    scratch.run("convert lora -o a.gguf", 2).says(&["layers.7", "no such matrix"]);
    save_factors(&scratch, MODULE, f32::NAN);
    scratch.run("convert lora -o a.gguf", 2).says(&["adapter_model.safetensors", "lora_B"]);
    assert_eq!(scratch.files(), ["lora", "tiny"]);
}
