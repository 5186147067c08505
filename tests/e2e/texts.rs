//! Calibration and evaluation text as JSON, JSON Lines and conversations.

use serde_json::{Value, json};

use crate::fixture::Scratch;

fn documents() -> Vec<String> {
    (0..12).map(|number| format!("Entry {number} is on the {} other things in there.", number * 37)).collect()
}

fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\r\n\r\n")).collect()
}

fn score(scratch: &Scratch, name: &str, content: &str) -> Value {
    scratch.write(name, content);
    scratch.json(&format!("verify tiny --reference tiny --ctx 32 --text {name}"), 0)["perplexity"].take()
}

#[test]
fn records_score_and_calibrate_as_their_plain_text_does() {
    let scratch = Scratch::new();
    let plain = score(&scratch, "plain.txt", &documents().join("\n\n"));
    let records = || documents().into_iter().map(|text| json!({ "id": 1, "text": text }));
    assert_eq!(score(&scratch, "a.jsonl", &lines(records())), plain);
    assert_eq!(score(&scratch, "no-extension", &lines(records())), plain);
    assert_eq!(score(&scratch, "a.json", &format!("\u{FEFF}{:#}", json!(documents()))), plain);
    let with = |text: Value| {
        score(&scratch, "gaps.jsonl", &lines([json!({ "text": text })].into_iter().chain(records())))
    };
    assert_eq!(with(Value::Null), with(json!("")));
    assert_ne!(score(&scratch, "json.txt", &lines(records())), plain);
    for (text, output) in [("plain.txt", "a.gguf"), ("a.jsonl", "b.gguf")] {
        scratch.run(&format!("quantize tiny -o {output} --calib {text} --calib-tokens 256 --no-verify"), 0);
    }
    scratch.assert_same("a.gguf", "b.gguf");
}

#[test]
fn conversations_go_through_the_models_template() {
    let scratch = Scratch::new();
    let chats = |record: fn(String) -> Value| lines(documents().into_iter().map(record));
    let usual = chats(|text| json!({ "messages": [{ "role": "user", "content": text }] }));
    let expected = score(&scratch, "a.jsonl", &usual);
    for other in [
        chats(|text| json!({ "conversations": [{ "from": "human", "value": text }] })),
        chats(|text| json!([{ "role": "user", "content": [{ "type": "text", "text": text }] }])),
        chats(|text| json!({ "prompt": text, "completion": "which this template leaves out" })),
    ] {
        assert_eq!(score(&scratch, "a.jsonl", &other), expected, "{other}");
    }
    scratch.write("tiny/chat_template.jinja", "{{ eos_token }}{{ messages[0].content }}");
    assert_ne!(score(&scratch, "a.jsonl", &usual), expected);
}

#[test]
fn a_record_without_text_is_named() {
    let scratch = Scratch::new();
    for (content, cause) in [
        ("{\"text\":\"a\"}\n{\"body\":1}", "record 2"),
        ("{\"text\":\"a\"}\n{\"te", "line 2"),
        ("", "no records"),
    ] {
        scratch.write("a.jsonl", content);
        scratch.run("quantize tiny -o a.gguf --calib a.jsonl", 2).says(&["a.jsonl", cause, "`text`"]);
    }
}
