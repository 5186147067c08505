//! Writes only what Den's own loader reads: a `.den` with no extension, and the GGUF that goes beside it.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use crate::den::{index, slots};
use crate::positioned::write_at;
use crate::{
    Checksum, Container, Encoding, Error, Metadata, Place, Result, Tensor, TensorInfo, Writer, bail, ensure,
    fp4, gguf,
};

const HALVES: [&str; 2] = ["ffn_gate_exps.weight", "ffn_up_exps.weight"];

/// The name of the fused tensor that holds this one, and which half it is.
fn fused(name: &str) -> Option<(String, usize)> {
    let with_half =
        |half: usize| Some((name.strip_suffix(HALVES[half])?.to_owned() + slots::FUSED_EXPERTS, half));
    (0..HALVES.len()).find_map(with_half)
}

fn stored_name(name: &str) -> String {
    fused(name).map_or_else(|| name.to_owned(), |(whole, _)| whole)
}

pub struct CompatWriter {
    writer: Writer,
    /// For each half of a fused tensor, the rows of one matrix and the rows that have come.
    halves: HashMap<String, (usize, usize)>,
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
        let mut slotted = Vec::<TensorInfo>::new();
        let mut halves = HashMap::new();
        for info in tensors {
            ensure!(Self::can_hold(info), "Den cannot read {} as {}", info.name, info.encoding);
            let mut whole = info.clone();
            if let Some((name, _)) = fused(&info.name) {
                // As a matrix of its own, each half keeps its tensor scale.
                halves.insert(info.name.clone(), (info.shape.iter().rev().nth(1).copied().unwrap_or(1), 0));
                whole.name = name;
                whole.shape.insert(whole.shape.len().saturating_sub(2), 2);
            }
            match slotted.iter().find(|other| other.name == whole.name) {
                Some(other) if *other == whole => {}
                Some(_) => {
                    bail!("Den fuses the experts' gate and up into {}; give both one type", whole.name)
                }
                None if slots::slot_of(&whole.name, layers).is_some() => slotted.push(whole),
                None => bail!("Den has no slot for {}", whole.name),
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
        Ok(Self { writer, halves, companion_bytes })
    }

    /// The sizes of the file and of its companion.
    pub fn file_bytes(&self) -> Vec<u64> {
        vec![self.writer.bytes(), self.companion_bytes]
    }

    /// As [`Writer::put`].
    pub fn put(&mut self, files: &[File], path: &Path, name: &str, tensor: &Tensor) -> Result<()> {
        let Some(((whole, half), (height, arrived))) = fused(name).zip(self.halves.get_mut(name)) else {
            return self.writer.put(files, path, name, tensor);
        };
        for (_, run) in tensor.runs() {
            let first = (*arrived / *height * 2 + half) * *height + *arrived % *height;
            self.writer.put_at(files, path, &whole, first, &run)?;
            *arrived += run.rows();
        }
        Ok(())
    }

    /// As [`Writer::receipt`]. The halves of a fused tensor share one.
    pub fn receipt(&self, name: &str) -> Option<Checksum> {
        self.writer.receipt(&stored_name(name))
    }

    pub fn place(&self, name: &str) -> Option<Place> {
        self.writer.place(&stored_name(name))
    }

    /// As [`Writer::carry_over`].
    pub fn carry_over(&mut self, files: &[File], older: &Path, name: &str, place: Place, receipt: Checksum) {
        self.writer.carry_over(files, older, &stored_name(name), place, receipt);
    }

    pub fn recall(&mut self, files: &[File], name: &str, receipt: Checksum) {
        self.writer.recall(files, &stored_name(name), receipt);
    }

    /// Writes the header to the first file, and the [companion](crate::companion_path) to the second.
    pub fn finish(self, files: &[File], path: &Path) -> Result<()> {
        let companion = gguf::keys_alone(&self.writer.metadata, &self.writer.entries)?;
        write_at(&files[1], &companion, 0).map_err(|error| Error::writing(path, &error))?;
        self.writer.finish(files, path)
    }

    /// The companion of a bare file, with these keys in place of its own.
    pub fn companion(file: &Container, metadata: Metadata) -> Result<Vec<u8>> {
        let sealed = file.tensors.iter().filter(|(name, _)| file.checksums.contains_key(*name));
        let mut writer =
            Writer::bare_den(metadata, sealed.map(|(name, tensor)| tensor.info(name)).collect())?;
        for entry in &mut writer.entries {
            entry.checksum = file.checksums[&entry.info.name];
            entry.info.encoding = file.tensors[&entry.info.name].encoding();
        }
        gguf::keys_alone(&writer.metadata, &writer.entries)
    }
}
