//! `inspect`.

use std::path::Path;

use denforge_convert::Located;
use denforge_formats::{Container, Encoding, Layout, Metadata, Result, TensorInfo, Value};
use denforge_runtime::Progress;
use serde_json::json;

use super::Report;
use crate::library::PlannedTensor;
use crate::terminal::Terminal;
use crate::text::{line, one_line, size, type_counts};

/// Longer lists, such as vocabularies, are given by their length.
const MAX_JSON_ITEMS: usize = 512;

struct Contents {
    kind: String,
    bytes: u64,
    metadata: Metadata,
    /// Each with its first tensor scale.
    tensors: Vec<(TensorInfo, Option<f32>)>,
}

fn read(path: &Path, tokenizer: Option<&Path>, terminal: &Terminal) -> Result<Contents> {
    let source = Located::find_headers(path, None, false, terminal)?;
    contents(&source, tokenizer, terminal).map_err(|error| source.explain(error))
}

fn contents(source: &Located, tokenizer: Option<&Path>, terminal: &Terminal) -> Result<Contents> {
    if !source.path.is_dir() && tokenizer.is_none() {
        let Container { kind, bytes, metadata, tensors, header_faults, .. } = Container::open(&source.path)?;
        header_faults.iter().for_each(|fault| terminal.warn(&fault.to_string()));
        // Scales lie among the weights.
        let has_scales = !source.lacks_weights();
        return Ok(Contents {
            kind: kind.to_string(),
            bytes,
            metadata,
            tensors: tensors
                .iter()
                .map(|(name, tensor)| {
                    (tensor.info(name), tensor.scales().first().copied().filter(|_| has_scales))
                })
                .collect(),
        });
    }
    let model = source.open_with(tokenizer, terminal)?;
    Ok(Contents {
        kind: model.format(),
        bytes: model
            .weight_files()
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|status| status.len())
            .sum(),
        metadata: if model.has_tokenizer() { model.metadata()? } else { model.arch.file_metadata() },
        tensors: model.specs.iter().map(|spec| Ok((model.info(spec)?, None))).collect::<Result<_>>()?,
    })
}

pub fn inspect(path: &Path, tokenizer: Option<&Path>, terminal: &Terminal) -> Result<Report> {
    let Contents { kind, bytes, metadata, tensors } = read(path, tokenizer, terminal)?;
    let infos: Vec<TensorInfo> = tensors.iter().map(|(info, _)| info.clone()).collect();
    let weights: usize = infos.iter().map(TensorInfo::elements).sum();
    let bits_per_weight = 8.0 * bytes as f64 / weights.max(1) as f64;

    let mut text = one_line(&path.to_string_lossy()) + "\n";
    text += &line("container", &kind);
    text +=
        &line("size", format!("{}, {weights} weights, {bits_per_weight:.2} bits per weight", size(bytes)));
    text += &line("tensors", type_counts(infos.iter().map(|info| info.encoding.name())));
    text += "\nMetadata\n";
    for (key, value) in metadata.iter() {
        text += &format!("  {:<44} {}\n", one_line(key), one_line(&value.to_string()));
    }
    text += "\nTensors\n";
    let mut listed = Vec::new();
    for (info, scale) in &tensors {
        let layout = match info.encoding {
            Encoding::Nvfp4(Layout::TilesS) => Some("S"),
            Encoding::Nvfp4(Layout::TilesN) => Some("N"),
            _ => None,
        };
        let shape = format!("{:?}", info.shape);
        let stored = info.byte_len()? as u64;
        text +=
            &format!("  {:<40} {:<7} {shape:<18} {:>10}", one_line(&info.name), info.encoding, size(stored));
        text.extend(layout.map(|layout| format!("  layout {layout}")));
        text.extend(scale.map(|scale| format!("  scale {scale:.4e}")));
        text += "\n";
        let mut entry = json!(PlannedTensor::new(info));
        entry["bytes"] = json!(stored);
        entry["layout"] = json!(layout);
        listed.push(entry);
    }
    let json = json!({
        "container": kind,
        "bytes": bytes,
        "weights": weights,
        "bits_per_weight": bits_per_weight,
        "metadata": metadata.iter().map(|(key, value)| (key.to_owned(), to_json(value))).collect::<serde_json::Map<_, _>>(),
        "tensors": listed,
    });
    Ok(Report::passing(text, json))
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Integer(_, number) => json!(serde_json::Number::from_i128(*number)),
        // Through its shortest decimal, so that 1e-5 does not become 9.999999747378752e-6.
        Value::F32(number) => json!(number.to_string().parse::<f64>().ok()),
        Value::F64(number) => json!(number),
        Value::Bool(flag) => json!(flag),
        Value::String(text) => json!(text),
        Value::Array(_, items) if items.len() > MAX_JSON_ITEMS => json!({ "length": items.len() }),
        Value::Array(_, items) => items.iter().map(to_json).collect(),
    }
}
