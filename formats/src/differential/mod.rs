//! A `.den` that holds only what differs from its parent. `docs/formats.md` gives the layout.

mod changes;
mod resolve;

use crate::integrity::{data_crc, scale_bytes};
use crate::{Checksum, Container, ContainerKind, Digest, Encoding, Metadata, Tensor, fp4};

pub use changes::{Changes, Differential, TensorChange};
pub use resolve::resolve;

const PREFIX: &str = "denforge.differential.";
const VERSION_KEY: &str = "denforge.differential.version";
const PARENT_KEY: &str = "denforge.differential.parent";
const PARENT_HASH_KEY: &str = "denforge.differential.parent_sha256";
/// Of no more than what is taken from the parent, so that the parent's other keys may be edited.
const INHERITED_HASH_KEY: &str = "denforge.differential.inherited_sha256";
/// The result's keys and tensors, in order, and the CRC of each patched tensor.
const KEYS_KEY: &str = "denforge.differential.keys";
const TENSORS_KEY: &str = "denforge.differential.tensors";
const CHECKSUMS_KEY: &str = "denforge.differential.checksums";
const VERSION: u32 = 1;
const MAX_DEPTH: usize = 16;

/// The tensors that hold the numbers of a tensor's changed tiles, and their bytes.
fn patch_names(name: &str) -> [String; 2] {
    ["tiles", "data"].map(|part| format!("patch.{name}.{part}"))
}

fn tile_bytes(encoding: Encoding) -> usize {
    encoding.row_bytes(fp4::TILE).unwrap_or(fp4::TILE)
}

fn checksum(file: &Container, name: &str, tensor: &Tensor) -> Checksum {
    let computed =
        || Checksum { data: data_crc(tensor), scales: crc32fast::hash(&scale_bytes(tensor.scales())) };
    file.checksums.get(name).copied().unwrap_or_else(computed)
}

/// The hash by which a file is named as a parent. With checksums in the header, it reads no weight.
fn identity(file: &Container) -> String {
    hash(&file.metadata, file)
}

/// As [`identity`], with only those of the `parent`'s keys that the differential with `own` keys lacks.
fn inherited_hash(parent: &Container, own: &Metadata) -> Option<String> {
    let mut inherited = Metadata::default();
    for key in own.get::<Vec<&str>>(KEYS_KEY).ok()??.into_iter().filter(|key| own.value(key).is_none()) {
        inherited.set(key, parent.metadata.value(key)?.clone());
    }
    Some(hash(&inherited, parent))
}

/// Whether the stored differential `child` was made from `file`, or from what it was before an edit.
pub fn is_parent(file: &Container, child: &Container) -> bool {
    let recorded = |key| child.metadata.get::<&str>(key).ok().flatten();
    recorded(PARENT_HASH_KEY) == Some(&identity(file))
        || recorded(INHERITED_HASH_KEY)
            .is_some_and(|hash| inherited_hash(file, &child.metadata).as_deref() == Some(hash))
}

pub fn is_differential(file: &Container) -> bool {
    file.kind == ContainerKind::Den && file.metadata.value(VERSION_KEY).is_some()
}

fn hash(metadata: &Metadata, file: &Container) -> String {
    let mut digest = Digest::default();
    digest.metadata(metadata);
    for (name, tensor) in &file.tensors {
        let Checksum { data, scales } = checksum(file, name, tensor);
        let numbers = tensor.shape().iter().map(|&size| size as u64).chain([data.into(), scales.into()]);
        digest.bytes(name.as_bytes());
        digest.bytes(tensor.encoding().name().as_bytes());
        digest.bytes(&numbers.flat_map(u64::to_le_bytes).collect::<Vec<u8>>());
    }
    digest.hex()
}
