//! Small files with a tensor of every type.

use std::io::{Read, Seek};
use std::path::Path;

use denforge_formats::{ContainerKind, Encoding, Metadata, Tensor, Writer};

pub fn write(kind: ContainerKind, metadata: &Metadata, tensors: &[(String, Tensor)]) -> Vec<u8> {
    let mut files = [tempfile::tempfile().unwrap()];
    let path = Path::new("test");
    let mut writer =
        Writer::new(kind, metadata.clone(), tensors.iter().map(|(name, tensor)| tensor.info(name))).unwrap();
    let planned = writer.bytes();
    tensors.iter().rev().for_each(|(name, tensor)| writer.put(&files, path, name, tensor).unwrap());
    writer.finish(&files, path).unwrap();
    let mut bytes = Vec::new();
    files[0].rewind().and_then(|()| files[0].read_to_end(&mut bytes)).unwrap();
    assert_eq!(bytes.len() as u64, planned);
    bytes
}

pub fn random_tensors(seed: u64) -> Vec<(String, Tensor)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut tensor = |index: usize, encoding: Encoding| {
        let columns = if encoding.row_bytes(64).is_some() { 64 * random.usize(1..10) } else { 256 };
        let shape = vec![random.usize(1..3), random.usize(1..5), columns];
        let length = shape[0] * shape[1] * encoding.row_bytes(shape[2]).unwrap();
        // Bytes this small are finite in every type.
        let data: Vec<u8> = (0..length).map(|_| random.u8(..0x7C)).collect();
        let scales = (0..if random.bool() { shape[0] } else { 0 }).map(|_| 0.1 + random.f32()).collect();
        let tensor = Tensor::new(encoding, shape, data).unwrap().with_scales(scales).unwrap();
        (format!("blk.{index}.ffn_up.weight"), tensor)
    };
    // The last is one that upstream's index lists, so that every reader notices a cut.
    Encoding::SUPPORTED
        .into_iter()
        .rev()
        .enumerate()
        .map(|(index, encoding)| tensor(index, encoding))
        .collect()
}
