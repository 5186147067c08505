//! Every command on every architecture, and the ways in which their checkpoints can be wrong.

use denforge_archs::{Batch, Pass, Place, ProbeKind, Probes};
use denforge_formats::{Container, Value, ValueType};
use denforge_kernels::{Activations, Backend, Cpu, Isa};
use denforge_runtime::{Model, Session, sweep};
use safetensors::SafeTensors;
use serde_json::json;

use crate::fixture::{QUICK, Scratch};
use crate::mixes::assert_each_architecture_gains_by_a_mix;
use crate::models::{ARCHITECTURES, assert_same_logits, gguf_name, text_config, tokens};

fn logits(scratch: &Scratch, source: &str) -> Vec<f32> {
    scratch.write("ids", tokens(1, 290).into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    scratch.run(&format!("logits {source} --tokens ids --ctx 270 -o out.f32 --force"), 0);
    scratch.floats("out.f32")
}

#[test]
fn containers_instruction_sets_and_single_steps_all_give_the_same_logits() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let expected = logits(&scratch, "tiny");
        for (from, to) in [("tiny", "a.gguf"), ("a.gguf", "b.den"), ("b.den", "c.gguf")] {
            scratch.run(&format!("convert {from} -o {to}"), 0);
        }
        assert!(scratch.read("a.gguf") == scratch.read("c.gguf"));
        for isa in Isa::available() {
            for source in [format!("a.gguf --isa {isa}"), format!("b.den --isa {isa} --token-by-token")] {
                assert_same_logits(
                    &logits(&scratch, &source),
                    &expected,
                    &format!("{architecture} {source}"),
                );
            }
        }
        assert!(logits(&scratch, "tiny --threads 5") == expected, "{architecture}");
    }
}

#[test]
fn taps_and_probes_are_what_the_layers_declare() {
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    let mut batch = Batch::default();
    batch.push(&tokens(1, 12), 0);
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let model = Model::open(&scratch.path("tiny")).unwrap();
        let mut x = sweep::no_input(&cpu).unwrap();
        for index in 0..model.arch.stage_names().len() {
            let stage = model.arch.stage(index, &cpu, &model).unwrap();
            let specs = model.specs.iter().filter(|spec| spec.stage == index);
            for spec in specs.clone().filter(|spec| spec.input().is_some()) {
                let mut pass = Pass::new(&cpu, &batch).tapping(&spec.name, true);
                pass.run_fresh(&*stage, cpu.copy(&x).unwrap()).unwrap();
                let joins = pass.tapped.unwrap().joins.is_some();
                assert_eq!(joins, spec.place == Place::WritesStream, "{architecture} {}", spec.name);
            }
            let kind = |probes| match probes {
                Probes::Directions { weight, .. } => (weight, ProbeKind::Directions),
                Probes::Averages { weight, .. } => (weight, ProbeKind::Averages),
            };
            let given: Vec<_> = stage.probes(&cpu, &batch, &x).unwrap().into_iter().map(kind).collect();
            let declared: Vec<_> = specs.filter_map(|spec| Some((spec.name.clone(), spec.probes?))).collect();
            assert_eq!(given, declared, "{architecture}");
            assert!(architecture != "gemma4" || given.is_empty());
            x = sweep::forward(&cpu, &*stage, &batch, x).unwrap();
        }
    }
}

#[test]
fn a_post_norm_keeps_the_stream_from_being_rotated() {
    for (architecture, can_rotate) in [("qwen3", true), ("gemma3", false)] {
        let scratch = Scratch::of(architecture);
        let model = Model::open(&scratch.path("tiny")).unwrap();
        assert_eq!(model.arch.symmetries().stream.is_some(), can_rotate, "{architecture}");
    }
}

#[test]
fn each_quantizes_verifies_runs_and_benches_in_both_containers() {
    for (architecture, file) in ARCHITECTURES.into_iter().flat_map(|name| [(name, "a.gguf"), (name, "a.den")])
    {
        let scratch = Scratch::of(architecture);
        let written = scratch.json(&format!("quantize tiny -o {file} --calib-tokens 1024 {QUICK}"), 0);
        let verified = scratch.json(&format!("verify {file} --reference tiny {QUICK}"), 0);
        assert!(written["kld"] == verified["kld"] && verified["kld"]["mean"].as_f64().unwrap() > 0.0);
        scratch.run(&format!("inspect {file}"), 0).says(&[gguf_name(architecture), "NVFP4"]);
        assert!(scratch.json(&format!("run {file} -p the -n 5 --temp 0"), 0)["stop"].is_string());
        assert!(
            scratch.json(&format!("bench {file} --repetitions 1"), 0)["decode_tokens_per_second"].is_f64()
        );
    }
}

#[test]
fn each_takes_a_mix_that_spends_its_size_on_a_lower_kld() {
    assert_each_architecture_gains_by_a_mix("--method fast");
}

#[test]
fn no_value_of_any_key_in_a_file_causes_a_panic() {
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        scratch.run("convert tiny -o a.gguf", 0);
        let path = scratch.path("a.gguf");
        let mut refused = 0;
        let original = Container::open(&path).unwrap().metadata;
        for (key, _) in original.iter().filter(|(key, _)| key.starts_with(gguf_name(architecture))) {
            let counts = [0_u32, 1, 3, 60_000_000].map(Value::from);
            let lists = [&[0_u32; 4][..], &[1, 2, 3, 4], &[]]
                .map(|items| Value::array(ValueType::U32, items.iter().copied()));
            let flags = [true, false].map(|flag| Value::array(ValueType::Bool, [flag; 4]));
            for value in counts.into_iter().chain(lists).chain(flags).chain([Value::F32(-1.0)]) {
                let mut container = Container::open(&path).unwrap();
                container.metadata.set(key, value);
                let logits = Model::from_container(&path, container).and_then(|model| {
                    let session = Session::load(&cpu, &model)?;
                    session.feed(&mut session.sequence(3)?, &[7, 8, 9])
                });
                refused += usize::from(logits.is_err());
            }
        }
        assert!(refused > 0, "{architecture}");
    }
}

#[test]
fn the_summary_says_which_experts_fell_back_and_that_nvfp4_is_larger_than_mxfp4() {
    let report = Scratch::of("cohere2moe").run("quantize tiny -o a.gguf --calib-tokens 64 --no-verify", 0);
    report.says(&["fell back to the data-free search", "of blk.1.ffn_gate_exps.weight"]);
    let plan = Scratch::of("deepseek4").run("quantize tiny -o a.gguf --dry-run", 0);
    plan.says(&["larger than as MXFP4", "mtp.0.enorm.weight", "peak memory"]);
}

#[test]
fn the_plan_names_the_rule_that_leaves_a_tower_out() {
    let plan = Scratch::of("qwen35").run("quantize tiny -o a.gguf --dry-run", 0);
    plan.says(&["model.visual.patch_embed.proj.weight: the vision tower is not part of the text model"]);
    let plan = Scratch::of("gemma4").run("quantize tiny -o a.gguf --dry-run", 0);
    plan.says(&[
        "model.audio_tower.output_proj.weight: the audio tower",
        "and 1 more: its layer takes keys and values",
    ]);
}

#[test]
fn options_that_are_not_implemented_or_make_no_sense_are_named() {
    for (architecture, key, value, message) in [
        ("deepseek4", "hc_mult", json!(2), "hc_mult"),
        ("deepseek4", "norm_topk_prob", json!(false), "norm_topk_prob"),
        ("deepseek4", "compress_ratios", json!([0, 4]), "compress_ratios"),
        ("deepseek4", "compress_ratios", json!([0, 4, 64]), "ratio 64"),
        ("deepseek4", "sliding_window", json!(50_000_000), "sliding window"),
        ("deepseek4", "qk_rope_head_dim", json!(80), "rotated"),
        ("deepseek4", "num_experts_per_tok", json!(7), "only 6"),
        ("deepseek4", "n_routed_experts", json!(5), "ffn.gate.weight"),
        ("cohere2moe", "use_qk_norm", json!(true), "use_qk_norm"),
        ("cohere2moe", "layer_types", json!(["full_attention"]), "layer_types"),
        ("cohere2moe", "expert_selection_fn", json!("tanh"), "softmax or sigmoid"),
        ("cohere2moe", "rope_scaling", json!({ "type": "linear", "factor": 2 }), "rope_scaling"),
        ("cohere2moe", "num_shared_experts", json!(0), "shared_experts"),
        ("mamba2", "expand", json!(2), "expand"),
        ("mamba2", "n_groups", json!(3), "n_groups"),
        ("mamba2", "attn_layer_idx", json!([1]), "attn_layer_idx"),
        ("mamba2", "ssm_cfg", json!({ "norm_before_gate": true }), "norm_before_gate"),
        ("mamba2", "time_step_limit", json!([0.0, 0.1]), "llama.cpp would silently ignore"),
        ("mamba2", "time_step_limit", json!([0.0, "NaN"]), "time_step_limit"),
        ("qwen35", "attn_output_gate", json!(false), "attn_output_gate"),
        ("qwen35", "linear_num_key_heads", json!(3), "3 key heads"),
        ("qwen35", "partial_rotary_factor", json!(0.1), "3 of a head's 32"),
        ("qwen35", "rope_parameters", json!({ "mrope_section": [3, "x"] }), "mrope_section"),
        (
            "qwen35",
            "rope_parameters",
            json!({ "type": "yarn", "factor": 2, "beta_fast": 8 }),
            "default betas",
        ),
        ("qwen3", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("qwen3moe", "decoder_sparse_step", json!(2), "decoder_sparse_step"),
        ("gemma3", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3", "attention_bias", json!(true), "attention_bias"),
        ("gemma3", "attn_logit_softcapping", json!(50), "attn_logit_softcapping"),
        ("gemma3", "final_logit_softcapping", json!(30), "final_logit_softcapping"),
        ("gemma3", "query_pre_attn_scalar", json!(48), "llama.cpp would silently take 32"),
        ("gemma3", "rope_scaling", json!({ "rope_type": "yarn", "factor": 2 }), "yarn"),
        ("gemma3", "rope_scaling", json!({ "type": "linear", "factor": 2 }), "type"),
        ("gemma3", "rope_parameters", json!({ "full_attention": {} }), "beside rope_parameters"),
        ("gemma4", "use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("gemma4", "num_kv_shared_layers", json!(2), "no layer of their kind"),
        ("gemma4", "vocab_size_per_layer_input", json!(300), "vocab_size_per_layer_input"),
        ("gemma4", "per_layer_config", json!({ "1": { "head_dim": 64 } }), "all full-attention layers"),
        ("gemma4", "per_layer_config", json!({ "7": {} }), "7 is not the number of a layer"),
        ("gemma4", "rope_parameters", json!({ "full_attention": { "rope_type": "yarn" } }), "yarn"),
        ("qwen35moe", "mlp_only_layers", json!([0]), "mlp_only_layers"),
        ("qwen35moe", "norm_topk_prob", json!(false), "norm_topk_prob"),
        ("deepseek32", "n_group", json!(4), "n_group and topk_group"),
        ("deepseek32", "scoring_func", json!("softmax"), "scoring_func"),
        ("deepseek32", "index_topk_freq", json!(4), "index_topk_freq"),
        ("deepseek41", "gate_temp", json!(2), "gate_temp"),
        ("deepseek41", "kv_source_layer_ids", json!([0]), "layer 1 has the compression ratio 1"),
        ("deepseek41", "candidate_topk_blocks", json!(2), "candidate_topk_blocks"),
        ("deepseek41", "engram_compressed_vocab_size", json!(300), "use the tokenizer of these weights"),
        ("granitehybrid", "mamba_d_head", json!(64), "mamba_d_head"),
        ("granitehybrid", "position_embedding_type", json!("alibi"), "rope or nope"),
        ("nemotron_h_moe", "hybrid_override_pattern", json!("M?E"), "hybrid_override_pattern"),
        ("nemotron_h_moe", "mlp_hidden_act", json!("gelu"), "mlp_hidden_act"),
    ] {
        let scratch = Scratch::of(architecture);
        scratch.edit_json("tiny/config.json", |config| text_config(config)[key] = value);
        scratch.run("quantize tiny -o a.gguf", 2).says(&["tiny", message]);
        assert_eq!(scratch.files(), ["tiny"]);
    }
}

#[test]
fn no_value_of_any_config_key_causes_a_panic() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        scratch.write("ids", [7, 0, 0, 0].repeat(9));
        let original: serde_json::Value = serde_json::from_slice(&scratch.read("tiny/config.json")).unwrap();
        for key in text_config(&mut original.clone()).as_object().unwrap().keys() {
            for value in [
                json!(null),
                json!(0),
                json!(1),
                json!(3),
                json!(-1),
                json!(60_000_000),
                json!("x"),
                json!([]),
            ] {
                let mut config = original.clone();
                text_config(&mut config)[key] = value.clone();
                scratch.write("tiny/config.json", config.to_string());
                let output = scratch.command("logits tiny --tokens ids -o out.f32 --force").output().unwrap();
                assert!(
                    matches!(output.status.code(), Some(0 | 2)),
                    "{architecture}: {key} = {value}: {output:?}"
                );
            }
        }
    }
}

#[test]
fn damaged_codes_scales_and_expert_numbers_are_refused() {
    for (name, byte, message) in [
        ("layers.0.ffn.gate.tid2eid", 6, "expert 6"),
        ("layers.1.attn.wq_a.weight", 0x7F, "not a number"),
        ("layers.1.attn.wq_a.scale", 0xFF, "not a number"),
        ("layers.2.ffn.experts.4.w2.scale", 0xFF, "not a number"),
    ] {
        let scratch = Scratch::of("deepseek4");
        let mut bytes = scratch.read("tiny/model.safetensors");
        let at = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap().data().as_ptr().addr()
            - bytes.as_ptr().addr();
        bytes[at] = byte;
        scratch.write("tiny/model.safetensors", bytes);
        for command in ["convert", "quantize"] {
            scratch.run(&format!("{command} tiny -o a.gguf"), 2).says(&[name, message]);
            assert_eq!(scratch.files(), ["tiny"]);
        }
    }
}
