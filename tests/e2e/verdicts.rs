//! Files as other tools write them, with no checksums to go by: damage fails, and sound ones pass.

use denforge_formats::{Container, Tensor};
use serde_json::json;

use crate::fixture::{QUICK, Scratch};
use crate::gate::{edit_list, miswrite, rejected};

type Change = fn(&mut Container);

pub fn foreign(scratch: &Scratch, file: &str, change: impl FnOnce(&mut Container)) -> String {
    miswrite(scratch, file, |container| {
        container.metadata.remove_prefixed("denforge.");
        change(container);
    })
}

fn rewrite(container: &mut Container, name: &str, change: impl FnOnce(&mut Vec<u8>, usize)) {
    let tensor = &container.tensors[name];
    let mut data = tensor.data().to_vec();
    change(&mut data, tensor.row_bytes());
    container.tensors[name] = Tensor::new(tensor.encoding(), tensor.shape().to_vec(), data).unwrap();
}

fn swap(container: &mut Container, first: &str, second: &str) {
    let moved = container.tensors[first].clone();
    container.tensors[first] = std::mem::replace(&mut container.tensors[second], moved);
}

/// For types with an F16 scale before each 18 bytes.
fn halve(data: &mut [u8]) {
    for block in data.chunks_mut(18) {
        let scale = half::f16::from_le_bytes([block[0], block[1]]).to_f32();
        block[..2].copy_from_slice(&half::f16::from_f32(scale / 2.0).to_le_bytes());
    }
}

#[test]
fn damage_to_several_tensors_is_not_taken_for_a_fold() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf --type iq4_nl --no-verify", 0);
    let sound =
        scratch.json(&format!("verify {} --reference tiny {QUICK}", foreign(&scratch, "a.gguf", |_| ())), 0);
    assert!(sound["max_kld"].as_f64() < Some(5.0 * sound["control"]["kld"].as_f64().unwrap()), "{sound:#}");
    assert!(sound["summary"].as_str().unwrap().contains("times that of plain rounding"));

    const OUTPUTS: [&str; 2] = ["blk.0.attn_output.weight", "blk.1.attn_output.weight"];
    const DOWNS: [&str; 2] = ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"];
    const GATE_AND_UP: [&str; 2] = ["blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"];
    const ROTATED: [&str; 2] = ["blk.0.attn_q.weight", "blk.0.attn_k.weight"];
    let unpermute: Change = |file| {
        for name in ROTATED {
            file.tensors[name] =
                file.tensors[name].reordered(|row| row / 32 * 32 + row % 16 * 2 + row % 32 / 16);
        }
    };
    let cases: [(&[&str], Change); 5] = [
        (&OUTPUTS, |file| OUTPUTS.iter().for_each(|name| rewrite(file, name, |data, _| data.fill(0)))),
        (&DOWNS, |file| DOWNS.iter().for_each(|name| rewrite(file, name, |data, _| halve(data)))),
        (&GATE_AND_UP, |file| swap(file, GATE_AND_UP[0], GATE_AND_UP[1])),
        (&ROTATED, unpermute),
        (&["token_embd.weight"], |file| {
            rewrite(file, "token_embd.weight", |data, row| data[row..2 * row].fill(0))
        }),
    ];
    for (names, change) in cases {
        let wrong = foreign(&scratch, "a.gguf", change);
        names.iter().for_each(|name| drop(rejected(&scratch, &wrong, name)));
    }
}

#[test]
fn one_coarse_tensor_does_not_excuse_the_fine_ones() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf --type q8_0 --tensor-type blk.0.attn_k=iq4_nl --no-verify", 0);
    let wrong = foreign(&scratch, "a.gguf", |file| swap(file, "blk.0.attn_v.weight", "blk.1.attn_v.weight"));
    rejected(&scratch, &wrong, "blk.1.attn_v.weight");
}

#[test]
fn wrong_stops_ends_and_added_tokens_fail() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/tokenizer.json", |json| {
        let mut added = json["added_tokens"][1].clone();
        added["id"] = json!(266);
        added["content"] = json!("<tool_call>");
        added["special"] = json!(false);
        json["added_tokens"].as_array_mut().unwrap().push(added);
    });
    scratch.run("convert tiny -o a.gguf", 0);
    let changes: [Change; 7] = [
        |file| file.metadata.set("tokenizer.ggml.eot_token_id", 260_u32),
        |file| file.metadata.set("tokenizer.ggml.eom_token_id", 260_u32),
        |file| file.metadata.set("tokenizer.ggml.eos_token_id", 1_u32),
        |file| file.metadata.set("tokenizer.ggml.add_eos_token", true),
        |file| {
            file.metadata.set("tokenizer.ggml.bos_token_id", 1_u32);
            file.metadata.set("tokenizer.ggml.add_bos_token", true);
        },
        |file| edit_list(file, "tokenizer.ggml.token_type", |kinds| kinds[266] = 1.into()),
        |file| edit_list(file, "tokenizer.ggml.tokens", |tokens| tokens[266] = "[PAD266]".into()),
    ];
    for change in changes {
        rejected(&scratch, &foreign(&scratch, "a.gguf", change), "tokenizer");
    }
}

#[test]
fn a_lost_template_fails_and_another_one_is_a_warning_in_every_form() {
    const KEY: &str = "tokenizer.chat_template";
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf", 0);
    rejected(&scratch, &foreign(&scratch, "a.gguf", |file| drop(file.metadata.remove(KEY))), KEY);
    rejected(&scratch, &foreign(&scratch, "a.gguf", |file| file.metadata.set(KEY, "{% if %}")), KEY);
    let other = foreign(&scratch, "a.gguf", |file| file.metadata.set(KEY, "{{ messages[0].content }}"));
    for report in ["r.html", "r.md"] {
        let found = scratch.json(&format!("verify {other} --reference tiny {QUICK} --report {report}"), 0);
        assert!(found["warnings"][0].as_str().unwrap().contains("chat template differs"));
        assert!(String::from_utf8(scratch.read(report)).unwrap().contains("chat template differs"));
    }
    let both = scratch.json(&format!("verify a.gguf {other} --reference tiny {QUICK}"), 0);
    assert!(both["files"][0]["warnings"] == json!([]) && both["files"][1]["warnings"] != json!([]));
}

#[test]
fn the_token_that_ends_a_turn_is_a_stop_token_from_the_start() {
    let scratch = Scratch::new();
    scratch.write("tiny/chat_template.jinja", "{% for m in messages %}{{ m.content }}<|user|>{% endfor %}");
    assert_eq!(scratch.json("convert tiny -o a.gguf", 0)["warnings"], json!([]));
    assert_eq!(scratch.json("inspect a.gguf", 0)["metadata"]["tokenizer.ggml.eot_token_id"], 1);
    scratch.run("edit a.gguf --stop-token <|user|> -o b.gguf", 0);
    scratch.run(&format!("verify a.gguf b.gguf --reference tiny {QUICK}"), 0);
    scratch.run("edit a.gguf --stop-token <|end|> -o c.gguf", 0);
    rejected(&scratch, "c.gguf", "tokenizer");
}

#[test]
fn scales_of_the_cache_and_other_names_of_a_pre_tokenizer_load() {
    let scratch = Scratch::new();
    scratch.run("convert tiny -o a.gguf --splitter qwen2", 0);
    let theirs = foreign(&scratch, "a.gguf", |file| {
        file.metadata.set("tokenizer.ggml.pre", "deepseek-r1-qwen");
        for name in ["blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"] {
            file.tensors.insert(name.to_owned(), Tensor::from_f32(vec![1], &[0.5]).unwrap());
        }
    });
    scratch.run(&format!("verify {theirs} --reference a.gguf {QUICK}"), 0);
}
