//! The library's interface, completions and help.

use denforge::{Cancellation, Device, Error, Event, Job, Method, Outcome, Type};

use crate::fixture::{QUICK, Scratch};

#[test]
fn the_library_does_what_the_command_does() {
    let scratch = Scratch::new();
    let expected =
        scratch.json(&format!("quantize tiny -o a.gguf --method fast {QUICK}"), 0)["kld"]["mean"].as_f64();
    let source = scratch.path("tiny");
    let output = scratch.path("b.gguf");
    let quick = |job: Job| job.ctx(64).windows(8).device(Device::Cpu);
    let job = quick(Job::quantize(&source, &output).method(Method::Fast));
    let outcome = job.run().unwrap();
    assert!(outcome.passed() && outcome.mean_kld() == expected && outcome.to_string().starts_with("PASSED"));
    scratch.assert_same("a.gguf", "b.gguf");

    let refusal = job.run().unwrap_err();
    assert!(!refusal.is_environment() && refusal.to_string().contains("already exists"));
    for wrong in [
        job.clone().force().ctx(0),
        job.force().calib_tokens(64),
        Job::verify(&output).matrix_type(Type::F16),
    ] {
        assert!(matches!(wrong.run(), Err(Error::Input(_))));
    }
    let strict = quick(Job::verify(&output).reference(&source).max_kld(0.0)).run().unwrap();
    assert!(!strict.passed() && strict.json().contains("over the limit"));
    scratch.write("tiny/README.md", "---\ntags:\n---\n");
    assert!(Job::convert(&source, scratch.path("c.den")).run().unwrap().warnings()[0].contains("tags"));
}

#[test]
fn a_job_reports_progress_and_goes_on_after_it_is_cancelled() {
    let scratch = Scratch::new();
    scratch.run("quantize tiny -o a.gguf --calib-tokens 512 --no-verify", 0);
    let job = Job::quantize(scratch.path("tiny"), scratch.path("b.gguf"))
        .calib_tokens(512)
        .no_verify()
        .device(Device::Cpu);
    for phase in ["writing calibration text", "quantizing"] {
        let cancellation = Cancellation::default();
        let stopped = job.clone().cancelled_by(&cancellation).on_progress(move |event| {
            if matches!(event, Event::Step { label, done: 1.., .. } if label == phase) {
                cancellation.cancel();
            }
        });
        assert!(matches!(stopped.run(), Err(Error::Cancelled)) && !scratch.path("b.gguf").exists());
    }
    assert!(matches!(job.run(), Ok(Outcome::Written(_))));
    scratch.assert_same("a.gguf", "b.gguf");
}

#[test]
fn a_report_from_the_library_shows_no_arguments_of_its_host() {
    let scratch = Scratch::new();
    let job =
        Job::convert(scratch.path("tiny"), scratch.path("a.gguf")).ctx(16).windows(1).device(Device::Cpu);
    job.report(scratch.path("r.md")).run().unwrap();
    assert!(scratch.read("r.md").ends_with(format!("denforge {}.\n", env!("CARGO_PKG_VERSION")).as_bytes()));
}

#[test]
fn every_command_has_examples_and_completions() {
    let scratch = Scratch::new();
    let help = scratch.run("--help", 0).stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<&str> =
        listed.filter_map(|line| line.split_whitespace().next()).filter(|&name| name != "help").collect();
    assert!(commands.contains(&"merge"));
    for command in &commands {
        scratch.run(&format!("{command} --help"), 0).says(&["Examples:", &format!("  denforge {command} ")]);
    }
    for shell in ["bash", "zsh", "fish"] {
        scratch.run(&format!("completions {shell}"), 0).says(&commands).says(&["max-memory"]);
    }
}
