//! Properties on random bytes. The conformance suite compares the values with gguf-py's.

use super::{GgmlType, OTHER_TYPES};

fn decoded(kind: &GgmlType, bytes: &[u8], count: usize) -> Vec<f32> {
    let mut values = vec![f32::NAN; count];
    kind.decoder().unwrap()(bytes, &mut values);
    values
}

/// One byte in eight is 0xFF, so that every kind of scale is often not finite.
fn random_blocks(kind: &GgmlType, blocks: usize, random: &mut fastrand::Rng) -> Vec<u8> {
    (0..blocks * kind.block_bytes).map(|_| if random.u8(..8) == 0 { 0xFF } else { random.u8(..) }).collect()
}

#[test]
fn blocks_are_called_finite_exactly_when_their_values_are() {
    let mut random = fastrand::Rng::with_seed(1);
    for kind in OTHER_TYPES {
        let mut finite = 0;
        for _ in 0..500 {
            let bytes = random_blocks(kind, 2, &mut random);
            let expected = decoded(kind, &bytes, 2 * kind.block).iter().all(|value| value.is_finite());
            assert_eq!(kind.is_finite(&bytes), expected, "{} {bytes:?}", kind.name);
            finite += usize::from(expected);
        }
        assert!(finite > 0 && (finite == 500) == kind.is_integer(), "{}: {finite}", kind.name);
    }
}

#[test]
fn any_start_of_a_row_decodes_as_its_blocks_do_alone() {
    let mut random = fastrand::Rng::with_seed(2);
    for kind in OTHER_TYPES {
        for _ in 0..20 {
            let bytes = random_blocks(kind, 3, &mut random);
            let count = random.usize(..=3 * kind.block);
            let alone = bytes.chunks(kind.block_bytes).flat_map(|block| decoded(kind, block, kind.block));
            for (found, expected) in decoded(kind, &bytes, count).into_iter().zip(alone) {
                assert!(found == expected || (found.is_nan() && expected.is_nan()), "{}", kind.name);
            }
        }
    }
}
