//! `edit`.

use denforge_formats::Container;
use serde_json::json;

use crate::fixture::Scratch;

#[test]
fn metadata_changes_and_tensors_do_not() {
    for name in ["a.gguf", "a.den"] {
        let scratch = Scratch::new();
        scratch.run(&format!("quantize tiny -o {name} --method fast --no-verify"), 0);
        let before = scratch.read(name);
        let template = format!("{{# {} #}}{{{{ messages[0].content }}}}<|user|>", "long ".repeat(2000));
        scratch.write("fixed.jinja", &template);
        let changes = "--chat-template fixed.jinja --stop-token <|user|> --stop-token 5 --set general.name=7 \
                       --set x.count=u32:3 --set x.tags=[\"a\"] --remove general.type";
        assert_eq!(
            scratch.json(&format!("edit {name} {changes}"), 0)["changed"].as_array().unwrap().len(),
            7
        );

        let [old, new] = [before, scratch.read(name)].map(|bytes| Container::parse(bytes).unwrap());
        assert!(old.tensors.keys().eq(new.tensors.keys()) && new.is_sealed() && new.check().is_empty());
        for (old, new) in old.tensors.values().zip(new.tensors.values()) {
            assert!(old.data() == new.data() && old.scales() == new.scales());
        }
        let keys = &scratch.json(&format!("inspect {name}"), 0)["metadata"];
        let found = [
            "tokenizer.ggml.eos_token_id",
            "tokenizer.ggml.eot_token_id",
            "general.name",
            "x.count",
            "x.tags",
        ];
        assert_eq!(json!(found.map(|key| &keys[key])), json!([1, 5, "7", 3, ["a"]]));
        assert_eq!(
            scratch.json(&format!("run {name} --chat -p the -n 1"), 0)["prompt_ids"],
            json!([85, 259, 1])
        );
    }
}

#[test]
fn a_bad_change_or_a_damaged_file_changes_nothing() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    scratch.write("broken.jinja", "{% if %}");
    let before = scratch.read("a.gguf");
    let files = scratch.files();
    for (change, cause) in [
        ("--chat-template broken.jinja", "syntax"),
        ("--stop-token nonesuch", "no token nonesuch"),
        ("--stop-token 320", "under 320"),
        ("--set tokenizer.ggml.eos_token_id=320", "past the last"),
        ("--set llama.block_count=9", "would break it"),
        ("--set llama.block_count=many", "not a value"),
        ("--set split.count=2", "layout"),
        ("--set nothing", "KEY=VALUE"),
        ("--remove nonesuch", "no key nonesuch"),
        ("--set a=b -o a.gguf", "never overwritten"),
    ] {
        scratch.run(&format!("edit a.gguf {change}"), 2).says(&[cause]);
        assert!(scratch.read("a.gguf") == before && scratch.files() == files);
    }
    scratch.run("edit a.gguf --set tokenizer.ggml.bos_token_id=i32:-1", 0);
    scratch.flip("a.gguf", 1000);
    scratch.run("edit a.gguf --set a=b", 2).says(&["checksum"]);
}

#[test]
fn a_file_for_dens_loader_is_edited_in_its_companion() {
    let scratch = Scratch::of("qwen35moe");
    scratch.run("quantize tiny -o a.den --den-compat --method fast --no-verify", 0);
    let before = scratch.read("a.den");
    scratch.run("edit a.den --stop-token 1", 0);
    assert!(scratch.read("a.den") == before);
    assert_eq!(scratch.json("inspect a.den", 0)["metadata"]["tokenizer.ggml.eos_token_id"], 1);
    scratch.run("verify a.den", 0);
    scratch.flip("a.den", 200);
    scratch.run("verify a.den", 1).says(&["checksum"]);
}
