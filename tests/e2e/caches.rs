//! Packed caches and long contexts, on the CPU.

use denforge_kernels::{Activations, Backend, Cpu, Isa, KvFormat, KvType, Placement};
use denforge_runtime::{Model, Session};
use serde_json::json;

use crate::fixture::{Output, Scratch, VOCABULARY};
use crate::models::{ARCHITECTURES, assert_same_logits, tokens};

fn largest_gap(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| (left - right).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
fn logits_are_exact_within_the_sink_and_the_tail_and_the_same_token_by_token() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let logits = "logits tiny --tokens ids";
        scratch.write("ids", tokens(1, 80).into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        let packed = format!("{logits} --kv nvfp4 --kv-tail 7 --kv-sink 3");
        if ["deepseek32", "deepseek4", "deepseek41", "glm5-next", "mamba2"].contains(&architecture) {
            scratch.run(&format!("{packed} -o batched.f32"), 2).says(&[
                "tiny",
                "nothing to quantize",
                "leave it out",
            ]);
            continue;
        }
        assert_eq!(scratch.json(&format!("{logits} -o exact.f32"), 0)["quantized_entries_read"], 0);
        let reads = ["batched.f32", "single.f32 --token-by-token"].map(|out| {
            scratch.json(&format!("{packed} -o {out}"), 0)["quantized_entries_read"].as_u64().unwrap()
        });
        assert!(reads[0] > 0 && reads[0] == reads[1], "{architecture}: {reads:?}");
        let [exact, batched, single] =
            ["exact.f32", "batched.f32", "single.f32"].map(|name| scratch.floats(name));
        let within = ..10 * VOCABULARY;
        let first = 10 * VOCABULARY..11 * VOCABULARY;
        assert_same_logits(&batched[within], &exact[within], architecture);
        assert!(largest_gap(&batched[first.clone()], &exact[first]) > 4e-4, "{architecture}");
        assert_same_logits(&single, &batched, architecture);
    }
}

#[test]
fn the_tail_comes_from_the_flag_then_the_environment() {
    let scratch = Scratch::new();
    let run = "run tiny -p a -n 1 --kv k8v8 --json";
    for (flag, variable, tail) in [("", "", 1024), ("", " 77 ", 77), (" --kv-tail 0", "77", 0)] {
        let output =
            Output::of(scratch.command(&format!("{run}{flag}")).env("DEN_NVFP4_KV_TAIL", variable), 0);
        let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(report["kv"], json!({ "type": "k8v8", "tail": tail, "sink": 128 }));
    }
    Output::of(scratch.command(run).env("DEN_NVFP4_KV_TAIL", "-1"), 2)
        .says(&["DEN_NVFP4_KV_TAIL", "number of tokens"]);
    scratch.run("run tiny --kv q4_0", 2).says(&["k8v4"]);
    scratch.run("run tiny -p a -n 1 --cpu-moe 1", 0).says(&["no card is in use"]);
    assert_eq!(scratch.json("run tiny -p a -n 9 --temp 0 --ctx 4", 0)["stop"], "context");
}

#[test]
fn a_packed_cache_goes_back_to_a_mark_and_takes_guesses_back() {
    let kv = KvFormat { kind: KvType::K8V4, tail: 20, sink: 4 };
    let cpu =
        Cpu::new(Isa::best(), Activations::F32).with_placement(Placement { kv, ..Placement::default() });
    let scratch = Scratch::confident("llama");
    let text = tokens(1, 140);
    let session = Session::load(&cpu, &Model::open(&scratch.path("tiny")).unwrap()).unwrap();
    let mut sequence = session.sequence(0).unwrap();
    session.feed(&mut sequence, &text[..122]).unwrap();
    let mark = session.mark(&sequence).unwrap();
    let expected = session.feed(&mut sequence, &text[122..]).unwrap().to_vec();
    session.feed(&mut sequence, &tokens(2, 300)).unwrap();
    session.rewind(&mut sequence, &mark).unwrap();
    assert_eq!(*session.feed(&mut sequence, &text[122..]).unwrap(), expected);

    let run = "run tiny -p Hello -n 90 --temp 4 --kv k8v4 --kv-tail 2 --kv-sink 1 --activations f32";
    let drafted = scratch.json(&format!("{run} --draft-model tiny"), 0);
    assert_ne!(drafted["draft"]["accepted"], drafted["draft"]["drafted"]);
    assert_eq!(drafted["generated_ids"], scratch.json(run, 0)["generated_ids"]);
}

#[test]
fn a_long_plan_costs_nothing_until_it_is_used() {
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let session = Session::load(&cpu, &Model::open(&scratch.path("tiny")).unwrap()).unwrap();
        let mut sequence = session.sequence(1 << 24).unwrap();
        let text = tokens(1, 140);
        let expected = session.feed(&mut session.sequence(140).unwrap(), &text).unwrap();
        assert_eq!(*session.feed(&mut sequence, &text).unwrap(), *expected, "{architecture}");
        // The system may use pages of 2 MiB.
        assert!(sequence.resident_bytes(&cpu) < 12 << 20, "{architecture}");
    }
}

#[test]
fn a_small_model_passes_at_64k_tokens_in_memory_that_grows_with_them() {
    // One head in one layer, because the work grows with the square of the length.
    let scratch = Scratch::new();
    scratch.edit_weights(|weights| {
        weights.retain(|name, _| !name.contains("layers.1"));
        for (_, (shape, values)) in weights.iter_mut().filter(|(name, _)| name.contains("self_attn")) {
            values.truncate(32 * 128);
            *shape = vec![32, 128];
        }
        weights.get_mut("model.layers.0.self_attn.o_proj.weight").unwrap().0.reverse();
    });
    scratch.edit_json("tiny/config.json", |config| {
        ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
            .iter()
            .for_each(|&key| config[key] = json!(1));
        config["max_position_embeddings"] = json!(262_144);
    });
    let report = scratch.json("gate context tiny --ctx 65536", 0);
    let column = |field: &str| {
        Vec::from_iter(report["rows"].as_array().unwrap().iter().map(|row| row[field].as_u64().unwrap()))
    };
    assert_eq!(column("context"), [1024, 2048, 4096, 8192, 16384, 32768, 65536]);
    assert_eq!(column("scored_tokens"), [0, 896, 2048, 4096, 8192, 16384, 32767]);
    let past = 65536 - 1152_u64;
    assert_eq!(report["quantized_entries_read"], past * (past + 1));

    // A record of two 32-value entries takes 40 bytes.
    let report = scratch.json("gate memory tiny --ctx 16384 --kv nvfp4", 0);
    assert_eq!([&report["bytes_per_token"], &report["f16_bytes_per_token"]], [40.0, 128.0]);
    assert_eq!(report["rows"][0]["cache_bytes"], 0);
}
