//! Damage that looks like something else, and sound files that look damaged. The conformance suite's campaign
//! crosses many more of them.

use std::fs;

use denforge_formats::{Container, Tensor, Value};
use serde_json::json;

use crate::checkpoints::{edit_tensors, load, save};
use crate::fixture::{QUICK, Scratch, Weights, weights};
use crate::gate::rejected;
use crate::verdicts::foreign;

const CALIBRATED: &str = "--calib-tokens 1024";

fn values<'a>(weights: &'a mut Weights, stem: &str) -> &'a mut Vec<f32> {
    &mut weights.get_mut(&format!("model.{stem}.weight")).unwrap().1
}

fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// Writes `a.gguf` from a changed source, so that its checksums and records are valid, and restores the source.
fn made_after(scratch: &Scratch, flags: &str, change: impl FnOnce()) {
    let source = scratch.read("tiny/model.safetensors");
    change();
    scratch.run(&format!("quantize tiny -o a.gguf --force --no-verify {flags}"), 0);
    scratch.write("tiny/model.safetensors", source);
}

fn scale_stored(scratch: &Scratch, ends: &[&str], factor: f32) {
    edit_tensors(scratch, |tensors| {
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| ends.iter().any(|end| name.ends_with(end))) {
            let values = tensor.data.as_chunks_mut().0.iter_mut();
            values.for_each(|bytes| *bytes = (factor * f32::from_le_bytes(*bytes)).to_le_bytes());
        }
    });
}

#[test]
fn an_expert_that_is_too_strong_is_no_fold_and_does_not_raise_its_limit() {
    let scratch = Scratch::of("qwen3moe");
    let control = |code| {
        let file = foreign(&scratch, "a.gguf", |_| ());
        scratch.json(&format!("verify {file} --reference tiny --ctx 64 --windows 1"), code)["control"]["kld"]
            .take()
    };
    made_after(&scratch, "--type q8_0", || ());
    let sound = control(0);
    made_after(&scratch, "--type q8_0", || {
        scale_stored(&scratch, &["experts.2.up_proj.weight", "experts.2.down_proj.weight"], 8.0)
    });
    assert_eq!(control(1), sound);
    let report = rejected(&scratch, "a.gguf", "blk.0.ffn_up_exps.weight");
    assert!(report["failures"][0]["problem"].as_str().unwrap().starts_with("in expert 2"));
}

#[test]
fn experts_that_move_with_their_rows_in_the_router_pass() {
    let scratch = Scratch::of("qwen3moe");
    scratch.run("convert tiny -o a.gguf --type q8_0", 0);
    let swap = |file: &mut Container, stems: &[&str]| {
        for name in stems.iter().map(|stem| format!("blk.0.ffn_{stem}.weight")) {
            file.tensors[&name] = file.tensors[&name].reordered(|expert| [0, 4, 2, 3, 1, 5][expert]);
        }
    };
    let stems = ["gate_inp", "gate_exps", "up_exps", "down_exps"];
    let sound = foreign(&scratch, "a.gguf", |file| swap(file, &stems));
    scratch.run(&format!("verify {sound} --reference tiny {QUICK}"), 0).says(&["another order"]);
    rejected(
        &scratch,
        &foreign(&scratch, "a.gguf", |file| swap(file, &stems[..1])),
        "blk.0.ffn_gate_inp.weight",
    );
    rejected(
        &scratch,
        &foreign(&scratch, "a.gguf", |file| swap(file, &stems[1..])),
        "blk.0.ffn_up_exps.weight",
    );
}

#[test]
fn a_fold_excuses_only_the_tensors_that_it_involves() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/config.json", |config| {
        config["rope_scaling"] = json!({
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        });
    });
    made_after(&scratch, "--type iq4_nl --method fast", || {
        scratch.edit_weights(|weights| {
            scale(values(weights, "layers.0.input_layernorm"), 2.0);
            ["q", "k", "v"]
                .iter()
                .for_each(|part| scale(values(weights, &format!("layers.0.self_attn.{part}_proj")), 0.5));
        });
    });
    scratch.run(&format!("verify {} --reference tiny {QUICK}", foreign(&scratch, "a.gguf", |_| ())), 0);
    let ones = Tensor::from_f32(vec![16], &[1.0; 16]).unwrap();
    let wrong = foreign(&scratch, "a.gguf", |file| file.tensors["rope_freqs.weight"] = ones);
    assert_eq!(rejected(&scratch, &wrong, "rope_freqs.weight")["failures"].as_array().unwrap().len(), 1);
}

#[test]
fn an_encoders_shrinkage_hides_no_norm_and_larger_weights_are_no_rotation() {
    let scratch = Scratch::with_width(256);
    for embedding_factor in [1.0, 1.5] {
        made_after(&scratch, "--type q2_k --method fast", || {
            let mut weights = weights(256);
            weights.values_mut().filter(|(shape, _)| shape.len() == 1).for_each(|(_, norm)| scale(norm, 1.1));
            scale(values(&mut weights, "embed_tokens"), embedding_factor);
            scratch.save("tiny/model.safetensors", &weights);
        });
        rejected(&scratch, &foreign(&scratch, "a.gguf", |_| ()), "blk.1.ffn_norm.weight");
    }
}

#[test]
fn a_record_of_calibration_excuses_no_row_and_no_column() {
    let scratch = Scratch::new();
    let changes: [fn(&mut [f32]); 3] = [
        |down| scale(&mut down[..8 * 320], 3.0),
        |down| down.chunks_mut(320).for_each(|row| row[32..48].fill(0.0)),
        // The row keeps its gain, so only its outputs can tell.
        |down| (0..320).for_each(|column| down[column] += down[320 + column]),
    ];
    for change in changes {
        made_after(&scratch, CALIBRATED, || {
            scratch.edit_weights(|weights| change(values(weights, "layers.1.mlp.down_proj")))
        });
        rejected(&scratch, "a.gguf", "blk.1.ffn_down.weight");
    }
}

#[test]
fn small_rows_that_take_on_their_heads_error_pass() {
    let scratch = Scratch::with_width(256);
    let mut weights = weights(256);
    for layer in 0..2 {
        let queries = values(&mut weights, &format!("layers.{layer}.self_attn.q_proj"));
        queries.chunks_mut(256).step_by(16).for_each(|row| scale(row, 0.01));
    }
    scratch.save("tiny/model.safetensors", &weights);
    for kind in ["q2_k", "Q3_K_M", "nvfp4"] {
        scratch.run(
            &format!("quantize tiny -o a.gguf --force --type {kind} {CALIBRATED} --max-kld 9 {QUICK}"),
            0,
        );
    }
}

#[test]
fn keys_that_only_llama_cpp_reads_are_judged() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    let cases: [(&str, Value, Value); 4] = [
        ("llama.attention.causal", true.into(), false.into()),
        ("llama.pooling_type", 0_u32.into(), 3_u32.into()),
        ("llama.embedding_length_out", 128_u32.into(), 64_u32.into()),
        ("tokenizer.ggml.metaspace.prepend_scheme", "never".into(), "first".into()),
    ];
    for (key, neutral, wrong) in cases {
        let sound = foreign(&scratch, "a.gguf", |file| file.metadata.set(key, neutral));
        scratch.run(&format!("verify {sound} --reference tiny {QUICK}"), 0);
        let file = foreign(&scratch, "a.gguf", |file| file.metadata.set(key, wrong));
        rejected(&scratch, &file, key);
        scratch.run(&format!("verify {file}"), 0).says(&["warning", key]);
        scratch.run(&format!("verify {file} --reference {file} {QUICK}"), 0);
    }
    let stops =
        foreign(&scratch, "a.gguf", |file| file.metadata.set("tokenizer.ggml.fim_pad_token_id", 260_u32));
    rejected(&scratch, &stops, "tokenizer");
}

#[test]
fn fused_queries_keys_and_values_pass_with_biases_of_either_kind() {
    let scratch = Scratch::of("qwen2");
    scratch.run("convert tiny -o a.gguf --type q8_0", 0);
    let fuse = |file: &mut Container, leaf: &str, order: [&str; 3]| {
        let pieces =
            order.map(|part| file.tensors.shift_remove(&format!("blk.0.attn_{part}.{leaf}")).unwrap());
        let mut shape = pieces[0].shape().to_vec();
        shape[0] = pieces.iter().map(|piece| piece.shape()[0]).sum();
        let fused = Tensor::new(pieces[0].encoding(), shape, pieces.each_ref().map(Tensor::data).concat());
        file.tensors.insert(format!("blk.0.attn_qkv.{leaf}"), fused.unwrap());
    };
    let expected = scratch.json(&format!("verify a.gguf --reference tiny {QUICK}"), 0);
    for leaves in [&["weight"][..], &["weight", "bias"]] {
        let file = foreign(&scratch, "a.gguf", |file| {
            leaves.iter().for_each(|leaf| fuse(file, leaf, ["q", "k", "v"]))
        });
        assert_eq!(
            scratch.json(&format!("verify {file} --reference tiny {QUICK}"), 0)["kld"],
            expected["kld"]
        );
    }
    rejected(
        &scratch,
        &foreign(&scratch, "a.gguf", |file| fuse(file, "weight", ["q", "v", "k"])),
        "blk.0.attn_v.weight",
    );
}

#[test]
fn an_exports_scheme_must_describe_its_tensors() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o out --format compressed-tensors --method fast --no-verify", 0);
    let sound = scratch.read("out/config.json");
    let scheme = "/quantization_config/config_groups/group_0";
    let changes = [
        ("/quantization_config".to_owned(), json!(null)),
        ("/quantization_config/quant_method".to_owned(), json!("fp8")),
        ("/quantization_config/quantization_status".to_owned(), json!("initialized")),
        ("/quantization_config/ignore".to_owned(), json!(["lm_head", "re:.*down_proj$"])),
        (format!("{scheme}/targets"), json!(["re:.*self_attn"])),
        (format!("{scheme}/format"), json!("pack-quantized")),
        (format!("{scheme}/weights/num_bits"), json!(8)),
        (format!("{scheme}/weights/group_size"), json!(32)),
        (
            format!("{scheme}/input_activations"),
            json!({ "num_bits": 4, "type": "float", "dynamic": "local" }),
        ),
    ];
    for (pointer, value) in changes {
        scratch.write("out/config.json", &sound);
        scratch.edit_json("out/config.json", |config| *config.pointer_mut(&pointer).unwrap() = value);
        scratch.run("verify out", 1).says(&["quantization_config"]);
        rejected(&scratch, "out", "quantization_config");
    }
    scratch.write("out/config.json", &sound);
    scratch.edit_json("out/config.json", |config| {
        config.pointer_mut(scheme).unwrap()["targets"] = json!(["Linear"])
    });
    scratch.run("verify out", 0);
    scratch.edit_json("out/config.json", |config| config["quantization_config"]["ignore"] = json!([]));
    scratch.run("verify out", 1).says(&["lm_head, which is not quantized"]);
}

#[test]
fn an_exports_towers_and_their_settings_are_judged() {
    let scratch = Scratch::of("qwen35");
    scratch.edit_json("tiny/config.json", |config| config["vision_config"] = json!({ "patch_size": 2 }));
    scratch.write("tiny/preprocessor_config.json", json!({ "image_mean": [0.5, 0.5, 0.5] }).to_string());
    let export = || {
        let _ = fs::remove_dir_all(scratch.path("out"));
        scratch.run(&format!("quantize tiny -o out --format compressed-tensors --method fast {QUICK}"), 0);
    };
    export();
    let tower = "model.visual.patch_embed.proj.weight";
    let mut tensors = load(&scratch, "out/model.safetensors");
    tensors.get_mut(tower).unwrap().data.fill(0);
    save(&scratch, "out/model.safetensors", &tensors);
    rejected(&scratch, "out", tower);
    tensors.remove(tower);
    save(&scratch, "out/model.safetensors", &tensors);
    rejected(&scratch, "out", tower);

    export();
    scratch.edit_json("out/config.json", |config| config["vision_config"]["patch_size"] = json!(4));
    scratch.edit_json("out/preprocessor_config.json", |settings| settings["image_mean"][1] = json!(0.4));
    rejected(&scratch, "out", "vision_config.patch_size");
    rejected(&scratch, "out", "preprocessor_config.json.image_mean");
    fs::remove_file(scratch.path("out/preprocessor_config.json")).unwrap();
    rejected(&scratch, "out", "preprocessor_config.json");
}

#[test]
fn the_base_fails_against_an_adapter_whose_effect_is_below_the_rounding_error() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("lora")).unwrap();
    let config = json!({ "peft_type": "LORA", "base_model_name_or_path": "tiny", "r": 2, "lora_alpha": 2 });
    scratch.write("lora/adapter_config.json", config.to_string());
    let mut random = fastrand::Rng::with_seed(1);
    let factors = [("A", vec![2, 128]), ("B", vec![320, 2])].map(|(factor, shape)| {
        let values = (0..shape[0] * shape[1]).map(|_| 0.14 * (random.f32() - 0.5)).collect();
        (format!("base_model.model.model.layers.1.mlp.up_proj.lora_{factor}.weight"), (shape, values))
    });
    scratch.save("lora/adapter_model.safetensors", &Weights::from(factors));
    for flags in ["--type iq4_nl --method fast", CALIBRATED] {
        scratch.run(&format!("quantize lora -o merged.gguf --force {flags} {QUICK}"), 0);
        made_after(&scratch, flags, || ());
        let report = scratch.json(&format!("verify a.gguf --reference lora {QUICK}"), 1);
        let subjects: Vec<_> =
            report["failures"].as_array().unwrap().iter().map(|failure| &failure["subject"]).collect();
        assert_eq!(subjects, ["adapter"], "{report:#}");
    }
}

#[test]
fn a_lost_draft_head_is_a_warning() {
    let scratch = Scratch::of("qwen35");
    scratch.run("convert tiny -o a.gguf", 0);
    let with_head = Scratch::with_head("qwen35");
    let source = with_head.read("tiny/model.safetensors");
    edit_tensors(&with_head, |tensors| tensors.retain(|name, _| !name.starts_with("mtp.")));
    with_head.run("convert tiny -o a.gguf", 0);
    with_head.write("tiny/model.safetensors", source);
    with_head
        .run(&format!("verify a.gguf --reference tiny {QUICK}"), 0)
        .says(&["lacks the source's draft head"]);
    assert_eq!(scratch.json(&format!("verify a.gguf --reference tiny {QUICK}"), 0)["warnings"], json!([]));
}

#[test]
fn a_file_alone_is_checked_for_its_stops_and_its_template() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    assert_eq!(scratch.json("verify a.gguf", 0)["warnings"], json!([]));
    let verify = |code, change: fn(&mut Container)| {
        scratch.run(&format!("verify {}", foreign(&scratch, "a.gguf", change)), code)
    };
    verify(0, |file| drop(file.metadata.remove("tokenizer.chat_template")))
        .says(&["no chat template", "not compared"]);
    verify(0, |file| file.metadata.set("tokenizer.chat_template", "{% if %}"))
        .says(&["fails on a short chat"]);
    verify(1, |file| file.metadata.set("tokenizer.ggml.eos_token_id", 260_u32)).says(&["ordinary text"]);
    verify(1, |file| file.metadata.set("tokenizer.ggml.add_eos_token", true)).says(&["cannot generate"]);
}
