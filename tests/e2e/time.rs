//! `--time`, the plan's estimate and the report of each phase. No test here depends on a speed.

use std::fs;
use std::time::Duration;

use denforge::{Cancellation, Device, Error, Event, Job, Outcome};
use serde_json::Value;

use crate::fixture::{QUICK, Scratch};

fn phases(report: &Value) -> Vec<&str> {
    report["phases"].as_array().unwrap().iter().map(|phase| phase["name"].as_str().unwrap()).collect()
}

#[test]
fn the_plan_and_the_report_have_the_same_phases() {
    let scratch = Scratch::new();
    let cases = [
        ("--bits 6 --calib-tokens 256", "measuring sampling passes sums solving writing comparing scoring"),
        ("--method fast --no-verify", "writing comparing"),
    ];
    for (flags, expected) in cases {
        let line = format!("quantize tiny -o a.gguf --force {QUICK} {flags}");
        let estimate = &scratch.json(&format!("{line} --dry-run"), 0)["estimate"];
        for report in [estimate, &scratch.json(&line, 0)] {
            assert_eq!(phases(report).join(" "), format!("preparing checking {expected}"));
            let each = report["phases"].as_array().unwrap().iter().map(|phase| &phase["seconds"]);
            let sum: f64 = each.map(|seconds| seconds.as_f64().unwrap()).sum();
            assert!(0.0 < sum && sum <= 1.000_001 * report["seconds"].as_f64().unwrap());
            assert!(report["counts"].is_null());
        }
    }
    let verified = scratch.json(&format!("verify a.gguf --reference tiny {QUICK}"), 0);
    assert_eq!(phases(&verified), ["preparing", "checking", "comparing", "scoring"]);
}

#[test]
fn ample_time_buys_more_than_the_usual_tokens() {
    let scratch = Scratch::new();
    let tokens = |flags: &str| {
        let plan = scratch.json(&format!("quantize tiny -o a.gguf --dry-run {flags}"), 0);
        plan["calibration"]["tokens"].as_u64().unwrap()
    };
    let most = tokens("--time 1000h");
    assert!(most > tokens("--device cpu"));
    for time in ["999h30m", "60000m", "3600000s", "999.5H", "40d"] {
        assert_eq!(tokens(&format!("--time {time}")), most);
    }
    scratch.run("quantize tiny -o a.gguf --dry-run --time 1000h", 0).says(&["whole job"]);
}

#[test]
fn a_time_that_cannot_be_met_or_used_is_refused() {
    let scratch = Scratch::new();
    let refused = |flags: &str| scratch.run(&format!("quantize tiny -o a.gguf {flags}"), 2);
    for time in ["90", "0s", "-5m", "soon", "2months", "1e99h", ""] {
        refused(&format!("--time={time}")).says(&["such as 90s"]);
    }
    refused("--time 1us").says(&["allow --time ", "--method fast"]);
    refused("--time 1h --calib-tokens 512").says(&["leave out --time or --calib-tokens"]);
    refused("--time 1h --method fast").says(&["--time has nothing to choose"]);
    refused("--time 1h --part 1/2").says(&["parts must agree"]);
    assert_eq!(scratch.files(), ["tiny"]);

    // One entry in llama.cpp's older format: its name, its calls and its values.
    let name = b"blk.0.attn_q.weight";
    let word = |number: usize| (number as u32).to_le_bytes();
    let values = 1_f32.to_le_bytes().repeat(128);
    scratch.write(
        "imatrix.dat",
        [&word(1)[..], &word(name.len()), name, &word(1), &word(128), &values].concat(),
    );
    refused("--time 1h --calib imatrix.dat").says(&["is an importance matrix", "--time"]);
}

#[test]
fn a_stopped_job_keeps_its_choice_until_the_time_changes() {
    let scratch = Scratch::new();
    let job = Job::quantize(scratch.path("tiny"), scratch.path("a.gguf")).device(Device::Cpu);
    let folder = scratch.path(".denforge-a.gguf.partial");
    let note = folder.join("effort-3600000000");
    let saved = scratch.path("saved");
    let cancellation = Cancellation::default();
    let stopped = job.clone().cancelled_by(&cancellation).on_progress(move |event| {
        if let Event::Planned(_) = event {
            fs::copy(&note, &saved).unwrap();
            cancellation.cancel();
        }
    });
    let ample = Duration::from_secs(3_600_000);
    assert!(matches!(stopped.time(ample).run(), Err(Error::Cancelled)));

    // As if the choice had been made for a millisecond, on a much faster machine.
    fs::create_dir_all(&folder).unwrap();
    fs::rename(scratch.path("saved"), folder.join("effort-1")).unwrap();
    let tokens = |time| match job.clone().dry_run().time(time).run() {
        Ok(Outcome::Planned(plan)) => plan.calibration.map(|calibration| calibration.tokens),
        _ => None,
    };
    assert_eq!(tokens(Duration::from_millis(1)).unwrap(), tokens(ample).unwrap());
    assert_eq!(tokens(Duration::from_micros(1)), None);
}

#[test]
fn a_file_records_its_effort() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o a.gguf --calib-tokens 256 --no-verify", 0);
    let record = &scratch.json("inspect a.gguf", 0)["metadata"]["denforge.effort"];
    let effort: Value = serde_json::from_str(record.as_str().unwrap()).unwrap();
    assert!(effort["tokens"] == 256 && effort["corrects"].is_boolean() && effort["passes"].is_u64());
}
