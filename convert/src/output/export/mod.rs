//! Writes a compressed-tensors checkpoint, for transformers and vLLM.

mod config;
mod files;
mod pieces;
mod settings;
mod types;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use denforge_archs::{Checkpoint, PROCESSOR_FILES, SavedTensor, TensorSpec};
use denforge_formats::safetensors::INDEX_FILE;
use denforge_formats::{Checksum, Context, Error, Metadata, Result, Tensor, bail, ensure, file, invalid};
use denforge_quantize::Choice;
use denforge_runtime::Model;
use denforge_runtime::tokenizer::Folders;
use denforge_runtime::transform::ChannelSteps;

use super::Layout;
use crate::source::card::CREDIT_KEYS;
use config::Modules;
pub use files::keys_in;
use files::{Entry, Files, Notes};
use pieces::{Contents, Piece};
pub use types::{align_fp4_inputs, restrict};

/// Files of this size are quick to upload again, and the hub takes them.
const USUAL_SHARD_BYTES: u64 = 5_000_000_000;
/// A tower's tensor is copied in pieces, so that little of it is in memory at once.
const COPIED_BYTES: usize = 4 << 20;

/// The folder's layout, fixed before any weight is rounded.
pub struct Export {
    files: Files,
    matrices: HashMap<String, Matrix>,
    copied: Vec<SavedTensor>,
    tokenizer: Folders,
    /// The files that prepare images and sound, by their names.
    processors: Vec<(String, PathBuf)>,
    config: String,
    scales: ChannelSteps,
}

/// One of the model's tensors.
struct Matrix {
    spec: TensorSpec,
    /// For each part.
    pieces: Vec<Vec<Piece>>,
    part_rows: usize,
    rows_done: usize,
    receipt: Option<Checksum>,
}

impl Matrix {
    fn new(
        checkpoint: &Checkpoint,
        spec: &TensorSpec,
        choice: &Choice,
        modules: &mut Modules,
    ) -> Result<Self> {
        let part_rows = choice.target.elements() / choice.target.columns() / spec.parts();
        let mut pieces = Vec::new();
        for part in 0..spec.parts() {
            let mut own = Vec::new();
            if let Some(place) = spec.saved_place(checkpoint, part, !choice.target.encoding.is_float())? {
                if part == 0 {
                    modules.add(spec, choice, &place.name);
                }
                own = Piece::all(&place, choice);
            }
            own.extend(spec.saved_factors(checkpoint).map(|name| Piece::factor(name, part, spec.parts())));
            pieces.push(own);
        }
        Ok(Self { spec: spec.clone(), pieces, part_rows, rows_done: 0, receipt: None })
    }

    fn read_back(&self, layout: &Files, files: &[File]) -> io::Result<Checksum> {
        let mut all = crc32fast::Hasher::new();
        for piece in self.pieces.iter().flatten() {
            all.update(&layout.crc(files, &piece.entry.name, piece.span.clone())?.to_le_bytes());
        }
        Ok(Checksum { data: all.finalize(), scales: 0 })
    }
}

fn entry_of(SavedTensor { name, shape, tensor }: &SavedTensor) -> Entry {
    let encoding = tensor.encoding();
    Entry {
        name: name.clone(),
        dtype: encoding.name(),
        shape: shape.clone(),
        value_bytes: encoding.bits() as usize / 8,
    }
}

/// What its card will need, as a GGUF has it in its keys.
fn notes_from(metadata: &Metadata) -> Notes {
    let wanted = metadata.iter().filter(|(key, _)| CREDIT_KEYS.iter().any(|start| key.starts_with(start)));
    let text = |key: &str| Some((key.to_owned(), metadata.get::<&str>(key).ok()??.to_owned()));
    wanted.filter_map(|(key, _)| text(key)).collect()
}

impl Export {
    pub fn new(
        model: &Model,
        choices: &[Choice],
        metadata: &Metadata,
        shard_bytes: Option<u64>,
    ) -> Result<Self> {
        let path = model.path.display();
        let (checkpoint, source_config) =
            model.checkpoint().ok_or_else(|| invalid!("{path}: is no checkpoint"))?;
        let mut modules = Modules::new(model.arch.vllm_needs());
        let mut entries = Vec::new();
        let mut matrices = HashMap::new();
        for (spec, choice) in model.specs.iter().zip(choices) {
            let matrix = Matrix::new(checkpoint, spec, choice, &mut modules).within(&path)?;
            entries.extend(matrix.pieces.iter().flatten().map(|piece| piece.entry.clone()));
            matrices.insert(spec.name.clone(), matrix);
        }
        let copied = checkpoint.saved_as_they_are(&model.specs).within(&path)?;
        entries.extend(copied.iter().map(entry_of));
        let locate = |name: &str| {
            let mut paths = model.folders().into_iter().map(|folder| folder.join(name));
            Some((name.to_owned(), paths.find(|path| file::is_present(path))?))
        };
        Ok(Self {
            files: Files::new(entries, notes_from(metadata), shard_bytes.unwrap_or(USUAL_SHARD_BYTES)),
            matrices,
            copied,
            tokenizer: model.tokenizer_folders.clone(),
            processors: PROCESSOR_FILES.into_iter().filter_map(locate).collect(),
            config: modules.config(source_config),
            scales: ChannelSteps::read(metadata),
        })
    }
}

impl Layout for Export {
    fn file_bytes(&self) -> Vec<u64> {
        self.files.bytes()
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
        let names = self.files.names();
        // A stopped job may have had other shards.
        for older in file::names_in(folder)
            .iter()
            .filter(|name| name.contains(".safetensors") && !names.contains(name))
        {
            fs::remove_file(folder.join(older)).map_err(failed)?;
        }
        for (name, from) in self.tokenizer.files().iter().chain(&self.processors) {
            let to = folder.join(name);
            fs::create_dir_all(to.parent().unwrap_or(folder)).map_err(failed)?;
            fs::write(to, settings::contents_of(from)?).map_err(failed)?;
        }
        fs::write(folder.join("config.json"), &self.config).map_err(failed)?;
        if !self.scales.is_empty() {
            fs::write(folder.join(ChannelSteps::FILE), serde_json::json!(self.scales).to_string())
                .map_err(failed)?;
        }
        if let Some(index) = self.files.index() {
            fs::write(folder.join(INDEX_FILE), index).map_err(failed)?;
        }
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }

    /// The rows must be one of the tensor's runs, or a whole part.
    fn put(&mut self, files: &[File], path: &Path, name: &str, rows: &Tensor) -> Result<()> {
        let failed = |error| Error::writing(path, &error);
        let matrix = self
            .matrices
            .get_mut(name)
            .filter(|matrix| matrix.rows_done < matrix.pieces.len() * matrix.part_rows);
        let matrix = matrix.ok_or_else(|| invalid!("{name} is not in the plan"))?;
        let saved = matrix.spec.as_saved(rows)?.with_mark(rows.mark());
        let contents = Contents::of(&saved)?;
        let first = matrix.rows_done % matrix.part_rows;
        for piece in &matrix.pieces[matrix.rows_done / matrix.part_rows] {
            let bytes = contents.bytes(piece)?;
            let (place, bytes) = piece.share(&bytes, first..first + rows.rows());
            if !bytes.is_empty() {
                self.files.write(files, &piece.entry.name, place, bytes).map_err(failed)?;
            }
        }
        matrix.rows_done += rows.rows();
        if matrix.rows_done == matrix.pieces.len() * matrix.part_rows {
            matrix.receipt = Some(matrix.read_back(&self.files, files).map_err(failed)?);
        }
        Ok(())
    }

    fn checksum(&self, name: &str) -> Option<Checksum> {
        self.matrices.get(name)?.receipt
    }

    fn recall(&mut self, files: &[File], name: &str, receipt: Checksum) {
        if let Some(matrix) = self.matrices.get_mut(name) {
            matrix.receipt = matrix.read_back(&self.files, files).ok().filter(|&found| found == receipt);
        }
    }

    fn finish(self: Box<Self>, files: &[File], path: &Path) -> Result<()> {
        if let Some((name, _)) = self.matrices.iter().find(|(_, matrix)| matrix.receipt.is_none()) {
            bail!("{name} was planned but never written");
        }
        let failed = |error| Error::writing(path, &error);
        for SavedTensor { name, tensor, .. } in &self.copied {
            for (index, piece) in tensor.data().chunks(COPIED_BYTES).enumerate() {
                self.files.write(files, name, (index * COPIED_BYTES) as u64, piece).map_err(failed)?;
                tensor.release();
            }
        }
        self.files.write_headers(files).map_err(failed)
    }
}
