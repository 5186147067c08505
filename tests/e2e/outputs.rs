//! One rule for every output, and one model under one name.

use crate::fixture::{QUICK, Scratch};

#[test]
fn no_input_and_no_other_output_is_ever_replaced() {
    let scratch = Scratch::new();
    scratch.write("ids.i32", [7, 0, 0, 0]);
    scratch.write("tiny/README.md", "A card.");
    scratch.run("convert tiny -o m.gguf --split-size 500kB", 0);
    let shards: Vec<String> = scratch.files().into_iter().filter(|name| name.starts_with("m-")).collect();
    for line in [
        format!("logits {} --tokens ids.i32 -o {}", shards[0], shards[1]),
        "logits tiny --tokens ids.i32 -o tiny/tokenizer.json".to_owned(),
        "convert tiny -o a.gguf --save-plan tiny/config.json".to_owned(),
        "convert tiny -o a.gguf --report tiny/README.md".to_owned(),
        format!("verify {} --reference tiny --report tiny/README.md", shards[0]),
        "gate kv tiny --report tiny/README.md".to_owned(),
    ] {
        scratch.run(&format!("{line} --force"), 2).says(&["is an input"]);
    }
    for line in ["-o r.md --format gguf --report ./r.md", "-o a.gguf --save-plan tiny/../a.gguf"] {
        scratch.run(&format!("convert tiny {line} --force"), 2).says(&["two outputs"]);
    }
    scratch.write("other.gguf", "a model");
    scratch.run("logits tiny --tokens ids.i32 -o other.gguf", 2).says(&["--force"]);
    assert!(scratch.read("other.gguf") == b"a model" && scratch.read("tiny/README.md") == b"A card.");
    scratch.run("logits tiny --tokens ids.i32 -o other.gguf --force", 0);
}

#[test]
fn an_older_rejected_file_stays_without_force() {
    let scratch = Scratch::new();
    scratch.write("a.gguf.rejected", "older");
    let line = format!("quantize tiny -o a.gguf --method fast --max-kld 0 {QUICK}");
    scratch.run(&line, 1).says(&["FAILED a.gguf.2.rejected"]);
    assert_eq!(scratch.read("a.gguf.rejected"), b"older");
    scratch.run(&format!("{line} --force"), 1).says(&["FAILED a.gguf.rejected"]);
}

#[test]
fn one_name_stands_for_one_model() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o m.gguf", 0);
    for size in ["500kB", "300kB", "1GB"] {
        let line = format!("convert tiny -o m.gguf --split-size {size}");
        scratch.run(&line, 2).says(&["already exists"]);
        let shards = scratch.json(&format!("{line} --force"), 0)["shards"].clone();
        assert_eq!(scratch.files().len() - 1, shards, "{:?}", scratch.files());
    }
}

#[test]
fn a_differential_opens_after_any_edit_of_its_parent() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o old.gguf", 0);
    scratch.run("convert tiny -o new.gguf --tensor-type blk.0.attn_q=q8_0 --no-verify", 0);
    scratch.run("diff old.gguf new.gguf -o update.den", 0);
    let mut kinds = scratch.json("inspect old.gguf", 0)["metadata"]["tokenizer.ggml.token_type"].take();
    kinds[319] = 1.into();
    for change in ["--set general.name=Other".to_owned(), format!("--set tokenizer.ggml.token_type={kinds}")]
    {
        scratch.run(&format!("edit old.gguf {change}"), 0);
        assert_eq!(scratch.json("diff update.den new.gguf", 0)["identical"], true);
    }
}

#[test]
#[cfg(unix)]
fn editing_a_link_says_what_was_replaced() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o blob.gguf", 0);
    let before = scratch.read("blob.gguf");
    std::os::unix::fs::symlink("blob.gguf", scratch.path("a.gguf")).unwrap();
    scratch
        .run("edit a.gguf --set general.name=Other", 0)
        .says(&["a.gguf was a link to blob.gguf", "unchanged"]);
    assert!(scratch.read("blob.gguf") == before);
}

#[test]
fn a_line_break_in_metadata_stays_on_its_line() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    for forged in ["x\nFORGED", "x\u{2028}FORGED", "x\rFORGED"] {
        let set = format!("--set general.name={forged} --set {forged}=1 --set general.architecture={forged}");
        scratch.run("convert tiny -o b.gguf --force", 0);
        let edit = format!("edit b.gguf {set}");
        for (line, code) in [
            (&*edit, 0),
            ("inspect b.gguf", 0),
            ("verify b.gguf", 0),
            ("diff a.gguf b.gguf", 0),
            ("run b.gguf", 2),
        ] {
            let output = scratch.run(line, code);
            let all = output.stdout + &output.stderr;
            assert!(all.contains("FORGED"), "{line}");
            assert!(!all.split(['\n', '\r', '\u{2028}']).any(|line| line.starts_with("FORGED")), "{all}");
        }
    }
}
