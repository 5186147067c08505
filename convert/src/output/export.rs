//! Writes a compressed-tensors checkpoint: NVFP4 weights with 16-bit activations, for transformers and vLLM.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use denforge_archs::{Role, TensorSpec};
use denforge_formats::positioned::{crc_at, write_at};
use denforge_formats::safetensors::{CHECKSUM_PREFIX, SINGLE_FILE};
use denforge_formats::split::take_apart;
use denforge_formats::{
    Checksum, Encoding, Error, Result, Tensor, TensorInfo, bail, ensure, file, fp4, invalid,
};
use denforge_quantize::{Choice, TypeRules};
use denforge_runtime::Model;
use denforge_runtime::tokenizer::Folders;
use serde_json::{Value, json};

use super::Layout;

/// The folder's layout, fixed before any weight is rounded.
pub struct Export {
    /// The header's JSON, with a checksum of zero for each tensor that is not whole yet.
    listed: Value,
    data_start: u64,
    /// Where each of the file's tensors lies in the data.
    spans: HashMap<String, Range<u64>>,
    matrices: HashMap<String, Matrix>,
    tokenizer: Folders,
    config: String,
    bytes: u64,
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
    let is_dense = model.specs.iter().all(|spec| spec.parts() == 1);
    ensure!(
        is_llama && is_dense,
        "{path}: only Llama can be exported as compressed-tensors; write a GGUF or a .den"
    );
    ensure!(
        rules.default == Some(Encoding::NVFP4),
        "compressed-tensors is written as NVFP4; use quantize, with no other --type"
    );
    for (spec, choice) in model.specs.iter().zip(&mut *choices) {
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
                choice.target.encoding = choice.source;
                choice.target.scaled = false;
                choice.instead_of = choice.instead_of.filter(|&wanted| wanted == Encoding::NVFP4);
            }
            _ => {}
        }
    }
    // vLLM fuses the layers that share an input, and refuses a checkpoint that packs only some of them.
    let input = |spec: &TensorSpec| match spec.role {
        Role::Linear { group } => Some((spec.stage, group)),
        _ => None,
    };
    let left = model.specs.iter().zip(&*choices).filter(|(_, choice)| choice.target.encoding.is_float());
    let left: HashMap<_, _> =
        left.filter_map(|(spec, choice)| Some((input(spec)?, choice.target.encoding))).collect();
    for (spec, choice) in model.specs.iter().zip(choices).filter(|(_, choice)| choice.target.scaled) {
        if let Some(&encoding) = input(spec).and_then(|input| left.get(&input)) {
            choice.target.encoding = encoding;
            choice.target.scaled = false;
        }
    }
    Ok(())
}

/// One tensor of the safetensors file.
struct Entry {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    bytes: usize,
}

/// The tensors that stand for one of the model's.
fn entries(name: &str, info: &TensorInfo) -> Result<Vec<Entry>> {
    if info.encoding.is_float() {
        let dtype = info.encoding.name();
        return Ok(vec![Entry {
            name: name.to_owned(),
            dtype,
            shape: info.shape.clone(),
            bytes: info.byte_len()?,
        }]);
    }
    let part = |suffix: &str, dtype, divisor: usize| Entry {
        name: format!("{name}_{suffix}"),
        dtype,
        shape: vec![info.shape[0], info.columns() / divisor],
        bytes: info.elements() / divisor,
    };
    let global = Entry { name: format!("{name}_global_scale"), dtype: "F32", shape: vec![1], bytes: 4 };
    Ok(vec![part("packed", "U8", 2), part("scale", "F8_E4M3", fp4::GROUP), global])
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
    let mut config = model.config().cloned().unwrap_or_default();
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
        let mut all = Vec::new();
        let mut matrices = HashMap::new();
        for (spec, Choice { target, .. }) in model.specs.iter().zip(choices) {
            let own = spec.plain_source().map(|name| entries(name, target)).transpose()?.unwrap_or_default();
            let stored = own.iter().map(|entry| entry.name.clone()).collect();
            let rows_left = target.elements() / target.columns();
            matrices
                .insert(spec.name.clone(), Matrix { spec: spec.clone(), stored, rows_left, receipt: None });
            all.extend(own);
        }
        // Wider types go first, which keeps every tensor aligned.
        all.sort_by_key(|entry| std::cmp::Reverse(entry.bytes / entry.shape.iter().product::<usize>()));
        let mut listed = json!({ "__metadata__": { "format": "pt" } });
        let mut spans = HashMap::new();
        let mut end = 0;
        for Entry { name, dtype, shape, bytes } in all {
            listed[&name] =
                json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes as u64] });
            set_checksum(&mut listed, &name, 0);
            spans.insert(name, end..end + bytes as u64);
            end += bytes as u64;
        }
        let data_start = header(&listed).len() as u64;
        let tokenizer = model.tokenizer_folders.clone();
        let config = config(model, choices)?;
        Ok(Self { bytes: data_start + end, listed, data_start, spans, matrices, tokenizer, config })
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
}

impl Layout for Export {
    fn file_bytes(&self) -> Vec<u64> {
        vec![self.bytes]
    }

    fn paths(&self, output: &Path) -> Vec<PathBuf> {
        vec![output.to_owned()]
    }

    fn prepare(&self, folder: &Path, path: &Path) -> Result<Vec<PathBuf>> {
        ensure!(
            self.tokenizer.own.is_dir(),
            "{}: an export copies tokenizer files; name a folder or an id",
            self.tokenizer.own.display()
        );
        let failed = |error| Error::writing(path, &error);
        fs::create_dir_all(folder).map_err(failed)?;
        for (name, from) in self.tokenizer.files() {
            let to = folder.join(name);
            fs::create_dir_all(to.parent().unwrap_or(folder)).map_err(failed)?;
            fs::write(to, file::read(&from)?).map_err(failed)?;
        }
        fs::write(folder.join("config.json"), &self.config).map_err(failed)?;
        Ok(vec![folder.join(SINGLE_FILE)])
    }

    /// The rows must be whole heads.
    fn put(&mut self, files: &[File], path: &Path, name: &str, rows: &Tensor) -> Result<()> {
        let file = &files[0];
        let matrix = self.matrices.get_mut(name).filter(|matrix| matrix.rows_left >= rows.rows());
        let matrix = matrix.ok_or_else(|| invalid!("{name} is not in the plan"))?;
        let rows = matrix.spec.in_source_order(rows);
        let failed = |error| Error::writing(path, &error);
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

    fn checksum(&self, name: &str) -> Option<Checksum> {
        self.matrices.get(name)?.receipt
    }

    fn recall(&mut self, files: &[File], name: &str, receipt: Checksum) {
        if self.read_back(&files[0], name).ok() == Some(receipt) {
            self.matrices.entry(name.to_owned()).and_modify(|matrix| matrix.receipt = Some(receipt));
        }
    }

    fn finish(self: Box<Self>, files: &[File], path: &Path) -> Result<()> {
        if let Some((name, _)) = self.matrices.iter().find(|(_, matrix)| matrix.receipt.is_none()) {
            bail!("{name} was planned but never written");
        }
        write_at(&files[0], &header(&self.listed), 0).map_err(|error| Error::writing(path, &error))
    }
}
