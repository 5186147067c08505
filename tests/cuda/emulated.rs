//! The card's tests under the emulator, and what only its trace can show.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::emulator::{Emulator, ORDERS};
use crate::fixture::{Output, Scratch};
use crate::models::{ARCHITECTURES, assert_same_logits};
use crate::placed::{BUDGET, with_many_experts};

/// The driver is loaded once for a process, so the test runs in one of its own. One order is on an
/// Ampere card and the other on a Blackwell, which take different paths through the host code.
fn run_card_test(name: &str) {
    let Some(emulator) = Emulator::get() else { return };
    for (order, capability) in ORDERS.into_iter().zip([80, 120]) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", name]);
        Output::of(emulator.host(&mut command, &format!("{order} CAPABILITY={capability}")), 0)
            .says(&["1 passed"]);
    }
}

macro_rules! card_tests {
    ($($module:ident::$name:ident),*) => {$(
        #[test]
        fn $name() {
            run_card_test(concat!(stringify!($module), "::", stringify!($name)));
        }
    )*};
}

card_tests!(
    on_card::every_kernel_matches_the_cpu,
    on_card::each_architecture_gives_the_logits_of_the_cpu,
    on_card::each_architecture_quantizes_verifies_and_runs,
    on_card::a_mixture_of_experts_calibrates_as_well_as_on_the_cpu,
    on_card::the_backward_pass_gives_the_gradients_of_the_cpu,
    on_card::rounded_activations_measure_what_the_cpu_simulates,
    on_card::replayed_steps_follow_growth_and_rewinding,
    on_card::drafting_guesses_and_keeps_what_the_cpu_does,
    placed::packed_caches_measure_what_the_cpu_does,
    placed::packed_caches_follow_growth_and_rewinding,
    placed::a_cache_takes_memory_only_as_it_grows,
    placed::offloaded_experts_give_the_resident_logits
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
        let output = emulator.run(
            &scratch,
            "TRACE=1",
            "logits tiny --tokens ids -o out.f32 --force --token-by-token",
            0,
        );
        let events = ["embed", "capturing", "replaying", "downloading"].map(|event| count(&output, event));
        // DeepSeek V4 also looks up one layer's experts by token, and Gemma 4 each layer's input.
        let tables = if ["deepseek4", "gemma4"].contains(&architecture) { 2 } else { 1 };
        // In each step of these, the host looks up n-grams. The last download is for the report.
        let has_ngrams = ["deepseek41", "qwen4exp"].contains(&architecture);
        let expected = if has_ngrams { [8, 0, 0, 8 + 1] } else { [2 * tables, 1, 7, 8 + 1] };
        assert_eq!(events, expected, "{architecture}");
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
fn a_card_too_small_for_the_experts_takes_the_model_with_a_budget() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = with_many_experts();
    let logits = |out: &str| {
        format!("logits tiny --tokens ids --ctx 24 -o {out} --force --token-by-token --device cuda --json")
    };
    emulator.run(&scratch, "", &logits("resident.f32"), 0);
    let small = &format!("MEMORY={BUDGET}");
    emulator.run(&scratch, small, &logits("out.f32"), 3).says(&["too little memory", "--vram"]);
    emulator
        .run(&scratch, small, &format!("{} --vram {BUDGET}", logits("out.f32")), 0)
        .says(&["\"promoted\""]);
    assert_same_logits(&scratch.floats("out.f32"), &scratch.floats("resident.f32"), "offloaded");
    emulator.run(&scratch, "", &format!("{} --vram 100kB", logits("out.f32")), 2).says(&[
        "tiny",
        "needs about",
        "raise those",
    ]);

    // Each wave but the first travels while the last one's products are queued.
    let output = emulator.run(
        &scratch,
        "TRACE=1",
        "run tiny -p Hello,_world_of_many_experts_and_tokens_to_route -n 1 --cpu-moe 9",
        0,
    );
    assert!(count(output.says(&["0.0% resident"]), "uploading beside") > 6);
}

#[test]
fn a_long_context_fits_a_small_card_until_it_is_used() {
    let Some(emulator) = Emulator::get() else { return };
    // Each layer's cache would take 134 MB.
    let scratch = Scratch::new();
    let run = "run tiny -p a -n 140 --temp 0 --seed 1 --ctx 262144 --device cuda";
    // With no stop token, it writes all of them.
    scratch.remove_stop_tokens();
    let mapped = emulator.run(&scratch, "TRACE=1 MEMORY=3000000", run, 0);
    assert_eq!([count(&mapped, "mapping"), count(&mapped, "capturing")], [2 * 2, 2]);
    assert_eq!(emulator.run(&scratch, "GRANULE=0 MEMORY=3000000", run, 0).stdout, mapped.stdout);
}

#[test]
fn blackwell_gives_the_fp4_instruction_to_the_prompts_of_marked_tensors_unless_told() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::of("cohere2moe");
    scratch.run("quantize tiny -o wide.gguf --method fast --no-verify", 0);
    scratch.run("quantize tiny -o marked.gguf --method fast --no-verify --activations fp4-experts", 0);
    // Two layers have three stacks of experts each, and 21 other matrices are NVFP4.
    for (capability, arguments, products, simulated) in [
        (120, "wide.gguf", 0, 0),
        (120, "wide.gguf --activations fp4", 27, 0),
        (121, "marked.gguf", 6, 0),
        (121, "marked.gguf --activations half", 0, 0),
        (90, "marked.gguf", 0, 6),
    ] {
        // The tokens after the prompt add no FP4 product and no rounding.
        let line = format!("run {arguments} -p Hello,_world -n 3 --temp 0");
        let output = emulator.run(&scratch, &format!("TRACE=1 CAPABILITY={capability}"), &line, 0);
        let counts = ["gemm_fp4", "round_to_fp4"].map(|kernel| count(&output, kernel));
        assert_eq!(counts, [products, simulated], "{capability} {arguments}");
        assert!(count(&output, "attend_half") > 0);
    }
}

#[test]
fn a_budget_over_the_cards_free_memory_is_cut_to_it() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::of("cohere2moe");
    let line = "run tiny -p a -n 1 --ctx 16 --device cuda --vram 1GB";
    emulator.run(&scratch, "MEMORY=100000", line, 2).says(&["its free memory give"]);
}

#[test]
fn a_card_takes_more_tokens_and_a_job_that_began_there_keeps_them_on_the_cpu() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    let tokens_on_cpu =
        || scratch.json("quantize tiny -o a.gguf --dry-run", 0)["calibration"]["tokens"].clone();
    assert_eq!(tokens_on_cpu(), 16_384);
    let mut command = scratch.command("quantize tiny -o a.gguf --device cuda");
    let mut job = emulator.host(&mut command, "").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(job.stderr.take().unwrap()).lines().map_while(Result::ok);
    let is_planned = lines.any(|line| line.contains("131072 tokens"));
    job.kill().unwrap();
    job.wait().unwrap();
    assert!(is_planned);
    assert_eq!(tokens_on_cpu(), 131_072);
}
