//! Upstream's index: 128 bytes for each tensor.

use bytes::Bytes;

use super::{FIRST_GGML_TIER, HEADER_BYTES, encoding_at, slots, tier_number};
use crate::entry::Entry;
use crate::integrity::stray_tile_norm;
use crate::tensor::{byte_len, matrix_count};
use crate::wire::{Put, Reader};
use crate::{Container, Encoding, Layout, Result, Tensor, bail, ensure, fp4};

pub const ENTRY_BYTES: usize = 128;
/// Upstream's loaders refuse more. The extension lists every tensor.
pub const MAX_ENTRIES: usize = 4096;

pub fn write(entries: &[Entry], layers: u32) -> Vec<u8> {
    let entries: Vec<_> = entries.iter().filter(|entry| tier_number(entry) < FIRST_GGML_TIER).collect();
    let mut free = slots::first_free(layers)..u32::MAX;
    let slot = |entry| slots::slot_of(entry, layers).or_else(|| free.next());
    let slots = entries.iter().map(|entry| entry.info.name.as_str()).map(slot);
    let mut slotted: Vec<_> = slots.zip(&entries).filter_map(|(slot, entry)| Some((slot?, entry))).collect();
    slotted.sort_by_key(|&(slot, _)| slot);

    let mut out = Vec::new();
    for &(slot, entry) in slotted.iter().take(MAX_ENTRIES) {
        let end = out.len() + ENTRY_BYTES;
        let mut shape = entry.info.shape.clone();
        if let (true, &[experts, 2, rows, columns]) =
            (entry.info.name.ends_with(slots::FUSED_EXPERTS), &shape[..])
        {
            shape = vec![experts, 2 * rows, columns];
        }
        [slot, tier_number(entry), shape.len() as u32, 0].into_iter().for_each(|field| out.u32(field));
        (0..4).for_each(|axis| out.u64(shape.get(axis).map_or(0, |&size| size as u64)));
        out.u64(entry.info.elements() as u64);
        out.u64(entry.offset);
        out.u64(entry.length);
        out.resize(end, 0);
    }
    out
}

/// Reads a file that has no extension.
pub fn read(file: &Bytes, count: usize, data_start: u64, container: &mut Container) -> Result<()> {
    ensure!((1..=MAX_ENTRIES).contains(&count), "its index has {count} entries, not 1 to {MAX_ENTRIES}");
    let layers = Reader::at(file, 16).u32()?;
    for index in 0..count {
        let mut entry = Reader::at(file, HEADER_BYTES + index * ENTRY_BYTES);
        let name = slots::name_of(entry.u32()?, layers);
        let tensor = read_tensor(file, &mut entry, data_start, name.ends_with(slots::FUSED_EXPERTS));
        container.insert(name, tensor)?;
    }
    Ok(())
}

fn read_tensor(file: &Bytes, entry: &mut Reader, data_start: u64, fused: bool) -> Result<Tensor> {
    let tier = entry.u32()?;
    let rank = entry.u32()? as usize;
    let _flags = entry.u32()?;
    ensure!(rank <= 4, "it has {rank} dimensions, not 1 to 4");
    let mut shape = (0..4).map(|_| entry.size()).collect::<Result<Vec<_>>>()?;
    shape.truncate(rank);
    let _elements = entry.u64()?;
    let offset = data_start.saturating_add(entry.u64()?);
    let length = entry.size()?;
    let encoding = encoding_at(tier, file, offset)?;

    // Upstream's layout N reader lists the row length first; padded rows give that away.
    let reversed: Vec<usize> = shape.iter().rev().copied().collect();
    let fits = |shape: &[usize]| byte_len(encoding, shape).is_ok_and(|expected| expected == length);
    if encoding == Encoding::Nvfp4(Layout::TilesN) && !fits(&shape) && fits(&reversed) {
        shape = reversed;
    }
    let tensor = Tensor::within_file(encoding, shape, file, offset)?;
    if encoding == Encoding::Nvfp4(Layout::TilesS) { with_tile_norms(tensor, fused) } else { Ok(tensor) }
}

/// Takes each matrix's tensor scale, or if it is `fused` each half's, from its first tile.
fn with_tile_norms(tensor: Tensor, fused: bool) -> Result<Tensor> {
    let count = matrix_count(tensor.shape()) * (1 + usize::from(fused));
    ensure!(tensor.rows().is_multiple_of(count), "its shape {:?} has no two halves", tensor.shape());
    let matrices = tensor.data().chunks_exact(tensor.data().len() / count);
    let norms =
        matrices.map(|matrix| Reader::at(matrix, fp4::TILE_NORM_AT).f32()).collect::<Result<Vec<_>>>()?;
    let tensor = if norms.iter().all(|&norm| norm == 1.0) { tensor } else { tensor.with_run_scales(norms) };
    if let Some(tile) = stray_tile_norm(&tensor, 0, tensor.data()) {
        bail!("block {tile} of 256 weights holds another tensor scale than the first of its matrix");
    }
    Ok(tensor)
}
