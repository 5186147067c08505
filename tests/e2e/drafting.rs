//! Drafting changes no token, and the drafter guesses as if it had never been wrong.

use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch, VOCABULARY};
use crate::heads::WITH_HEADS;
use crate::models::{ARCHITECTURES, text_config};

/// Enough to pass every window, a cache page and a group of 128.
const TOKENS: usize = 150;

/// With no stop token, every run has its full length.
fn endless(scratch: Scratch) -> Scratch {
    scratch.remove_stop_tokens();
    // Qwen 4's config must name one.
    scratch.edit_json("tiny/config.json", |config| {
        if let Some(id) = text_config(config).get_mut("eos_token_id") {
            *id = json!(9999);
        }
    });
    scratch
        .edit_json("tiny/config.json", |config| text_config(config)["max_position_embeddings"] = json!(1024));
    scratch.run("quantize tiny -o a.gguf --method fast --no-verify", 0);
    scratch
}

fn ids(run: &Value, field: &str) -> Vec<u32> {
    serde_json::from_value(run[field].clone()).unwrap()
}

/// Checks that the text is the same with the drafter, and that it guessed right, wrong and more than once.
#[track_caller]
fn drafted(scratch: &Scratch, line: &str, drafter: &str, what: &str) -> Value {
    let plain = scratch.json(line, 0);
    let run = scratch.json(&format!("{line} {drafter}"), 0);
    assert!(plain["draft"].is_null() && plain["stop"] == "length", "{what}: {plain}");
    assert_eq!(run["generated_ids"], plain["generated_ids"], "{what}: {line} {drafter}");
    let [rounds, drafted, accepted] =
        ["rounds", "drafted", "accepted"].map(|field| run["draft"][field].as_u64().unwrap());
    let went_on = drafted > rounds || drafter.ends_with("--draft 1");
    assert!(0 < accepted && accepted < drafted && went_on, "{what}: {line} {drafter}: {}", run["draft"]);
    run
}

/// Checks that the guesses were the top tokens of `source`'s logits over the finished text.
#[track_caller]
fn check_tally(scratch: &Scratch, source: &str, run: &Value, depth: usize) {
    let generated = ids(run, "generated_ids");
    let text = [ids(run, "prompt_ids"), generated.clone()].concat();
    scratch.write("ids", text[..text.len() - 1].iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
    scratch.run(&format!("logits {source} --tokens ids --ctx 1024 -o out.f32 --force"), 0);
    let logits: Vec<f32> = scratch.floats("out.f32");
    let guess = |(row, &token): (&[f32], &u32)| {
        let top = row.iter().copied().fold(f32::MIN, f32::max);
        (row[token as usize] == top, 1.0 / row.iter().map(|logit| (logit - top).exp()).sum::<f32>())
    };
    let guesses: Vec<_> = logits[logits.len() - generated.len() * VOCABULARY..]
        .chunks(VOCABULARY)
        .zip(&generated)
        .map(guess)
        .collect();

    let mut next = 1;
    let mut rounds = 0;
    let mut accepted = 0;
    while next < generated.len() {
        let mut confidence = 1.0;
        let mut kept = 0;
        while kept < depth.min(generated.len() - next - 1) && confidence >= 0.5 && guesses[next + kept].0 {
            confidence *= guesses[next + kept].1;
            kept += 1;
        }
        next += kept + 1;
        rounds += 1;
        accepted += kept;
    }
    assert!(run["draft"]["rounds"] == rounds && run["draft"]["accepted"] == accepted, "{source}: {run}");
}

#[test]
fn a_draft_model_changes_no_token_of_any_architecture() {
    for architecture in ARCHITECTURES {
        let scratch = endless(Scratch::confident(architecture));
        // Rounded activations turn the least difference between a batch and a single step into other tokens.
        for (sampling, depth) in [("--temp 0", 7), ("--temp 2 --seed 5", 3)] {
            let line = format!("run a.gguf -p Hello,_world -n {TOKENS} {sampling}");
            drafted(&scratch, &line, &format!("--draft-model tiny --draft {depth}"), architecture);
        }
        let line = format!("run tiny -p Hello,_world -n {TOKENS} --temp 2 --activations f32");
        let run = drafted(&scratch, &line, "--draft-model a.gguf", architecture);
        check_tally(&scratch, "a.gguf", &run, 4);
    }
}

#[test]
fn a_draft_head_changes_no_token() {
    for architecture in WITH_HEADS {
        let scratch = endless(Scratch::with_head(architecture));
        scratch.run("convert a.gguf -o a.den", 0);
        for (file, sampling, depth) in [("a.gguf", "--temp 0", 2), ("a.den", "--temp 2", 4)] {
            let line = format!("run {file} -p Hello,_world -n {TOKENS} {sampling}");
            drafted(&scratch, &line, &format!("--draft {depth}"), architecture);
        }
        // This prompt is fed in two pieces.
        let line = format!("run a.gguf -p {} -n 120 --temp 2 --activations f32", "abcdefg".repeat(74));
        let run = drafted(&scratch, &line, "--draft 1", architecture);
        check_tally(&scratch, "a.gguf --draft-head", &run, 1);
    }
}

#[test]
fn verify_measures_the_draft_head_apart_from_the_model() {
    for architecture in WITH_HEADS {
        let scratch = Scratch::with_head(architecture);
        let exact = scratch.json(&format!("convert tiny -o a.gguf {QUICK}"), 0);
        assert!(exact["draft_head"]["kld"]["max"].as_f64().unwrap() < 1e-8, "{exact}");
        scratch.run("convert tiny -o b.gguf --tensor-type eh_proj=q4_k --no-verify", 0);
        let verify = format!("verify b.gguf --reference tiny {QUICK}");
        let report = scratch.json(&verify, 0);
        let model = &report["kld"];
        let head = &report["draft_head"];
        assert!(
            model["max"].as_f64().unwrap() < 1e-8 && head["kld"]["mean"].as_f64().unwrap() > 1e-5,
            "{report}"
        );
        assert!((0.5..1.0).contains(&head["same_top_token"].as_f64().unwrap()), "{report}");
        scratch.run(&format!("{verify} --report a.html"), 0).says(&["draft head"]);
        assert!(String::from_utf8(scratch.read("a.html")).unwrap().contains("Draft head"));
    }
    let scratch = Scratch::new();
    assert!(scratch.json(&format!("convert tiny -o a.gguf {QUICK}"), 0)["draft_head"].is_null());
}

#[test]
fn drafting_stops_where_plain_decoding_does() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/config.json", |config| config["max_position_embeddings"] = json!(12));
    let run = |line: &str| {
        let [plain, run] =
            ["", " --draft-model tiny --draft 7"].map(|drafter| scratch.json(&format!("{line}{drafter}"), 0));
        assert!(run["generated_ids"] == plain["generated_ids"] && run["stop"] == plain["stop"], "{line}");
        (run["stop"].as_str().unwrap().to_owned(), ids(&run, "generated_ids"))
    };
    for count in [0, 1, 2, 5] {
        assert_eq!(run(&format!("run tiny -p abc --temp 0 -n {count}")).1.len(), count);
    }
    let (stop, generated) = run("run tiny -p abc --temp 0");
    assert_eq!((&*stop, generated.len()), ("context", 10));
    scratch.edit_json("tiny/config.json", |config| config["eos_token_id"] = json!([0, generated[4]]));
    assert_eq!(run("run tiny -p abc --temp 0").0, "stop_token");
}

#[test]
fn a_drafter_that_cannot_serve_is_refused() {
    let scratch = Scratch::new();
    scratch.write("ids", [7, 0, 0, 0]);
    scratch.run("run tiny -p a --draft 2", 2).says(&["tiny", "has no draft head", "--draft-model"]);
    scratch.run("logits tiny --tokens ids -o out.f32 --force --draft-head", 2).says(&["has no draft head"]);
    scratch.run("run tiny -p a --draft 8 --draft-model tiny", 2).says(&["--draft", "0..=7"]);
    scratch.run("run tiny -p a --draft-model absent.gguf", 2).says(&["absent.gguf"]);
    scratch.run("convert tiny -o a.gguf", 0);
    scratch.edit_json("tiny/tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        for [a, b] in [["A", "B"], ["C", "D"], ["E", "F"]] {
            (vocabulary[a], vocabulary[b]) = (vocabulary[b].clone(), vocabulary[a].clone());
        }
    });
    scratch.run("run tiny -p a --draft-model a.gguf", 2).says(&[
        "a.gguf",
        "6 of its first",
        "same tokenizer",
    ]);
}

#[test]
fn vocabularies_may_differ_in_their_padding() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o wide.gguf", 0);
    scratch.edit_weights(|weights| {
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let (shape, values) = weights.get_mut(name).unwrap();
            shape[0] = 270;
            values.truncate(270 * shape[1]);
        }
    });
    scratch.edit_json("tiny/config.json", |config| config["vocab_size"] = json!(270));
    for (model, drafter) in [("wide.gguf", "tiny"), ("tiny", "wide.gguf")] {
        let line = format!("run {model} -p abc -n 40 --temp 0.4");
        let run = drafted(&scratch, &line, &format!("--draft-model {drafter} --draft 1"), model);
        assert_eq!(ids(&run, "generated_ids").iter().any(|&id| id >= 270), model == "wide.gguf");
    }
}

#[test]
fn the_last_tokens_of_a_text_may_leave_the_draft_head_no_row() {
    let scratch = Scratch::with_head("deepseek4");
    scratch.write("ids", [7, 0, 0, 0].repeat(5));
    for (window, rows) in [(1, 0), (2, 2), (5, 4)] {
        let report = scratch
            .json(&format!("logits tiny --tokens ids -o out.f32 --force --draft-head --ctx {window}"), 0);
        assert!(report["tokens"] == rows && scratch.read("out.f32").len() == 4 * rows * VOCABULARY);
    }
}

#[test]
fn a_mix_gives_the_draft_head_eight_bits() {
    let scratch = Scratch::with_head("qwen35");
    let plan = scratch.json("quantize tiny --bits 9 --method fast -o a.gguf --dry-run", 0);
    let tensors = plan["tensors"].as_array().unwrap();
    let join = tensors.iter().find(|tensor| tensor["name"] == "blk.2.nextn.eh_proj.weight").unwrap();
    assert_eq!(join["type"], "Q8_0");
}
