//! What is written for upload: no path, user name or token, and a card that is true.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::fixture::{Output, QUICK, Scratch, Weights};
use crate::gate::miswrite;
use crate::hub::server::{Hub, Quirk};

const HOME: &str = "Zelda Quill";
/// One with no telling shape, which only the environment gives away, and one of the hub's.
const TOKENS: [&str; 2] = ["opensesame42", "hf_AbCdEfGhIjKlMnOpQrStUvWxYz01234567"];
const FAST: &str = "--method fast --max-kld 9 --ctx 32 --windows 1";

/// Every file under a folder, by its path from there.
pub fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in folder.read_dir().unwrap().flatten() {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            found.extend(contents(&entry.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        } else {
            found.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    found
}

fn text(scratch: &Scratch, name: &str) -> String {
    String::from_utf8(scratch.read(name)).unwrap()
}

/// A home folder with a checkpoint, an adapter, texts and another tool's file, which all tell of it.
fn telling_inputs() -> Scratch {
    let scratch = Scratch::new();
    let home = scratch.path(HOME).display().to_string();
    let [plain, shaped] = TOKENS;
    scratch.run("convert tiny -o theirs.gguf", 0);
    let theirs = miswrite(&scratch, "theirs.gguf", |file| {
        let keys = &mut file.metadata;
        keys.set("general.name", format!("{home}/tiny"));
        keys.set("general.description", format!("Made with {plain} in /scratch/quill/run1."));
        keys.set("quantize.imatrix.file", "quill/matrix");
        keys.set("general.base_model.count", 1_u32);
        keys.set("general.base_model.0.name", "Quill/Base");
        keys.set("general.base_model.0.repo_url", "https://huggingface.co/runs/quill/base");
    });

    let private = json!({
        "_name_or_path": "quill/base", "token": "quill-typed-this", "trained_on": format!("{home}/data"),
        "chat_template_file": "quill/chat", "template": "/srv/quill/chat", "data_files": ["quill/a"], "end_token": "/end",
        "notes": { "login": plain, "more": [shaped, "runs/quill/base", r"C:\Users\quill"], "kept": "org/name" },
    });
    scratch.write("tiny/generation_config.json", "{}");
    scratch.write("tiny/preprocessor_config.json", "{}");
    for name in ["config", "tokenizer_config", "generation_config", "preprocessor_config"] {
        scratch.edit_json(&format!("tiny/{name}.json"), |settings| {
            settings.as_object_mut().unwrap().extend(private.as_object().unwrap().clone());
        });
    }
    // Its warning names the folder, and so goes into the reports.
    scratch.edit_json("tiny/tokenizer_config.json", |settings| settings["chat_template"] = json!(null));
    let datasets =
        format!("['https://quill:pw@example.org/a', 'https://example.org/b?token={plain}', org/data]");
    let card = format!(
        "license: mit\nlicense_link: '{home}/LICENSE'\ntags: [{shaped}, small]\ndatasets: {datasets}"
    );
    scratch.write("tiny/README.md", format!("---\n{card}\nbase_model: [runs/quill/base, quill/older]\n---"));

    fs::create_dir_all(scratch.path(&format!("{HOME}/quill/older"))).unwrap();
    fs::create_dir(scratch.path("lora")).unwrap();
    let base = format!("{home}/tiny");
    let config = json!({ "peft_type": "LORA", "base_model_name_or_path": base, "r": 2, "lora_alpha": 4 });
    scratch.write("lora/adapter_config.json", config.to_string());
    scratch.write("lora/README.md", "---\nbase_model: runs/quill/base\ndatasets: [quill/train.jsonl]\n---");
    let factors = [("A", vec![2, 128]), ("B", vec![128, 2])].map(|(factor, shape)| {
        let name = format!("base_model.model.model.layers.1.self_attn.q_proj.lora_{factor}.weight");
        (name, (shape, vec![0.01; 256]))
    });
    scratch.save("lora/adapter_model.safetensors", &Weights::from(factors));
    scratch.write("calib.txt", "the rain in the north ".repeat(100));
    scratch.write("short.txt", "other words, and too few for a gate. ".repeat(4));
    for name in ["tiny", "lora", "calib.txt", "short.txt"] {
        fs::rename(scratch.path(name), scratch.path(HOME).join(name)).unwrap();
    }
    fs::rename(scratch.path(&theirs), scratch.path(HOME).join("theirs.gguf")).unwrap();
    scratch
}

#[test]
fn no_command_publishes_a_path_a_user_or_a_token() {
    let scratch = telling_inputs();
    let home = scratch.path(HOME).display().to_string();
    // `@` is the home folder, `%` the same by a relative path, and `#` the command's own folder for upload.
    let lines = [
        &format!(
            "quantize @/tiny -o #/a.gguf --calib @/calib.txt --calib-tokens 128 --text=%/short.txt {QUICK}"
        ),
        &format!("quantize %/lora -o # --type q8_0,q5_0 --tokenizer @/tiny {FAST}"),
        &format!("quantize %/lora --base %/tiny -o # --format compressed-tensors {FAST}"),
        &format!("quantize @/theirs.gguf -o #/a.den --save-plan #/plan.json {FAST}"),
        &format!("convert @/theirs.gguf -o #/a.gguf --split-size 500kB {QUICK}"),
        &format!("verify @/theirs.gguf %/theirs.gguf --reference %/tiny --max-kld 9 {QUICK}"),
        "convert @/lora -o @/1.gguf --part 1/2",
        "convert @/lora -o @/2.gguf --part 2/2",
        &format!("merge @/1.gguf %/2.gguf -o #/a.gguf {QUICK}"),
        "edit @/theirs.gguf -o #/a.gguf --set general.author=Nobody",
        "diff theirs.gguf @/theirs.gguf -o #/a.den",
        "gate baseline @/tiny --ctx 200 --text %/short.txt --baseline #/baseline.json",
    ];
    for (number, line) in lines.into_iter().enumerate() {
        let out = scratch.path(&format!("{HOME}/out{number}"));
        fs::create_dir(&out).unwrap();
        let has_reports = line.contains("--ctx");
        let line =
            format!("{line}{}", if has_reports { " --report #/README.md --report #/r.html" } else { "" });
        let spell = |word: &str| match word.find(['@', '%', '#']).map(|at| word.split_at(at)) {
            Some((option, path)) if path.starts_with('#') => {
                format!("{option}{}{}", out.display(), &path[1..])
            }
            Some((option, path)) => {
                format!("{option}{}{}", if path.starts_with('@') { &home } else { HOME }, &path[1..])
            }
            None => word.to_owned(),
        };
        let (name, arguments) = line.split_once(' ').unwrap();
        let mut command = scratch.command(name);
        command.args(arguments.split(' ').map(spell)).env("HF_TOKEN", TOKENS[0]).env("HOME", &home);
        // The other tool's file has a template that the source has since lost, which may fail it.
        let output = command.output().unwrap();
        assert!(
            matches!(output.status.code(), Some(0 | 1)),
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        );

        let written = contents(&out);
        assert!(
            written.len() > 2 * usize::from(has_reports) || line.contains("--part") || name == "verify",
            "{line}"
        );
        let root = scratch.path("").file_name().unwrap().to_string_lossy().into_owned();
        for (path, bytes) in written {
            let found = String::from_utf8_lossy(&bytes).replace('\\', "").to_lowercase();
            for secret in ["zelda", "quill", &root, TOKENS[0], TOKENS[1]] {
                let at = found.find(&secret.to_lowercase());
                let shown = at.map(|at| found[at..].chars().take(60).collect::<String>());
                assert_eq!(shown, None, "{line}: in {}", path.display());
            }
        }
    }

    let published = |name: &str| text(&scratch, &format!("{HOME}/{name}"));
    assert!(published("out0/README.md").contains("denforge quantize tiny -o a.gguf --calib calib.txt"));
    assert!(published("out0/r.html").contains("tiny: has no chat template"));
    let config: Value = serde_json::from_str(&published("out2/config.json")).unwrap();
    assert_eq!(config["notes"], json!({ "more": [], "kept": "org/name" }));
    assert_eq!(config["end_token"], "/end");
    let mut inspect = scratch.command("inspect --json");
    let keys = Output::of(inspect.arg(format!("{HOME}/out0/a.gguf")), 0).stdout;
    let keys = &serde_json::from_str::<Value>(&keys).unwrap()["metadata"];
    assert_eq!(keys["general.dataset.0.repo_url"], "https://huggingface.co/org/data");
    assert_eq!(keys["general.tags"], json!(["small"]));
}

#[test]
fn a_rejected_file_is_not_where_an_upload_would_find_it() {
    let scratch = Scratch::with_width(256);
    let flags = format!("--type q2_k,q8_0 --pure --method fast --max-kld 0.02 {QUICK}");
    let ladder = scratch.json(&format!("quantize tiny -o out {flags} --report out/README.md"), 1);
    let names = |folder: &str| Vec::from_iter(contents(&scratch.path(folder)).into_keys());
    assert_eq!(names("out"), ["README.md", "tiny-Q8_0.gguf", "tiny.reference"].map(PathBuf::from));
    assert!(!text(&scratch, "out/README.md").contains("Q2"));
    let rejected = Path::new("out.rejected").join("tiny-Q2_K.gguf.rejected");
    assert_eq!(ladder["files"][0]["file"], json!(rejected));
    assert!(scratch.path("").join(rejected).is_file());

    // Nothing is put outside of `.`, so it goes where Hugging Face's clients do not look.
    fs::create_dir(scratch.path("here")).unwrap();
    Output::of(
        scratch.command(&format!("quantize ../tiny -o . {flags}")).current_dir(scratch.path("here")),
        1,
    );
    let expected =
        [".cache/huggingface/denforge.rejected/tiny-Q2_K.gguf.rejected", "tiny-Q8_0.gguf", "tiny.reference"];
    assert_eq!(names("here"), expected.map(PathBuf::from));
}

#[test]
fn a_file_made_from_a_quantized_one_keeps_its_lineage_and_says_what_it_was_compared_with() {
    let scratch = Scratch::new();
    scratch.write("tiny/README.md", "---\nbase_model: org/parent\n---");
    Hub::serve(&scratch, Quirk::None).run(
        &scratch,
        "convert org/tiny -o m-Q8_0.gguf --type q8_0 --no-verify",
        0,
    );
    scratch.run(
        &format!("quantize m-Q8_0.gguf -o out --type iq4_nl,q5_0 --report a.md --report a.html {FAST}"),
        0,
    );
    scratch
        .run(&format!("verify out/m-IQ4_NL.gguf --reference m-Q8_0.gguf --report b.md {QUICK}"), 0)
        .says(&["Against a source that is itself quantized (Q8_0)"]);
    for name in ["a.md", "b.md", "a.html"] {
        let page = text(&scratch, name).replace('\\', "");
        assert!(page.contains("itself quantized (Q8_0)") && !page.contains("original"), "{page}");
        let front = "---\nbase_model: \"org/tiny\"\nbase_model_relation: \"quantized\"\n";
        assert!(name == "a.html" || page.starts_with(front), "{page}");
    }
}

#[test]
fn a_card_follows_the_relation_of_its_source() {
    let scratch = Scratch::new();
    for (given, expected) in [
        ("org/a\nbase_model_relation: quantized", "\"org/a\"\nbase_model_relation: \"quantized\""),
        ("[org/a, org/b]", "[\"org/a\",\"org/b\"]\nbase_model_relation: \"merge\""),
    ] {
        scratch.write("tiny/README.md", format!("---\nbase_model: {given}\n---"));
        scratch.run(&format!("quantize tiny -o a.gguf --report a.md --force {FAST}"), 0);
        let card = text(&scratch, "a.md");
        assert!(card.starts_with(&format!("---\nbase_model: {expected}\n")), "{card}");
    }
}

#[test]
fn an_exports_card_is_like_a_ggufs() {
    let scratch = Scratch::new();
    scratch.write("tiny/README.md", "---\nlicense: mit\nbase_model: org/parent\n---");
    scratch.run(&format!("quantize tiny -o a.gguf --report a.md {FAST}"), 0);
    scratch
        .run(&format!("quantize tiny -o out --format compressed-tensors --report out/README.md {FAST}"), 0);
    scratch.run(&format!("verify out --reference tiny --report b.md {QUICK}"), 0);
    let opening = text(&scratch, "a.md").split('|').next().unwrap().replace("[gguf", "[compressed-tensors");
    assert!(["org/parent", "mit", "# tiny"].iter().all(|part| opening.contains(part)), "{opening}");
    for card in ["out/README.md", "b.md"].map(|name| text(&scratch, name)) {
        assert!(card.starts_with(&opening) && card.contains("| NVFP4 "), "{card}");
    }
}

/// The labels are those of `GGMLFileQuantizationType` in huggingface.js, and the numbers too.
#[test]
fn a_ladders_names_end_in_labels_that_the_hub_knows() {
    let scratch = Scratch::with_width(256);
    scratch.run("convert tiny -o m.v2.UD-Q4_K_XL.gguf --split-size 1MB", 0);
    let shard = scratch.files().remove(0);
    scratch.run(
        &format!("quantize {shard} -o out --type q3_k,q4_k,q5_k,mxfp4 --pure --method fast --no-verify"),
        0,
    );
    for (label, number) in [("Q3_K_S", 11), ("Q4_K_S", 14), ("Q5_K_S", 16), ("MXFP4_MOE", 38)] {
        let keys = scratch.json(&format!("inspect out/m.v2-{label}.gguf"), 0);
        assert_eq!(keys["metadata"]["general.file_type"], number);
    }
}
