//! Faults planted in kernels are caught, and a card that will not do is explained.

use crate::emulator::{Emulator, ORDERS};
use crate::fixture::Scratch;

#[test]
fn a_missing_barrier_is_caught_in_one_of_the_orders() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    // The first warp alone gives the experts their tiles, so the others miss them only if they go first.
    let faulty = emulator.planted(&scratch, "routing.cu", "31);\n    }\n    __syncthreads();", "31);\n    }");
    faulty.run(&scratch, ORDERS[0], "selftest --only 37x128", 0);
    let output = faulty.host(&mut scratch.command("selftest --only 37x128"), ORDERS[1]).output().unwrap();
    assert!(matches!(output.status.code(), Some(1 | 3)), "{output:?}");
    emulator.run(&scratch, ORDERS[1], "selftest --only 37x128", 0);
}

#[test]
fn wrong_values_overruns_and_unfinished_copies_are_caught() {
    let Some(emulator) = Emulator::get() else { return };
    let scale = "columns, [&](int column) { x[column] *= factor; }";
    let overrun = scale.replace("columns", "columns + 4");
    let wait = "wait_for_copies<STAGES - 1>";
    for (file, sound, faulty, check, code, message) in [
        ("rows.cu", "    __syncthreads();\n", "", "transpose", 1, "FAILED transpose"),
        ("rows.cu", scale, &overrun, "scale", 3, "out-of-bounds access in scale"),
        ("matvec.cu", wait, "wait_for_copies<STAGES>", "37x17413", 1, "FAILED matvec"),
    ] {
        let scratch = Scratch::new();
        let faulty = emulator.planted(&scratch, file, sound, faulty);
        for order in ORDERS {
            faulty.run(&scratch, order, &format!("selftest --only {check}"), code).says(&[message]);
        }
    }
}

#[test]
fn gate_repro_fails_on_a_kernel_that_does_not_repeat_itself() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    let gate = "gate repro tiny --ctx 8 --device cuda";
    let drifting = "static int calls; x[column] += factor * y[column] + 1e-9f * calls++;";
    let faulty = emulator.planted(&scratch, "rows.cu", "x[column] += factor * y[column];", drifting);
    faulty.run(&scratch, "", gate, 1).says(&["logits: the two runs differ"]);
    emulator.run(&scratch, "", gate, 0);
}

#[test]
fn an_fp4_instruction_that_disagrees_with_its_twin_is_not_used() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    let sound = "found, words, words[4], words[5]";
    let faulty = emulator.planted(&scratch, "gemm_fp4.cu", sound, "found, words, words[5], words[4]");
    faulty.run(&scratch, "CAPABILITY=120", "run tiny -p a --device cuda", 3).says(&["the FP4 instruction"]);
}

#[test]
fn an_unusable_card_exits_with_3_or_under_auto_falls_back_aloud() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    let run = "run tiny -p a -n 2 --json";
    emulator.run(&scratch, "", run, 0).says(&["cuda:0 (emulator)"]);
    emulator.run(&scratch, "CARDS=2", &format!("{run} --device cuda:1"), 0).says(&["cuda:1 (emulator)"]);
    emulator
        .run(&scratch, "CARDS=2", &format!("{run} --device cuda:2"), 3)
        .says(&["the last card is cuda:1"]);
    for (settings, cause, remedy) in [
        ("DRIVER=12040", "CUDA 12.4", "version 570"),
        ("CAPABILITY=75", "capability 7.5", "8.0"),
        ("MEMORY=100", "too little memory", "close other programs"),
        ("MEMORY=300000", "too little memory", "smaller model"),
    ] {
        let refused = emulator.run(&scratch, settings, &format!("{run} --device cuda"), 3);
        refused.says(&[cause, remedy, "--device cpu"]);
        let fallen_back = emulator.run(&scratch, settings, run, 0);
        fallen_back.says(&["falling back to the CPU", cause, "\"device\": \"cpu\""]);
    }
    emulator.run(&scratch, "CARDS=0", &format!("{run} --device cuda"), 3).says(&["sees no card"]);
    assert_eq!(emulator.run(&scratch, "CARDS=0", run, 0).says(&["\"device\": \"cpu\""]).stderr, "");
}

#[test]
fn a_job_that_runs_out_of_card_memory_late_goes_on_from_its_work() {
    let Some(emulator) = Emulator::get() else { return };
    let scratch = Scratch::new();
    let job = "quantize tiny --method fast --ctx 64 --windows 2 -o";
    scratch.run(&format!("{job} expected.gguf"), 0);
    let said = emulator.run(&scratch, "MEMORY=300000", &format!("{job} a.gguf"), 0).stderr;
    let (on_card, on_cpu) = said.split_once("falling back to the CPU").unwrap();
    assert!(on_card.contains("writing") && on_cpu.contains("resuming the stopped job"), "{said}");
    scratch.assert_same("a.gguf", "expected.gguf");
}

#[test]
fn without_a_card_the_options_for_one_are_refused() {
    let scratch = Scratch::new();
    scratch.run("selftest", 3).says(&["NVIDIA driver"]);
    scratch.run("selftest --device cpu", 2).says(&["leave out --device cpu"]);
    scratch.run("run tiny -p a --activations half", 2).says(&["tensor cores"]);
}
