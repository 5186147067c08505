//! `--den-compat` as a user meets it. The conformance suite checks the bytes.

use std::fs;

use crate::fixture::Scratch;
use crate::models::{ARCHITECTURES, assert_same_logits, gguf_name};

/// These checkpoints are F32, so their convolutions are rounded.
const GATE: &str = "--ctx 64 --windows 4 --max-kld 0.5";

fn logits(scratch: &Scratch, source: &str) -> Vec<f32> {
    scratch.write("ids", [7, 0, 0, 0, 9, 1, 0, 0].repeat(9));
    scratch.run(&format!("logits {source} --tokens ids -o out.f32 --force"), 0);
    scratch.floats("out.f32")
}

#[test]
fn the_pair_is_planned_gated_run_and_converted_back() {
    for architecture in ["qwen35", "qwen35moe"] {
        let scratch = Scratch::with_head(architecture);
        let line = format!("quantize tiny -o a.den --den-compat --method fast {GATE}");
        scratch.run(&format!("{line} --dry-run"), 0).says(&[
            "blk.2.attn_norm.weight",
            "no slot",
            "do not fit NVFP4",
        ]);
        let plan = scratch.json(&format!("{line} --dry-run"), 0);
        let written = scratch.json(&line, 0);
        assert_eq!(scratch.files(), ["a.den", "a.vocab.gguf", "tiny"]);
        let bytes = scratch.read("a.den").len() + scratch.read("a.vocab.gguf").len();
        assert!(plan["bytes"] == bytes && written["bytes"] == bytes && written["draft_head"].is_null());
        assert!(written["kld"]["mean"].as_f64().unwrap() > 0.0);
        assert_eq!(scratch.json(&format!("verify a.den --reference tiny {GATE}"), 0)["kld"], written["kld"]);
        scratch.run("verify a.den", 0).says(&["and checksums"]);
        scratch.run("run a.den -p the -n 5", 0);
        scratch.run("run a.den -p the --draft 2", 2).says(&["no draft head"]);

        let expected = logits(&scratch, "a.den");
        scratch.run("convert a.den -o b.gguf", 0);
        scratch.run(&format!("convert b.gguf -o c.den --den-compat {GATE}"), 0);
        assert!(logits(&scratch, "b.gguf") == expected && scratch.read("c.den") == scratch.read("a.den"));

        fs::remove_file(scratch.path("a.vocab.gguf")).unwrap();
        assert_same_logits(&logits(&scratch, "a.den"), &expected, "from the header alone");
        for (line, code) in [("run a.den -p a", 2), ("convert a.den -o d.gguf", 2), ("verify a.den", 1)] {
            scratch.run(line, code).says(&["has no tokenizer", "a.vocab.gguf"]);
        }
    }
}

#[test]
fn a_file_with_a_draft_head_loses_it() {
    let scratch = Scratch::with_head("qwen35moe");
    scratch.run("convert tiny -o a.gguf", 0);
    scratch.run(&format!("convert a.gguf -o b.den --den-compat {GATE}"), 0).says(&["no slot"]);
    let keys = &scratch.json("inspect b.den", 0)["metadata"];
    assert!(keys["qwen35moe.block_count"] == 2 && keys["qwen35moe.nextn_predict_layers"].is_null());
}

#[test]
fn damage_is_named_and_a_rejected_pair_replaces_nothing() {
    let scratch = Scratch::of("qwen35moe");
    let line = format!("quantize tiny -o a.den --den-compat --method fast {GATE}");
    scratch.run(&line, 0);
    let den = scratch.read("a.den");
    let companion = scratch.read("a.vocab.gguf");
    scratch.run(&format!("{} --force --type f16", line.replace("0.5", "0")), 1);
    assert_eq!(scratch.files(), ["a.den", "a.den.rejected", "a.den.vocab.gguf", "a.vocab.gguf", "tiny"]);
    assert!(scratch.read("a.den") == den && scratch.read("a.vocab.gguf") == companion);
    scratch.run("verify a.den.rejected", 0);
    scratch.run("convert a.den -o a.vocab.gguf --force", 2).says(&["is an input"]);

    let mut damaged = den.clone();
    damaged[den.len() - 200] ^= 1;
    scratch.write("a.den", damaged);
    scratch.run("verify a.den", 1).says(&["output.weight", "checksum"]);
    scratch.write("a.vocab.gguf", &companion[..100]);
    scratch.run("run a.den -p a", 2).says(&["a.vocab.gguf", "again"]);
}

#[test]
fn what_den_cannot_load_is_refused() {
    for architecture in ARCHITECTURES.into_iter().filter(|name| !name.starts_with("qwen35")) {
        let scratch = Scratch::of(architecture);
        scratch.run("quantize tiny -o a.den --den-compat", 2).says(&[
            "tiny",
            gguf_name(architecture),
            "only Qwen3.5",
        ]);
        assert_eq!(scratch.files(), ["tiny"]);
    }
    let scratch = Scratch::of("qwen35moe");
    scratch.write("taken.vocab.gguf", "someone's");
    for (flags, message) in [
        ("-o a.gguf", "end the name in .den"),
        ("-o a.den --format den", "cannot be used with"),
        ("-o a.den --type q8_0", "as Q8_0"),
        ("-o a.den --tensor-type ffn_down=q4_k", "ffn_down_exps.weight as Q4_K"),
        ("-o a.den --tensor-type ffn_up_exps=f32", "give both one type"),
        ("-o a.den --bits 5", "one quantized type"),
        ("-o taken.den", "taken.vocab.gguf: already exists"),
    ] {
        scratch.run(&format!("quantize tiny --den-compat {flags}"), 2).says(&[message]);
    }
    assert_eq!(scratch.files(), ["taken.vocab.gguf", "tiny"]);
}
