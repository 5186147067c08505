//! Reports, and several files against one reference.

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
    for (report, limit, code, verdict) in [("a.html", 9, 0, "passed"), ("a.md", 0, 1, "failed")] {
        scratch.run(&format!("quantize tiny -o {report}.gguf --calib-tokens 256 --max-kld {limit} --report {report} {QUICK}"), code);
        let page = String::from_utf8(scratch.read(report)).unwrap();
        for part in [
            verdict,
            "KLD of each token",
            "Divergence by layer",
            "Error by tensor",
            "Expert coverage",
            "worst tokens",
            "denforge quantize tiny",
        ] {
            assert!(page.contains(part), "{report} lacks {part}");
        }
        assert!(!page.contains("NaN") && !page.contains("://"));
    }
}

#[test]
fn text_from_a_model_or_a_text_stays_text() {
    let scratch = Scratch::new();
    scratch.write("text", "<b>[x](y)|\u{1b}`".repeat(100));
    for report in ["a.html", "a.md"] {
        scratch.run(&format!("quantize tiny -o <b>.gguf --force --method fast --text text --max-kld 9 --report {report} {QUICK}"), 0);
        let page = String::from_utf8(scratch.read(report)).unwrap();
        // Markdown's indented code is literal already.
        let prose: String = page.lines().filter(|line| !line.starts_with("    ")).collect();
        assert!(prose.contains("\\u001b") && !prose.contains("<b>") && !page.contains('\u{1b}'), "{page}");
        assert!(report == "a.html" || !prose.contains("[x]"));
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
