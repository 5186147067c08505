//! A `.den` that holds only what differs from its parent. `docs/formats.md` gives the layout.

mod changes;
mod resolve;

use crate::integrity::{data_crc, scale_bytes};
use crate::{Checksum, Container, Digest, Encoding, Tensor, fp4};

pub use changes::{Changes, Differential, TensorChange};
pub(crate) use resolve::open;
pub use resolve::resolve;

const PREFIX: &str = "denforge.differential.";
const VERSION_KEY: &str = "denforge.differential.version";
const PARENT_KEY: &str = "denforge.differential.parent";
const PARENT_HASH_KEY: &str = "denforge.differential.parent_sha256";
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
pub fn identity(file: &Container) -> String {
    let mut digest = Digest::default();
    digest.metadata(&file.metadata);
    for (name, tensor) in &file.tensors {
        let Checksum { data, scales } = checksum(file, name, tensor);
        let numbers = tensor.shape().iter().map(|&size| size as u64).chain([data.into(), scales.into()]);
        digest.bytes(name.as_bytes());
        digest.bytes(tensor.encoding().name().as_bytes());
        digest.bytes(&numbers.flat_map(u64::to_le_bytes).collect::<Vec<u8>>());
    }
    digest.hex()
}
