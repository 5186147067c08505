//! `gate`: each passes on a sound model and fails on what it is there to catch. `repro` needs a faulty
//! device to fail, and `needle` a trained model to pass, so the CUDA and conformance tests have those.

use serde_json::{Value, json};

use crate::fixture::Scratch;

const SHORT: &str = "--ctx 200 --kv-tail 20 --kv-sink 4";

fn subjects(report: &Value) -> Vec<&str> {
    report["failures"].as_array().unwrap().iter().map(|fault| fault["subject"].as_str().unwrap()).collect()
}

fn names<'a>(report: &'a Value, list: &str) -> Vec<&'a str> {
    report[list].as_array().unwrap().iter().map(|gate| gate["gate"].as_str().unwrap()).collect()
}

#[test]
fn kv_counts_what_it_reads_and_ranks_the_types() {
    let scratch = Scratch::new();
    let klds = ["f16", "k8v8", "k8v4", "nvfp4"].map(|kind| {
        let report = scratch.json(&format!("gate kv tiny {SHORT} --kv {kind} --max-kld 1"), 0);
        // Keys and values of two heads in two layers, for 176 positions that each see one more.
        assert_eq!(
            [&report["quantized_entries_read"], &report["scored_tokens"]],
            [2 * 4 * 176 * 177 / 2, 175]
        );
        assert!(report["cosine"]["mean"].as_f64().unwrap() > 0.9 && report["same_top_token"].is_f64());
        report["kld"]["mean"].as_f64().unwrap()
    });
    assert!(klds.is_sorted() && klds[1] > 0.0 && klds[1] < 1e-3, "{klds:?}");
}

#[test]
fn kv_and_context_fail_over_the_limit_and_on_reading_nothing() {
    let scratch = Scratch::new();
    let recurrent = Scratch::of("mamba2");
    for gate in ["kv", "context"] {
        let report = scratch.json(&format!("gate {gate} tiny {SHORT} --kv nvfp4 --max-kld 1e-7"), 1);
        assert_eq!(subjects(&report), ["mean KLD at 200 tokens"]);
        for (scratch, flags, cause) in [
            (&scratch, "--ctx 600", "raise --ctx or lower --kv-tail"),
            (&scratch, "--ctx 50 --kv f32", "choose another --kv"),
            (&recurrent, "--ctx 50", "caches no keys"),
        ] {
            let report = scratch.json(&format!("gate {gate} tiny {flags}"), 1);
            assert!(
                report["quantized_entries_read"] == 0 && report["failures"].to_string().contains(cause),
                "{report}"
            );
        }
    }
}

#[test]
fn coherence_fails_on_other_logits_and_on_loops() {
    let scratch = Scratch::new();
    let gate = "gate coherence tiny --reference q8.gguf --ctx 200";
    scratch.run("convert tiny -o q8.gguf --type q8_0 --no-verify", 0);
    assert!(scratch.json(gate, 0)["correlation"]["mean"].as_f64().unwrap() > 0.999);
    assert_eq!(subjects(&scratch.json(&format!("{gate} --max-perplexity-ratio 0.9"), 1)), ["perplexity"]);
    scratch.run("gate coherence tiny", 2).says(&["needs --reference"]);
    // A large embedding that is also the head makes each token predict itself.
    scratch.edit_weights(|weights| {
        let table = weights.get_mut("model.embed_tokens.weight").unwrap();
        table.1.iter_mut().for_each(|value| *value *= 20.0);
        let table = table.clone();
        weights.insert("lm_head.weight".to_owned(), table);
    });
    assert_eq!(
        subjects(&scratch.json(gate, 1)),
        ["logit correlation", "perplexity", "loops", "degenerate output"]
    );
}

#[test]
fn needle_does_not_pass_where_it_can_show_nothing() {
    let scratch = Scratch::new();
    let report = scratch.json("gate needle tiny --ctx 600 --kv-tail 20", 1);
    assert_eq!(report["rows"].as_array().unwrap().len(), 9);
    assert!(report["failures"].to_string().contains("even the reference"));
    scratch.run("gate needle tiny --kv f32", 2).says(&["needs --reference"]);
    scratch.run("gate needle tiny --ctx 20 --kv k8v8", 2).says(&["raise --ctx"]);
}

#[test]
fn negative_fails_where_a_gate_lets_damage_through_or_fails_without_it() {
    let scratch = Scratch::new();
    let gate = format!("gate negative tiny {SHORT}");
    let weights = scratch.read("tiny/model.safetensors");
    let report = scratch.json(&gate, 0);
    let cases = report["rows"].as_array().unwrap().iter().filter(|case| case["failure"].is_string());
    let caught: Vec<_> =
        cases.map(|case| [case["damage"].as_str().unwrap(), case["gate"].as_str().unwrap()]).collect();
    assert_eq!(caught, [["weights", "coherence"], ["cache", "kv"], ["cache", "context"]]);
    assert_eq!(scratch.read("tiny/model.safetensors"), weights);
    scratch.run(&format!("{gate} --max-kld 100"), 1).says(&["gate kv: passed with damage to the cache"]);
    scratch.run(&format!("{gate} --max-kld 0"), 1).says(&["fails with no damage"]);
}

#[test]
fn repro_compares_files_and_logits_of_two_runs() {
    let scratch = Scratch::new();
    let [fast, best] = ["fast", "best --kv nvfp4"]
        .map(|flags| scratch.json(&format!("gate repro tiny {SHORT} --method {flags}"), 0));
    for field in ["file_checksums", "logit_checksums"] {
        assert!(fast[field][0] == fast[field][1] && fast[field][0] != best[field][0], "{field}");
    }
    assert_eq!(scratch.files(), ["tiny"]);
}

#[test]
fn memory_and_speed_fail_at_their_limits() {
    let scratch = Scratch::new();
    scratch.run("gate memory tiny --ctx 300 --max-memory 1GB", 0);
    scratch.run("gate memory tiny --ctx 300 --max-memory 100kB", 1).says(&["over the limit of 100000"]);
    scratch.run("gate speed tiny --min-speed 0", 0);
    assert_eq!(subjects(&scratch.json("gate speed tiny --min-speed 1e12", 1)), ["decode"]);
    scratch.run("gate speed tiny", 2).says(&["needs --min-speed"]);
}

/// To compute so many positions would take hours.
#[test]
fn memory_is_measured_without_running_the_whole_context() {
    const TOKENS: u64 = 262_144;
    // Two layers each: of two heads with keys and values of 32, and of a latent row with an indexer's key.
    for (architecture, flags, context, bytes) in [
        ("llama", "--kv k8v8", TOKENS, 2 * 2 * 2 * 32),
        ("deepseek32", "--kv f32", TOKENS / 8, 2 * 4 * (576 + 128)),
    ] {
        let report = Scratch::of(architecture).json(&format!("gate memory tiny --ctx {context} {flags}"), 0);
        let ratio = report["bytes_per_token"].as_f64().unwrap() / f64::from(bytes);
        assert!((0.95..1.4).contains(&ratio), "{architecture}: {report:#}");
    }
}

#[test]
fn baseline_records_each_model_and_fails_on_a_drop() {
    let scratch = Scratch::new();
    let gate = "gate baseline a.gguf --ctx 200";
    let file = "denforge-baseline.json";
    scratch.run("convert tiny -o a.gguf", 0);
    assert_eq!(scratch.json(gate, 0)["recorded"], true);
    assert_eq!(scratch.json("gate baseline tiny --ctx 200", 0)["recorded"], true);
    let recorded = scratch.read(file);
    assert_eq!(scratch.json(gate, 0)["recorded"], false);
    scratch.run("gate baseline a.gguf --ctx 100", 2).says(&[file, "the same --text and --ctx"]);

    // Random weights predict nothing, so more confidence is more perplexity.
    scratch.edit_weights(|weights| {
        weights.get_mut("lm_head.weight").unwrap().1.iter_mut().for_each(|value| *value *= 2.0)
    });
    scratch.run("convert tiny -o a.gguf --force", 0);
    assert_eq!(subjects(&scratch.json(gate, 1)), ["perplexity"]);
    assert_eq!(scratch.read(file), recorded);
    scratch.run(&format!("{gate} --update"), 0);
    scratch.run(gate, 0);

    scratch.edit_json(file, |baseline| {
        assert_eq!([&baseline["results"][0]["model"], &baseline["results"][1]["model"]], ["tiny", "a.gguf"]);
        baseline["results"][1]["accuracy"] = json!(0.5);
        baseline["results"][1]["decode_tokens_per_second"] = json!(1e12);
    });
    assert_eq!(subjects(&scratch.json(gate, 1)), ["accuracy"]);
    assert_eq!(scratch.json("gate speed a.gguf", 1)["min_speed"], 0.8e12);
    for (contents, cause) in [("{}", "not a baseline"), ("{\"version\": 2}", "later denforge")] {
        scratch.write(file, contents);
        scratch.run(&format!("{gate} --update"), 2).says(&[file, cause]);
        assert_eq!(scratch.read(file), contents.as_bytes());
    }
}

#[test]
fn all_runs_those_that_apply_into_one_report() {
    let scratch = Scratch::new();
    let flags = format!("{SHORT} --reference tiny --baseline b.json --min-speed 0 --report all.html");
    let report = scratch.json(&format!("gate all tiny {flags}"), 0);
    assert_eq!(
        names(&report, "gates"),
        ["kv", "context", "coherence", "negative", "repro", "memory", "speed", "baseline"]
    );
    assert_eq!(names(&report, "skipped"), ["needle"]);
    let page = String::from_utf8(scratch.read("all.html")).unwrap();
    assert_eq!([page.matches("<h1>Gate ").count(), page.matches("<svg").count()], [8, 2]);
    scratch.run(&format!("gate all tiny {flags}"), 2).says(&["all.html", "--force"]);
    scratch
        .run(&format!("gate all tiny {SHORT} --max-memory 1kB"), 1)
        .says(&["FAILED gate memory", "PASSED gate kv"]);

    let report = Scratch::of("mamba2").json("gate all tiny --ctx 100", 0);
    assert_eq!(names(&report, "gates"), ["negative", "repro", "memory"]);
}
