//! GGUFs on the hub, by the names that llama.cpp and Ollama take.

use std::fs;

use super::server::{Hub, Quirk};
use crate::fixture::{QUICK, Scratch};

/// `org/quants` has two whole files with a pack, and a sharded one in a folder.
fn published() -> Scratch {
    let scratch = Scratch::new();
    let hub = Hub::serve(&scratch, Quirk::None);
    hub.run(&scratch, &format!("quantize org/tiny -o quants --type q8_0,q4_0 --method fast {QUICK}"), 0);
    fs::create_dir(scratch.path("quants/BF16")).unwrap();
    scratch.run("convert tiny -o quants/BF16/tiny-BF16.gguf --split-size 400kB", 0);
    fs::remove_dir_all(scratch.path("hf")).unwrap();
    scratch
}

#[test]
fn every_form_of_name_finds_its_file_and_then_works_offline() {
    let scratch = published();
    let hub = Hub::serve(&scratch, Quirk::None);
    for (name, file) in [
        ("org/quants:q4_0", "tiny-Q4_0.gguf"),
        ("hf.co/org/quants:Q8_0", "tiny-Q8_0.gguf"),
        ("org/quants/tiny-Q4_0.gguf", "tiny-Q4_0.gguf"),
        ("hf://org/quants@main/tiny-Q8_0.gguf", "tiny-Q8_0.gguf"),
        ("org/quants:BF16", "tiny-BF16-00001-of-00003.gguf"),
        (
            "https://huggingface.co/org/quants/blob/main/BF16/tiny-BF16-00002-of-00003.gguf",
            "-00001-of-00003.gguf",
        ),
    ] {
        hub.run(&scratch, &format!("verify {name}"), 0).says(&["PASSED", file]);
        scratch.run(&format!("run {name} -p a -n 1"), 0);
    }
    assert_eq!(hub.bytes_served("Q4_0.gguf"), scratch.read("quants/tiny-Q4_0.gguf").len());
    hub.run(&scratch, "verify org/quants", 2).says(&["3 GGUFs", "org/quants/tiny-Q4_0.gguf", "BF16-00001"]);
    hub.run(&scratch, "verify org/quants:F16", 2).says(&["no GGUF of the type F16"]);
    scratch.run("verify quants/old/a.gguf", 2).says(&["quants/old/a.gguf"]);
}

#[test]
fn inspect_fetches_only_headers() {
    let scratch = published();
    scratch.write("long.jinja", format!("{{# {} #}}", "x".repeat(70_000)));
    scratch.run("edit quants/tiny-Q8_0.gguf --chat-template long.jinja", 0);
    let hub = Hub::serve(&scratch, Quirk::None);
    for (tag, file) in [("Q8_0", "tiny-Q8_0.gguf"), ("BF16", "BF16/tiny-BF16-00001-of-00003.gguf")] {
        let found = hub.run(&scratch, &format!("inspect org/quants:{tag} --json"), 0).stdout;
        assert_eq!(found, scratch.run(&format!("inspect quants/{file} --json"), 0).stdout);
    }
    assert_eq!(hub.bytes_served("Q8_0.gguf"), 5 << 16);
    scratch.run("inspect org/quants:Q8_0", 3).says(&["not in the cache"]);
}

#[test]
fn a_file_is_resumed_and_checked_like_a_checkpoint() {
    let scratch = published();
    let line = "verify org/quants:Q8_0";
    Hub::serve(&scratch, Quirk::ZeroesWeights).run(&scratch, line, 3).says(&["hash"]);
    Hub::serve(&scratch, Quirk::CutsWeights).run(&scratch, line, 3).says(&["broke off"]);
    let hub = Hub::serve(&scratch, Quirk::None);
    hub.run(&scratch, line, 0);
    assert!(hub.bytes_served(".gguf") < scratch.read("quants/tiny-Q8_0.gguf").len() / 2 + 100);
}

#[test]
fn the_automatic_reference_is_the_pack_or_else_the_source_that_the_file_names() {
    let scratch = published();
    let hub = Hub::serve(&scratch, Quirk::None);
    hub.run(&scratch, "verify org/quants:Q4_0", 0).says(&["org/tiny@", "in 16 bits", "--reference auto"]);
    let several = "verify org/quants:Q4_0,Q8_0 --reference auto";
    hub.run(&scratch, several, 0).says(&["not checked", "more than noise"]);
    assert_eq!(hub.bytes_served(".safetensors"), 0);
    hub.run(&scratch, &format!("{several} {QUICK}"), 0).says(&["plain rounding"]);
    assert_eq!(hub.bytes_served(".safetensors"), scratch.read("tiny/model.safetensors").len());
    scratch.run("convert tiny -o a.gguf", 0);
    scratch.run("verify a.gguf --reference auto", 2).says(&["a.gguf", "names no source"]);
}
