//! One rule for every output, and one model under one name.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::fixture::{QUICK, Scratch};

/// A Qwen3.5 with a vision tower of one block.
pub fn with_tower(width: usize) -> Scratch {
    let scratch = Scratch::of("qwen35");
    let merged = 4 * width;
    let shapes = [
        ("patch_embed.proj", vec![width, 3, 2, 4, 4]),
        ("pos_embed", vec![16, width]),
        ("blocks.0.norm1", vec![width]),
        ("blocks.0.attn.qkv", vec![3 * width, width]),
        ("blocks.0.attn.proj", vec![width, width]),
        ("blocks.0.norm2", vec![width]),
        ("blocks.0.mlp.linear_fc1", vec![64, width]),
        ("blocks.0.mlp.linear_fc2", vec![width, 64]),
        ("merger.norm", vec![width]),
        ("merger.linear_fc1", vec![merged, merged]),
        ("merger.linear_fc2", vec![128, merged]),
    ];
    let mut random = fastrand::Rng::with_seed(5);
    let some: Vec<u8> =
        (0..1009).flat_map(|_| half::bf16::from_f32(random.f32() - 0.5).to_le_bytes()).collect();
    let values = some.repeat(merged.pow(2).div_ceil(1009));
    let older = scratch.read("tiny/model.safetensors");
    let mut tensors = SafeTensors::deserialize(&older).unwrap().tensors();
    tensors.retain(|(name, _)| !name.contains("visual"));
    for (stem, shape) in shapes {
        let bytes = &values[..2 * shape.iter().product::<usize>()];
        tensors.push((
            format!("model.visual.{stem}.weight"),
            TensorView::new(Dtype::BF16, shape, bytes).unwrap(),
        ));
    }
    scratch.write("tiny/model.safetensors", safetensors::serialize(tensors, None).unwrap());
    let vision = json!({ "depth": 1, "hidden_size": width, "intermediate_size": 64, "patch_size": 4 });
    scratch.edit_json("tiny/config.json", |config| config["vision_config"] = vision);
    let colours = json!({ "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5] });
    scratch.write("tiny/preprocessor_config.json", colours.to_string());
    scratch
}

#[test]
fn an_mmproj_file_replaces_no_input_and_no_other_output() {
    const NAME: &str = "mmproj-a-F16.gguf";
    let scratch = with_tower(32);
    let text = "Words, and more words than those. ".repeat(40);
    scratch.write(NAME, &text);
    scratch.run("convert tiny -o 1.gguf --part 1/2", 0);
    scratch.run("convert tiny -o 2.gguf --part 2/2", 0);
    for (line, message) in [
        ("quantize tiny --calib-tokens 128 --calib", "is an input"),
        ("quantize tiny --type q8_0,q5_0 --method fast --text", "is an input"),
        ("merge 1.gguf 2.gguf --text", "is an input"),
        ("convert tiny --save-plan", "two outputs"),
    ] {
        scratch.run(&format!("{line} {NAME} -o a.gguf --force {QUICK}"), 2).says(&[NAME, message]);
    }
    assert!(scratch.read(NAME) == text.as_bytes());
    assert_eq!(scratch.json("convert tiny -o a.gguf --force", 0)["mmproj"]["passed"], true);
}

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
