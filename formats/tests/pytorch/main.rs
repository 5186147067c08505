//! `pytorch_model.bin`: views of storages, refusals, and seeded damage.

mod save;

use std::fs;

use denforge_formats::Result;
use denforge_formats::safetensors::Shards;

use save::View;

const VIEWS: [View; 4] = [
    ("whole", 0, 0, &[3, 4], &[4, 1]),
    ("tied", 0, 0, &[3, 1, 4], &[4, 99, 1]),
    ("offset", 1, 5, &[2], &[1]),
    ("transposed", 1, 1, &[3, 2], &[1, 4]),
];

/// Two storages, of the numbers 0 to 11 and 100 to 111.
fn archive(pickle: &[u8], zip64: bool) -> Vec<u8> {
    let storage =
        |first: u8| (first..first + 12).flat_map(|number| f32::from(number).to_le_bytes()).collect();
    save::archive(pickle, &[storage(0), storage(100)], zip64)
}

fn open(bytes: &[u8]) -> Result<Shards> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("pytorch_model.bin"), bytes).unwrap();
    Shards::open(folder.path())
}

#[track_caller]
fn refused(bytes: &[u8], cause: &str) {
    let error = open(bytes).and_then(|shards| shards.get("a").map(drop)).unwrap_err().to_string();
    assert!(error.contains("pytorch_model.bin") && error.contains(cause), "{error}");
}

#[test]
fn views_share_their_storage_unless_they_are_out_of_order() {
    for zip64 in [false, true] {
        let shards = open(&archive(&save::pickle("FloatStorage", &VIEWS), zip64)).unwrap();
        let tensor = |name| shards.get(name).unwrap().unwrap();
        assert_eq!(shards.format(), "pytorch");
        assert_eq!(tensor("whole").to_f32(), (0..12_u8).map(f32::from).collect::<Vec<_>>());
        assert_eq!(tensor("whole").data().as_ptr(), tensor("tied").data().as_ptr());
        assert_eq!(tensor("offset").to_f32(), [105., 106.]);
        assert_eq!(tensor("transposed").to_f32(), [101., 105., 102., 106., 103., 107.]);
    }
}

#[test]
fn a_global_outside_the_allow_list_is_refused_by_name() {
    refused(&archive(b"\x80\x02cbuiltins\nprint\n)R.", false), "builtins.print");
    refused(&archive(b"\x80\x04\x8c\x05torch\x8c\x04load\x93)R.", false), "torch.load");
    refused(&archive(b"(ibuiltins\nprint\n.", false), "opcode 0x69");
}

#[test]
fn impossible_views_and_other_formats_are_named() {
    let with = |class, view| archive(&save::pickle(class, &[view]), false);
    refused(&with("FloatStorage", ("a", 0, 1, &[12], &[1])), "past the end of its storage");
    refused(&with("FloatStorage", ("a", 0, 0, &[5], &[1 << 62])), "past the end of its storage");
    refused(&with("FloatStorage", ("a", 0, 0, &[1 << 30], &[0])), "repeats its storage");
    refused(&with("FloatStorage", ("a", 2, 0, &[1], &[1])), "data/2: it is missing");
    refused(&with("DoubleStorage", ("a", 0, 0, &[1], &[1])), "DoubleStorage is not supported");
    refused(&archive(b"\x80\x02}.", false), "no tensors");
    refused(b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", "legacy format");
    refused(b"<html>", "not a PyTorch file");
    refused(&archive(&save::pickle("FloatStorage", &VIEWS), true)[..700], "cut short");
}

#[test]
fn deep_and_doubling_structures_cost_no_more_than_their_bytes() {
    refused(&archive(&[&b"N"[..], &[0x85; 500_000], b"."].concat(), false), "not a dictionary");
    refused(&archive(&[&b"N"[..], &b"q\0h\0\x86".repeat(1000), b"."].concat(), false), "not a dictionary");
}

#[test]
fn damage_gives_an_error_or_small_tensors() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut opened = 0;
    for round in 0..6000 {
        let mut bytes = archive(&save::pickle("FloatStorage", &VIEWS), round % 2 == 0);
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let from = random.usize(..bytes.len());
            match random.u8(..8) {
                0 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xFF),
                1 => bytes[at] = 0,
                2..5 => bytes[at] = bytes[from],
                _ => bytes[at] = random.u8(..),
            }
        }
        let Ok(shards) = open(&bytes) else { continue };
        opened += 1;
        for tensor in shards.names().filter_map(|name| shards.get(name).ok()?) {
            assert!(tensor.to_f32().len() <= bytes.len());
        }
    }
    assert!((100..5000).contains(&opened), "{opened}");
}
