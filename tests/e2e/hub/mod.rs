//! Downloads: whole checkpoints, headers alone and tokenizers alone.

mod files;
mod integrity;
#[path = "../../../formats/tests/pytorch/save.rs"]
mod save;
pub mod server;

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::fixture::Scratch;
use server::{COMMIT, Hub, Quirk};

/// Saves the checkpoint's weights again as PyTorch files, under an index if there are several.
fn save_as_pytorch(scratch: &Scratch, files: &[&str]) {
    let bytes = scratch.read("tiny/model.safetensors");
    let mut map = json!({});
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    for (file, tensors) in files.iter().zip(tensors.chunks(tensors.len().div_ceil(files.len()))) {
        let strides: Vec<_> =
            tensors.iter().map(|(_, tensor)| [&tensor.shape()[1..], &[1]].concat()).collect();
        let views = tensors
            .iter()
            .enumerate()
            .map(|(key, (name, tensor))| (&**name, key, 0, tensor.shape(), &*strides[key]));
        let pickle = save::pickle("BFloat16Storage", &views.collect::<Vec<_>>());
        let storages: Vec<_> = tensors.iter().map(|(_, tensor)| tensor.data().to_vec()).collect();
        scratch.write(&format!("tiny/{file}"), save::archive(&pickle, &storages, false));
        tensors.iter().for_each(|(name, _)| map[name] = json!(file));
    }
    if files.len() > 1 {
        scratch.write("tiny/pytorch_model.bin.index.json", json!({ "weight_map": map }).to_string());
    }
}

#[test]
fn a_sharded_model_is_downloaded_once_and_then_works_offline() {
    let scratch = Scratch::new();
    scratch.shard();
    let hub = Hub::serve(&scratch, Quirk::None);
    scratch.run("convert org/tiny -o a.gguf", 3).says(&["not in the cache"]);
    hub.run(&scratch, "convert org/tiny -o a.gguf", 0).says(&["downloading part-2.safetensors"]);
    assert!(!hub.run(&scratch, "convert org/tiny -o b.gguf", 0).stderr.contains("downloading"));
    scratch.run(&format!("convert org/tiny@{COMMIT} -o c.gguf"), 0);
    assert!(scratch.read("a.gguf") == scratch.read("c.gguf"));
    let metadata = &scratch.json("inspect a.gguf", 0)["metadata"];
    assert!(metadata["denforge.source"] == "org/tiny" && metadata["denforge.revision"] == COMMIT);
}

#[test]
fn gated_missing_and_offline_models_are_told_apart() {
    let scratch = Scratch::new();
    let hub = Hub::serve(&scratch, Quirk::None);
    hub.run_with_token(&scratch, "wrong", "inspect org/tiny", 2).says(&["org/tiny", "gated", "HF_TOKEN"]);
    hub.run(&scratch, "inspect org/other", 2).says(&["org/other", "not found"]);
    hub.run(&scratch, "inspect org/tiny@v2", 2).says(&["no such revision"]);
    scratch.run("inspect org/tiny", 3).says(&["HF_HUB_OFFLINE"]);
}

#[test]
fn a_download_goes_on_from_where_it_broke_off() {
    for quirk in [Quirk::Flaky, Quirk::IgnoresRanges] {
        let scratch = Scratch::new();
        let whole = scratch.read("tiny/model.safetensors");
        let cached = format!("hf/hub/models--org--tiny/snapshots/{COMMIT}");
        let broken = Hub::serve(&scratch, Quirk::CutsWeights);
        broken.run(&scratch, "convert org/tiny -o a.gguf", 3).says(&[
            "model.safetensors",
            "broke off",
            "trying again",
        ]);
        assert!(!scratch.path(&format!("{cached}/model.safetensors")).exists());
        scratch.run("convert org/tiny -o a.gguf", 3).says(&["not in the cache"]);

        let hub = Hub::serve(&scratch, quirk);
        hub.run(&scratch, "convert org/tiny -o a.gguf", 0);
        assert!(scratch.read(&format!("{cached}/model.safetensors")) == whole);
        assert!(quirk != Quirk::Flaky || hub.bytes_served(".safetensors") < whole.len() / 2 + 70_000);
        assert_eq!(scratch.path(&cached).read_dir().unwrap().count(), 4);
    }
}

#[test]
fn a_job_that_would_fail_does_so_before_the_weights_are_downloaded() {
    let scratch = Scratch::new();
    let hub = Hub::serve(&scratch, Quirk::None);
    scratch.write("short.txt", "Too short.");
    hub.run(&scratch, "quantize org/tiny -o a.gguf --text short.txt", 2).says(&["short.txt"]);
    hub.run(&scratch, "quantize org/tiny -o a.gguf --max-memory 1MB", 2).says(&["--max-memory"]);
    scratch.edit_weights(|weights| drop(weights.remove("lm_head.weight")));
    hub.run(&scratch, "quantize org/tiny -o a.gguf", 2)
        .says(&["error: org/tiny: the tensor lm_head.weight is missing"]);
    assert_eq!(hub.bytes_served(".safetensors"), 3 * 65_536);
}

#[test]
fn pytorch_weights_are_downloaded_only_where_there_are_no_safetensors() {
    for files in [&["pytorch_model.bin"][..], &["first.bin", "second.bin"]] {
        let scratch = Scratch::new();
        let hub = Hub::serve(&scratch, Quirk::None);
        save_as_pytorch(&scratch, files);
        hub.run(&scratch, "convert org/tiny -o a.gguf", 0);
        assert_eq!(hub.bytes_served(".bin"), 0);

        fs::remove_file(scratch.path("tiny/model.safetensors")).unwrap();
        fs::remove_dir_all(scratch.path("hf")).unwrap();
        hub.run(&scratch, "convert org/tiny -o b.gguf --dry-run", 0).says(&["PyTorch", "downloaded whole"]);
        scratch.run("convert org/tiny -o b.gguf", 0);
        assert!(scratch.read("a.gguf") == scratch.read("b.gguf"));
    }
}

#[test]
fn a_dry_run_fetches_headers_and_leaves_nothing_behind() {
    for quirk in [Quirk::None, Quirk::IgnoresRanges] {
        let scratch = Scratch::new();
        let hub = Hub::serve(&scratch, quirk);
        scratch.shard();
        // One header is padded until it takes a second request.
        let shard = scratch.read("tiny/part-1.safetensors");
        let length = u64::from_le_bytes(*shard.first_chunk().unwrap());
        let padding = [b' '; 70_000];
        let (header, data) = shard[8..].split_at(length as usize);
        let longer = (length + padding.len() as u64).to_le_bytes();
        scratch.write("tiny/part-1.safetensors", [&longer, header, &padding, data].concat());

        let dry_run = || hub.run(&scratch, "convert org/tiny -o a.gguf --dry-run --json", 0).stdout;
        let planned: Value = serde_json::from_str(&dry_run()).unwrap();
        assert_eq!(scratch.files(), ["tiny"]);
        if quirk == Quirk::None {
            assert_eq!(hub.bytes_served(".safetensors"), 3 * 65_536 + 8 + header.len() + padding.len());
        }
        hub.run(&scratch, "convert org/tiny -o a.gguf", 0);
        assert_eq!(planned["bytes"], scratch.read("a.gguf").len());
        let served = hub.bytes_served("");
        dry_run();
        assert_eq!(hub.bytes_served(""), served);
    }
}

#[test]
fn a_dry_run_names_a_remote_file_that_is_damaged() {
    let scratch = Scratch::new();
    let hub = Hub::serve(&scratch, Quirk::None);
    let whole = scratch.read("tiny/model.safetensors");
    for (bytes, cause) in [(&whole[..100_000], "cut short"), (b"<html></html>", "not a safetensors file")] {
        scratch.write("tiny/model.safetensors", bytes);
        hub.run(&scratch, "convert org/tiny -o a.gguf --dry-run", 2).says(&["model.safetensors", cause]);
    }
}

#[test]
fn a_tokenizer_is_fetched_without_its_model() {
    let scratch = Scratch::new();
    let hub = Hub::serve(&scratch, Quirk::None);
    scratch.run("convert tiny -o a.gguf", 0);
    fs::create_dir(scratch.path("donor")).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::rename(scratch.path("tiny").join(name), scratch.path("donor").join(name)).unwrap();
    }
    scratch.write("donor/config.json", json!({ "architectures": ["GPTNeoXForCausalLM"] }).to_string());
    scratch.write("donor/model.safetensors", "never read");

    scratch.run("convert tiny -o b.gguf", 2).says(&["tokenizer.json", "--tokenizer SRC"]);
    hub.run(&scratch, "convert tiny -o b.gguf --tokenizer org/tiny", 2).says(&["org/tiny", "tokenizer.json"]);
    scratch.run("convert tiny -o b.gguf --tokenizer org/donor", 3).says(&["not in the cache"]);
    hub.run(&scratch, "convert tiny -o b.gguf --tokenizer org/donor", 0);
    assert_eq!(hub.bytes_served(".safetensors"), 0);

    let ids =
        |source: &str| scratch.json(&format!("run {source} -n 0 -p the<|end|>"), 0)["prompt_ids"].clone();
    assert_eq!(ids("b.gguf"), ids("a.gguf"));
    assert_eq!(ids("tiny --tokenizer org/donor"), ids("a.gguf"));
    scratch.run("run org/donor", 3).says(&["not in the cache"]);
}
