//! Model containers (safetensors, PyTorch, GGUF, `.den`), block layouts and scalar decoders.

mod checkpoint;
mod container;
mod decode;
mod den;
pub mod differential;
mod digest;
mod encoding;
mod entry;
mod error;
pub mod file;
pub mod fp4;
mod ggml;
mod gguf;
pub mod integers;
mod integrity;
pub mod json;
mod mapping;
pub mod marks;
mod metadata;
pub mod positioned;
mod row_table;
pub mod scaled;
pub mod shards;
pub mod split;
mod storage;
mod tensor;
mod wire;

pub use checkpoint::safetensors;
pub use container::{Container, ContainerKind};
pub use decode::decode_row;
pub use den::bare::companion_path;
pub use digest::Digest;
pub use encoding::{Encoding, Q8_BLOCK, Q8_BLOCK_BYTES};
pub use error::{Context, Error, ErrorKind, Result};
pub use fp4::Layout;
pub use ggml::codebooks;
pub use integrity::{Checksum, Fault, check_values};
pub use mapping::file_mapped_at;
pub use marks::{Fp4Scale, InputMark};
pub use metadata::{FromValue, Metadata, Value, ValueType};
pub use row_table::RowTable;
pub use storage::compat::CompatWriter;
pub use storage::writer::{Place, Writer};
pub use tensor::{Source, Tensor, TensorInfo, row_runs};

#[cfg(target_endian = "big")]
compile_error!("model files are little-endian and are read in place");
