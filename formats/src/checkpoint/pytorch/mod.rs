//! What `torch.save` writes: a zip of one pickle and the raw storages that it refers to.

mod opcodes;
mod pickle;
mod view;
mod zip;

use bytes::Bytes;

use crate::{Context, Result, Tensor, bail, ensure, invalid};

/// The pickled number that opens a file from before PyTorch 1.6.
const LEGACY_MARK: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub fn read_shard(file: &Bytes) -> Result<Vec<(String, Result<Tensor>)>> {
    ensure!(
        !file.windows(LEGACY_MARK.len()).take(16).any(|window| window == LEGACY_MARK),
        "is in the legacy format of PyTorch before 1.6, which denforge does not read; save the model in \
         safetensors format with transformers"
    );
    read_archive(file).remedy("download it again, or use the model's safetensors release")
}

fn read_archive(file: &Bytes) -> Result<Vec<(String, Result<Tensor>)>> {
    ensure!(file.starts_with(zip::ENTRY_MARK), "is not a PyTorch file");
    let entries = zip::entries(file)?;
    let mut roots = entries.keys().filter_map(|name| name.strip_suffix(b"/data.pkl"));
    let (Some(root), None) = (roots.next(), roots.next()) else {
        bail!("is a zip without exactly one data.pkl, so it is not a PyTorch file");
    };
    ensure!(root.len() <= 255, "its zip directory is damaged");
    let entry = |name: &str| entries.get(&[root, b"/", name.as_bytes()].concat()[..]);
    let read = |name: &str| {
        let entry = entry(name).ok_or_else(|| invalid!("it is missing"));
        entry.and_then(|entry| Ok((file.slice(entry.range(file)?), entry.crc))).within(name.escape_debug())
    };

    if entry("byteorder").is_some() {
        ensure!(read("byteorder")?.0 == "little", "its numbers are not little-endian");
    }
    let (pickle, crc) = read("data.pkl")?;
    // PyTorch can be told to write no checksums.
    ensure!(crc == 0 || crc == crc32fast::hash(&pickle), "data.pkl: it is damaged (checksum mismatch)");
    // Enough for every tensor to be transposed and tied to another.
    let mut copy_budget = file.len().saturating_mul(2);
    let views = pickle::tensors(&pickle).within("data.pkl")?;
    let tensors = views.into_iter().map(|(name, view)| {
        let (storage, _) = read(&format!("data/{}", view.storage.key))?;
        Ok((name.to_owned(), view.tensor(&storage, &mut copy_budget)))
    });
    tensors.collect()
}
