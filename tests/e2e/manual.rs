//! The manual's table of JSON fields, against what the commands print.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::fixture::{QUICK, Scratch};

const MANUAL: &str = include_str!("../../docs/commands.md");

/// The words in backticks in these rows of the table.
fn documented(rows: &[&str]) -> BTreeSet<&'static str> {
    let table = MANUAL.split_once("## JSON").unwrap().1;
    let row =
        |label: &&str| table.lines().find_map(|line| line.strip_prefix(&format!("| {label} |"))).unwrap();
    rows.iter().chain(&["any"]).map(row).flat_map(|row| row.split('`').skip(1).step_by(2)).collect()
}

fn fields(json: &Value, found: &mut BTreeSet<String>) {
    for item in json.as_array().into_iter().flatten() {
        fields(item, found);
    }
    for (name, value) in json.as_object().into_iter().flatten() {
        found.insert(name.clone());
        // A model's own keys, and the cache, which has its own page.
        if !(value.is_object() && ["metadata", "kv"].contains(&name.as_str())) {
            fields(value, found);
        }
    }
}

#[test]
fn the_table_has_every_field_that_is_printed_and_no_other() {
    let scratch = Scratch::of("qwen35moe");
    scratch.write("ids", [7, 0, 0, 0]);
    let cases: [(&str, &[&str], &[&str]); 11] = [
        (
            &format!("quantize tiny -o a.gguf --calib-tokens 128 {QUICK}"),
            &["verify", "quantize, convert", "`memory`"],
            &["subject", "problem"],
        ),
        ("quantize tiny -o b.gguf --dry-run", &["with `--dry-run`", "`memory`"], &["rule"]),
        (
            &format!("verify a.gguf a.gguf --reference tiny {QUICK}"),
            &["verify", "verify with several files"],
            &["subject", "problem"],
        ),
        (
            &format!("verify a.gguf --reference tiny {QUICK} --answer-tokens 2"),
            &["verify", "`answers`"],
            &["subject", "problem"],
        ),
        ("edit a.gguf --set general.name=B -o b.gguf", &["edit"], &[]),
        (
            "diff a.gguf b.gguf",
            &["diff"],
            &["name", "changed_tiles", "tiles", "-o", "added", "removed", "changed"],
        ),
        ("inspect a.gguf", &["inspect"], &["{\"length\": N}"]),
        ("run a.gguf -p a -n 2 --draft 0", &["run"], &["length", "context", "stop_token", "--draft 0"]),
        ("bench a.gguf --repetitions 1", &["bench"], &[]),
        ("logits a.gguf --tokens ids -o out.f32", &["logits"], &[]),
        ("inspect nothing.gguf", &["any, after an error"], &[]),
    ];
    // The last column is what a row names beside the fields of this output.
    for (line, rows, others) in cases {
        let output = scratch.command(&format!("{line} --json")).output().unwrap();
        let mut printed = BTreeSet::new();
        fields(&serde_json::from_slice(&output.stdout).unwrap(), &mut printed);
        let documented = documented(rows);
        let missing: Vec<_> = printed.iter().filter(|name| !documented.contains(name.as_str())).collect();
        let is_spurious =
            |name: &&&str| !printed.contains(**name) && !others.contains(name) && **name != "null";
        let spurious: Vec<_> = documented.iter().filter(is_spurious).collect();
        assert!(
            missing.is_empty() && spurious.is_empty(),
            "{line}: {missing:?} are missing, {spurious:?} spurious"
        );
    }
}
