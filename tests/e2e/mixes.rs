//! Sizes to meet, saved plans, and exports.

use denforge_formats::{ContainerKind, Encoding};
use denforge_kernels::{Activations, Cpu, Isa};
use denforge_quantize::{Effort, Mix, Piloting, TypeRules, WorkFiles};
use denforge_runtime::{Model, Silent};
use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch};
use crate::models::ARCHITECTURES;

fn kld(report: &Value) -> f64 {
    report["kld"]["mean"].as_f64().unwrap()
}

/// What a mix measures, by the matrix and the type.
fn costs(scratch: &Scratch, piloting: Option<Piloting>) -> Value {
    let model = Model::open(&scratch.path("tiny")).unwrap();
    let mix = Mix::new(&model, &TypeRules::new(None, &[]).unwrap(), ContainerKind::Gguf).unwrap();
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    json!(mix.measure(&cpu, piloting, &WorkFiles::new(&scratch.path("")), &Silent).unwrap())
}

fn cost(costs: &Value, matrix: &str, encoding: Encoding) -> f64 {
    costs[format!("{matrix}.weight")][encoding.ggml_id().to_string()].as_f64().unwrap()
}

/// The fixture's own strong channels would be outliers too.
fn one_large_channel(norm: &mut [f32], factor: f32) {
    norm.fill(1.0);
    norm[0] = factor;
}

#[test]
fn a_mix_fills_its_size_and_a_larger_one_is_closer() {
    for (architecture, file) in ARCHITECTURES.into_iter().zip(["a.gguf", "a.gguf", "a.den", "a.gguf"]) {
        let scratch = Scratch::of(architecture);
        let quantize = |flags: &str| {
            scratch.json(&format!("quantize tiny -o {file} --force --method fast {flags} {QUICK}"), 0)
        };
        let base = quantize("--type iq4_nl");
        let size = base["bytes"].as_u64().unwrap() * 11 / 10;
        let mix = quantize(&format!("--target-size {size}"));
        assert!((size * 96 / 100..=size).contains(&mix["bytes"].as_u64().unwrap()), "{architecture}: {mix}");
        assert!(kld(&mix) < 0.8 * kld(&base), "{architecture}: {} and {}", kld(&mix), kld(&base));
    }
}

pub fn assert_each_architecture_gains_by_a_mix(method: &str) {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let plain = scratch.json(&format!("quantize tiny -o a.gguf --method fast {QUICK}"), 0);
        let size = plain["bytes"].as_u64().unwrap() * 5 / 4;
        let line = format!("quantize tiny -o b.gguf {method} --target-size {size} {QUICK}");
        let mix = scratch.json(&line, 0);
        assert!(mix["bytes"].as_u64().unwrap() <= size && kld(&mix) < kld(&plain), "{architecture}: {mix}");
    }
}

#[test]
fn every_architecture_takes_a_calibrated_mix() {
    assert_each_architecture_gains_by_a_mix("--calib-tokens 1024");
}

#[test]
fn the_measured_cost_of_a_matrix_is_the_kld_of_a_file_in_which_it_alone_is_rounded() {
    for (architecture, matrices) in [
        ("llama", ["blk.0.attn_q", "blk.1.attn_v", "blk.1.ffn_down"]),
        ("mamba2", ["blk.0.ssm_in", "blk.1.ssm_out", "output"]),
    ] {
        let scratch = Scratch::of(architecture);
        let costs = costs(&scratch, None);
        for matrix in matrices {
            let measured = cost(&costs, matrix, Encoding::Q4_0);
            let types = format!("--type f32 --tensor-type ^{matrix}=q4_0 --method fast");
            let found =
                kld(&scratch.json(&format!("quantize tiny -o a.gguf --force {types} --windows 16"), 0));
            assert!(
                (0.67..1.5).contains(&(measured / found)),
                "{architecture}, {matrix}: {measured} for {found}"
            );
        }
    }
}

#[test]
fn no_spare_byte_goes_to_matrices_that_do_not_matter() {
    let scratch = Scratch::new();
    scratch.edit_weights(|weights| {
        weights
            .get_mut("model.layers.0.mlp.down_proj.weight")
            .unwrap()
            .1
            .iter_mut()
            .for_each(|weight| *weight *= 0.001);
    });
    let plan = scratch.json("quantize tiny -o a.gguf --type nvfp4 --bits 7.2 --dry-run", 0);
    let smallest = plan["tensors"].as_array().unwrap().iter().filter(|tensor| tensor["type"] == "NVFP4");
    assert!(plan["bits_per_weight"].as_f64().unwrap() <= 7.2);
    let names: Vec<_> = smallest.map(|tensor| tensor["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["blk.0.ffn_gate.weight", "blk.0.ffn_up.weight", "blk.0.ffn_down.weight"]);
}

#[test]
fn a_size_that_cannot_be_met_or_read_is_refused() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o a.gguf --target-size 0.1MiB", 2).says(&["smallest mix takes", "bits"]);
    scratch.run("quantize tiny -o a.gguf --target-size 4,2GB", 2).says(&["such as 4.2GB"]);
    scratch.run("quantize tiny -o a.gguf --target-size 1GB --bits 5", 2);
    assert_eq!(scratch.files(), ["tiny"]);
}

#[test]
fn a_saved_plan_gives_the_same_bytes_and_can_be_edited() {
    let scratch = Scratch::new();
    let flags = "--calib-tokens 512 --no-verify";
    scratch.run(&format!("quantize tiny -o a.gguf --bits 6 --save-plan plan.json --threads 1 {flags}"), 0);
    scratch.run(&format!("quantize tiny -o b.gguf --plan plan.json --threads 3 {flags}"), 0);
    assert!(scratch.read("a.gguf") == scratch.read("b.gguf"));

    scratch.edit_json("plan.json", |plan| plan["types"]["blk.0.attn_v.weight"] = json!("F16"));
    scratch.run("quantize tiny -o c.gguf --plan plan.json --dry-run", 0).says(&["1 F16"]);
    scratch.run("quantize tiny -o c.gguf --bits 6 --save-plan plan.json", 2).says(&["plan.json", "--force"]);
    for (name, kind, message) in
        [("blk.0.attn_v.weight", "q9", "not a type"), ("blk.9.attn_v.weight", "f16", "no matrix")]
    {
        scratch.write("bad.json", json!({ "version": 1, "types": { name: kind } }).to_string());
        scratch.run("quantize tiny -o c.gguf --plan bad.json", 2).says(&["bad.json", name, message]);
    }
}

#[test]
fn one_huge_weight_does_not_get_its_matrix_a_coarse_type() {
    for (matrix, name) in
        [("mlp.up_proj", "ffn_up"), ("self_attn.v_proj", "attn_v"), ("self_attn.q_proj", "attn_q")]
    {
        let scratch = Scratch::with_width(256);
        let mut weights = crate::fixture::weights(256);
        weights.get_mut(&format!("model.layers.0.{matrix}.weight")).unwrap().1[5] = 300.0;
        scratch.save("tiny/model.safetensors", &weights);
        let plan = scratch.json("quantize tiny -o a.gguf --bits 4.5 --method fast --dry-run", 0);
        let mut tensors = plan["tensors"].as_array().unwrap().iter();
        let tensor = tensors.find(|tensor| tensor["name"] == format!("blk.0.{name}.weight")).unwrap();
        assert!(!tensor["type"].as_str().unwrap().contains("Q2"), "{tensor}");
    }
}

#[test]
fn an_input_with_an_outlier_avoids_the_types_that_round_it_in_long_blocks() {
    let [usual, with_outlier] = [1.0, 64.0].map(|factor| {
        // The model computes the same, but one input of gate and up is far larger than the others.
        let scratch = Scratch::with_width(256);
        let mut weights = crate::fixture::weights(256);
        one_large_channel(
            &mut weights.get_mut("model.layers.0.post_attention_layernorm.weight").unwrap().1,
            factor,
        );
        for matrix in ["gate", "up"] {
            let values = &mut weights.get_mut(&format!("model.layers.0.mlp.{matrix}_proj.weight")).unwrap().1;
            values.iter_mut().step_by(256).for_each(|weight| *weight /= factor);
        }
        scratch.save("tiny/model.safetensors", &weights);
        let plan = scratch.json("quantize tiny -o a.gguf --bits 5.5 --method fast --dry-run", 0);
        ["gate", "up"].map(|matrix| {
            let mut tensors = plan["tensors"].as_array().unwrap().iter();
            let tensor =
                tensors.find(|tensor| tensor["name"] == format!("blk.0.ffn_{matrix}.weight")).unwrap();
            tensor["type"].as_str().unwrap().to_owned()
        })
    });
    let has_short_blocks = |name: &String| ["IQ4_NL", "Q5_0", "Q8_0"].contains(&name.as_str());
    assert!(!usual.iter().any(has_short_blocks), "{usual:?}");
    assert!(with_outlier.iter().all(has_short_blocks), "{with_outlier:?}");
}

#[test]
fn attention_with_a_huge_input_avoids_the_types_that_have_no_zero() {
    for piloting in [None, Some(Piloting { effort: Effort::with_tokens(1024), experts_at_once: 1 })] {
        let [usual, with_outlier] = [1.0, 64.0].map(|factor| {
            // The model computes the same, but one input of q, k and v is huge, and its weights are near zero.
            let scratch = Scratch::with_width(256);
            let mut weights = crate::fixture::weights(256);
            one_large_channel(
                &mut weights.get_mut("model.layers.0.input_layernorm.weight").unwrap().1,
                factor,
            );
            for matrix in ["q", "k", "v"] {
                let values = &mut weights
                    .get_mut(&format!("model.layers.0.self_attn.{matrix}_proj.weight"))
                    .unwrap()
                    .1;
                values.iter_mut().step_by(256).for_each(|weight| *weight /= factor);
            }
            scratch.save("tiny/model.safetensors", &weights);
            let costs = costs(&scratch, piloting);
            cost(&costs, "blk.0.attn_v", Encoding::IQ3_S) / cost(&costs, "blk.0.attn_v", Encoding::Q3_K)
        });
        assert!(usual < 0.9 && with_outlier > 1.2, "{usual} and {with_outlier}");
    }
}

#[test]
fn an_embedding_that_is_also_the_head_is_calibrated_as_the_head() {
    let scratch = Scratch::new();
    scratch.edit_weights(|weights| {
        weights.remove("lm_head.weight");
        // The logits then depend on few of the head's inputs.
        let norm = &mut weights.get_mut("model.norm.weight").unwrap().1;
        norm.chunks_mut(16).for_each(|channels| channels[1..].fill(0.05));
    });
    scratch.edit_json("tiny/config.json", |config| config["tie_word_embeddings"] = json!(true));
    let [plain, calibrated] = ["--method fast", "--calib-tokens 2048"].map(|method| {
        // The last layer is calibrated too, but has almost no error to lose.
        let types = "--type q8_0 --tensor-type token_embd=q4_0 --tensor-type blk.1.attn_k=q5_0";
        kld(&scratch
            .json(&format!("quantize tiny -o a.gguf --force {types} {method} --ctx 64 --windows 64"), 0))
    });
    assert!(calibrated < 0.8 * plain, "{calibrated} and {plain}");
}
