//! Writes only what Den's own loader reads: a `.den` with no extension, and the GGUF that goes beside it.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::path::Path;

use super::{index, slots};
use crate::{Encoding, Metadata, Result, Tensor, TensorInfo, Writer, bail, ensure, fp4, gguf};

const HALVES: [&str; 2] = ["ffn_gate_exps.weight", "ffn_up_exps.weight"];

/// The name of the fused tensor that holds this one, and which half it is.
fn fused(name: &str) -> Option<(String, usize)> {
    let prefixes = HALVES.map(|half| name.strip_suffix(half));
    prefixes
        .iter()
        .zip(0..)
        .find_map(|(prefix, half)| Some((format!("{}{}", (*prefix)?, slots::FUSED_EXPERTS), half)))
}

pub struct CompatWriter {
    writer: Writer,
    /// For each fused tensor, the matrices of either half that wait for their partners.
    waiting: HashMap<String, [VecDeque<Tensor>; 2]>,
    companion_bytes: u64,
}

impl CompatWriter {
    /// Whether Den's loader reads this tensor in its type.
    pub fn can_hold(info: &TensorInfo) -> bool {
        match info.encoding {
            // It takes these bytes for BF16 whatever the index says.
            encoding if info.name.ends_with(".ssm_conv1d.weight") => encoding == Encoding::Bf16,
            Encoding::Nvfp4(_) => info.columns().is_multiple_of(fp4::TILE),
            encoding => encoding.is_float() && !info.scaled,
        }
    }

    /// Takes tensors under llama.cpp's names, with the experts' gate and up apart.
    pub fn new(metadata: Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        let architecture: &str = metadata.require("general.architecture")?;
        let layers = metadata.require(&format!("{architecture}.block_count"))?;
        let mut slotted: Vec<TensorInfo> = Vec::new();
        for info in tensors {
            ensure!(Self::can_hold(info), "Den cannot read {} as {}", info.name, info.encoding);
            let mut whole = info.clone();
            if let Some((name, _)) = fused(&info.name) {
                // As a matrix of its own, each half keeps its tensor scale.
                whole.name = name;
                whole.shape.insert(whole.shape.len().saturating_sub(2), 2);
            }
            match slotted.iter().find(|other| other.name == whole.name) {
                Some(other) if *other == whole => {}
                Some(_) => {
                    bail!("Den fuses the experts' gate and up into {}; give both one type", whole.name)
                }
                None => {
                    ensure!(
                        slots::slot_of(&whole.name, layers).is_some(),
                        "Den has no slot for {}",
                        whole.name
                    );
                    slotted.push(whole);
                }
            }
        }
        ensure!(
            slotted.len() <= index::MAX_ENTRIES,
            "it has {} tensors, and Den takes {}; leave out --den-compat",
            slotted.len(),
            index::MAX_ENTRIES
        );
        let writer = Writer::bare_den(metadata, slotted)?;
        let companion_bytes = gguf::keys_alone(&writer.metadata, &writer.entries)?.len() as u64;
        Ok(Self { writer, waiting: HashMap::new(), companion_bytes })
    }

    /// The size of both files.
    pub fn bytes(&self) -> u64 {
        self.writer.bytes() + self.companion_bytes
    }

    /// As [`Writer::put`]. A stack of experts comes one matrix at a time.
    pub fn put(&mut self, file: &File, path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
        let Some((name, half)) = fused(name) else { return self.writer.put(file, path, name, tensor) };
        let halves = self.waiting.entry(name.clone()).or_default();
        halves[half].push_back(tensor.clone());
        if halves.iter().any(VecDeque::is_empty) {
            return Ok(());
        }
        halves
            .iter_mut()
            .filter_map(VecDeque::pop_front)
            .try_for_each(|matrix| self.writer.put(file, path, &name, &matrix))
    }

    /// Writes the header, and returns the bytes of the [companion](crate::companion_path).
    pub fn finish(self, file: &File, path: &Path) -> Result<Vec<u8>> {
        let companion = gguf::keys_alone(&self.writer.metadata, &self.writer.entries)?;
        self.writer.finish(file, path).map(|()| companion)
    }
}
