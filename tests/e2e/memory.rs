//! Limits on memory. The heap is capped by the shell; nothing here is timed.
#![cfg(target_os = "linux")]

use std::fs::File;
use std::io::Write;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use denforge_formats::Container;
use serde_json::{Value, json};

use crate::fixture::{Output, Scratch, weights};
use crate::outputs::with_tower;

/// Gives the checkpoint a tied embedding of this many rows. Those past the fixture's are a hole in the file.
fn with_vocabulary(width: usize, rows: usize) -> Scratch {
    let scratch = Scratch::with_width(width);
    scratch.edit_json("tiny/config.json", |config| {
        config["vocab_size"] = json!(rows);
        config["tie_word_embeddings"] = json!(true);
    });
    let mut rest = weights(width);
    let embedding = rest.remove("model.embed_tokens.weight").unwrap().1;
    rest.remove("lm_head.weight");
    scratch.save("tiny/model-00001-of-00002.safetensors", &rest);
    std::fs::remove_file(scratch.path("tiny/model.safetensors")).unwrap();

    let bytes = 4 * rows * width;
    let header = json!({ "model.embed_tokens.weight": { "dtype": "F32", "shape": [rows, width], "data_offsets": [0, bytes] } });
    let header = format!("{:256}", header.to_string());
    let mut file = File::create(scratch.path("tiny/model-00002-of-00002.safetensors")).unwrap();
    let values: Vec<u8> = embedding.iter().flat_map(|value| value.to_le_bytes()).collect();
    file.write_all(&[&256_u64.to_le_bytes(), header.as_bytes(), &values].concat()).unwrap();
    file.set_len(264 + bytes as u64).unwrap();
    scratch
}

#[test]
fn a_tensor_of_two_gigabytes_streams_through_a_small_heap() {
    let scratch = with_vocabulary(8192, 65_536);
    let line = "quantize tiny -o a.gguf --method fast --no-verify --max-memory 200MB --threads 2";
    Output::of(&mut scratch.limited("-d 200000", line), 0);
    Output::of(&mut scratch.limited("-d 200000", "verify a.gguf --threads 2"), 0);
}

#[test]
fn logits_do_not_grow_with_vocabulary_times_context() {
    // Whole, they would take 8 GB for each model.
    let scratch = with_vocabulary(32, 250_000);
    let line = "verify tiny --reference tiny --ctx 8192 --windows 1 --threads 2";
    Output::of(&mut scratch.limited("-d 1000000", line), 0).says(&["4095"]);
}

#[test]
fn a_tensor_in_runs_is_rounded_as_if_it_were_whole() {
    let scratch = Scratch::with_width(16_384);
    scratch.run("convert tiny -o source.gguf", 0);
    scratch.run("quantize tiny -o a.gguf --method fast --no-verify", 0);
    let [source, written] =
        ["source.gguf", "a.gguf"].map(|name| Container::open(&scratch.path(name)).unwrap());
    let source = &source.tensors["output.weight"];
    let written = &written.tensors["blk.0.ffn_up.weight"];
    assert!(source.runs().count() > 1 && written.runs().count() > 1);
    let expected = &weights(16_384)["model.layers.0.mlp.up_proj.weight"].1;
    let peak =
        expected.iter().fold(0.0_f32, |peak, value| peak.max(half::bf16::from_f32(*value).to_f32().abs()));
    assert_eq!(written.scales(), [peak / (6.0 * 224.0)]);
    assert!(
        written.to_f32().iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 0.3 * peak)
    );
}

/// Runs within as little memory as the command says that it needs.
fn tightly(scratch: &Scratch, line: &str) -> Value {
    let mut megabytes = "1".to_owned();
    loop {
        let output = scratch.command(&format!("{line} --max-memory {megabytes}MB --json")).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let Some(error) = report["error"].as_str() else { return report };
        let needed = error.split_once("needs about ").unwrap().1.split_once(' ').unwrap().0;
        assert_ne!(needed, megabytes);
        megabytes = needed.to_owned();
    }
}

#[test]
fn a_limit_changes_no_result_and_one_too_small_is_refused_at_once() {
    let scratch = Scratch::new();
    let line = "quantize tiny --calib-tokens 16384 --no-verify -o";
    let planned = format!("{line} a.gguf --dry-run");
    let peak = |report: Value| report["peak_memory_bytes"].as_u64().unwrap();
    assert!(peak(tightly(&scratch, &planned)) + 2_000_000 < peak(scratch.json(&planned, 0)));
    scratch.run(&format!("{line} free.gguf"), 0);
    tightly(&scratch, &format!("{line} a.gguf"));
    scratch.assert_same("a.gguf", "free.gguf");
    let verify = "verify a.gguf --reference tiny";
    assert_eq!(tightly(&scratch, verify)["kld"], scratch.json(verify, 0)["kld"]);

    let files = scratch.files();
    for line in ["convert tiny -o b.gguf", "verify a.gguf --reference tiny"] {
        scratch.run(&format!("{line} --max-memory 10MB"), 2).says(&["needs about", "--max-memory"]);
    }
    Output::of(&mut scratch.limited("-d 40000", "quantize tiny -o b.gguf --threads 1"), 3).says(&["memory"]);
    assert_eq!(scratch.files(), files);
}

/// The largest figure that `read` gives for the process while it runs.
fn watch(scratch: &Scratch, line: &str, read: impl Fn(u32) -> Option<u64>) -> u64 {
    let mut job = scratch.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut largest = 0;
    while job.try_wait().unwrap().is_none() {
        largest = largest.max(read(job.id()).unwrap_or(0));
        sleep(Duration::from_millis(1));
    }
    assert!(job.wait().unwrap().success() && largest > 0, "{line}");
    largest
}

/// Under the lowest limit that the command accepts.
#[track_caller]
fn assert_keeps_its_limit(scratch: &Scratch, line: &str) -> u64 {
    let plan = tightly(scratch, &format!("{line} --dry-run"));
    let plan = plan.get("plans").map_or(&plan, |plans| &plans[0]);
    let limit = plan["peak_memory_bytes"].as_u64().unwrap() + 1_000_000;
    let high_water = |process| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let kilobytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
        Some(1024 * kilobytes)
    };
    let peak = watch(scratch, &format!("{line} --max-memory {}MB", limit.div_ceil(1_000_000)), high_water);
    assert!(peak <= limit, "{line}: {peak} bytes under a limit of {limit}");
    limit
}

#[test]
fn a_wide_tower_streams_within_the_limit() {
    let scratch = with_tower(1152);
    for line in ["convert tiny -o a.gguf", "quantize tiny -o out --format compressed-tensors --method fast"] {
        assert!(assert_keeps_its_limit(&scratch, &format!("{line} --no-verify --threads 2")) < 60_000_000);
    }
}

#[test]
fn a_ladder_counts_each_files_own_types() {
    let line = "quantize tiny -o out --type q8_0,f16,bf16,f32 --method fast --ctx 16 --windows 1 --threads 2";
    assert_keeps_its_limit(&with_vocabulary(2048, 16_384), line);
}

#[test]
fn the_scratch_disk_of_latent_attention_is_counted_for_each_head() {
    const TOKENS: u64 = 2048;
    let scratch = Scratch::of("deepseek32");
    let line = format!("quantize tiny -o a.gguf --type q4_k --calib-tokens {TOKENS} --no-verify");
    let plan = scratch.json(&format!("{line} --dry-run"), 0);
    let [output, beside] = ["bytes", "scratch_bytes"].map(|field| plan[field].as_u64().unwrap());
    // Each of two heads has a latent row of 512, from the source and from the file.
    assert!(beside > 4 * TOKENS * 2 * 512 * 2, "{beside}");
    let on_disk = |_| {
        let entries = scratch.path(".denforge-a.gguf.partial").read_dir().ok()?.flatten();
        Some(entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum())
    };
    let taken = watch(&scratch, &line, on_disk);
    assert!(taken <= output + beside, "{taken} bytes, of {output} and {beside}");
}
