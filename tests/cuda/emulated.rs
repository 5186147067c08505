//! The card's tests under the emulator, and what only its trace can show.

use std::process::Command;

use crate::emulator::{Emulator, ORDERS};
use crate::fixture::{Output, Scratch};
use crate::models::ARCHITECTURES;

/// The driver is loaded once for a process, so the test runs in one of its own. One order is on an
/// Ampere card and the other on a Blackwell, which take different paths through the host code.
fn run_card_test(name: &str) {
    let Some(emulator) = Emulator::get() else { return };
    for (order, capability) in ORDERS.into_iter().zip([80, 120]) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", &format!("on_card::{name}")]);
        Output::of(emulator.host(&mut command, &format!("{order} CAPABILITY={capability}")), 0)
            .says(&["1 passed"]);
    }
}

macro_rules! card_tests {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            run_card_test(stringify!($name));
        }
    )*};
}

card_tests!(
    every_kernel_matches_the_cpu,
    each_architecture_gives_the_logits_of_the_cpu,
    each_architecture_quantizes_verifies_and_runs,
    rounded_activations_measure_what_the_cpu_simulates,
    replayed_steps_follow_growth_and_rewinding,
    drafting_guesses_and_keeps_what_the_cpu_does
);

fn count(output: &Output, event: &str) -> usize {
    output.stderr.lines().filter(|line| line.starts_with(&format!("emulator: {event}"))).count()
}

#[test]
fn a_step_is_captured_once_and_only_its_logits_leave_the_card() {
    let Some(emulator) = Emulator::get() else { return };
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        scratch.write("ids", [7, 0, 0, 0].repeat(8));
        let output =
            emulator.run(&scratch, "TRACE=1", "logits tiny --tokens ids -o out.f32 --token-by-token", 0);
        let events = ["embed", "capturing", "replaying", "downloading"].map(|event| count(&output, event));
        // DeepSeek V4 also looks up one layer's experts by token, and Gemma 4 each layer's input.
        let tables = if ["deepseek4", "gemma4"].contains(&architecture) { 2 } else { 1 };
        assert_eq!(events, [2 * tables, 1, 7, 8], "{architecture}");
    }
}

#[test]
fn a_model_larger_than_the_card_verifies_stage_by_stage() {
    let Some(emulator) = Emulator::get() else { return };
    // The weights take 6.8 MB, and the largest stage 2.0.
    let scratch = Scratch::with_width(1024);
    scratch.run("convert tiny -o a.gguf", 0);
    let verify = "verify a.gguf --reference tiny --ctx 8 --windows 1 --device cuda";
    let uploads = |memory| {
        count(&emulator.run(&scratch, &format!("TRACE=1 MEMORY={memory}"), verify, 0), "uploading beside")
    };
    // With room for one stage only, less can be uploaded ahead.
    assert!(uploads(4_000_000) > uploads(2_400_000));
    emulator.run(&scratch, "MEMORY=4000000", "run a.gguf -p a --device cuda", 3).says(&["too little memory"]);
}

#[test]
fn blackwell_gives_only_experts_the_fp4_instruction_unless_told() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::of("cohere2moe");
    scratch.run("quantize tiny -o a.gguf --method fast --no-verify", 0);
    // Two layers have three stacks of experts each, and 21 other matrices are NVFP4.
    for (capability, flags, activations, products) in [
        (120, "", "fp4-experts", 6),
        (120, " --activations fp4", "fp4", 27),
        (90, "", "half", 0),
        (121, "", "half", 0),
    ] {
        let line = format!("run a.gguf -p Hello,_world -n 1 --json{flags}");
        let output = emulator.run(&scratch, &format!("TRACE=1 CAPABILITY={capability}"), &line, 0);
        output.says(&[&format!("\"activations\": \"{activations}\""), "cuda:0 (emulator)"]);
        assert_eq!(count(&output, "gemm_fp4"), products, "{capability}{flags}");
    }
}
