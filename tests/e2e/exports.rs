//! Checkpoints for vLLM. The conformance suite has them read by transformers and by vLLM's own code.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{Output, QUICK, Scratch};
use crate::publishing::contents;

const FAST: &str = "--format compressed-tensors --method fast";

fn storage(scratch: &Scratch, folder: &str) -> Value {
    let config: Value = serde_json::from_slice(&scratch.read(&format!("{folder}/config.json"))).unwrap();
    config["quantization_config"].clone()
}

#[test]
fn an_export_is_gated_and_never_replaces_a_folder() {
    let scratch = Scratch::new();
    let export = format!("--format compressed-tensors --method fast {QUICK}");
    let written = scratch.json(&format!("quantize tiny -o out {export}"), 0);
    assert_eq!(written["kld"], scratch.json(&format!("verify out --reference tiny {QUICK}"), 0)["kld"]);
    scratch.run(&format!("quantize tiny -o out --force {export}"), 2).says(&["already exists"]);
    scratch.run(&format!("quantize tiny -o tiny --force {export}"), 2).says(&["already exists"]);
    scratch.run(&format!("quantize out -o again {export}"), 2).says(&["already NVFP4"]);
    scratch.run(&format!("quantize tiny -o b --tensor-type attn_v=q8_0 {export}"), 2).says(&["cannot hold"]);
    scratch.run(&format!("quantize tiny -o c/ --max-kld 0 {export}"), 1);
    assert_eq!(scratch.files(), ["c.rejected", "out", "tiny"]);
}

#[test]
fn fused_layers_take_the_widest_of_their_types() {
    let scratch = Scratch::of("cohere2moe");
    let types = "--tensor-type blk.0.attn_v=bf16 --tensor-type blk.1.ffn_down_exps=f16";
    let plan = scratch.json(&format!("quantize tiny -o out {FAST} {types} --dry-run"), 0);
    let type_of = |name: &str| {
        let mut tensors = plan["tensors"].as_array().unwrap().iter();
        tensors.find(|tensor| tensor["name"] == format!("blk.{name}.weight")).unwrap()["type"].clone()
    };
    assert_eq!(
        ["0.attn_q", "1.attn_q", "1.ffn_up_exps", "2.ffn_up_exps"].map(type_of),
        ["BF16", "NVFP4", "F16", "NVFP4"]
    );
    scratch.run(&format!("quantize tiny -o out {FAST} {types} {QUICK}"), 0);
    let left = storage(&scratch, "out")["ignore"].to_string();
    assert!(left.contains("0.self_attn.q_proj") && !left.contains("1.self_attn.q_proj"), "{left}");
}

#[test]
fn what_vllm_would_reject_is_refused_at_once() {
    let scratch = Scratch::new();
    for (flags, message) in [
        ("--tensor-type ^output=nvfp4", "cannot load output.weight"),
        ("--activations fp4", "only calibration"),
    ] {
        scratch.run(&format!("quantize tiny -o out {FAST} {flags}"), 2).says(&[message]);
    }
    scratch
        .run("quantize tiny -o a.gguf --tensor-type attn_v=fp8", 2)
        .says(&["only --format compressed-tensors"]);
    Scratch::of("qwen3moe")
        .run(&format!("quantize tiny -o out {FAST} --tensor-type exps=fp8"), 2)
        .says(&["no FP8 experts"]);
    Scratch::of("deepseek4").run(&format!("quantize tiny -o out {FAST}"), 2).says(&["from its release"]);
}

#[test]
fn shards_hold_the_same_model_and_fp4_activations_are_in_the_folder() {
    let scratch = Scratch::of("qwen3moe");
    let flags =
        format!("--format compressed-tensors --activations fp4 --calib-tokens 1024 --max-kld 9 {QUICK}");
    let whole = scratch.json(&format!("quantize tiny -o whole {flags}"), 0);
    let split = scratch.json(&format!("quantize tiny -o split --split-size 100kB {flags}"), 0);
    assert!(whole["shards"] == 1 && split["shards"].as_u64() > Some(2) && whole["kld"] == split["kld"]);
    assert_eq!(storage(&scratch, "split")["config_groups"]["group_0"]["input_activations"]["num_bits"], 4);
    let verified = scratch.json(&format!("verify split --reference tiny --max-kld 9 {QUICK}"), 0);
    assert!(verified["kld"] == whole["kld"] && verified["fp4_share"] == 1.0);
    let last = split["shards"].as_u64().unwrap();
    scratch.flip(&format!("split/model-{last:05}-of-{last:05}.safetensors"), 3);
    scratch.run("verify split", 1).says(&["checksum"]);
}

#[test]
fn an_export_fills_a_folder_that_exists() {
    let scratch = Scratch::new();
    let flags = format!("{FAST} --split-size 200kB {QUICK}");
    scratch.run(&format!("quantize tiny -o new {flags}"), 0);
    let expected = contents(&scratch.path("new"));
    // As on a volume that has just been mounted.
    fs::create_dir_all(scratch.path("here/lost+found")).unwrap();
    let in_it = |more: &str, code| {
        let mut command = scratch.command(&format!("quantize ../tiny -o . {flags}{more}"));
        Output::of(command.current_dir(scratch.path("here")), code)
    };
    in_it(" --max-kld 0", 1).says(&["denforge.rejected"]);
    in_it("", 0);
    in_it(" --force", 2).says(&["already exists"]);
    fs::remove_dir_all(scratch.path("here/.cache")).unwrap();
    assert!(contents(&scratch.path("here")) == expected);
    assert_eq!(scratch.files(), ["here", "new", "tiny"]);
}

#[test]
fn an_export_names_no_python_that_it_lacks() {
    let scratch = Scratch::of("nemotron_h_moe");
    scratch
        .edit_json("tiny/config.json", |config| config["auto_map"] = json!({ "AutoConfig": "own.Config" }));
    scratch.edit_json("tiny/tokenizer_config.json", |settings| {
        settings["auto_map"] = json!({ "AutoTokenizer": ["own.Tokenizer", null] });
        settings["tokenizer_class"] = json!("Tokenizer");
    });
    scratch.run(&format!("quantize tiny -o out {FAST} --no-verify"), 0);
    let [config, settings] = ["config", "tokenizer_config"]
        .map(|name| serde_json::from_slice::<Value>(&scratch.read(&format!("out/{name}.json"))).unwrap());
    assert!(config.get("auto_map").is_none() && settings.get("auto_map").is_none());
    assert!(settings["tokenizer_class"] == "PreTrainedTokenizerFast" && settings["eos_token"] == "<|end|>");
}

#[test]
fn llama_cpps_limits_on_tensor_scales_do_not_bind_an_export() {
    for (architecture, names) in [
        ("deepseek32", &["attn_q_a", "attn_q_b", "attn_kv_a_mqa", "indexer.attn_q_b"][..]),
        ("gemma4", &["inp_gate"]),
    ] {
        let scratch = Scratch::of(architecture);
        scratch.run(&format!("quantize tiny -o out {FAST} --max-kld 9 {QUICK}"), 0);
        let plan = scratch.json(&format!("quantize tiny -o again {FAST} --dry-run"), 0);
        for name in names.iter().map(|name| format!("blk.0.{name}.weight")) {
            let tensor = plan["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name);
            assert_eq!(tensor.unwrap()["type"], "NVFP4", "{name}");
        }
    }
}
