//! LoRA adapters as sources. The conformance suite compares every kind with PEFT.

use std::fs;

use serde_json::{Value, json};

use crate::checkpoints::{Stored, Tensors, edit_tensors, load, logits, save};
use crate::fixture::{Output, QUICK, Scratch, VOCABULARY, Weights, weights};
use crate::hub::server::{Hub, Quirk};
use crate::models::assert_same_logits;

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
        ("lora_scale_rule", json!("linear"), "lora_scale_rule"),
        ("enable_lora", json!([true, false, true]), "enable_lora"),
        ("lora_B_layout", json!("mixed"), "lora_B_layout"),
        ("unsloth_fused_expert_lora", json!({ "lora_A_layout": "rank_major" }), "lora_A_layout"),
        ("unsloth_fused_expert_lora", json!({ "lora_C_layout": "rank_major" }), "lora_C_layout"),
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

#[test]
fn an_unknown_key_that_is_switched_off_gives_a_warning() {
    let scratch = with_adapter("tiny");
    scratch.edit_json("lora/adapter_config.json", |config| {
        config["unsloth_training_method"] = json!("qlora");
        config["init_lora_weights"] = json!("nora");
    });
    assert_eq!(scratch.json("convert lora -o a.gguf", 0)["warnings"], json!([]));
    scratch.edit_json("lora/adapter_config.json", |config| config["use_newer_lora"] = json!(false));
    scratch.run("convert lora -o b.gguf", 0).says(&["warning", "use_newer_lora"]);
    scratch.assert_same("a.gguf", "b.gguf");
}

#[test]
fn an_export_names_both_tables_when_lora_unties_them() {
    let scratch = with_adapter("tiny");
    scratch.edit_weights(|weights| drop(weights.remove("lm_head.weight")));
    scratch.edit_json("tiny/config.json", |config| config["tie_word_embeddings"] = json!(true));
    let factors = [("A", [2, 128]), ("B", [VOCABULARY, 2])].map(|(factor, shape)| {
        (format!("lm_head.lora_{factor}.weight"), Stored::f32(&shape, &vec![0.25; shape[0] * shape[1]]))
    });
    save(&scratch, "lora/adapter_model.safetensors", &Tensors::from(factors));
    scratch.run(&format!("quantize lora -o out --format compressed-tensors --method fast {QUICK}"), 0);
    let tensors = load(&scratch, "out/model.safetensors");
    assert!(tensors["lm_head.weight"].data != tensors["model.embed_tokens.weight"].data);
}

/// Another model of the same shapes, at this path.
fn add_decoy(scratch: &Scratch, folder: &str) {
    fs::create_dir_all(scratch.path(folder)).unwrap();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        scratch.write(&format!("{folder}/{name}"), scratch.read(&format!("tiny/{name}")));
    }
    let mut other = weights(128);
    other.values_mut().for_each(|(_, values)| values.reverse());
    scratch.save(&format!("{folder}/model.safetensors"), &other);
}

#[test]
fn the_base_does_not_depend_on_the_current_folder() {
    let scratch = with_adapter("tiny");
    scratch.run("convert lora --base tiny -o expected.gguf", 0);
    fs::create_dir(scratch.path("runs")).unwrap();
    fs::rename(scratch.path("lora"), scratch.path("runs/lora")).unwrap();
    add_decoy(&scratch, "other/tiny");
    add_decoy(&scratch, "other/org/tiny");
    let elsewhere = |code| {
        let mut command = scratch.command("convert ../runs/lora -o ../a.gguf --force");
        Output::of(command.current_dir(scratch.path("other")), code)
    };
    let name_base = |name: &str| {
        scratch.edit_json("runs/lora/adapter_config.json", |config| {
            config["base_model_name_or_path"] = json!(name)
        })
    };
    let assert_right = || assert_eq!(scratch.json("diff a.gguf expected.gguf", 0)["tensors"], json!([]));
    for name in ["tiny", "./tiny", "../tiny"] {
        name_base(name);
        elsewhere(0);
        assert_right();
    }

    name_base("org/tiny");
    Hub::serve(&scratch, Quirk::None).run(&scratch, "convert runs/lora -o cached.gguf", 0);
    elsewhere(0);
    assert_right();

    name_base("base");
    add_decoy(&scratch, "other/base");
    elsewhere(2).says(&["the base of lora", "--base"]);
    name_base("tiny");
    add_decoy(&scratch, "runs/tiny");
    elsewhere(2).says(&["may mean", "--base"]);
}

const EXPERTS: usize = 6;
const RANK: usize = 2;

/// A stack as transformers holds it, and how a trainer lays out its factors.
struct Stack {
    parameter: &'static str,
    is_by_expert: bool,
    is_turned: bool,
}

/// Writes random LoRA on the stacks of one layer into `lora`, and gives the logits of the model with that merged.
fn train_experts(scratch: &Scratch, stacks: &[Stack], changes: Value) -> Vec<f32> {
    let base = scratch.read("tiny/model.safetensors");
    let is_nemotron = String::from_utf8(scratch.read("tiny/config.json")).unwrap().contains("nemotron");
    let module = if is_nemotron { "layers.2.mixer.experts" } else { "layers.0.mlp.experts" };
    let prefix = if is_nemotron { "backbone" } else { "model" };
    let mut random = fastrand::Rng::with_seed(9);
    let mut adapter = Tensors::new();
    edit_tensors(scratch, |tensors| {
        for (index, stack) in stacks.iter().enumerate() {
            let projections: Vec<&str> = stack.parameter.trim_end_matches("_proj").split('_').collect();
            let name =
                |expert, part: usize| format!("{prefix}.{module}.{expert}.{}_proj.weight", projections[part]);
            let [height, columns] = tensors[&name(0, 0)].shape[..] else { panic!() };
            let rows = height * projections.len();
            let (a_length, b_length) = if stack.is_turned { (rows, columns) } else { (columns, rows) };
            let mut draw =
                |length| Vec::from_iter((0..EXPERTS * RANK * length).map(|_| 0.4 * random.f32() - 0.2));
            let (a, b) = (draw(a_length), draw(b_length));
            let change = |expert: usize, row: usize, column: usize| -> f32 {
                let (in_a, in_b) = if stack.is_turned { (row, column) } else { (column, row) };
                let product = |rank| {
                    let place =
                        if stack.is_by_expert { expert * RANK + rank } else { rank * EXPERTS + expert };
                    a[(expert * RANK + rank) * a_length + in_a] * b[in_b * EXPERTS * RANK + place]
                };
                (0..RANK).map(product).sum()
            };
            for (expert, part) in
                (0..EXPERTS).flat_map(|expert| (0..projections.len()).map(move |part| (expert, part)))
            {
                let mut values = tensors[&name(expert, part)].floats();
                for (at, value) in values.iter_mut().enumerate() {
                    *value += change(expert, part * height + at / columns, at % columns);
                }
                tensors.insert(name(expert, part), Stored::f32(&[height, columns], &values));
            }
            let wrapped =
                format!("base_model.model.model.{module}{}", ".base_layer".repeat(stacks.len() - 1 - index));
            adapter.insert(format!("{wrapped}.lora_A.weight"), Stored::f32(&[EXPERTS * RANK, a_length], &a));
            adapter.insert(format!("{wrapped}.lora_B.weight"), Stored::f32(&[b_length, EXPERTS * RANK], &b));
        }
    });
    let merged = logits(scratch, "tiny");
    scratch.write("tiny/model.safetensors", base);

    let targets = Vec::from_iter(stacks.iter().map(|stack| format!("experts.{}", stack.parameter)));
    let mut config = json!({
        "peft_type": "LORA", "peft_version": "0.21.0", "base_model_name_or_path": "tiny", "r": RANK,
        "lora_alpha": RANK, "target_parameters": targets,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::create_dir_all(scratch.path("lora")).unwrap();
    scratch.write("lora/adapter_config.json", config.to_string());
    save(scratch, "lora/adapter_model.safetensors", &adapter);
    merged
}

/// Of Qwen3-MoE, whose `gate_up_proj` is square here.
fn gated(is_by_expert: [bool; 2], is_turned: bool) -> [Stack; 2] {
    [("gate_up_proj", is_by_expert[0]), ("down_proj", is_by_expert[1])]
        .map(|(parameter, is_by_expert)| Stack { parameter, is_by_expert, is_turned })
}

#[test]
fn lora_on_experts_follows_the_layout_that_unsloth_states() {
    let scratch = Scratch::of("qwen3moe");
    let mark = json!({ "unsloth_fixed": true });
    let stated = |layout: &str| json!({ "lora_B_layout": layout, "num_experts": EXPERTS });
    let details = json!({
        "lora_A_layout": "grouped_by_expert",
        "parameters": { "gate_up_proj": stated("grouped_by_expert"), "down_proj": stated("rank_major") },
    });
    for (is_by_expert, changes) in [
        ([false; 2], json!({})),
        ([false; 2], json!({ "auto_mapping": mark, "lora_B_layout": "rank_major" })),
        ([true; 2], json!({ "auto_mapping": mark, "lora_B_layout": "grouped_by_expert" })),
        ([true; 2], json!({ "unsloth_fused_expert_lora": { "lora_B_layout": "grouped_by_expert" } })),
        ([true, false], json!({ "unsloth_fused_expert_lora": details })),
    ] {
        let merged = train_experts(&scratch, &gated(is_by_expert, false), changes.clone());
        assert_same_logits(&logits(&scratch, "lora"), &merged, &changes.to_string());
    }
    for changes in [
        json!({ "auto_mapping": mark }),
        json!({ "unsloth_training_method": "lora" }),
        json!({ "base_model_name_or_path": "unsloth/Qwen3-30B-A3B" }),
    ] {
        train_experts(&scratch, &gated([true; 2], false), changes);
        scratch.run("convert lora --base tiny -o a.gguf", 2).says(&["Unsloth", "lora_B_layout"]);
    }
}

#[test]
fn lora_on_experts_is_merged_for_every_version_of_peft() {
    let scratch = Scratch::of("qwen3moe");
    for (version, is_turned) in [
        ("0.18.1", true),
        ("0.19.0", true),
        ("0.19.1", false),
        ("0.19.2.dev0@UNKNOWN", false),
        ("1.0.0", false),
    ] {
        let merged =
            train_experts(&scratch, &gated([false; 2], is_turned), json!({ "peft_version": version }));
        assert_same_logits(&logits(&scratch, "lora"), &merged, version);
    }
    // Where the version does not tell, the shapes do, unless they are square.
    for (version, is_turned) in [(json!(null), false), (json!("0.19.1.dev0@UNKNOWN"), true)] {
        let stacks = gated([false; 2], is_turned);
        let merged = train_experts(&scratch, &stacks[1..], json!({ "peft_version": version }));
        assert_same_logits(&logits(&scratch, "lora"), &merged, "down_proj");
        train_experts(&scratch, &stacks, json!({ "peft_version": version }));
        scratch.run("convert lora -o a.gguf", 2).says(&["square", "peft_version"]);
    }
}

#[test]
fn nemotrons_experts_are_told_apart_although_their_factors_have_the_same_shapes() {
    let scratch = Scratch::of("nemotron_h_moe");
    for (version, is_turned) in [("0.19.0", true), ("0.21.0", false)] {
        let stacks =
            ["up_proj", "down_proj"].map(|parameter| Stack { parameter, is_by_expert: false, is_turned });
        for trained in [&stacks[..], &stacks[..1], &stacks[1..]] {
            let merged = train_experts(&scratch, trained, json!({ "peft_version": version }));
            assert_same_logits(&logits(&scratch, "lora"), &merged, version);
        }
    }
}
