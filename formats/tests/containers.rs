//! Seeded property tests of both containers, and `.den` files built by hand from the layout notes.

mod samples;

use denforge_formats::{Container, ContainerKind, Encoding, Layout, Metadata, Tensor, Value, ValueType};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use samples::{random_tensors, write};

const KINDS: [ContainerKind; 2] = [ContainerKind::Gguf, ContainerKind::Den];

fn rewrite(kind: ContainerKind, bytes: Vec<u8>) -> Vec<u8> {
    let container = Container::parse(bytes).unwrap();
    write(kind, &container.metadata, &container.tensors.into_iter().collect::<Vec<_>>())
}

fn any_metadata() -> impl Strategy<Value = Metadata> {
    let value = prop_oneof![
        any::<i8>().prop_map(|number| Value::Integer(ValueType::I8, number.into())),
        any::<u16>().prop_map(|number| Value::Integer(ValueType::U16, number.into())),
        any::<i64>().prop_map(|number| Value::Integer(ValueType::I64, number.into())),
        any::<u64>().prop_map(Value::from),
        (-1e30_f64..1e30).prop_map(Value::F64),
        any::<bool>().prop_map(Value::from),
        ".*".prop_map(Value::from),
        prop::collection::vec(-1e30_f32..1e30, 0..9).prop_map(|items| Value::array(ValueType::F32, items)),
        prop::collection::vec(".*", 0..3)
            .prop_map(|items| Value::array(ValueType::Array, [Value::array(ValueType::String, items)])),
    ];
    prop::collection::vec(("[a-z.]{1,12}", value), 0..8).prop_map(|entries| {
        let mut metadata = Metadata::default();
        entries.into_iter().for_each(|(key, value)| metadata.set(key, value));
        metadata
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn what_is_written_is_read(metadata in any_metadata(), seed: u64) {
        let tensors = random_tensors(seed);
        for kind in KINDS {
            let read = Container::parse(write(kind, &metadata, &tensors)).unwrap();
            prop_assert!(read.kind == kind && read.is_sealed() && read.check().is_empty());
            prop_assert_eq!(&read.metadata, &metadata);
            prop_assert_eq!(read.tensors.len(), tensors.len());
            for ((name, found), (expected_name, expected)) in read.tensors.iter().zip(&tensors) {
                prop_assert_eq!((name, found.shape(), found.scales()), (expected_name, expected.shape(), expected.scales()));
                prop_assert_eq!(found.to_f32(), expected.to_f32());
            }
        }
    }

    #[test]
    fn gguf_to_den_and_back_gives_the_same_bytes(metadata in any_metadata(), seed: u64) {
        let gguf = write(ContainerKind::Gguf, &metadata, &random_tensors(seed));
        prop_assert!(rewrite(ContainerKind::Gguf, rewrite(ContainerKind::Den, gguf.clone())) == gguf);
    }

    #[test]
    fn a_flipped_tensor_bit_is_found_and_named(seed: u64, at: prop::sample::Index, bit in 0..8_u8) {
        let tensor = &random_tensors(seed)[seed as usize % 5..][..1];
        for kind in KINDS {
            let mut bytes = write(kind, &Metadata::default(), tensor);
            let stored = Container::parse(bytes.clone()).unwrap().tensors[0].data().to_vec();
            let start = bytes.windows(stored.len()).position(|window| window == stored).unwrap();
            bytes[start + at.index(stored.len())] ^= 1 << bit;
            let message = Container::parse(bytes).map_or_else(|error| error.to_string(), |file| file.check()[0].to_string());
            prop_assert!(message.contains(&tensor[0].0), "{}", message);
        }
    }

    #[test]
    fn damaged_and_cut_files_never_panic(metadata in any_metadata(), seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let den = write(ContainerKind::Den, &metadata, &random_tensors(seed));
        let mut upstream = den.clone();
        upstream[512] = 0;
        for intact in [write(ContainerKind::Gguf, &metadata, &random_tensors(seed)), den, upstream] {
            prop_assert!(Container::parse(intact[..random.usize(..intact.len() - 128)].to_vec()).is_err());
            for _ in 0..60 {
                let mut bytes = intact.clone();
                for _ in 0..random.usize(1..4) {
                    let at = [random.usize(..600), 4096 + random.usize(..1400)][random.usize(..2)] % bytes.len();
                    bytes[at] = [0, 0xFF, random.u8(..)][random.usize(..3)];
                }
                if let Ok(container) = Container::parse(bytes) {
                    container.check();
                    container.tensors.values().for_each(|tensor| drop(tensor.to_f32()));
                }
            }
        }
    }
}

#[test]
fn tensors_past_upstreams_cap_live_in_the_extension() {
    let tensors: Vec<_> = (0..5000)
        .map(|index| (format!("t{index}"), Tensor::from_f32(vec![1], &[index as f32]).unwrap()))
        .collect();
    let bytes = write(ContainerKind::Den, &Metadata::default(), &tensors);
    assert_eq!(bytes[104..108], 4096_u32.to_le_bytes());
    assert_eq!(Container::parse(bytes).unwrap().tensors["t4999"].to_f32(), [4999.0]);
}

/// A `.den` with no extension, holding the tiles as `blk.0.attn_k.weight`.
fn upstream_file(shape: [u64; 2], tiles: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 8192];
    let mut put = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
    for (at, value) in [
        (0, 0x4E45_4400_u32),
        (4, 0x0005_0000),
        (16, 1),
        (104, 1),
        (108, 4096),
        (112, 8192),
        (4096, 5),
        (4100, 1),
        (4104, 2),
    ] {
        put(at, &value.to_le_bytes());
    }
    for (at, value) in
        [(4112, shape[0]), (4120, shape[1]), (4144, shape[0] * shape[1]), (4160, tiles.len() as u64)]
    {
        put(at, &value.to_le_bytes());
    }
    [&file, tiles].concat()
}

const SCALES: [u8; 2] = [0x40, 0x2C];
const NIBBLES: [u8; 10] = [0x80, 0x91, 0xA2, 0xB3, 0xC4, 0xD5, 0xE6, 0xF7, 0x17, 0x0F];
/// What upstream's decoder gives for the bytes above with a norm of 0.25.
#[rustfmt::skip]
const VALUES: [f32; 25] = [
    0., 0.25, 0.5, 0.75, 1., 1.5, 2., 3., 0., -0.25, -0.5, -0.75, -1., -1.5, -2., -3.,
    0.5625, -0.5625, 0., 0., 0., 0., 0., 0., 0.046875,
];

fn tile(parts: &[(usize, &[u8])]) -> Vec<u8> {
    let mut tile = vec![0; 160];
    parts.iter().for_each(|(at, bytes)| tile[*at..][..bytes.len()].copy_from_slice(bytes));
    tile
}

#[test]
fn layout_s_is_read_and_written_as_upstream_has_it() {
    let tile = tile(&[(0, &SCALES), (16, &NIBBLES), (148, &[0x10]), (152, &0.25_f32.to_le_bytes())]);
    let file = upstream_file([1, 256], &tile);
    assert_eq!(Container::parse(file.clone()).unwrap().tensors["blk.0.attn_k.weight"].to_f32()[..25], VALUES);

    let ours = rewrite(ContainerKind::Den, rewrite(ContainerKind::Gguf, file.clone()));
    let data = u64::from_le_bytes(ours[112..120].try_into().unwrap()) as usize;
    assert_eq!(ours[data..data + 160], tile);
    assert_eq!(ours[4096..4224], file[4096..4224]);
}

#[test]
fn layout_n_is_read_with_padded_rows_and_in_either_order_of_dimensions() {
    let tiles = tile(&[(0, &NIBBLES), (128, &SCALES), (148, &[0x90])]).repeat(2);
    for shape in [[2, 80], [80, 2]] {
        let tensor = &Container::parse(upstream_file(shape, &tiles)).unwrap().tensors[0];
        assert_eq!((tensor.encoding(), tensor.shape()), (Encoding::Nvfp4(Layout::TilesN), &[2, 80][..]));
        assert_eq!(tensor.to_f32()[80..105], VALUES.map(|value| 4.0 * value));
    }
}

#[test]
fn other_tile_layouts_are_named_and_refused() {
    let one = 1.0_f32.to_le_bytes();
    for (tile, name) in [
        (tile(&[(144, &one)]), "table-index"),
        (tile(&[(144, &one), (148, &[0x90])]), "table-index"),
        (tile(&[(144, &one), (148, &[0x18, 8])]), "Hadamard"),
        (tile(&[(148, &[0x11]), (152, &one)]), "sparse"),
        (tile(&[(148, &[0x50]), (152, &one)]), "UE8M0"),
    ] {
        let message = Container::parse(upstream_file([1, 256], &tile)).err().unwrap().to_string();
        assert!(message.contains(name) && message.contains("blk.0.attn_k.weight"), "{message}");
    }
}
