//! Checkpoints for vLLM. The conformance suite has them read by transformers and by vLLM's own code.

use serde_json::Value;

use crate::fixture::{QUICK, Scratch};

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
