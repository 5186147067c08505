//! Reports, and several files against one reference.

use denforge_runtime::gate::Loss;
use serde_json::json;

use crate::fixture::{QUICK, Scratch};

#[test]
fn several_files_score_as_each_does_alone() {
    let scratch = Scratch::new();
    let files = ["nvfp4.gguf", "q5_0.den", "q8_0.gguf"];
    let write = |file: &str| {
        scratch.json(&format!("convert tiny -o {file} --type {} {QUICK}", file.split('.').next().unwrap()), 0)
    };
    let alone = files.map(write);
    let verify = format!("verify {} --reference tiny {QUICK}", files.join(" "));
    let together = scratch.json(&format!("{verify} --report a.html"), 0);
    (0..3).for_each(|index| assert_eq!(together["files"][index]["kld"], alone[index]["kld"]));
    assert_eq!(String::from_utf8(scratch.read("a.html")).unwrap().matches("<circle").count(), 3);

    let limit = alone[1]["kld"]["mean"].as_f64().unwrap() * 1.01;
    let judged = scratch.json(&format!("{verify} --max-kld {limit}"), 1);
    assert_eq!([0, 1, 2].map(|index| judged["files"][index]["passed"].clone()), [false, true, true]);
    scratch.run(&verify, 0).says(&["mean KLD\n", "######## nvfp4.gguf"]);
}

#[test]
fn a_report_has_every_section_even_when_the_file_fails() {
    let scratch = Scratch::of("cohere2moe");
    for (name, limit, code, verdict) in [("a", 9, 0, "passed"), ("b", 0, 1, "failed")] {
        let reports = format!("--report {name}.html --report {name}.md");
        scratch.run(
            &format!("quantize tiny -o {name}.gguf --calib-tokens 256 --max-kld {limit} {reports} {QUICK}"),
            code,
        );
        let [page, card] =
            ["html", "md"].map(|end| String::from_utf8(scratch.read(&format!("{name}.{end}"))).unwrap());
        for part in [
            verdict,
            "KLD of each token",
            "Divergence by layer",
            "Error by tensor",
            "Expert coverage",
            "worst tokens",
            "denforge quantize tiny",
        ] {
            assert!(page.contains(part), "{name} lacks {part}");
        }
        assert!(!page.contains("NaN") && !page.contains("://") && !page.contains("under 1e"));
        assert_eq!(card.contains("Do not use b.gguf.rejected"), code == 1, "{card}");
    }
}

#[test]
fn a_card_is_short_and_lists_the_files_by_size_beside_their_plot() {
    let scratch = Scratch::new();
    scratch.write("tiny/README.md", "---\nlicense: \"a: b\\n---\"\nbase_model: org/parent\n---");
    let line =
        format!("quantize tiny -o out --type q8_0,nvfp4,q5_0 --method fast --report out/README.md {QUICK}");
    scratch.run(&line, 0);
    let [card, plot] = ["README.md", "README-kld.svg"]
        .map(|name| String::from_utf8(scratch.read(&format!("out/{name}"))).unwrap());
    let front =
        "---\nbase_model: \"org/parent\"\nbase_model_relation: \"finetune\"\nlicense: \"a: b\\n---\"\n";
    assert!(card.starts_with(front) && card.lines().count() < 80, "{card}");
    let advice = card.lines().find(|line| line.starts_with("Take the file")).unwrap();
    assert!(advice.contains("Q8") && !advice.contains("NVFP4"), "{card}");
    let parts = [
        "pipeline_tag: \"text-generation\"",
        "](./tiny-NVFP4.gguf)",
        "](./tiny-Q5_0.gguf)",
        "](./tiny-Q8_0.gguf)",
        "(README-kld.svg)",
        "Kullback",
        "Which file",
        "spring 2026",
        "llama-server -m tiny-Q8_0.gguf",
        "ollama create",
        "<|user|>{prompt}<|end|>",
        "--reference tiny.reference",
        &line,
    ];
    assert!(parts.map(|part| card.find(part).expect(part)).is_sorted(), "{card}");
    assert!(plot.matches("<circle").count() == 3 && plot.contains(">Q5_0<"), "{plot}");
}

#[test]
fn text_from_a_model_or_a_text_stays_text() {
    let scratch = Scratch::new();
    scratch.write("text", "<b>[x](y)|\u{1b}`".repeat(100));
    // Windows allows no angle brackets in a name.
    let (name, escaped) = if cfg!(windows) { ("[b]", r"\[b\].gguf") } else { ("<b>", "&#60;b&#62;.gguf") };
    for report in ["a.html", "a.md"] {
        scratch.run(&format!("quantize tiny -o {name}.gguf --force --method fast --text text --max-kld 9 --report {report} {QUICK}"), 0);
        let page = String::from_utf8(scratch.read(report)).unwrap();
        // Markdown's indented code is literal already.
        let prose: String = page.lines().filter(|line| !line.starts_with("    ")).collect();
        assert!(!prose.contains("<b>") && !page.contains('\u{1b}'), "{page}");
        assert!(if report == "a.html" { prose.contains("\\u001b") } else { prose.contains(escaped) });
    }
}

#[test]
fn a_report_that_cannot_be_written_is_refused_first() {
    let scratch = Scratch::new();
    scratch.write("README.md", "mine");
    for (flags, message) in [
        ("README.md", "--force"),
        ("a.pdf", ".html or .md"),
        ("no/a.md", "does not exist"),
        ("a.md --no-verify", "--no-verify"),
    ] {
        scratch.run(&format!("quantize tiny -o a.gguf --report {flags}"), 2).says(&[message]);
    }
    assert_eq!(json!(scratch.files()), json!(["README.md", "tiny"]));
}

#[test]
fn the_words_for_a_loss_follow_the_top_tokens_too() {
    for (kld, same_top_token, words) in [
        (0.0, 1.0, "nothing that can be measured"),
        (0.001, 0.98, "very little"),
        (0.02, 0.93, "a little"),
        (0.05, 0.87, "a noticeable amount"),
        (0.2, 0.97, "a noticeable amount"),
        (0.05, 0.75, "a great deal"),
    ] {
        assert_eq!(Loss::of(kld, same_top_token).to_string(), words);
    }
}

#[test]
fn with_no_reference_the_summary_says_that_the_weights_were_not_compared() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    scratch.run("verify a.gguf", 0).says(&["in short", "not compared"]);
    assert!(scratch.json("verify a.gguf", 0)["summary"].as_str().unwrap().contains("not compared"));
    assert!(
        !scratch.run(&format!("verify a.gguf --reference tiny {QUICK}"), 0).stdout.contains("not compared")
    );
}

/// `llama-quantize` copies our checksums, of which only those of the norms still name the right type.
#[test]
fn the_checksums_in_a_file_that_another_tool_rewrote_count_for_nothing() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf --type q8_0 --no-verify", 0);
    let file = denforge_formats::Container::open(&scratch.path("a.gguf")).unwrap();
    let mut bytes = scratch.read("a.gguf");
    let find = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).position(|window| window == part);
    while let Some(at) = find(&bytes, b" Q8_0 ") {
        bytes[at..at + 6].copy_from_slice(b" BF16 ");
    }
    let norm = find(&bytes, file.tensors["output_norm.weight"].data()).unwrap();
    bytes[norm..norm + 4].copy_from_slice(&50_f32.to_le_bytes());
    scratch.write("b.gguf", bytes);

    let alone = scratch.run("verify b.gguf", 0);
    assert!(!alone.says(&["no checksums", "not compared"]).stdout.contains("mismatch"));
    let compared = scratch.run(&format!("verify b.gguf --reference tiny {QUICK}"), 1);
    assert!(!compared.says(&["output_norm.weight"]).stdout.contains("mismatch"));
}
