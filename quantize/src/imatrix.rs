//! llama.cpp's importance matrices, as GGUF or in the older binary form: each input's mean square.

use std::collections::HashMap;
use std::path::Path;

use denforge_archs::TensorSpec;
use denforge_formats::{Container, Context, Result, Tensor, bail, ensure, file, invalid};
use denforge_runtime::Model;

use crate::{Choice, MIN_TOKENS};

struct Entry {
    /// A row of sums for each matrix.
    sums: Vec<f32>,
    /// Tokens for each matrix, where the file says.
    counts: Vec<f32>,
}

pub struct Imatrix {
    pub name: String,
    pub checksum: u32,
    entries: HashMap<String, Entry>,
}

impl Imatrix {
    /// `None` for a file that is something else, such as text.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        // A pipe can be read only once, and the text reader needs that turn.
        if !path.metadata().is_ok_and(|status| status.is_file() && status.len() > 0) {
            return Ok(None);
        }
        let bytes = file::map(path)?;
        let entries = if bytes.starts_with(b"GGUF") {
            from_gguf(&Container::open(path)?)
        } else if is_legacy(&bytes) {
            from_legacy(&bytes).ok_or_else(|| invalid!("is an importance matrix that is cut short"))
        } else {
            return Ok(None);
        };
        let entries = entries.within(path.display()).remedy("give a text, or a file from llama-imatrix")?;
        let is_damaged = |entry: &Entry| entry.sums.iter().any(|sum| !(sum.is_finite() && *sum >= 0.0));
        if let Some(name) = entries.iter().filter(|(_, entry)| is_damaged(entry)).map(|(name, _)| name).min()
        {
            let path = path.display();
            bail!("{path}: {name} has a negative or non-finite importance; run llama-imatrix again");
        }
        Ok(Some(Self { name: path.display().to_string(), checksum: crc32fast::hash(&bytes), entries }))
    }

    /// The tensor's own, or else that of the fused tensor which held it when the matrix was made.
    fn entry(&self, name: &str, fused_name: Option<&str>) -> Option<&Entry> {
        self.entries.get(name).or_else(|| self.entries.get(fused_name?))
    }

    /// Refuses the matrix of another model. Returns the searched tensors that it does not cover.
    pub fn check<'a>(&self, model: &Model, choices: &'a [Choice]) -> Result<Vec<&'a str>> {
        let mut missing = Vec::new();
        let mut covered = 0;
        for choice in choices.iter().filter(|choice| choice.is_searched()) {
            let name = &choice.target.name;
            let columns = choice.target.columns();
            let spec = model.spec(name);
            let Some(entry) = self.entry(name, spec.and_then(TensorSpec::fused_name)) else {
                missing.push(name.as_str());
                continue;
            };
            let matrices = spec.map_or(1, |spec| spec.matrices());
            let found = entry.sums.len();
            ensure!(
                found == matrices * columns,
                "{}: has {found} values for {name}, which needs {}; use the matrix made for this model",
                self.name,
                matrices * columns
            );
            covered += 1;
        }
        ensure!(
            covered > 0 || missing.is_empty(),
            "{}: covers none of this model's tensors; use the matrix made for it",
            self.name
        );
        Ok(missing)
    }

    /// The importance of one matrix's inputs, unless too few tokens reached it.
    pub fn of(&self, spec: &TensorSpec, matrix: usize, columns: usize) -> Option<&[f32]> {
        let entry = self.entry(&spec.name, spec.fused_name())?;
        let reached = entry.counts.get(matrix).is_none_or(|&count| count >= MIN_TOKENS as f32);
        entry.sums.chunks_exact(columns).nth(matrix).filter(|_| reached)
    }
}

fn from_gguf(container: &Container) -> Result<HashMap<String, Entry>> {
    let mut entries = HashMap::new();
    for (name, sums) in &container.tensors {
        let Some(name) = name.strip_suffix(".in_sum2") else { continue };
        let counts = container.tensors.get(&format!("{name}.counts")).map_or_else(Vec::new, Tensor::to_f32);
        entries.insert(name.to_owned(), Entry { sums: sums.to_f32(), counts });
    }
    ensure!(!entries.is_empty(), "is a GGUF but no importance matrix");
    Ok(entries)
}

/// It has no magic number: a count of entries, and the length of the first one's name.
fn is_legacy(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, 0, 0, 1..=255, 0, 0, 0, letter, ..] if letter.is_ascii_alphabetic())
}

fn from_legacy(mut bytes: &[u8]) -> Option<HashMap<String, Entry>> {
    let number =
        |bytes: &mut &[u8]| Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize);
    let count = number(&mut bytes)?;
    let read = |_| {
        let length = number(&mut bytes)?;
        let name = String::from_utf8_lossy(bytes.split_off(..length)?).into_owned();
        let _calls = number(&mut bytes)?;
        let values = number(&mut bytes)?;
        let sums =
            bytes.split_off(..4 * values)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        Some((name, Entry { sums, counts: Vec::new() }))
    };
    (0..count).map(read).collect()
}
