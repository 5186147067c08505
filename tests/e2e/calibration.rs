//! What calibration tells of itself, and what its result depends on.

use std::fs;

use crate::fixture::Scratch;

#[test]
fn the_plan_states_the_tokens_and_the_progress_numbers_its_steps() {
    let scratch = Scratch::of("mixtral");
    let plan = |flags: &str| {
        scratch.json(&format!("quantize tiny -o a.gguf --dry-run {flags}"), 0)["calibration"].clone()
    };
    assert_eq!(plan("--device cpu")["tokens"], 16_384);
    assert!(plan("--method fast").is_null());
    let [few, many] = [600, 4_000_000].map(|tokens| plan(&format!("--calib-tokens {tokens}")));
    assert_eq!((&few["tokens"], &many["tokens"]), (&600.into(), &4_000_000.into()));
    assert!([few, many].iter().all(|plan| plan["seconds"].as_f64().unwrap() > 0.0));

    let log = scratch.run("quantize tiny -o a.gguf --calib-tokens 600 --windows 1", 0).stderr;
    let steps =
        ["600 tokens, in ", "1 of 4: writing calibration", "2 of 4: quantizing", "4 of 4: measuring KLD"];
    assert!(steps.iter().all(|step| log.contains(step)), "{log}");
}

#[test]
fn experts_solved_side_by_side_have_the_bytes_of_those_solved_in_turn() {
    let scratch = Scratch::of("granitemoe");
    let [one, five] = [1, 5].map(|threads| {
        let flags = format!("--calib-tokens 2048 --no-verify --force --threads {threads}");
        let report = scratch.json(&format!("quantize tiny -o a.gguf {flags}"), 0);
        let tokens = report["expert_coverage"][0]["tokens"].as_array().unwrap();
        assert_eq!(tokens.iter().map(|count| count.as_u64().unwrap()).sum::<u64>(), 2 * 2048);
        fs::read(scratch.path("a.gguf")).unwrap()
    });
    assert!(one == five);
}

#[test]
fn the_chat_template_shapes_the_sampled_text() {
    let scratch = Scratch::of("mixtral");
    let [plain, other] =
        ["User: {{ messages[0].content }}", "[{{ messages[0].content }}] Bot:"].map(|template| {
            scratch.write("tiny/chat_template.jinja", template);
            let report = scratch.json("quantize tiny -o a.gguf --calib-tokens 1024 --no-verify --force", 0);
            report["expert_coverage"].clone()
        });
    assert_ne!(plain, other);
}
