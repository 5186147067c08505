//! The library's interface, completions and help.

use denforge::Job;

use crate::fixture::{QUICK, Scratch};

#[test]
fn the_library_does_what_the_command_does() {
    let scratch = Scratch::new();
    let expected =
        scratch.json(&format!("quantize tiny -o a.gguf --method fast {QUICK}"), 0)["kld"]["mean"].as_f64();
    let (source, output) = (scratch.path("tiny"), scratch.path("b.gguf"));
    let quick = |job: Job| job.option("ctx", "64").option("windows", "8").option("device", "cpu");
    let job = quick(Job::quantize(&source, &output).option("method", "fast"));
    let outcome = job.run().unwrap();
    assert!(outcome.passed() && outcome.mean_kld() == expected && outcome.to_string().starts_with("PASSED"));
    scratch.assert_same("a.gguf", "b.gguf");

    let refusal = job.run().unwrap_err();
    assert!(!refusal.is_environment() && refusal.to_string().contains("already exists"));
    assert!(job.flag("nonesuch").run().unwrap_err().to_string().contains("--nonesuch"));
    let strict =
        quick(Job::verify(&output).option("reference", &source).option("max-kld", "0")).run().unwrap();
    assert!(!strict.passed() && strict.json().contains("over the limit"));
    scratch.write("tiny/README.md", "---\ntags:\n---\n");
    assert!(Job::convert(&source, scratch.path("c.den")).run().unwrap().warnings()[0].contains("tags"));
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
