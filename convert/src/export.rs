//! Writes a compressed-tensors checkpoint: NVFP4 weights with 16-bit activations, for transformers and vLLM.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use denforge_archs::{Role, TensorSpec};
use denforge_formats::positioned::{crc_at, write_at};
use denforge_formats::safetensors::CHECKSUM_PREFIX;
use denforge_formats::split::take_apart;
use denforge_formats::{
    Checksum, Encoding, Error, Result, Tensor, TensorInfo, bail, ensure, file, fp4, invalid,
};
use denforge_quantize::{Choice, TypeRules};
use denforge_runtime::Model;
use denforge_runtime::tokenizer::{MERGES_FILE, VOCABULARY_FILES};
use serde_json::{Value, json};

use crate::hub::TOKENIZER_SETTINGS;

/// The folder's layout, fixed before any weight is rounded.
pub struct Export {
    /// The header's JSON, with a checksum of zero for each tensor that is not whole yet.
    listed: Value,
    data_start: u64,
    /// Where each of the file's tensors lies in the data.
    spans: HashMap<String, Range<u64>>,
    matrices: HashMap<String, Matrix>,
    tokenizer: PathBuf,
    config: String,
    pub bytes: u64,
}

/// One of the model's tensors.
struct Matrix {
    spec: TensorSpec,
    /// The file's tensors that stand for it.
    stored: Vec<String>,
    rows_left: usize,
    receipt: Option<Checksum>,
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

fn header(listed: &Value) -> Vec<u8> {
    let mut text = listed.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

fn set_checksum(listed: &mut Value, name: &str, crc: u32) {
    listed["__metadata__"][format!("{CHECKSUM_PREFIX}{name}")] = json!(format!("{crc:08x}"));
}

impl Export {
    pub fn new(model: &Model, choices: &[Choice]) -> Result<Self> {
        let (mut all, mut matrices) = (Vec::new(), HashMap::new());
        for (spec, Choice { target, .. }) in model.specs.iter().zip(choices) {
            let own = spec.plain_source().map(|name| entries(name, target)).transpose()?.unwrap_or_default();
            let (stored, rows_left) =
                (own.iter().map(|entry| entry.0.clone()).collect(), target.elements() / target.columns());
            matrices
                .insert(spec.name.clone(), Matrix { spec: spec.clone(), stored, rows_left, receipt: None });
            all.extend(own);
        }
        // Wider types go first, which keeps every tensor aligned.
        all.sort_by_key(|(_, _, shape, bytes)| std::cmp::Reverse(bytes / shape.iter().product::<usize>()));
        let (mut listed, mut spans, mut end) =
            (json!({ "__metadata__": { "format": "pt" } }), HashMap::new(), 0);
        for (name, kind, shape, bytes) in all {
            listed[&name] =
                json!({ "dtype": kind, "shape": shape, "data_offsets": [end, end + bytes as u64] });
            set_checksum(&mut listed, &name, 0);
            spans.insert(name, end..end + bytes as u64);
            end += bytes as u64;
        }
        let (data_start, tokenizer) = (header(&listed).len() as u64, model.tokenizer_path.clone());
        let config = config(model, choices)?;
        Ok(Self { bytes: data_start + end, listed, data_start, spans, matrices, tokenizer, config })
    }

    /// Puts the config and the tokenizer into `folder`, which errors call `path`.
    pub fn write_small_files(&self, folder: &Path, path: &Path) -> Result<()> {
        ensure!(
            self.tokenizer.is_dir(),
            "{}: an export copies tokenizer files; name a folder or an id",
            self.tokenizer.display()
        );
        let failed = |error| Error::writing(path, &error);
        fs::create_dir_all(folder).map_err(failed)?;
        let names = TOKENIZER_SETTINGS.into_iter().chain(VOCABULARY_FILES).chain([MERGES_FILE]);
        for name in names.filter(|name| file::is_present(&self.tokenizer.join(name))) {
            fs::write(folder.join(name), file::read(&self.tokenizer.join(name))?).map_err(failed)?;
        }
        fs::write(folder.join("config.json"), &self.config).map_err(failed)
    }

    /// Stores the next rows of one of the model's tensors. They must be whole heads.
    pub fn put(&mut self, file: &File, path: &Path, name: &str, rows: &Tensor) -> Result<()> {
        let matrix = self.matrices.get_mut(name).filter(|matrix| matrix.rows_left >= rows.rows());
        let matrix = matrix.ok_or_else(|| invalid!("{name} is not in the plan"))?;
        let (rows, failed) = (matrix.spec.in_source_order(rows), |error| Error::writing(path, &error));
        let packed = if rows.encoding().is_float() { None } else { Some(take_apart(&rows)?) };
        let by_rows =
            packed.as_ref().map_or_else(|| vec![rows.data()], |[codes, scales]| vec![codes, scales]);
        for (stored, bytes) in matrix.stored.iter().zip(by_rows) {
            let offset = self.spans[stored].end - (matrix.rows_left * bytes.len() / rows.rows()) as u64;
            write_at(file, bytes, self.data_start + offset).map_err(failed)?;
        }
        if let [_, _, scale] = &matrix.stored[..] {
            let divisor = rows.scale_of_row(0).recip().to_le_bytes();
            write_at(file, &divisor, self.data_start + self.spans[scale].start).map_err(failed)?;
        }
        matrix.rows_left -= rows.rows();
        if matrix.rows_left == 0 {
            let receipt = self.read_back(file, name).map_err(failed)?;
            self.matrices.entry(name.to_owned()).and_modify(|matrix| matrix.receipt = Some(receipt));
        }
        Ok(())
    }

    /// Enters the checksums of what stands for a tensor in the header, and gives their own.
    fn read_back(&mut self, file: &File, name: &str) -> std::io::Result<Checksum> {
        let mut all = crc32fast::Hasher::new();
        for stored in self.matrices.get(name).into_iter().flat_map(|matrix| &matrix.stored) {
            let span = &self.spans[stored];
            let crc = crc_at(file, self.data_start + span.start, span.end - span.start)?;
            set_checksum(&mut self.listed, stored, crc);
            all.update(&crc.to_le_bytes());
        }
        Ok(Checksum { data: all.finalize(), scales: 0 })
    }

    pub fn receipt(&self, name: &str) -> Option<Checksum> {
        self.matrices.get(name)?.receipt
    }

    pub fn recall(&mut self, file: &File, name: &str, receipt: Checksum) {
        if self.read_back(file, name).ok() == Some(receipt) {
            self.matrices.entry(name.to_owned()).and_modify(|matrix| matrix.receipt = Some(receipt));
        }
    }

    /// Writes the header, without which the file is not safetensors.
    pub fn finish(self, file: &File, path: &Path) -> Result<()> {
        if let Some((name, _)) = self.matrices.iter().find(|(_, matrix)| matrix.receipt.is_none()) {
            bail!("{name} was planned but never written");
        }
        write_at(file, &header(&self.listed), 0).map_err(|error| Error::writing(path, &error))
    }
}
