//! Packed caches, reserved memory and offloaded experts, on any card.

use denforge_kernels::{Activations, Backend, Cpu, Cuda, Isa, KvFormat, KvType, Placement};
use denforge_runtime::{Model, Session};
use serde_json::json;

use crate::fixture::{Scratch, weights};
use crate::models::{assert_same_logits, tokens};
use crate::on_card::{on_card, on_cpu, steps};

/// Room for about a third of the experts of [`with_many_experts`].
pub const BUDGET: usize = 2_400_000;

/// The tiny Llama with 24 experts in each layer, which take 2.4 MB, and 48 token ids.
pub fn with_many_experts() -> Scratch {
    with_experts(24)
}

pub fn with_experts(count: usize) -> Scratch {
    let scratch = Scratch::new();
    let mut all = weights(128);
    let mut random = fastrand::Rng::with_seed(9);
    all.retain(|name, _| !name.contains("mlp"));
    for layer in 0..2 {
        let mut add = |stem: &str, shape: &[usize], mean: f32| {
            let values = (0..shape.iter().product()).map(|_| mean + 0.2 * (random.f32() - 0.5)).collect();
            all.insert(format!("model.layers.{layer}.{stem}.weight"), (shape.to_vec(), values));
        };
        add("self_attn.q_norm", &[32], 1.0);
        add("self_attn.k_norm", &[32], 1.0);
        add("mlp.gate", &[count, 128], 0.0);
        for expert in 0..count {
            for (stem, shape) in [("gate", [64, 128]), ("up", [64, 128]), ("down", [128, 64])] {
                add(&format!("mlp.experts.{expert}.{stem}_proj"), &shape, 0.0);
            }
        }
    }
    scratch.save("tiny/model.safetensors", &all);
    scratch.edit_json("tiny/config.json", |config| {
        config["architectures"] = json!(["Qwen3MoeForCausalLM"]);
        config["num_experts"] = json!(count);
        config["num_experts_per_tok"] = json!(4);
        config["moe_intermediate_size"] = json!(64);
        config["norm_topk_prob"] = json!(true);
    });
    scratch.write("ids", tokens(1, 48).into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    scratch
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn offloaded_experts_give_the_resident_logits() {
    let scratch = with_many_experts();
    on_cpu(&scratch, "quantize tiny -o a.gguf --method fast --no-verify");
    let budget = &format!("--vram {BUDGET}");
    // Whether each tier is used, and whether an expert is promoted.
    for (file, flags, used) in [
        ("tiny", &**budget, [true, true, true, true]),
        ("tiny", &format!("{budget} --token-by-token"), [true, false, true, true]),
        ("a.gguf", "--cpu-moe 1", [true, true, true, false]),
        ("a.gguf", "--cpu-moe 2", [false, true, true, false]),
        ("a.gguf", "--vram 1GB", [true, false, false, false]),
    ] {
        let logits = format!("logits {file} --tokens ids --ctx 24 --force");
        assert!(on_card(&scratch, &format!("{logits} -o resident.f32"))["experts"].is_null());
        let experts = &on_card(&scratch, &format!("{logits} -o offloaded.f32 {flags}"))["experts"];
        assert_same_logits(&scratch.floats("offloaded.f32"), &scratch.floats("resident.f32"), flags);
        let found =
            ["resident", "staged", "host", "promoted"].map(|tier| experts[tier].as_f64().unwrap() > 0.0);
        assert_eq!(found, used, "{flags}: {experts}");
    }
    // Its experts are MXFP4, and its first block looks them up by token.
    let scratch = Scratch::of("deepseek4");
    let run = "run tiny -p Hello,_world_of_experts -n 6 --temp 0 --activations f32";
    assert_eq!(
        on_card(&scratch, &format!("{run} --cpu-moe 2"))["generated_ids"],
        on_cpu(&scratch, run)["generated_ids"]
    );
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn packed_caches_measure_what_the_cpu_does() {
    for (architecture, kind) in
        [("llama", "nvfp4"), ("cohere2moe", "k8v8"), ("gemma4", "k8v4"), ("qwen35", "nvfp4")]
    {
        let scratch = Scratch::of(architecture);
        let gate = format!("gate kv tiny --kv {kind} --kv-tail 5 --kv-sink 3 --ctx 90 --max-kld 9");
        let found = on_card(&scratch, &gate);
        let expected = on_cpu(&scratch, &gate);
        assert_eq!(found["quantized_entries_read"], expected["quantized_entries_read"], "{architecture}");
        // A last bit of difference can flip a rounding.
        let ratio = found["kld"]["median"].as_f64().unwrap() / expected["kld"]["median"].as_f64().unwrap();
        assert!((0.8..1.25).contains(&ratio), "{architecture}: {ratio}");
    }
    on_card(&Scratch::new(), "gate negative tiny --kv-tail 5 --kv-sink 3 --ctx 40");
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn packed_caches_follow_growth_and_rewinding() {
    let kv = KvFormat { kind: KvType::F16, tail: 4, sink: 9 };
    let placement = Placement { kv, ..Placement::default() };
    let cuda = Cuda::open(0).unwrap().with_placement(placement);
    let cpu = Cpu::new(Isa::best(), Activations::F32).with_placement(placement);
    for architecture in ["llama", "gemma4"] {
        let scratch = Scratch::of(architecture);
        let model = Model::open(&scratch.path("tiny")).unwrap();
        let found = steps(&cuda, &model);
        let expected = steps(&cpu, &model);
        // A last bit of difference can flip the rounding to F16.
        let is_near = found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 5e-3);
        assert!(is_near, "{architecture}");
        assert_eq!(cuda.usage().unwrap().packed_entries_read, cpu.usage().unwrap().packed_entries_read);
    }
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn a_cache_takes_memory_only_as_it_grows() {
    let cuda = Cuda::open(0).unwrap();
    // More than any card has.
    let mut x = cuda.reserved(1 << 26, 1024).unwrap();
    cuda.grow(&mut x, 1).unwrap();
    cuda.add(&mut x, &cuda.upload(&[1.0; 1024], 1024).unwrap(), 1.0).unwrap();
    for rows in [1000, 3000] {
        cuda.grow(&mut x, rows).unwrap();
        assert!((4096 * rows..4096 * rows + (4 << 20)).contains(&cuda.resident_bytes(&x)), "{rows}");
        let values = cuda.download(&x).unwrap();
        assert_eq!((values[0], values[1024 * rows - 1]), (1.0, 0.0));
    }

    let cpu = Cpu::new(Isa::best(), Activations::F32);
    for architecture in ["llama", "deepseek4"] {
        let scratch = Scratch::of(architecture);
        let model = Model::open(&scratch.path("tiny")).unwrap();
        let text = tokens(1, 140);
        let session = Session::load(&cuda, &model).unwrap();
        let judge = Session::load(&cpu, &model).unwrap();
        let mut sequence = session.sequence(1 << 24).unwrap();
        session.feed(&mut sequence, &text[..124]).unwrap();
        let last = text[124..]
            .chunks(1)
            .map(|token| session.feed(&mut sequence, token).unwrap())
            .reduce(|_, last| last);
        let expected = judge.feed(&mut judge.sequence(140).unwrap(), &text).unwrap();
        assert_same_logits(&cuda.download(&last.unwrap()).unwrap(), &expected, architecture);
        assert!(sequence.resident_bytes(&cuda) < 8 << 20, "{architecture}");
    }
}
