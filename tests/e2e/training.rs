//! Training the block scales after calibration.

use crate::fixture::{QUICK, Scratch};
use crate::models::ARCHITECTURES;

const SEVERAL_STREAMS: [&str; 4] = ["deepseek4", "deepseek41", "qwen4exp", "glm5-next"];

#[test]
fn training_lowers_the_kld_of_a_coarse_file_and_changes_only_its_scales() {
    let scratch = Scratch::with_width(256);
    let quantize = |file: &str, tokens: usize| {
        let line =
            format!("quantize tiny -o {file} --type q2_k --pure --calib-tokens 64 --train-tokens {tokens}");
        let report = scratch.json(&format!("{line} --ctx 64 --windows 64 --max-kld 10"), 0);
        let mut phases = report["phases"].as_array().unwrap().iter();
        assert_eq!(phases.any(|phase| phase["name"] == "training"), tokens > 0, "{report}");
        report["kld"]["mean"].as_f64().unwrap()
    };
    let [plain, trained] = [quantize("a.gguf", 0), quantize("b.gguf", 12_288)];
    assert!(trained < 0.95 * plain, "{trained} and {plain}");

    let [plain, trained] =
        ["a.gguf", "b.gguf"].map(|file| denforge_runtime::Model::open(&scratch.path(file)).unwrap());
    let spec = plain.spec("blk.1.ffn_up.weight").unwrap();
    let [before, after] = [&plain, &trained].map(|model| model.part(spec, 0).unwrap());
    // A block of Q2_K has 84 bytes, of which the last four are its two scales.
    let blocks = || before.data().chunks(84).zip(after.data().chunks(84));
    assert!(blocks().all(|(before, after)| before[..80] == after[..80]));
    assert!(2 * blocks().filter(|(before, after)| before != after).count() > blocks().count());
}

#[test]
fn training_that_gains_nothing_says_so() {
    let scratch = Scratch::new();
    // With no layer adding to the stream, no matrix's scales bear on the logits.
    scratch.edit_weights(|weights| {
        let last =
            weights.iter_mut().filter(|(name, _)| name.contains("o_proj") || name.contains("down_proj"));
        last.for_each(|(_, (_, values))| values.fill(0.0));
    });
    let line = "quantize tiny --type q4_0 --tensor-type ^output=q8_0 --calib-tokens 256 --no-verify";
    scratch.run(&format!("{line} -o a.gguf --train-tokens 1024"), 0).says(&["keeps its calibrated scales"]);
}

#[test]
fn every_architecture_is_trained_or_says_why_not() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::of(architecture);
        let line =
            format!("quantize tiny -o a.den --type q4_0 --calib-tokens 256 --train-tokens 1024 {QUICK}");
        if SEVERAL_STREAMS.contains(&architecture) {
            scratch.run(&line, 2).says(&["tiny", "several streams", "--train-tokens"]);
        } else {
            scratch.run(&line, 0).says(&["training the scales"]);
        }
    }
}

#[test]
fn training_that_cannot_be_done_is_refused_at_once() {
    let scratch = Scratch::new();
    for (flags, cause) in [
        ("--train-tokens 2048", "F16 scales"),
        ("--train-tokens 100 --type q4_0", "from 1024"),
        ("--train-tokens 2048 --type q4_0 --method fast", "--method fast"),
        ("--train-tokens 2048 --type q4_0 --part 1/2", "--part"),
        ("--train-tokens 2048 --type q4_0 --time 1h", "--time"),
    ] {
        scratch.run(&format!("quantize tiny -o a.gguf {flags}"), 2).says(&["--train-tokens", cause]);
    }
    assert_eq!(scratch.files(), ["tiny"]);
}

#[test]
fn a_cpu_trains_only_where_it_is_given_the_time() {
    let scratch = Scratch::new();
    let trained = |flags: &str| {
        let plan = scratch.json(&format!("quantize tiny -o a.gguf --dry-run {flags}"), 0);
        let mut phases = plan["estimate"]["phases"].as_array().unwrap().iter();
        let tokens = plan["trained_tokens"].as_u64().unwrap();
        assert_eq!(phases.any(|phase| phase["name"] == "training"), tokens > 0, "{plan}");
        tokens
    };
    assert_eq!(["--type q4_0", "--type q4_0 --time 100h", "--time 100h"].map(trained), [0, 49_152, 0]);
}
