//! What must hold on any card. The CPU is the judge.

use denforge_kernels::{Activations, Backend, Cpu, Cuda, Isa};
use denforge_runtime::{Model, Session};
use serde_json::Value;

use crate::backward::gradients;
use crate::fixture::{Output, Scratch};
use crate::heads::WITH_HEADS;
use crate::models::{ARCHITECTURES, assert_same_logits, tokens};

const GATE: &str = "--text text --ctx 48 --windows 3";

/// On the embedded text, two of the tiny DeepSeek's experts tie so nearly that the order of a sum decides.
fn with_texts(architecture: &str) -> Scratch {
    let scratch = Scratch::of(architecture);
    scratch.write("text", include_str!("../../LICENSE-MIT"));
    scratch.write("calibration", include_str!("../../quantize/texts/calibration.txt"));
    scratch
}

#[track_caller]
pub fn on_card(scratch: &Scratch, line: &str) -> Value {
    let mut command = scratch.command(&format!("{line} --device cuda --json"));
    match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(cards) => command.env("CUDA_VISIBLE_DEVICES", cards),
        None => command.env_remove("CUDA_VISIBLE_DEVICES"),
    };
    serde_json::from_str(&Output::of(&mut command, 0).stdout).unwrap()
}

#[track_caller]
pub fn on_cpu(scratch: &Scratch, line: &str) -> Value {
    scratch.json(&format!("{line} --device cpu"), 0)
}

#[track_caller]
fn assert_close_kld(found: &Value, expected: &Value, tolerance: f64, what: &str) {
    let [found, expected] = [found, expected].map(|report| report["kld"]["mean"].as_f64().unwrap());
    assert!((found / expected - 1.0).abs() < tolerance, "{what}: KLD {found} against {expected}");
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn every_kernel_matches_the_cpu() {
    let report = on_card(&Scratch::new(), "selftest");
    assert!(report["passed"] == true && report["untested"].as_array().unwrap().is_empty());
    let is_timed = |check: &Value| check["bytes_per_second"].is_f64() || check["flops_per_second"].is_f64();
    let is_emulated = report["device"].as_str().unwrap().contains("emulator");
    assert_ne!(report["checks"].as_array().unwrap().iter().any(is_timed), is_emulated);
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn each_architecture_gives_the_logits_of_the_cpu() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        scratch.write("ids", tokens(1, 150).into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
        let read = |name| scratch.floats(name);
        on_cpu(&scratch, "logits tiny --tokens ids --ctx 140 -o cpu.f32");
        on_card(&scratch, "logits tiny --tokens ids --ctx 140 -o card.f32");
        assert_same_logits(&read("card.f32"), &read("cpu.f32"), architecture);
    }
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn each_architecture_quantizes_verifies_and_runs() {
    let files = ["a.den", "a.gguf", "a.gguf", "a.den"].into_iter().cycle();
    for (architecture, file) in ARCHITECTURES.into_iter().zip(files) {
        let scratch = with_texts(architecture);
        let quantize =
            |file| format!("quantize tiny -o {file} --calib calibration --calib-tokens 256 {GATE}");
        let written = on_card(&scratch, &quantize(file));
        let verify = format!("verify {file} --reference tiny {GATE}");
        assert!(written["device"].as_str().unwrap().starts_with("cuda:0") && written["method"] == "best");
        assert_eq!(on_card(&scratch, &verify)["kld"], written["kld"]);
        assert_close_kld(&written, &on_cpu(&scratch, &verify), 1e-3, architecture);
        // Calibration is chaotic, so only its quality can agree.
        let by_cpu = on_cpu(&scratch, &quantize(&file.replace("a.", "b.")));
        assert_close_kld(&written, &by_cpu, 0.5, architecture);

        let run = format!("run {file} -p Hello,_world -n 8 --temp 0");
        let exact = format!("{run} --activations f32");
        assert_eq!(on_card(&scratch, &exact)["generated_ids"], on_cpu(&scratch, &exact)["generated_ids"]);
        assert_ne!(on_card(&scratch, &run)["activations"], "f32");
    }
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn a_mixture_of_experts_calibrates_as_well_as_on_the_cpu() {
    let scratch = with_texts("granitemoe");
    let quantize = |file: &str| format!("quantize tiny -o {file} --calib-tokens 1024 --no-verify");
    on_card(&scratch, &quantize("card.gguf"));
    on_cpu(&scratch, &quantize("cpu.gguf"));
    on_cpu(&scratch, "quantize tiny -o fast.gguf --method fast --no-verify");
    // A few changed routes have most of the KLD, so fewer windows would be off by several percent.
    let report = on_cpu(&scratch, "verify card.gguf cpu.gguf fast.gguf --reference tiny --ctx 64");
    let [card, cpu, fast] = [0, 1, 2].map(|index| &report["files"][index]);
    assert_close_kld(card, cpu, 0.1, "calibrated");
    assert!(card["kld"]["mean"].as_f64().unwrap() < 0.85 * fast["kld"]["mean"].as_f64().unwrap());
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn the_backward_pass_gives_the_gradients_of_the_cpu() {
    let card = Cuda::open(0).unwrap();
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    // Sixteen bits could change a choice of experts, so only the dense models have them.
    for (architecture, activations, tolerance) in [
        ("qwen35moe", Activations::F32, 1e-3),
        ("deepseek32", Activations::F32, 1e-3),
        ("qwen35", Activations::Rough, 0.05),
    ] {
        let scratch = Scratch::of(architecture);
        on_cpu(&scratch, "quantize tiny -o a.den --type q4_0 --method fast --no-verify");
        let model = Model::open(&scratch.path("a.den")).unwrap();
        let windows = [tokens(1, 20), tokens(2, 5)];
        let mut random = fastrand::Rng::with_seed(1);
        let loss = Vec::from_iter((0..25 * model.arch.dimensions().vocabulary).map(|_| random.f32() - 0.5));
        let expected = gradients(&cpu, &model, &windows, &loss).unwrap();
        let found = gradients(&card.with_activations(activations), &model, &windows, &loss).unwrap();
        for (found, expected) in found.iter().zip(&expected) {
            let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let distance = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
            assert!(found.len() == expected.len() && distance < tolerance, "{architecture}: {distance}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn rounded_activations_measure_what_the_cpu_simulates() {
    let scratch = with_texts("cohere2moe");
    on_cpu(&scratch, "quantize tiny -o a.gguf --method fast --no-verify");
    let verify = |activations| format!("verify a.gguf --reference tiny --activations {activations} {GATE}");
    for (activations, simulated) in
        [("fp4", "fp4"), ("fp4-experts", "fp4-experts"), ("int8", "int8"), ("half", "f32")]
    {
        let found = on_card(&scratch, &verify(activations));
        let expected = on_cpu(&scratch, &verify(simulated));
        assert_eq!(found["activations"], activations);
        // A last bit of difference can flip a rounding, and through it a choice of experts.
        assert_close_kld(&found, &expected, 0.1, activations);
    }
}

/// The logits of single steps that outgrow their plan, go back to a mark, and follow a prompt.
pub fn steps<B: Backend>(backend: &B, model: &Model) -> Vec<f32> {
    let session = Session::load(backend, model).unwrap();
    let mut sequence = session.sequence(6).unwrap();
    let mut other = session.sequence(0).unwrap();
    let mut logits = Vec::new();
    let mut feed = |sequence: &mut _, seed, count, together| {
        for tokens in tokens(seed, count).chunks(together) {
            logits.extend_from_slice(&backend.download(&session.feed(sequence, tokens).unwrap()).unwrap());
        }
    };
    feed(&mut sequence, 1, 14, 1);
    let mark = session.mark(&sequence).unwrap();
    // Another sequence's buffers must not be those that the first one's graph writes.
    feed(&mut other, 2, 9, 9);
    feed(&mut sequence, 3, 9, 1);
    feed(&mut other, 4, 3, 1);
    session.rewind(&mut sequence, &mark).unwrap();
    feed(&mut sequence, 5, 3, 1);
    feed(&mut sequence, 6, 107, 107);
    feed(&mut sequence, 7, 7, 1);
    logits
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn replayed_steps_follow_growth_and_rewinding() {
    let cuda = Cuda::open(0).unwrap();
    let cpu = Cpu::new(Isa::best(), Activations::F32);
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let model = Model::open(&scratch.path("tiny")).unwrap();
        assert_same_logits(&steps(&cuda, &model), &steps(&cpu, &model), architecture);
    }
}

#[test]
#[ignore = "needs an NVIDIA card"]
fn drafting_guesses_and_keeps_what_the_cpu_does() {
    // Between them, these have every kind of state.
    let models = ["deepseek4", "mamba2", "qwen35", "gemma4"]
        .map(|name| (name, Scratch::confident(name), "--draft-model tiny --temp 4"));
    let heads = WITH_HEADS.map(|name| (name, Scratch::with_head(name), "--draft 2"));
    for (architecture, scratch, drafter) in models.into_iter().chain(heads) {
        // The windows have wrapped by the end.
        let run = format!("run tiny -p Hello,_world_of_guesses -n 14 --activations f32 {drafter}");
        let found = on_card(&scratch, &run);
        let expected = on_cpu(&scratch, &run);
        for field in ["/generated_ids", "/draft/drafted", "/draft/accepted"] {
            assert_eq!(
                found.pointer(field).unwrap(),
                expected.pointer(field).unwrap(),
                "{architecture} {drafter}"
            );
        }
        assert_ne!(found["draft"]["accepted"], found["draft"]["drafted"], "{architecture} {drafter}");
    }
}
