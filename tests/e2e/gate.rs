//! The gate can fail: each kind of damage, in each container, is caught and named.

use std::fs::File;

use denforge_formats::{Container, Tensor, Value, Writer};

use crate::fixture::{QUICK, Scratch, VOCABULARY};

const CONTAINERS: [&str; 2] = ["gguf", "den"];

fn quantized(container: &str) -> (Scratch, String) {
    let scratch = Scratch::new();
    let file = format!("a.{container}");
    scratch.run(&format!("quantize tiny -o {file} --method fast {QUICK}"), 0);
    (scratch, file)
}

/// Overwrites bytes of a file in place, as a failing disk would: `at` counts from where `landmark` first lies.
fn damage(scratch: &Scratch, file: &str, landmark: &[u8], at: usize, with: &[u8]) -> String {
    let mut bytes = scratch.read(file);
    let name = format!("damaged-{file}");
    let start = bytes.windows(landmark.len()).position(|window| window == landmark).unwrap() + at;
    bytes[start..start + with.len()].copy_from_slice(with);
    scratch.write(&name, bytes);
    name
}

/// Writes a changed copy with fresh checksums, as a faulty converter would.
pub fn miswrite(scratch: &Scratch, file: &str, change: impl FnOnce(&mut Container)) -> String {
    let mut container = Container::open(&scratch.path(file)).unwrap();
    let name = format!("wrong-{file}");
    change(&mut container);
    let path = scratch.path(&name);
    let infos = container.tensors.iter().map(|(name, tensor)| tensor.info(name));
    let out = File::create(&path).unwrap();
    let mut writer = Writer::new(container.kind, container.metadata.clone(), infos).unwrap();
    container
        .tensors
        .iter()
        .for_each(|(name, tensor)| writer.put(std::slice::from_ref(&out), &path, name, tensor).unwrap());
    writer.finish(&[out], &path).unwrap();
    name
}

pub fn edit_list(container: &mut Container, key: &str, edit: impl FnOnce(&mut Vec<Value>)) {
    let Some(Value::Array(kind, mut items)) = container.metadata.value(key).cloned() else {
        panic!("{key} is no list")
    };
    edit(&mut items);
    container.metadata.set(key, Value::Array(kind, items));
}

#[track_caller]
pub fn rejected(scratch: &Scratch, file: &str, subject: &str) -> serde_json::Value {
    let report = scratch.json(&format!("verify {file} --reference tiny {QUICK}"), 1);
    assert_eq!(report["passed"], false);
    assert!(
        report["failures"].as_array().unwrap().iter().any(|failure| failure["subject"] == subject),
        "{file}: {report:#}"
    );
    report
}

/// A coarse file of this size is run in 16-bit integers.
#[test]
fn a_large_coarse_file_has_the_kld_of_its_f32_logits() {
    const WINDOW: usize = 128;
    let scratch = Scratch::with_width(4096);
    // Each capital is a token, and the printable bytes follow two special tokens.
    let mut random = fastrand::Rng::with_seed(1);
    let text: Vec<u8> = (0..WINDOW).map(|_| random.u8(b'A'..=b'Z')).collect();
    let ids = text.iter().flat_map(|byte| u32::from(byte - b'!' + 2).to_le_bytes());
    scratch.write("ids", Vec::from_iter(ids));
    scratch.write("text", text.repeat(2));
    let report =
        scratch.json(&format!("quantize tiny -o a.gguf --method fast --text text --ctx {WINDOW}"), 0);

    let [source, file] = ["tiny", "a.gguf"].map(|model| {
        scratch.run(&format!("logits {model} --tokens ids --activations f32 -o out.f32 --force"), 0);
        scratch.floats("out.f32")
    });
    let softmax = |logits: &[f32], row: usize| {
        let weights = logits[row * VOCABULARY..][..VOCABULARY].iter().map(|&logit| f64::from(logit).exp());
        let total: f64 = weights.clone().sum();
        Vec::from_iter(weights.map(|weight| weight / total))
    };
    let kld_of = |row| -> f64 {
        softmax(&source, row).iter().zip(softmax(&file, row)).map(|(p, q)| p * (p / q).ln()).sum()
    };
    let scored = WINDOW / 2..WINDOW - 1;
    let expected = scored.clone().map(kld_of).sum::<f64>() / scored.len() as f64;
    let found = report["kld"]["mean"].as_f64().unwrap();
    assert!((found / expected - 1.0).abs() < 1e-3, "{found} for {expected}");
}

#[test]
fn an_exact_f32_copy_scores_zero() {
    let scratch = Scratch::new();
    for container in CONTAINERS {
        let report =
            scratch.json(&format!("quantize tiny -o a.{container} --type f32 --max-kld 0 {QUICK}"), 0);
        assert!(
            report["kld"]["max"] == 0.0 && report["kld"]["mean"] == 0.0 && report["same_top_token"] == 1.0,
            "{report}"
        );
    }
}

#[test]
fn damaged_tiles_scales_and_norms_are_named_with_or_without_a_reference() {
    for container in CONTAINERS {
        let (scratch, file) = quantized(container);
        let tensors = Container::open(&scratch.path(&file)).unwrap().tensors;
        let up = "blk.1.ffn_up.weight";
        let norm = "blk.0.ffn_norm.weight";
        let start = |name: &str| &tensors[name].data()[..32];
        let scale = tensors[up].scales()[0];
        let scale_subject = if container == "gguf" { "blk.1.ffn_up.scale" } else { up };
        // GGUF keeps the scale after the tensor, and .den in each tile.
        let scale_at = if container == "gguf" { tensors[up].data().len() } else { 152 };
        for (landmark, at, with, subject, problem) in [
            (start(up), 20, &[!start(up)[20]][..], up, "checksum"),
            (start(up), 1, &[start(up)[1] ^ 1], up, "checksum"),
            (start(up), 0, &[0x7F], up, "not a number"),
            (start(up), scale_at, &(2.0 * scale).to_le_bytes(), scale_subject, "tensor scale"),
            (start(norm), 8, &3.0_f32.to_le_bytes(), norm, "checksum"),
            (start(norm), 8, &f32::NAN.to_le_bytes(), norm, "index 2"),
        ] {
            let damaged = damage(&scratch, &file, landmark, at, with);
            rejected(&scratch, &damaged, subject);
            scratch.run(&format!("verify {damaged}"), 1).says(&["FAILED", subject, problem]);
            scratch.run(&format!("run {damaged} -p a"), 2).says(&[&damaged, subject]);
        }
    }
}

#[test]
fn wrong_tiles_scales_and_norms_are_named_even_under_valid_checksums() {
    let refill = |tensor: &Tensor| {
        let mut data = tensor.data().to_vec();
        data[..4].fill(0x7E);
        Tensor::new(tensor.encoding(), tensor.shape().to_vec(), data)
            .unwrap()
            .with_scales(tensor.scales().to_vec())
            .unwrap()
    };
    let rescale = |tensor: &Tensor| tensor.clone().with_scales(vec![2.0 * tensor.scales()[0]]).unwrap();
    let reverse = |tensor: &Tensor| tensor.reordered(|index| 127 - index);
    type Change = fn(&Tensor) -> Tensor;
    let changes: [(&str, Change, Option<&str>); 3] = [
        ("blk.0.attn_v.weight", refill, None),
        ("blk.1.ffn_down.weight", rescale, Some("blk.1.ffn")),
        ("blk.1.attn_norm.weight", reverse, None),
    ];
    for container in CONTAINERS {
        let (scratch, file) = quantized(container);
        for (name, change, layer) in changes {
            let wrong = miswrite(&scratch, &file, |container| {
                container.tensors[name] = change(&container.tensors[name])
            });
            let report = rejected(&scratch, &wrong, name);
            assert!(layer.is_none_or(|layer| report["first_divergent_layer"] == layer), "{report:#}");
        }
    }
}

#[test]
fn a_wrong_rope_key_is_named() {
    for container in CONTAINERS {
        let (scratch, file) = quantized(container);
        let key = "llama.rope.freq_base";
        rejected(
            &scratch,
            &damage(&scratch, &file, key.as_bytes(), key.len() + 4, &12346.0_f32.to_le_bytes()),
            key,
        );
        let report = rejected(
            &scratch,
            &miswrite(&scratch, &file, |container| container.metadata.set(key, 10.0_f32)),
            key,
        );
        assert_eq!(report["first_divergent_layer"], "blk.0.attn");
        let scaled = miswrite(&scratch, &file, |container| {
            container.metadata.set("llama.rope.scaling.factor", 2.0_f32)
        });
        rejected(&scratch, &scaled, "llama.rope.scaling.factor");
    }
}

#[test]
fn a_wrong_tokenizer_is_named() {
    let changes: [fn(&mut Container); 5] = [
        |container| edit_list(container, "tokenizer.ggml.tokens", |tokens| tokens.swap(200, 201)),
        |container| edit_list(container, "tokenizer.ggml.merges", |merges| drop(merges.pop())),
        |container| edit_list(container, "tokenizer.ggml.token_type", |kinds| kinds[1] = 1.into()),
        |container| container.metadata.set("tokenizer.ggml.pre", "unheard-of"),
        |container| container.metadata.set("tokenizer.ggml.eos_token_id", 9_u32),
    ];
    for container in CONTAINERS {
        let (scratch, file) = quantized(container);
        rejected(&scratch, &damage(&scratch, &file, "Ġthe".as_bytes(), 2, b"eht"), "tokenizer");
        for change in changes {
            rejected(&scratch, &miswrite(&scratch, &file, change), "tokenizer");
        }
        let retemplated =
            miswrite(&scratch, &file, |container| container.metadata.set("tokenizer.chat_template", "x"));
        scratch
            .run(&format!("verify {retemplated} --reference tiny {QUICK}"), 0)
            .says(&["warning: the chat template differs"]);
    }
}

#[test]
fn a_missing_tensor_fails_the_structure_check() {
    let (scratch, file) = quantized("gguf");
    let wrong =
        miswrite(&scratch, &file, |container| drop(container.tensors.shift_remove("blk.1.attn_k.weight")));
    scratch.run(&format!("verify {wrong}"), 1).says(&["blk.1.attn_k.weight is missing"]);
}

#[test]
fn folded_scales_pass_only_where_they_cancel() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf --type f32", 0);
    for (head_factor, code, message) in [(0.5, 0, "folded"), (0.7, 1, "output_norm.weight")] {
        let folded = miswrite(&scratch, "a.gguf", |container| {
            container.metadata.remove_prefixed("denforge.");
            for (name, factor) in [("output_norm.weight", 2.0), ("output.weight", head_factor)] {
                let values: Vec<f32> =
                    container.tensors[name].to_f32().iter().map(|value| value * factor).collect();
                container.tensors[name] =
                    Tensor::from_f32(container.tensors[name].shape().to_vec(), &values).unwrap();
            }
        });
        scratch.run(&format!("verify {folded} --reference tiny {QUICK}"), code).says(&[message]);
    }
}

#[test]
fn a_file_over_the_limit_is_kept_as_rejected_and_an_older_output_stays() {
    let scratch = Scratch::new();
    scratch.write("a.gguf", "older");
    scratch
        .run(&format!("quantize tiny -o a.gguf --force --method fast --max-kld 1e-6 {QUICK}"), 1)
        .says(&["FAILED a.gguf.rejected", "over the limit"]);
    assert_eq!(scratch.files(), ["a.gguf", "a.gguf.rejected", "tiny"]);
    assert_eq!(scratch.read("a.gguf"), b"older");
}
