//! Jobs that are killed, interrupted or run out of disk, and are then run again.
#![cfg(unix)]

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::fixture::{Output, QUICK, Scratch};
use crate::publishing::contents;

const POINTS: u32 = 12;
const CALIBRATED: &str = "quantize tiny -o out/a.gguf --calib-tokens 8192";
const WORKSPACE: &str = "out/.denforge-a.gguf.partial";

fn start_afresh(scratch: &Scratch) {
    let _ = fs::remove_dir_all(scratch.path("out"));
    fs::create_dir(scratch.path("out")).unwrap();
}

fn uninterrupted(scratch: &Scratch, line: &str) -> (BTreeMap<PathBuf, Vec<u8>>, Duration) {
    start_afresh(scratch);
    let started = Instant::now();
    scratch.run(line, 0);
    let result = (contents(&scratch.path("out")), started.elapsed());
    start_afresh(scratch);
    result
}

/// The command, started with a signal ignored or not, whatever the tests were started with.
fn with_signal(scratch: &Scratch, line: &str, signal: i32, action: libc::sighandler_t) -> Command {
    let mut command = scratch.command(line);
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        command.stdout(Stdio::null()).stderr(Stdio::null()).pre_exec(move || {
            libc::signal(signal, action);
            Ok(())
        })
    };
    command
}

fn spawn(scratch: &Scratch, line: &str) -> Child {
    with_signal(scratch, line, libc::SIGINT, libc::SIG_DFL).spawn().unwrap()
}

fn signal(job: &Child, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {}", job.id())]).status().unwrap();
}

/// Kills at points all through the time that the command takes, and each time once more in the run after.
#[track_caller]
fn survives_kills(scratch: &Scratch, line: &str) {
    let (expected, duration) = uninterrupted(scratch, line);
    let mut stopped = 0;
    for point in 0..POINTS {
        start_afresh(scratch);
        let mut is_done = false;
        for delay in [duration * point / POINTS, duration / 5] {
            let mut job = spawn(scratch, line);
            sleep(delay);
            if point % 3 == 2 {
                signal(&job, "INT")
            } else {
                job.kill().unwrap()
            }
            job.wait().unwrap();
            let mut visible = contents(&scratch.path("out"));
            visible.retain(|path, _| !path.to_string_lossy().starts_with('.'));
            is_done = expected
                .keys()
                .filter(|path| !path.ends_with("plan.json"))
                .all(|path| visible.contains_key(path));
            assert!(
                visible.iter().all(|(path, bytes)| expected.get(path) == Some(bytes)),
                "{line}: at point {point}"
            );
            if is_done {
                break;
            }
            stopped += 1;
        }
        if !is_done {
            scratch.run(line, 0);
            assert!(contents(&scratch.path("out")) == expected, "{line}: at point {point}");
        }
    }
    assert!(stopped > 0, "{line}: was never stopped");
}

#[test]
fn calibration_survives_kills() {
    let scratch = Scratch::new();
    survives_kills(&scratch, &format!("quantize tiny -o out/a.gguf --calib-tokens 1024 {QUICK}"));
    survives_kills(
        &scratch,
        "quantize tiny -o out/a.den --calib-tokens 256 --bits 6 --save-plan out/plan.json --no-verify",
    );
    survives_kills(
        &scratch,
        "quantize tiny -o out/a --format compressed-tensors --calib-tokens 256 --no-verify",
    );
    survives_kills(&scratch, "quantize tiny -o out/a.gguf --part 2/2 --calib-tokens 256 --no-verify");
}

#[test]
fn a_ladder_survives_kills() {
    survives_kills(
        &Scratch::new(),
        "quantize tiny -o out/a.gguf --bits 5.5,7 --calib-tokens 256 --no-verify --force",
    );
}

#[test]
fn training_survives_kills() {
    let types = "--type q4_0,q5_0 --tensor-type attn_v=nvfp4";
    let line = format!(
        "quantize tiny -o out/a.gguf {types} --calib-tokens 256 --train-tokens 2048 --no-verify --force"
    );
    survives_kills(&Scratch::new(), &line);
}

#[test]
fn calibration_of_experts_survives_kills() {
    survives_kills(
        &Scratch::of("qwen35moe"),
        "quantize tiny -o out/a.den --den-compat --calib-tokens 256 --no-verify",
    );
}

#[test]
fn the_other_commands_survive_kills() {
    let scratch = Scratch::with_width(2048);
    scratch.run("convert tiny -o wide.den --type f32", 0);
    scratch.run("convert tiny -o narrow.den", 0);
    scratch.run("convert tiny -o 1.gguf --part 1/2", 0);
    scratch.run("convert tiny -o 2.gguf --part 2/2", 0);
    scratch.write("ids.i32", [7, 0, 0, 0].repeat(64));
    for line in [
        "convert tiny -o out/a.gguf --type f32",
        "quantize tiny -o out/a.gguf --method fast --split-size 1MB --no-verify",
        "merge 1.gguf 2.gguf -o out/a.gguf --ctx 16 --windows 1",
        "edit wide.den --set general.name=other -o out/a.den",
        "diff narrow.den wide.den -o out/a.den",
        "logits tiny --tokens ids.i32 -o out/a.f32",
    ] {
        survives_kills(&scratch, line);
    }
}

/// Leaves the job frozen, with the embedding's stage and some of the blocks finished.
fn frozen(scratch: &Scratch, command: Command) -> Child {
    frozen_in(scratch, WORKSPACE, command)
}

fn frozen_in(scratch: &Scratch, folder: &str, mut command: Command) -> Child {
    let mut job = command.spawn().unwrap();
    while !(2..8).any(|stage| scratch.path(&format!("{folder}/stage-{stage}")).exists()) {
        assert!(job.try_wait().unwrap().is_none(), "it ended before it could be stopped");
        sleep(Duration::from_millis(1));
    }
    signal(&job, "STOP");
    job
}

fn freeze_midway(scratch: &Scratch) -> Child {
    frozen(scratch, with_signal(scratch, CALIBRATED, libc::SIGINT, libc::SIG_DFL))
}

fn kill_midway(scratch: &Scratch) {
    start_afresh(scratch);
    let mut job = freeze_midway(scratch);
    job.kill().unwrap();
    job.wait().unwrap();
}

#[test]
fn finished_work_is_not_done_again_unless_it_is_damaged_or_out_of_date() {
    let scratch = Scratch::new();
    let quick = format!("{CALIBRATED} {QUICK}");
    let expected = uninterrupted(&scratch, &quick).0;
    let finish = |line: &str| (scratch.run(line, 0).stderr, contents(&scratch.path("out")));

    let mut job = freeze_midway(&scratch);
    scratch.run(&quick, 2).says(&["another denforge is writing it"]);
    ["INT", "CONT"].iter().for_each(|name| signal(&job, name));
    assert_eq!(job.wait().unwrap().code(), Some(130));
    let (said, found) = finish(&quick);
    assert!(said.contains("resuming") && !said.contains("calibration text") && found == expected, "{said}");

    for spoiled in ["output.partial", "source-", "quantized-", "stage-", "windows", "receipts"] {
        kill_midway(&scratch);
        for entry in scratch.path(WORKSPACE).read_dir().unwrap().flatten() {
            if entry.file_name().to_string_lossy().starts_with(spoiled) {
                let mut bytes = fs::read(entry.path()).unwrap();
                bytes.iter_mut().step_by(97).for_each(|byte| *byte ^= 1);
                fs::write(entry.path(), bytes).unwrap();
            }
        }
        assert!(finish(&quick).1 == expected, "with {spoiled} damaged");
    }

    let other = format!("quantize tiny -o out/a.gguf --calib-tokens 512 {QUICK}");
    kill_midway(&scratch);
    let (said, found) = finish(&other);
    assert!(said.contains("in the calibration") && found == uninterrupted(&scratch, &other).0, "{said}");
    kill_midway(&scratch);
    scratch.edit_weights(|weights| weights.get_mut("model.embed_tokens.weight").unwrap().1[0] = 1.0);
    let (said, found) = finish(&quick);
    assert!(said.contains("in the source's files") && found == uninterrupted(&scratch, &quick).0, "{said}");
}

/// A limit on file sizes fails a write as a full disk does, and needs no privilege.
#[test]
fn a_full_disk_keeps_the_older_output_and_the_work_so_far() {
    let scratch = Scratch::new();
    let line = format!("quantize tiny -o out/a.gguf --calib-tokens 1024 --force {QUICK}");
    let expected = uninterrupted(&scratch, &line).0;
    scratch.write("out/a.gguf", "older");

    let early = Output::of(&mut scratch.limited("-f 100", &line), 3);
    assert!(!early.says(&["a.gguf", "free space"]).stderr.contains("calibration text"));
    assert_eq!(contents(&scratch.path("out")).len(), 1);

    // The output fits under this, and a batch of activations does not.
    Output::of(&mut scratch.limited("-f 400", &line), 3).says(&["free space", "the same command goes on"]);
    assert_eq!(scratch.read("out/a.gguf"), b"older");
    scratch.run(&format!("verify {WORKSPACE}/output.partial"), 2);
    scratch.run(&line, 0).says(&["resuming"]);
    assert!(contents(&scratch.path("out")) == expected);
}

/// Whether a run went on from the stopped job, and did not round its first block again.
#[track_caller]
fn assert_resumes(scratch: &Scratch, line: &str) {
    let mut command = scratch.command(line);
    let mut job = command
        .stderr(fs::File::create(scratch.path("said")).unwrap())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    while job.try_wait().unwrap().is_none() {
        assert!(!scratch.path(&format!("{WORKSPACE}/stage-0")).exists(), "{line}: it started again");
        sleep(Duration::from_millis(1));
    }
    let said = String::from_utf8(scratch.read("said")).unwrap();
    assert!(
        job.wait().unwrap().success() && said.contains("resuming") && !said.contains("calibration text"),
        "{said}"
    );
}

#[test]
fn what_bears_on_no_tensor_may_change_between_runs() {
    let scratch = Scratch::new();
    for flags in ["--no-verify", "--split-size 200kB --no-verify", "--activations int8 --ctx 64 --windows 1"]
    {
        let line = format!("{CALIBRATED} {flags}");
        let expected = uninterrupted(&scratch, &line).0;
        kill_midway(&scratch);
        // New permissions, a new time, and even a new file, with the same weights.
        scratch.edit_weights(|_| ());
        fs::set_permissions(scratch.path("tiny/model.safetensors"), Permissions::from_mode(0o600)).unwrap();
        assert_resumes(&scratch, &line);
        assert!(contents(&scratch.path("out")) == expected, "{line}");
    }
}

#[test]
fn a_stopped_job_outlasts_refusals_failures_and_edits() {
    let scratch = Scratch::new();
    let line = format!("{CALIBRATED} {QUICK} --force");
    let expected = uninterrupted(&scratch, &line).0;
    kill_midway(&scratch);
    scratch.write("out/a-00001-of-00002.gguf", "older");
    scratch.run(CALIBRATED, 2).says(&["a-00001-of-00002.gguf", "--force"]);
    let mistyped = format!("quantize tiny -o out/a.gguf --calib-tokens 819 --max-kld 0 {QUICK} --force");
    scratch.run(&mistyped, 1).says(&["differs from the job that was stopped", "--calib-tokens"]);
    fs::remove_file(scratch.path("out/a.gguf.rejected")).unwrap();
    scratch.run("convert tiny -o older.gguf", 0);
    fs::rename(scratch.path("older.gguf"), scratch.path("out/a.gguf")).unwrap();
    scratch.run("edit out/a.gguf --set general.name=Other", 0);
    assert_resumes(&scratch, &line);
    assert!(contents(&scratch.path("out")) == expected);
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let scratch = Scratch::new();
    start_afresh(&scratch);
    let mut job = frozen(
        &scratch,
        with_signal(&scratch, &format!("{CALIBRATED} {QUICK}"), libc::SIGHUP, libc::SIG_IGN),
    );
    ["HUP", "CONT"].iter().for_each(|name| signal(&job, name));
    assert_eq!(job.wait().unwrap().code(), Some(0));
}

#[test]
fn a_source_that_is_cut_short_or_changed_during_a_job_is_named() {
    for (is_cut, problem) in [(true, "cut short"), (false, "has changed during the job")] {
        let scratch = Scratch::new();
        start_afresh(&scratch);
        let mut command = scratch.command(&format!("{CALIBRATED} --no-verify"));
        command.stderr(fs::File::create(scratch.path("said")).unwrap());
        let mut job = frozen(&scratch, command);
        let source = fs::File::options().write(true).open(scratch.path("tiny/model.safetensors")).unwrap();
        if is_cut { source.set_len(4096) } else { source.write_all_at(&[0; 64], 100_000) }.unwrap();
        signal(&job, "CONT");
        assert_eq!(job.wait().unwrap().code(), Some(3));
        let said = String::from_utf8(scratch.read("said")).unwrap();
        assert!(said.contains("model.safetensors") && said.contains(problem), "{said}");
        assert!(!scratch.path("out/a.gguf").exists());
    }
}

#[test]
fn an_output_that_appears_during_a_job_is_not_replaced() {
    let scratch = Scratch::new();
    start_afresh(&scratch);
    let line = format!("{CALIBRATED} --no-verify");
    let mut job = frozen(&scratch, with_signal(&scratch, &line, libc::SIGINT, libc::SIG_DFL));
    scratch.write("out/a.gguf", "another's");
    signal(&job, "CONT");
    assert!(job.wait().unwrap().code() == Some(3) && scratch.read("out/a.gguf") == b"another's");
    assert_resumes(&scratch, &format!("{line} --force"));
}

const LADDER: &str = "quantize tiny -o out --type q4_0,q5_0,q8_0 --calib-tokens 2048 --no-verify";

fn frozen_ladder(scratch: &Scratch, line: &str) -> Child {
    let command = with_signal(scratch, line, libc::SIGINT, libc::SIG_DFL);
    frozen_in(scratch, "out/.denforge-tiny-Q4_0.gguf.partial", command)
}

#[track_caller]
fn assert_ladder_goes_on(scratch: &Scratch) {
    let said = scratch.run(LADDER, 0).stderr;
    assert!(said.contains("resuming") && !said.contains("calibration text"), "{said}");
}

#[test]
fn ladders_in_one_folder_leave_each_others_work_alone() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink("tiny", scratch.path("other")).unwrap();
    let mut job = frozen_ladder(&scratch, LADDER);
    // Another model while it runs, and the same model in other types once it is dead.
    scratch.run("quantize other -o out --type q4_0,q8_0 --calib-tokens 128 --no-verify", 0);
    job.kill().unwrap();
    job.wait().unwrap();
    scratch.run("quantize tiny -o out --type iq4_nl,f16 --calib-tokens 128 --no-verify", 0);
    assert_ladder_goes_on(&scratch);
    assert_eq!(contents(&scratch.path("out")).len(), 7);
}

#[test]
fn a_ladder_goes_on_after_its_last_name_was_taken() {
    let scratch = Scratch::new();
    let taken = scratch.path("out/tiny-Q8_0.gguf");
    let mut job = frozen_ladder(&scratch, LADDER);
    fs::write(&taken, "another's").unwrap();
    signal(&job, "CONT");
    assert_eq!(job.wait().unwrap().code(), Some(3));
    assert_eq!(fs::read(&taken).unwrap(), b"another's");
    fs::remove_file(&taken).unwrap();
    assert_ladder_goes_on(&scratch);
    assert_eq!(contents(&scratch.path("out")).len(), 3);
}

#[test]
fn a_report_that_appears_during_a_job_is_not_replaced() {
    let scratch = Scratch::new();
    let mut job =
        frozen_ladder(&scratch, &LADDER.replace("--no-verify", &format!("--report out/README.md {QUICK}")));
    scratch.write("out/README.md", "another's");
    signal(&job, "CONT");
    assert!(job.wait().unwrap().success() && scratch.read("out/README.md") == b"another's");
    assert!(String::from_utf8(scratch.read("out/README.2.md")).unwrap().contains("tiny-Q4"));
}

/// Elsewhere a program that was changed does not start, since it is signed.
#[test]
#[cfg(target_os = "linux")]
fn another_build_of_the_same_length_does_not_take_up_the_work() {
    let scratch = Scratch::new();
    let line = LADDER.replace("2048", "1024");
    let mut job = frozen_ladder(&scratch, &line);
    job.kill().unwrap();
    job.wait().unwrap();
    // The last byte is in a table that only linkers read.
    let script = r#"cp "$0" rebuilt && truncate -s -1 rebuilt && printf x >>rebuilt && exec ./rebuilt "$@""#;
    let mut rebuilt = Command::new("sh");
    rebuilt.args(["-c", script]).arg(scratch.command(&line).get_program()).args(line.split(' '));
    rebuilt.current_dir(scratch.path("")).env("CUDA_VISIBLE_DEVICES", "");
    assert!(!Output::of(&mut rebuilt, 0).says(&["in denforge itself"]).stderr.contains("resuming"));
}
