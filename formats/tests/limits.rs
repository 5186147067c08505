//! GGUFs built by hand, each past one limit.

use denforge_formats::Container;

fn text(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

#[track_caller]
fn refused(tensors: u64, keys: u64, body: &[&[u8]], room: usize, cause: &str) {
    let mut file =
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes(), &body.concat()].concat();
    file.resize(file.len() + room, 0);
    let message = Container::parse(file).err().unwrap().to_string();
    assert!(message.contains(cause), "{message}");
}

fn tensor(name: &str, columns: u64, offset: u64) -> Vec<u8> {
    [&text(name.as_bytes())[..], &1_u32.to_le_bytes(), &columns.to_le_bytes(), &[0; 4], &offset.to_le_bytes()]
        .concat()
}

#[test]
fn counts_lengths_nesting_dimensions_and_offsets_have_limits() {
    let string = 8_u32.to_le_bytes();
    let array = 9_u32.to_le_bytes();
    let byte = [0; 4];
    refused(0, 70_000, &[], 1 << 20, "keys is over the limit of 65536");
    refused(1 << 21, 0, &[], 1 << 26, "tensors is over the limit of 1048576");
    refused(0, 1, &[&text(&[b'k'; 70_000])], 16, "over the limit of 65535");
    let key = text(b"k");
    refused(0, 1, &[&key, &string, &(65_u64 << 20).to_le_bytes()], 65 << 20, "over the limit of 67108864");
    refused(0, 1, &[&key, &array, &byte, &(1_u64 << 24).to_le_bytes()], 1 << 24, "limit of 8388608");
    refused(0, 1, &[&key, &array, &[&array[..], &1_u64.to_le_bytes()].concat().repeat(6)], 64, "nested");
    refused(1, 0, &[&tensor("a", 1 << 32, 0)], 64, "dimension over the limit");
    refused(1, 0, &[&tensor("a", 8, u64::MAX - 31)], 128, "cut short");
    refused(2, 0, &[&tensor("a", 16, 0), &tensor("b", 16, 32)], 256, "a and b overlap");
}
