//! Model containers (safetensors, PyTorch, GGUF, `.den`), block layouts and scalar decoders.

mod container;
mod decode;
mod den;
pub mod differential;
mod digest;
mod encoding;
mod error;
pub mod file;
pub mod fp4;
mod ggml;
mod gguf;
mod integrity;
mod json;
mod mapping;
mod metadata;
pub mod positioned;
mod pytorch;
pub mod safetensors;
pub mod scaled;
pub mod shards;
pub mod split;
mod tensor;
mod wire;
mod writer;

pub use container::{Container, ContainerKind};
pub use decode::decode_row;
pub use den::bare::companion_path;
pub use den::compat::CompatWriter;
pub use digest::Digest;
pub use encoding::{Encoding, Layout, Q8_BLOCK, Q8_BLOCK_BYTES};
pub use error::{Context, Error, ErrorKind, Result};
pub use ggml::IQ4_LEVELS;
pub use integrity::{Checksum, Fault, check_values};
pub use metadata::{FromValue, Metadata, Value, ValueType};
pub use tensor::{Source, Tensor, TensorInfo, row_runs};
pub use writer::Writer;

#[cfg(target_endian = "big")]
compile_error!("model files are little-endian and are read in place");
