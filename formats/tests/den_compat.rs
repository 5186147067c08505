//! Seeded property tests of the files that Den's own loader reads.

use std::fs::{self, File};
use std::path::Path;

use denforge_formats::{CompatWriter, Container, Encoding, Metadata, Tensor, TensorInfo, companion_path};
use fastrand::Rng;

const STACKS: [&str; 3] =
    ["blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"];

fn metadata() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "qwen35moe");
    [("block_count", 2_u32), ("expert_count", 3)]
        .into_iter()
        .for_each(|(key, count)| metadata.set(format!("qwen35moe.{key}"), count));
    metadata.set("tokenizer.ggml.pre", "qwen35");
    metadata
}

/// Writes the three stacks with their matrices in any interleaving, and returns them.
fn write(path: &Path, random: &mut Rng) -> [Tensor; 3] {
    let encoding = [Encoding::NVFP4, Encoding::NVFP4, Encoding::Bf16, Encoding::F32][random.usize(..4)];
    let shape = vec![3, random.usize(1..4), 256 * random.usize(1..3)];
    let ones = random.bool();
    let stacks = STACKS.map(|_| {
        // Bytes this small are finite in every type.
        let data: Vec<u8> =
            (0..3 * shape[1] * encoding.row_bytes(shape[2]).unwrap()).map(|_| random.u8(..0x7C)).collect();
        let scales = (0..3)
            .filter(|_| encoding == Encoding::NVFP4)
            .map(|_| if ones { 1.0 } else { 0.1 + random.f32() });
        Tensor::new(encoding, shape.clone(), data).unwrap().with_scales(scales.collect()).unwrap()
    });
    let infos: Vec<_> = stacks.iter().zip(STACKS).map(|(stack, name)| stack.info(name)).collect();
    let mut writer = CompatWriter::new(metadata(), &infos).unwrap();
    let files = [path, &companion_path(path)].map(|path| File::create(path).unwrap());
    let planned = writer.file_bytes().iter().sum::<u64>();
    let mut order = [0, 1, 2].repeat(3);
    let mut written = [0; 3];
    random.shuffle(&mut order);
    for stack in order {
        writer.put(&files, path, STACKS[stack], &stacks[stack].matrix(written[stack])).unwrap();
        written[stack] += 1;
    }
    writer.finish(&files, path).unwrap();
    assert_eq!(Container::open(path).unwrap().bytes, planned);
    stacks
}

#[test]
fn fused_experts_keep_each_halfs_values_and_scale() {
    let folder = tempfile::tempdir().unwrap();
    let random = &mut Rng::with_seed(1);
    let path = folder.path().join("a.den");
    for _ in 0..40 {
        let [gate, up, down] = write(&path, random);
        let read = Container::open(&path).unwrap();
        assert!(read.is_bare && read.is_sealed() && read.check().is_empty() && read.tensors.len() == 2);
        assert_eq!(read.metadata.get("tokenizer.ggml.pre").unwrap(), Some("qwen35"));
        assert_eq!(read.tensors[STACKS[2]].to_f32(), down.to_f32());
        for expert in 0..3 {
            let fused = read.tensors["blk.1.ffn_gate_up_exps.weight"].matrix(expert);
            let rows = gate.shape()[1];
            assert_eq!(fused.slice(0..rows).to_f32(), gate.matrix(expert).to_f32());
            assert_eq!(fused.slice(rows..2 * rows).to_f32(), up.matrix(expert).to_f32());
        }
    }
}

#[test]
fn damage_to_either_file_never_panics() {
    let folder = tempfile::tempdir().unwrap();
    let random = &mut Rng::with_seed(2);
    let path = folder.path().join("a.den");
    let mut refused = 0;
    for _ in 0..600 {
        write(&path, random);
        let (victim, start) =
            [(path.clone(), 0), (path.clone(), 4096), (companion_path(&path), 0)][random.usize(..3)].clone();
        let mut bytes = fs::read(&victim).unwrap();
        bytes[start + random.usize(..200)] = [0, 1, 0xFF, random.u8(..)][random.usize(..4)];
        fs::write(&victim, bytes).unwrap();
        match Container::open(&path) {
            Ok(read) => {
                read.tensors.values().for_each(|tensor| drop((read.check(), tensor.matrix(0).to_f32())))
            }
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 50);
}

#[test]
fn what_den_would_misread_is_refused() {
    let info = |name: &str, encoding, columns| TensorInfo {
        name: format!("blk.1.{name}.weight"),
        encoding,
        shape: vec![3, 2, columns],
        scaled: false,
    };
    for (tensors, message) in [
        (vec![info("attn_q", Encoding::Q8_0, 256)], "as Q8_0"),
        (vec![info("attn_q", Encoding::NVFP4, 320)], "as NVFP4"),
        (vec![info("ssm_conv1d", Encoding::F32, 4)], "as F32"),
        (vec![info("nextn.enorm", Encoding::F32, 4)], "no slot"),
        (
            vec![info("ffn_gate_exps", Encoding::NVFP4, 256), info("ffn_up_exps", Encoding::Bf16, 256)],
            "one type",
        ),
    ] {
        let error = CompatWriter::new(metadata(), &tensors).err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
    }
}
