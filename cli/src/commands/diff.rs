//! `diff`.

use denforge_convert::{Claims, Update, public};
use denforge_formats::differential::{Changes, TensorChange};
use denforge_formats::{Container, Result, Tensor};
use denforge_runtime::Progress;
use serde_json::json;

use super::Report;
use crate::arguments::Diff;
use crate::terminal::Terminal;
use crate::text::{one_line, size};

fn weights(tensor: &Tensor) -> u64 {
    (tensor.rows() * tensor.columns()) as u64
}

fn kind_of_change<T>(sides: &[Option<T>; 2]) -> &'static str {
    match sides {
        [None, _] => "added",
        [_, None] => "removed",
        _ => "changed",
    }
}

pub fn diff(options: &Diff, terminal: &Terminal) -> Result<Report> {
    let old = Container::open(&options.old)?;
    let mut new = Container::open(&options.new)?;
    if options.output.is_some() {
        public::keys(&mut new.metadata);
    }
    let files = [&old, &new];
    let update = options
        .output
        .as_deref()
        .map(|path| Update::new(files[0], files[1], path, Claims::new(options.force), terminal))
        .transpose()?;
    terminal.begin("comparing tensors", files[1].tensors.values().map(weights).sum());
    let changes = Changes::between(files[0], files[1], |tensor| terminal.advance(weights(tensor)));
    let bytes = update.map(|update| update.write(&changes, terminal)).transpose()?;

    let mut text = String::new();
    let mut keys = Vec::new();
    let mut tensors = Vec::new();
    let mut show = |name: &str, sides: &[Option<String>; 2], more: &str| {
        let mut shown: Vec<&str> = sides.iter().flatten().map(String::as_str).collect();
        shown.dedup();
        text += &one_line(&format!("{:8} {name}: {}{more}", kind_of_change(sides), shown.join(" -> ")));
        text.push('\n');
    };
    for (key, values) in &changes.keys {
        let sides = values.map(|value| value.map(ToString::to_string));
        show(key, &sides, "");
        keys.push(json!({ "key": key, "change": kind_of_change(&sides), "old": sides[0], "new": sides[1] }));
    }
    for (name, change) in &changes.tensors {
        let describe = |tensor: &Tensor| format!("{} {:?}", tensor.encoding().canonical(), tensor.shape());
        let sides = files.map(|file| file.tensors.get(*name).map(describe));
        let mut entry =
            json!({ "name": name, "change": kind_of_change(&sides), "old": sides[0], "new": sides[1] });
        let mut more = String::new();
        if let TensorChange::Edited { tiles, all, rescaled, .. } = change {
            more = format!(
                ", {} of {all} tiles{}",
                tiles.len(),
                if *rescaled { " and the tensor scale" } else { "" }
            );
            entry["changed_tiles"] = json!(tiles.len());
            entry["tiles"] = json!(all);
        }
        show(name, &sides, &more);
        tensors.push(entry);
    }
    let identical = keys.is_empty() && tensors.is_empty();
    text += &format!(
        "{} key(s) and {} of {} tensors differ\n",
        keys.len(),
        tensors.len(),
        files[1].tensors.len()
    );
    let file = options.output.as_ref().map(|path| path.to_string_lossy());
    text.extend(
        file.as_ref().zip(bytes).map(|(file, bytes)| format!("wrote {}, {}\n", one_line(file), size(bytes))),
    );
    let json =
        json!({ "identical": identical, "metadata": keys, "tensors": tensors, "file": file, "bytes": bytes });
    Ok(Report::passing(text, json))
}
