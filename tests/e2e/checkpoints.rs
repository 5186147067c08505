//! Checkpoints as transformers loads them, and those that are refused.

use std::collections::BTreeMap;
use std::fs;

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch};
use crate::hub::server::{Hub, Quirk};
use crate::models::{text_config, tokens};

/// A tensor as it lies in a safetensors file.
#[derive(Clone)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

impl Stored {
    pub fn f32(shape: &[usize], values: &[f32]) -> Self {
        let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { dtype: Dtype::F32, shape: shape.to_vec(), data }
    }

    pub fn floats(&self) -> Vec<f32> {
        assert_eq!(self.dtype, Dtype::F32);
        self.data.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
    }
}

pub type Tensors = BTreeMap<String, Stored>;

pub fn save(scratch: &Scratch, name: &str, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, Stored { dtype, shape, data })| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    scratch.write(name, safetensors::serialize(views, None).unwrap());
}

pub fn load(scratch: &Scratch, name: &str) -> Tensors {
    let bytes = scratch.read(name);
    let copy = |view: TensorView| Stored {
        dtype: view.dtype(),
        shape: view.shape().to_vec(),
        data: view.data().to_vec(),
    };
    SafeTensors::deserialize(&bytes)
        .unwrap()
        .tensors()
        .into_iter()
        .map(|(name, view)| (name, copy(view)))
        .collect()
}

pub fn edit_tensors(scratch: &Scratch, edit: impl FnOnce(&mut Tensors)) {
    let mut tensors = load(scratch, "tiny/model.safetensors");
    edit(&mut tensors);
    save(scratch, "tiny/model.safetensors", &tensors);
}

/// Of the same few tokens each time.
pub fn logits(scratch: &Scratch, source: &str) -> Vec<f32> {
    scratch.write("ids", tokens(1, 24).into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    scratch.run(&format!("logits {source} --tokens ids -o out.f32 --force"), 0);
    scratch.floats("out.f32")
}

fn set(scratch: &Scratch, key: &str, value: Value) {
    scratch.edit_json("tiny/config.json", |config| text_config(config)[key] = value);
}

#[test]
fn a_list_with_another_length_than_the_layers_is_refused_with_both_counts() {
    let [full, sliding] = ["full_attention", "sliding_attention"];
    for (architecture, key, entry, layers) in [
        ("cohere2moe", "layer_types", json!(sliding), 3),
        ("cohere2moe", "mlp_layer_types", json!("sparse"), 3),
        ("qwen2", "layer_types", json!(full), 1),
        ("qwen3", "layer_types", json!(full), 1),
        ("qwen3moe", "layer_types", json!(full), 1),
        ("qwen35", "layer_types", json!(full), 2),
        ("qwen35moe", "layer_types", json!(full), 2),
        ("gemma4", "layer_types", json!(full), 3),
        ("granitehybrid", "layer_types", json!("attention"), 2),
        ("granitehybrid", "layers_block_type", json!("attention"), 2),
        ("deepseek32", "layer_types", json!("indexed_attention"), 2),
        ("deepseek32", "mlp_layer_types", json!("sparse"), 2),
        ("deepseek32", "indexer_types", json!("full"), 2),
        ("deepseek4", "layer_types", json!(sliding), 3),
        ("deepseek4", "mlp_layer_types", json!("moe"), 3),
        ("deepseek4", "compress_ratios", json!(4), 3),
        ("deepseek41", "compress_ratios", json!(1), 3),
        ("nemotron_h_moe", "layers_block_type", json!("moe"), 3),
    ] {
        let scratch = Scratch::of(architecture);
        set(&scratch, "num_hidden_layers", json!(layers));
        for entries in [layers + 1, layers - 1].into_iter().filter(|&entries| entries > 0) {
            set(&scratch, key, json!(vec![&entry; entries]));
            let message = format!("{key} has {entries} entries for {layers} layers");
            scratch.run("convert tiny -o a.gguf", 2).says(&["config.json", &message]);
        }
    }
}

#[test]
fn nemotrons_pattern_outranks_its_number_of_layers_only_where_the_weights_agree() {
    let scratch = Scratch::of("nemotron_h_moe");
    let expected = logits(&scratch, "tiny");
    set(&scratch, "num_hidden_layers", json!(4));
    assert!(logits(&scratch, "tiny") == expected);
    set(&scratch, "num_hidden_layers", json!(3));
    set(&scratch, "hybrid_override_pattern", json!("M*EM"));
    scratch.run("convert tiny -o a.gguf", 2).says(&["hybrid_override_pattern has 4 entries for 3 layers"]);
}

#[test]
fn a_tied_model_may_store_its_head_alone() {
    for architecture in ["llama", "qwen3", "qwen35", "gemma4", "cohere2moe", "mamba2", "nemotron_h_moe"] {
        let scratch = Scratch::of(architecture);
        let is_tied_by_default = ["gemma4", "cohere2moe"].contains(&architecture);
        if !is_tied_by_default {
            set(&scratch, "tie_word_embeddings", json!(true));
        }
        edit_tensors(&scratch, |tensors| drop(tensors.remove("lm_head.weight")));
        let write = |name: &str| {
            scratch.run(&format!("convert tiny -o {name}.gguf --mmproj none"), 0);
            scratch.run(
                &format!("quantize tiny -o {name} --format compressed-tensors --method fast --no-verify"),
                0,
            );
        };
        write("usual");
        edit_tensors(&scratch, |tensors| {
            let is_embedding =
                |name: &&String| name.ends_with("embed_tokens.weight") || name.ends_with("embeddings.weight");
            let embedding = tensors.keys().find(is_embedding).unwrap().clone();
            let table = tensors.remove(&embedding).unwrap();
            tensors.insert("lm_head.weight".to_owned(), table);
        });
        write("alone");
        scratch.assert_same("alone.gguf", "usual.gguf");
        scratch.assert_same("alone/model.safetensors", "usual/model.safetensors");

        set(&scratch, "tie_word_embeddings", json!(false));
        scratch.run("convert tiny -o untied.gguf", 2).says(&["embed", "is missing"]);
    }
}

#[test]
fn what_transformers_passes_over_does_not_change_the_file() {
    for architecture in ["llama", "qwen35", "deepseek32"] {
        let scratch = Scratch::of(architecture);
        scratch.run("convert tiny -o a.den", 0);
        edit_tensors(&scratch, |tensors| {
            for name in [
                "model.rotary_emb.inv_freq",
                "model.rotary_emb.original_inv_freq",
                "model.layers.1.self_attn.rotary_emb.inv_freq",
                "model.layers.1.self_attn.rotary_emb.cos_cached",
                "model.layers.1.self_attn.rotary_emb.sin_cached",
                "model.layers.1.self_attn.o_proj._extra_state",
                "model.position_ids",
                "v_head.summary.weight",
            ] {
                tensors.insert(name.to_owned(), Stored::f32(&[2], &[1.0, 0.5]));
            }
        });
        if architecture == "llama" {
            set(&scratch, "architectures", json!(["FSDPLlamaForCausalLM"]));
        }
        scratch.run("convert tiny -o b.den", 0);
        scratch.assert_same("a.den", "b.den");
    }
}

#[test]
fn rope_settings_that_count_for_nothing_give_a_warning() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0 });
    let parameters = json!({ "rope_type": "default", "rope_theta": 1_000_000 });
    let convert = |architecture: &str, changes: Value| {
        let scratch = Scratch::of(architecture);
        scratch.edit_json("tiny/config.json", |config| {
            config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        });
        let warnings = scratch.json("convert tiny -o a.gguf --mmproj none", 0)["warnings"].to_string();
        let keys = &scratch.json("inspect a.gguf", 0)["metadata"];
        (warnings, keys[format!("{architecture}.rope.freq_base")].as_f64().unwrap())
    };
    for (changes, warning, base) in [
        (json!({ "rope_parameters": parameters, "rope_scaling": yarn }), "loses rope_theta = 1000000", 1e4),
        (json!({ "rope_parameters": parameters, "rope_theta": 5e6 }), "rope_theta is both 5000000", 1e6),
        (json!({ "rope_parameters": parameters, "rope_scaling": yarn, "rope_theta": 1e6 }), "[]", 1e6),
        (json!({ "rope_parameters": parameters, "rope_scaling": {} }), "[]", 1e6),
        (json!({ "rope_parameters": parameters, "rope_scaling": null }), "[]", 1e6),
    ] {
        let (warnings, found) = convert("qwen3", changes);
        assert!(warnings.contains(warning) && found == base, "{warnings} {found}");
    }
    let (warnings, _) = convert("qwen35", json!({ "rope_scaling": yarn }));
    assert!(warnings.contains("rope_scaling is not used outside text_config"), "{warnings}");
}

#[test]
fn a_model_with_another_job_is_refused_by_name() {
    let refuse = |scratch: &Scratch, source: &str, parts: &[&str]| {
        scratch.run(&format!("convert {source} -o a.gguf"), 2).says(parts).says(&["generate text"]);
    };
    for (file, job) in [
        ("modules.json", "embedding model"),
        ("embedding_config.json", "embedding model"),
        ("decision_config.json", "classifier"),
        ("h2o_lightning_shim.py", "classifier"),
        ("head.pt", "classifier"),
        ("helper/shim.py", "classifier"),
        ("joint_head_config.json", "classifier"),
        ("lev_release.json", "classifier"),
        ("schema_config.json", "classifier"),
    ] {
        let scratch = Scratch::of("qwen3");
        fs::create_dir(scratch.path("tiny/helper")).unwrap();
        scratch.write(&format!("tiny/{file}"), "{}");
        refuse(&scratch, "tiny", &["tiny", file, job]);
    }
    for (key, value, job) in [
        ("architectures", json!(["Qwen3ForSequenceClassification"]), "a classifier or a reranker"),
        ("architectures", json!(["Qwen3ForTokenClassification"]), "classifier"),
        ("architectures", json!(["Qwen3ForQuestionAnswering"]), "classifier"),
        ("architectures", json!(["Qwen3ForRewardModel"]), "reward model"),
        ("is_causal", json!(false), "encoder"),
        ("use_bidirectional_attention", json!(true), "encoder"),
        ("classifier_pooling", json!("mean"), "classifier"),
        ("decision_format", json!("vllm-sr-decision"), "classifier"),
        ("_name_or_path", json!("Qwen/Qwen3-Reranker-0.6B"), "reranker"),
    ] {
        let scratch = Scratch::of("qwen3");
        set(&scratch, key, value);
        refuse(&scratch, "tiny", &[job]);
    }

    let scratch = Scratch::of("qwen3");
    scratch.write("tiny/README.md", "It goes well with Qwen3-Reranker.");
    scratch.run("convert tiny -o chat.gguf", 0);
    scratch.write("tiny/README.md", "# Qwen3-Reranker-0.6B");
    refuse(&scratch, "tiny", &["reranker", "README.md"]);
    scratch.run(&format!("verify chat.gguf --reference tiny {QUICK}"), 2).says(&["reranker"]);
    fs::remove_file(scratch.path("tiny/README.md")).unwrap();
    fs::rename(scratch.path("tiny"), scratch.path("Qwen3-Reranker-4B")).unwrap();
    refuse(&scratch, "Qwen3-Reranker-4B", &["reranker", "its name"]);
}

#[test]
fn the_hub_is_not_asked_for_the_weights_of_an_embedding_model() {
    let scratch = Scratch::of("qwen3");
    scratch.write("tiny/modules.json", "[]");
    // Asking for them would fail in another way.
    scratch.write("tiny/model.safetensors", "");
    Hub::serve(&scratch, Quirk::None)
        .run(&scratch, "convert org/tiny -o a.gguf", 2)
        .says(&["org/tiny", "modules.json"]);
}

#[test]
fn deepseek4s_template_follows_its_encoder_or_else_its_name() {
    let scratch = Scratch::of("deepseek4");
    scratch.write("tiny/tokenizer_config.json", json!({ "eos_token": "<|end|>" }).to_string());
    let is_later = |source: &str| {
        scratch.run(&format!("convert {source} -o a.gguf --force"), 0);
        let keys = &scratch.json("inspect a.gguf", 0)["metadata"];
        keys["tokenizer.chat_template"].as_str().unwrap().contains("Beyond maximum")
    };
    assert!(!is_later("tiny"));
    fs::rename(scratch.path("tiny"), scratch.path("V4-Flash-0731")).unwrap();
    assert!(is_later("V4-Flash-0731"));
    scratch.run("run a.gguf --chat -p Hi -n 1", 0);
    Hub::serve(&scratch, Quirk::None).run(&scratch, "convert org/V4-Flash-0731 -o hub.gguf", 0);
    assert!(is_later("org/V4-Flash-0731"));

    fs::rename(scratch.path("V4-Flash-0731"), scratch.path("tuned")).unwrap();
    fs::create_dir(scratch.path("tuned/encoding")).unwrap();
    scratch.write("tuned/encoding/encoding_dsv4.py", "MAX = 'Reasoning Effort: Beyond maximum'");
    assert!(is_later("tuned"));
    scratch.write("tuned/encoding/encoding_dsv4.py", "MAX = 'Reasoning Effort: Absolute maximum'");
    fs::rename(scratch.path("tuned"), scratch.path("run-0731")).unwrap();
    assert!(!is_later("run-0731"));
}

/// Puts random FP8 with one scale, or random NVFP4, in place of each matrix whose name has one of `parts`.
fn store_quantized(scratch: &Scratch, parts: &[&str], is_fp8: bool) {
    let mut random = fastrand::Rng::with_seed(5);
    edit_tensors(scratch, |tensors| {
        let is_chosen =
            |name: &&String| name.ends_with(".weight") && parts.iter().any(|part| name.contains(part));
        for name in Vec::from_iter(tensors.keys().filter(is_chosen).cloned()) {
            let [rows, columns] = tensors[&name].shape[..] else { continue };
            let scale = Stored::f32(&[], &[0.03 + 0.03 * random.f32()]);
            let mut draw = |dtype, columns: usize, codes: std::ops::Range<u8>, signs: u8| {
                let data =
                    (0..rows * columns).map(|_| random.u8(codes.clone()) | random.u8(..) & signs).collect();
                Stored { dtype, shape: vec![rows, columns], data }
            };
            if is_fp8 {
                tensors.insert(format!("{name}_scale"), scale);
                tensors.insert(name, draw(Dtype::F8_E4M3, columns, 0x28..0x48, 0x80));
            } else {
                tensors.insert(format!("{name}_scale_2"), scale);
                tensors.insert(format!("{name}_scale"), draw(Dtype::F8_E4M3, columns / 16, 0x30..0x38, 0));
                tensors.insert(name, draw(Dtype::U8, columns / 2, 0..0x80, 0x80));
            }
        }
    });
}

fn type_of(scratch: &Scratch, file: &str, name: &str) -> Value {
    let listing = scratch.json(&format!("inspect {file}"), 0);
    listing["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name).unwrap()["type"]
        .clone()
}

#[test]
fn fp8_with_one_scale_is_kept_as_it_is() {
    for (architecture, parts, kept) in [
        ("llama", &["self_attn", "lm_head"][..], "blk.1.attn_q.weight"),
        ("qwen3moe", &["experts"], "blk.0.ffn_down_exps.weight"),
        ("qwen35", &["in_proj_qkv", "in_proj_z"], "blk.0.attn_qkv.weight"),
    ] {
        let scratch = Scratch::of(architecture);
        store_quantized(&scratch, parts, true);
        let expected = logits(&scratch, "tiny");
        for file in ["a.gguf", "a.den"] {
            scratch.run(&format!("convert tiny -o {file} --mmproj none"), 0);
            assert_eq!(type_of(&scratch, file, kept), "F8_E4M3");
            crate::models::assert_same_logits(&logits(&scratch, file), &expected, architecture);
            scratch.run(&format!("verify {file} --reference tiny {QUICK}"), 0);
        }
    }
}

#[test]
fn quantize_keeps_fp8_only_where_its_makers_put_it_beside_nvfp4() {
    const QUERIES: &str = "blk.0.attn_q.weight";
    let scratch = Scratch::new();
    store_quantized(&scratch, &["self_attn"], true);
    scratch.run(&format!("quantize tiny -o all.gguf --method fast {QUICK}"), 0);
    assert_eq!(type_of(&scratch, "all.gguf", QUERIES), "NVFP4");

    store_quantized(&scratch, &["layers.0.mlp", "layers.1.mlp.up"], false);
    let flags = format!("--calib-tokens 256 {QUICK}");
    scratch.run(&format!("quantize tiny -o a.gguf --save-plan plan.json {flags}"), 0);
    assert_eq!(type_of(&scratch, "a.gguf", QUERIES), "F8_E4M3");
    scratch.run(&format!("quantize tiny -o b.gguf --plan plan.json {flags}"), 0);
    scratch.assert_same("a.gguf", "b.gguf");
    scratch.run("convert tiny -o whole.gguf", 0);
    for (source, more) in [("whole.gguf", ""), ("tiny", " --activations fp4")] {
        scratch.run(&format!("quantize {source} -o c.gguf --force {flags}{more}"), 0);
        assert_eq!(type_of(&scratch, "c.gguf", QUERIES), "F8_E4M3");
    }
    scratch.run(&format!("quantize tiny -o d.gguf --tensor-type attn_q=nvfp4 {flags}"), 0);
    assert_eq!(type_of(&scratch, "d.gguf", QUERIES), "NVFP4");
}

#[test]
fn fp8_is_widened_where_llama_cpp_would_ignore_its_scale() {
    let scratch = Scratch::of("deepseek32");
    store_quantized(&scratch, &["q_b_proj", "o_proj"], true);
    scratch.run("convert tiny -o a.gguf", 0);
    assert_eq!(type_of(&scratch, "a.gguf", "blk.0.attn_q_b.weight"), "F32");
    assert_eq!(type_of(&scratch, "a.gguf", "blk.0.attn_output.weight"), "F8_E4M3");
}
