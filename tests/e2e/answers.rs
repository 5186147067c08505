//! Conversations, answers, long windows and reference packs.

use serde_json::{Value, json};

use crate::fixture::{QUICK, Scratch};

const TEMPLATE: &str = "{% for m in messages %}<|user|>{{ m.content }}<|end|>\n{% endfor %}\
                        {% if add_generation_prompt %}<|user|>{% endif %}";

fn with_template() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("tiny/chat_template.jinja", TEMPLATE);
    scratch.run("convert tiny -o a.gguf --type q4_0 --no-verify", 0);
    scratch
}

fn mean(report: &Value) -> f64 {
    report["kld"]["mean"].as_f64().unwrap()
}

#[test]
fn only_the_assistants_tokens_are_scored_and_each_has_its_whole_conversation() {
    let scratch = with_template();
    let score = |opening: &str| {
        let turns = [("user", opening), ("assistant", "12345"), ("user", "0000000"), ("assistant", "678")];
        let messages = turns.map(|(role, content)| json!({ "role": role, "content": content }));
        scratch.write("chat.jsonl", json!({ "messages": messages }).to_string());
        scratch.json("verify a.gguf --reference tiny --text chat.jsonl --ctx 8 --max-kld 9", 0)
    };
    let [first, second] = ["7", "8"].map(|digit| score(&(digit.to_owned() + &"9".repeat(600))));
    // Each digit is a token, and so is each end of a turn.
    assert_eq!(first["scored_tokens"], 10);
    assert_ne!(mean(&first), mean(&second));
}

#[test]
fn answers_do_not_depend_on_the_memory_and_a_copy_gives_the_sources() {
    let scratch = with_template();
    scratch.run("convert tiny -o copy.gguf", 0);
    let line = format!("verify copy.gguf a.gguf --reference tiny {QUICK} --answer-tokens 40");
    let files = scratch.json(&line, 0)["files"].take();
    let [copy, rounded] = [0, 1].map(|index| &files[index]["answers"]);
    assert!(mean(copy) < 1e-9 && copy["same_start"] == 1.0 && copy["file"] == copy["reference"], "{copy}");
    assert!(mean(rounded) > 1e-4 && rounded["same_start"].as_f64().unwrap() < 1.0, "{rounded}");
    let kinds = Vec::from_iter(copy["kinds"].as_array().unwrap().iter().map(|kind| kind["kind"].clone()));
    assert_eq!(kinds, ["conversation", "code", "mathematics", "tool calls", "languages"]);

    scratch.write("prompts.txt", "One\r\n\r\nTwo\r\nThree and more\r\n");
    let line = format!("verify a.gguf --reference tiny {QUICK} --prompts prompts.txt --answer-tokens 40");
    let free = scratch.json(&line, 0)["answers"].take();
    let tight = scratch.json(&format!("{line} --threads 1 --max-memory 66MB"), 0)["answers"].take();
    assert_eq!(free["answers"], 3);
    assert_eq!((&free["scored_tokens"], &free["file"]), (&tight["scored_tokens"], &tight["file"]));
    scratch.run(&format!("{line} --report a.md --report a.html"), 0).says(&["same start", "broken calls"]);
    for page in ["a.md", "a.html"] {
        assert!(String::from_utf8(scratch.read(page)).unwrap().contains("In chat"), "{page}");
    }
}

#[test]
fn bad_prompts_are_refused_before_any_work() {
    let scratch = with_template();
    let long = json!({ "prompt": "9".repeat(2000) }).to_string();
    for (content, cause) in
        [("{\"prompt\":\"a\"}\n{\"body\":1}", "record 2"), ("", "no records"), (&long, "context")]
    {
        scratch.write("p.jsonl", content);
        scratch.run("verify a.gguf --reference tiny --prompts p.jsonl", 2).says(&["p.jsonl", cause]);
    }
    scratch.run("verify a.gguf --answers", 2).says(&["--reference"]);
    scratch.run("quantize tiny -o b.gguf --answers --no-verify", 2).says(&["--no-verify"]);
}

#[test]
fn a_window_longer_than_the_embedded_text_is_filled_and_plotted() {
    let scratch = with_template();
    let report = scratch.json("verify a.gguf --reference tiny --ctx 40000 --report a.html --max-kld 9", 0);
    assert_eq!(report["scored_tokens"], 19_999);
    let page = String::from_utf8(scratch.read("a.html")).unwrap();
    assert!(
        page.contains("KLD by position") && page.contains("1 to 2500") && page.contains("37501 to 40000")
    );
}

#[test]
fn neighbours_differ_by_more_than_noise_only_if_they_do() {
    let scratch = with_template();
    scratch.run("convert tiny -o b.gguf --type q8_0 --no-verify", 0);
    scratch.run("convert b.gguf -o c.den", 0);
    let report = scratch.json(&format!("verify c.den a.gguf b.gguf --reference tiny {QUICK}"), 0);
    let [first, second] = [0, 1].map(|index| &report["neighbours"][index]);
    assert!(first["smaller"] == "a.gguf" && first["significant"] == true, "{first}");
    assert!(second["significant"] == false, "{second}");
}

#[test]
fn a_pack_stands_in_for_the_source_and_catches_damage() {
    let scratch = with_template();
    scratch.run("quantize tiny -o fp4.gguf --activations fp4 --calib-tokens 512 --no-verify", 0);
    let line =
        "verify a.gguf --reference tiny --ctx 64 --windows 40 --answer-tokens 16 --save-reference pack";
    let full = scratch.json(line, 0);
    scratch.run(line, 2).says(&["pack", "--force"]);
    let damage = |name: &str, edit: fn(&mut crate::fixture::Weights)| {
        scratch.edit_weights(edit);
        scratch.run(&format!("convert tiny -o {name}.gguf --type q4_0 --no-verify"), 0);
    };
    damage("zeroed", |weights| weights.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1.fill(0.0));
    damage("swapped", |weights| {
        let [a, b] = [0, 1].map(|layer| format!("model.layers.{layer}.self_attn.k_proj.weight"));
        let first = weights.insert(a.clone(), weights[&b].clone()).unwrap();
        weights.insert(b, first);
    });
    std::fs::remove_dir_all(scratch.path("tiny")).unwrap();

    let packed = scratch.json("verify a.gguf --reference pack --answers", 0);
    for (found, expected) in [(&packed, &full), (&packed["answers"], &full["answers"])] {
        assert!((mean(found) / mean(expected) - 1.0).abs() < 0.03, "{found} {expected}");
    }
    assert_eq!(packed["same_top_token"], full["same_top_token"]);
    assert_eq!(packed["answers"]["file"], full["answers"]["file"]);
    scratch.run("verify fp4.gguf --reference pack", 0).says(&["not checked", "channel scales"]);
    scratch.run("verify zeroed.gguf --reference pack", 1).says(&["blk.1.ffn_up.weight", "zeros"]);
    scratch.run("verify swapped.gguf --reference pack", 1).says(&["blk.0.attn_k.weight", "unrelated"]);
    scratch.run("edit a.gguf -o b.gguf --set llama.rope.freq_base=99", 0);
    scratch.run("verify b.gguf --reference pack", 1).says(&["freq_base"]);
    scratch.run("verify a.gguf --reference pack --ctx 9", 2).says(&["pack", "--ctx"]);

    let whole = scratch.read("pack");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..12 {
        scratch.write("cut", &whole[..random.usize(..whole.len() - 64)]);
        scratch.run("verify a.gguf --reference cut", 2).says(&["cut"]);
    }
    scratch.flip("pack", 100);
    scratch.run("verify a.gguf --reference pack", 2).says(&["pack", "again"]);
}

#[test]
fn a_ladders_pack_holds_none_of_the_users_text() {
    let scratch = Scratch::new();
    scratch.write("private.txt", "0123456789".repeat(60));
    let ladder = format!("quantize tiny --type q8_0,q4_0 --method fast {QUICK}");
    scratch.run(&format!("{ladder} -o plain"), 0);
    scratch.run(&format!("{ladder} -o own --text private.txt"), 0);
    scratch.assert_same("own/tiny.reference", "plain/tiny.reference");
    scratch.run("verify own/tiny-Q4_0.gguf --reference own/tiny.reference", 0).says(&["mean KLD"]);
}
