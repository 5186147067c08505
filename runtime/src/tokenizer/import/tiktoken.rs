//! Kimi's tiktoken.model, as the tokenizer.json that stands for it. Each line has a token's bytes and its id.

use std::collections::HashMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use denforge_formats::{Result, file, invalid};
use serde_json::{Map, Value, json};

/// The file does not say how text is split. Kimi's own Python does.
pub const SPLITTER: &str = "kimi-k2";
/// They follow the listed tokens, and have a name of their own unless the settings give one.
const RESERVED_TOKENS: usize = 256;

/// The letter that stands for each byte in byte-level BPE: its own if that is visible, or else the next from 256.
fn alphabet() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let is_visible = |byte: u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    (0..=u8::MAX).filter_map(|byte| if is_visible(byte) { Some(byte.into()) } else { spare.next() }).collect()
}

/// Where a token's last merge joins it: tiktoken merges the neighbours that give the lowest id, again and again.
fn last_joint(token: &[u8], ids: &HashMap<&[u8], usize>) -> Option<usize> {
    let mut bounds = Vec::from_iter(0..=token.len());
    while bounds.len() > 3 {
        let merged = |at: usize| Some((*ids.get(&token[bounds[at - 1]..bounds[at + 1]])?, at));
        let (_, at) = (1..bounds.len() - 1).filter_map(merged).min()?;
        bounds.remove(at);
    }
    (bounds.len() == 3).then(|| bounds[1])
}

/// `rows` is the size of the embedding.
pub fn read(path: &Path, settings: &Value, rows: usize) -> Result<Value> {
    let parse = |line: &str| {
        let (token, id) = line.split_once(' ')?;
        Some((id.parse::<usize>().ok()?, BASE64_STANDARD.decode(token).ok()?))
    };
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(file::read_text(path)?.lines()).filter(|(_, line)| !line.is_empty()) {
        let wrong =
            || invalid!("{}: line {number} is not a token and its id; download it again", path.display());
        tokens.push(parse(line).ok_or_else(wrong)?);
    }
    tokens.sort();
    let ids: HashMap<&[u8], usize> = tokens.iter().map(|(id, token)| (&token[..], *id)).collect();
    let alphabet = alphabet();
    let spell = |bytes: &[u8]| String::from_iter(bytes.iter().map(|&byte| alphabet[usize::from(byte)]));
    let vocabulary: Map<_, _> = tokens.iter().map(|(id, token)| (spell(token), json!(id))).collect();
    let merge = |(_, token): &(usize, Vec<u8>)| {
        let (left, right) = token.split_at(last_joint(token, &ids)?);
        Some([spell(left), spell(right)])
    };
    let reserved = |id: usize| {
        let named = settings["added_tokens_decoder"][id.to_string()]["content"].as_str();
        json!({ "id": id, "content": named.map_or(format!("<|reserved_token_{id}|>"), str::to_owned), "special": true })
    };
    Ok(json!({
        "added_tokens": Vec::from_iter((tokens.len()..rows).take(RESERVED_TOKENS).map(reserved)),
        "pre_tokenizer": { "type": "ByteLevel" },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": Vec::from_iter(tokens.iter().filter_map(merge)) },
    }))
}
