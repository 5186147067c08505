//! What differs between two files, and the differential that holds it.

use super::{
    CHECKSUMS_KEY, INHERITED_HASH_KEY, KEYS_KEY, MAX_DEPTH, PARENT_HASH_KEY, PARENT_KEY, PREFIX, TENSORS_KEY,
    VERSION, VERSION_KEY, identity, inherited_hash, patch_names, tile_bytes,
};
use crate::{Container, Encoding, Metadata, Result, Source, Tensor, TensorInfo, Value, ValueType, ensure};

/// Keeps the bytes of a patch, which are one row, within the limit on a dimension.
const MAX_PATCHED_TILES: usize = 1 << 20;
/// A list of up to so many items is held like any other value.
const MAX_HELD_ITEMS: usize = 64;

pub enum TensorChange {
    Added,
    Removed,
    /// Another type or shape.
    Replaced,
    Edited {
        /// The numbers of the changed tiles, out of `all`.
        tiles: Vec<u64>,
        all: usize,
        rescaled: bool,
        /// Of the new tensor in the old one's layout.
        crc: u32,
    },
}

pub struct Changes<'a> {
    files: [&'a Container; 2],
    /// Each key with its old and its new value.
    pub keys: Vec<(&'a str, [Option<&'a Value>; 2])>,
    pub tensors: Vec<(&'a str, TensorChange)>,
}

/// Hands `visit` each run of `new` in the layout of `old`, with its offset there.
fn in_layout_of(old: &Tensor, new: &Tensor, mut visit: impl FnMut(usize, &[u8])) {
    for (row, run) in new.runs() {
        let bytes = match old.encoding() {
            same if same == run.encoding() => run.data().into(),
            other => run.arrange(run.data(), other, old.row_bytes()),
        };
        visit(row * old.row_bytes(), &bytes);
        run.release();
        old.slice(row..row + run.rows()).release();
    }
}

/// Cuts bytes that start at `offset` where tiles end, and numbers the pieces by tile.
fn by_tile(offset: usize, bytes: &[u8], size: usize) -> impl Iterator<Item = (u64, &[u8])> {
    let (head, rest) = bytes.split_at((size - offset % size).min(bytes.len()));
    ((offset / size) as u64..).zip([head].into_iter().chain(rest.chunks(size)))
}

fn compare(old: &Tensor, new: &Tensor) -> Option<TensorChange> {
    if old.encoding().canonical() != new.encoding().canonical() || old.shape() != new.shape() {
        return Some(TensorChange::Replaced);
    }
    let mut tiles = Vec::new();
    let mut crc = crc32fast::Hasher::new();
    let size = tile_bytes(old.encoding());
    in_layout_of(old, new, |offset, bytes| {
        crc.update(bytes);
        let before = by_tile(offset, &old.data()[offset..][..bytes.len()], size);
        let pairs = by_tile(offset, bytes, size).zip(before);
        tiles.extend(pairs.filter(|(new, old)| new != old).map(|(new, _)| new.0));
    });
    tiles.dedup();
    let rescaled = old.scales() != new.scales();
    let all = old.data().len().div_ceil(size);
    let crc = crc.finalize();
    (rescaled || !tiles.is_empty()).then_some(TensorChange::Edited { tiles, all, rescaled, crc })
}

/// Bit for bit, so that a NaN equals itself.
fn is_same(values: [Option<&Value>; 2]) -> bool {
    let [old, new] = values.map(|value| {
        let mut out = Vec::new();
        value.inspect(|value| crate::wire::Put::entry(&mut out, "", value));
        out
    });
    old == new
}

impl<'a> Changes<'a> {
    /// `compared` hears of each of the new file's tensors.
    pub fn between(old: &'a Container, new: &'a Container, compared: impl Fn(&Tensor)) -> Self {
        let gone = old.metadata.iter().filter(|(key, _)| new.metadata.value(key).is_none());
        let all_keys = new.metadata.iter().chain(gone);
        let keys = all_keys.map(|(key, _)| (key, [old, new].map(|file| file.metadata.value(key))));
        let changed = new.tensors.iter().filter_map(|(name, tensor)| {
            let change = old.tensors.get(name).map_or(Some(TensorChange::Added), |old| compare(old, tensor));
            compared(tensor);
            Some((name.as_str(), change?))
        });
        let removed = old.tensors.keys().filter(|name| !new.tensors.contains_key(*name));
        Self {
            files: [old, new],
            keys: keys.filter(|(_, values)| !is_same(*values)).collect(),
            tensors: changed.chain(removed.map(|name| (name.as_str(), TensorChange::Removed))).collect(),
        }
    }

    /// `parent` is the old file's name. Long lists that are unchanged are left to it, but for those in `also`.
    pub fn differential(&'a self, parent: &str, also: &[String]) -> Result<Differential<'a>> {
        let [old, new] = self.files;
        ensure!(
            !old.is_bare && !new.is_bare,
            "a .den with no extension has no differential; convert it first"
        );
        ensure!(old.depth < MAX_DEPTH, "{parent} has {MAX_DEPTH} parents already; flatten it with convert");
        let mut tensors = Vec::new();
        let mut crcs = Vec::new();
        for (name, change) in &self.tensors {
            match change {
                TensorChange::Removed => {}
                // Past half, the whole tensor is little larger, and it can be mapped.
                TensorChange::Edited { tiles, all, rescaled: false, crc }
                    if tiles.len() <= (all / 2).min(MAX_PATCHED_TILES) =>
                {
                    let base = &old.tensors[*name];
                    let size = tile_bytes(base.encoding());
                    let bytes =
                        tiles.iter().map(|&tile| size.min(base.data().len() - tile as usize * size)).sum();
                    let parts = [(Encoding::I64, tiles.len()), (Encoding::I8, bytes)];
                    for (part, (encoding, length)) in patch_names(name).into_iter().zip(parts) {
                        let info = TensorInfo { name: part, encoding, shape: vec![length], scaled: false };
                        tensors.push((info, Some((*name, &tiles[..]))));
                    }
                    crcs.push(*crc);
                }
                _ => tensors.push((new.tensors[*name].info(name), None)),
            }
        }
        let mut metadata = Metadata::default();
        for (key, value) in new.metadata.iter() {
            // It holds what people edit, so that it still opens when that is changed in the parent.
            let is_long = matches!(value, Value::Array(_, items) if items.len() > MAX_HELD_ITEMS);
            let is_held = (!is_long && (key.starts_with("general.") || key.starts_with("tokenizer.")))
                || self.keys.iter().any(|&(changed, _)| changed == key)
                || also.iter().any(|other| other == key);
            if is_held {
                ensure!(!key.starts_with(PREFIX), "the key {key} is reserved; remove it with edit");
                metadata.set(key, value.clone());
            }
        }
        metadata.set(VERSION_KEY, VERSION);
        metadata.set(PARENT_KEY, parent);
        metadata.set(PARENT_HASH_KEY, identity(old));
        metadata.set(KEYS_KEY, Value::array(ValueType::String, new.metadata.iter().map(|(key, _)| key)));
        metadata.set(TENSORS_KEY, Value::array(ValueType::String, new.tensors.keys().cloned()));
        metadata.set(CHECKSUMS_KEY, Value::array(ValueType::U32, crcs));
        if let Some(hash) = inherited_hash(old, &metadata) {
            metadata.set(INHERITED_HASH_KEY, hash);
        }
        Ok(Differential { files: self.files, metadata, tensors })
    }
}

/// The tensor that is patched, and the numbers of its changed tiles.
type Patch<'a> = (&'a str, &'a [u64]);

/// A differential's contents. Each tensor is made when it is asked for.
pub struct Differential<'a> {
    files: [&'a Container; 2],
    pub metadata: Metadata,
    tensors: Vec<(TensorInfo, Option<Patch<'a>>)>,
}

impl Differential<'_> {
    pub fn tensors(&self) -> Vec<TensorInfo> {
        self.tensors.iter().map(|(info, _)| info.clone()).collect()
    }
}

impl Source for Differential<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        let [old, new] = self.files;
        let Some((info, Some((patched, tiles)))) = self.tensors.iter().find(|(info, _)| info.name == name)
        else {
            return new.tensor(name);
        };
        let mut data = Vec::new();
        if info.encoding == Encoding::I64 {
            data.extend(tiles.iter().flat_map(|tile| tile.to_le_bytes()));
        } else {
            let base = old.tensor(patched)?;
            in_layout_of(&base, &new.tensor(patched)?, |offset, bytes| {
                let pieces = by_tile(offset, bytes, tile_bytes(base.encoding()));
                pieces
                    .filter(|(tile, _)| tiles.binary_search(tile).is_ok())
                    .for_each(|(_, piece)| data.extend(piece));
            });
        }
        Tensor::new(info.encoding, info.shape.clone(), data)
    }
}
