//! Writes a compressed-tensors checkpoint: NVFP4 weights with 16-bit activations, for transformers and vLLM.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::safetensors::SINGLE_FILE;
use denforge_formats::split::take_apart;
use denforge_formats::{Encoding, Error, Result, Tensor, TensorInfo, bail, ensure, file, fp4, invalid};
use denforge_quantize::{Choice, TypeRules};
use denforge_runtime::Model;
use denforge_runtime::tokenizer::VOCABULARY_FILES;
use serde_json::{Value, json};

use crate::hub::TOKENIZER_SETTINGS;

/// The folder's layout, fixed before any weight is rounded.
pub struct Export {
    header: Vec<u8>,
    /// Where each of the file's tensors starts.
    offsets: HashMap<String, u64>,
    config: String,
    pub bytes: u64,
}

/// The format has NVFP4 linear layers and floating point, and nothing between.
pub fn restrict(model: &Model, rules: &TypeRules, choices: &mut [Choice]) -> Result<()> {
    let path = model.path.display();
    ensure!(
        model.container().is_none(),
        "{path}: an export needs the config and names of a checkpoint; give its folder or id"
    );
    let is_llama = model.arch.metadata().get("general.architecture")? == Some("llama");
    ensure!(is_llama, "{path}: only Llama can be exported as compressed-tensors; write a GGUF or a .den");
    ensure!(
        rules.default == Some(Encoding::NVFP4),
        "compressed-tensors is written as NVFP4; use quantize, with no other --type"
    );
    for (spec, choice) in model.specs.iter().zip(choices) {
        ensure!(
            choice.source.is_float(),
            "{path}: {} is already {}; export from the unquantized checkpoint",
            spec.name,
            choice.source
        );
        let packs = choice.target.encoding == Encoding::NVFP4 && choice.target.scaled;
        match rules.named(&spec.name).filter(|_| spec.role != Role::Float) {
            Some(named) if !named.is_float() && !packs => {
                bail!("compressed-tensors cannot hold {} as {named}; use nvfp4 or bf16", spec.name)
            }
            None if !packs => {
                (choice.target.encoding, choice.target.scaled, choice.instead_of) =
                    (choice.source, false, choice.instead_of.filter(|&wanted| wanted == Encoding::NVFP4))
            }
            _ => {}
        }
    }
    Ok(())
}

/// Name, safetensors type, shape and size.
type Entry = (String, &'static str, Vec<usize>, usize);

/// The tensors that stand for one of the model's.
fn entries(name: &str, info: &TensorInfo) -> Result<Vec<Entry>> {
    if info.encoding.is_float() {
        return Ok(vec![(name.to_owned(), info.encoding.name(), info.shape.clone(), info.byte_len()?)]);
    }
    let part = |suffix: &str, kind, divisor: usize| {
        (
            format!("{name}_{suffix}"),
            kind,
            vec![info.shape[0], info.columns() / divisor],
            info.elements() / divisor,
        )
    };
    Ok(vec![
        part("packed", "U8", 2),
        part("scale", "F8_E4M3", fp4::GROUP),
        (format!("{name}_global_scale"), "F32", vec![1], 4),
    ])
}

fn config(model: &Model, choices: &[Choice]) -> Result<String> {
    let is_left = |(spec, choice): &(&TensorSpec, &Choice)| {
        matches!(spec.role, Role::Linear { .. } | Role::Head) && choice.target.encoding.is_float()
    };
    let left = model
        .specs
        .iter()
        .zip(choices)
        .filter(is_left)
        .filter_map(|(spec, _)| spec.plain_source()?.strip_suffix(".weight"));
    let has_head = model.specs.iter().any(|spec| spec.role == Role::Head);
    let weights = json!({
        "num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": fp4::GROUP, "symmetric": true, "dynamic": false,
    });
    let mut config = file::read_json(&model.path.join("config.json"))?;
    config["tie_word_embeddings"] = json!(!has_head);
    config["quantization_config"] = json!({
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": { "group_0": { "targets": ["Linear"], "format": "nvfp4-pack-quantized", "weights": weights } },
        "ignore": left.chain((!has_head).then_some("lm_head")).collect::<Vec<_>>(),
    });
    Ok(format!("{config:#}\n"))
}

impl Export {
    pub fn new(model: &Model, choices: &[Choice]) -> Result<Self> {
        let mut all = Vec::new();
        for (spec, choice) in model.specs.iter().zip(choices) {
            all.extend(
                spec.plain_source()
                    .map(|name| entries(name, &choice.target))
                    .transpose()?
                    .unwrap_or_default(),
            );
        }
        // Wider types go first, which keeps every tensor aligned.
        all.sort_by_key(|(_, _, shape, bytes)| std::cmp::Reverse(bytes / shape.iter().product::<usize>()));
        let (mut listed, mut offsets, mut end) =
            (json!({ "__metadata__": { "format": "pt" } }), HashMap::new(), 0);
        for (name, kind, shape, bytes) in all {
            listed[&name] =
                json!({ "dtype": kind, "shape": shape, "data_offsets": [end, end + bytes as u64] });
            offsets.insert(name, end);
            end += bytes as u64;
        }
        let mut text = Value::to_string(&listed).into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
        Ok(Self { bytes: header.len() as u64 + end, header, offsets, config: config(model, choices)? })
    }

    /// Writes everything but the tensors into `folder`, which errors call `path`.
    pub fn begin(&self, model: &Model, folder: &Path, path: &Path) -> Result<File> {
        ensure!(
            model.tokenizer_path.is_dir(),
            "{}: an export copies tokenizer files; name a folder or an id",
            model.tokenizer_path.display()
        );
        let failed = |error| Error::writing(path, &error);
        for name in TOKENIZER_SETTINGS
            .into_iter()
            .chain(VOCABULARY_FILES)
            .filter(|name| file::is_present(&model.tokenizer_path.join(name)))
        {
            fs::write(folder.join(name), file::read(&model.tokenizer_path.join(name))?).map_err(failed)?;
        }
        fs::write(folder.join("config.json"), &self.config).map_err(failed)?;
        let mut weights = File::create(folder.join(SINGLE_FILE)).map_err(failed)?;
        weights.write_all(&self.header).map_err(failed)?;
        Ok(weights)
    }

    pub fn put(&self, mut file: &File, path: &Path, spec: &TensorSpec, tensor: &Tensor) -> Result<()> {
        let Some(name) = spec.plain_source() else { return Ok(()) };
        let tensor = spec.in_source_order(tensor);
        let mut write = |name: &str, bytes: &[u8]| {
            let offset = self.offsets.get(name).ok_or_else(|| invalid!("{name} is not in the plan"))?;
            let written = file
                .seek(SeekFrom::Start(self.header.len() as u64 + offset))
                .and_then(|_| file.write_all(bytes));
            written.map_err(|error| Error::writing(path, &error))
        };
        if tensor.encoding().is_float() {
            return write(name, tensor.data());
        }
        let [codes, scales] = take_apart(&tensor)?;
        write(&format!("{name}_packed"), &codes)?;
        write(&format!("{name}_scale"), &scales)?;
        write(&format!("{name}_global_scale"), &tensor.scale_of_row(0).recip().to_le_bytes())
    }
}
