//! What calibration sends over the bus, on cards of several sizes.

use serde_json::Value;

use crate::emulator::Emulator;
use crate::fixture::Scratch;
use crate::on_card::on_cpu;
use crate::placed::with_experts;

/// Of one model's stream, in the tiny models.
const BYTES_PER_TOKEN: u64 = 4 * 128;

fn quantize(emulator: &Emulator, scratch: &Scratch, settings: &str, arguments: &str) -> Value {
    let line = format!("quantize {arguments} --no-verify --force --device cuda --json");
    serde_json::from_str(&emulator.run(scratch, settings, &line, 0).stdout).unwrap()
}

/// Over the phases that run the models and sum up their inputs.
fn collecting(report: &Value, count: &str) -> u64 {
    let phases = report["phases"].as_array().unwrap().iter();
    let own = phases.filter(|phase| phase["name"] == "passes" || phase["name"] == "sums");
    own.map(|phase| phase["counts"][count].as_u64().unwrap()).sum()
}

#[test]
fn streams_stay_on_a_card_that_has_room_and_are_parked_by_one_that_has_none() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    scratch.run("convert tiny -o source.gguf --type bf16", 0);
    let job = |file: &str| format!("source.gguf -o {file} --calib-tokens 1024");
    let roomy = quantize(&emulator, &scratch, "", &job("roomy.gguf"));
    let small = quantize(&emulator, &scratch, "MEMORY=17000000", &job("small.gguf"));
    let stream = 1024 * BYTES_PER_TOKEN;
    let weights = scratch.read("source.gguf").len() as u64;
    assert!(collecting(&roomy, "bytes_to_card") < 2 * weights, "{roomy}");
    // Each of four stages fetches both streams for each of its two inputs.
    assert!(collecting(&small, "bytes_to_card") > 16 * stream, "{small}");
    let [on, off] =
        ["tensor_core_multiplications", "other_multiplications"].map(|count| collecting(&roomy, count));
    assert!(on > 9 * off, "{roomy}");

    on_cpu(&scratch, "quantize source.gguf -o fast.gguf --method fast --no-verify");
    let report = on_cpu(
        &scratch,
        "verify roomy.gguf small.gguf fast.gguf --reference source.gguf --ctx 64 --windows 64",
    );
    let [roomy, small, fast] = [0, 1, 2].map(|index| report["files"][index]["kld"]["mean"].as_f64().unwrap());
    assert!((small / roomy - 1.0).abs() < 0.1 && small < 0.9 * fast, "{roomy}, {small} and {fast}");
}

#[test]
fn the_host_runs_the_stages_that_a_card_has_no_room_to_sample_with() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = with_experts(400);
    // Each stage of experts takes 5.5 MB in NVFP4. The source's take 39 MB, so the CPU does the rest of the job.
    let line = "quantize tiny -o a.gguf --calib-tokens 128 --no-verify";
    let said = emulator.run(&scratch, "TRACE=1 MEMORY=12000000", line, 0).stderr;
    let (on_card, on_cpu) = said.split_once("falling back to the CPU").unwrap();
    let (_, sampling) = on_card.split_once("writing calibration text").unwrap();
    let count = |event: &str| sampling.matches(&format!("emulator: {event}")).count();
    assert!(count("draw_token") == 127 && !on_cpu.contains("calibration text"), "{said}");
    // Each step sends its stream to the host and gets its token back, and no step uploads a weight.
    assert!(count("downloading") >= 2 * 127 && count("uploading beside") < 127, "{said}");
}

#[test]
fn a_mix_with_a_tied_embedding_is_as_good_as_the_cpus_and_gives_the_same_answers() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::with_width(256);
    let mut weights = crate::fixture::weights(256);
    weights.retain(|name, _| name != "lm_head.weight" && !name.contains("layers.1"));
    scratch.save("tiny/model.safetensors", &weights);
    scratch.edit_json("tiny/config.json", |config| {
        config["tie_word_embeddings"] = true.into();
        config["num_hidden_layers"] = 1.into();
        // The measurement's windows are then short.
        config["max_position_embeddings"] = 32.into();
    });
    let job = "--type q4_k --bits 5.2 --tensor-type token_embd=q4_k --calib-tokens 256";
    quantize(&emulator, &scratch, "", &format!("tiny -o card.gguf {job}"));
    on_cpu(&scratch, &format!("quantize tiny -o cpu.gguf {job} --no-verify"));
    let mean = |report: &Value| report["kld"]["mean"].as_f64().unwrap();
    let report = on_cpu(&scratch, "verify card.gguf cpu.gguf --reference tiny --ctx 32 --windows 128");
    let [card, cpu] = [0, 1].map(|index| mean(&report["files"][index]));
    assert!((card / cpu - 1.0).abs() < 0.15, "{card} and {cpu}");

    scratch.write("prompts.txt", "One\nTwo and more\n");
    let line =
        "verify cpu.gguf --reference tiny --ctx 16 --windows 1 --prompts prompts.txt --answer-tokens 4";
    let line = format!("{line} --activations f32");
    let expected = on_cpu(&scratch, &line)["answers"].take();
    let found = emulator.run(&scratch, "", &format!("{line} --device cuda --json"), 0).stdout;
    let found = &serde_json::from_str::<Value>(&found).unwrap()["answers"];
    assert!((mean(found) / mean(&expected) - 1.0).abs() < 0.01, "{found} and {expected}");
    assert_eq!(found["same_start"], expected["same_start"]);
}

#[test]
fn a_card_trains_by_default_and_its_trained_file_passes() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    let plan = quantize(&emulator, &scratch, "", "tiny -o a.gguf --type q4_0 --dry-run");
    assert_eq!(plan["trained_tokens"], 49_152);

    let report = quantize(
        &emulator,
        &scratch,
        "",
        "tiny -o a.gguf --type q4_0 --calib-tokens 128 --train-tokens 1024",
    );
    let training = report["phases"].as_array().unwrap().iter().find(|phase| phase["name"] == "training");
    assert!(training.unwrap()["counts"]["tensor_core_multiplications"].as_u64().unwrap() > 0, "{report}");
    on_cpu(&scratch, "verify a.gguf --reference tiny --ctx 64 --windows 4");
}
