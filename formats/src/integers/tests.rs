use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn words(shape: [usize; 2], values: impl IntoIterator<Item = u32>) -> Tensor {
    let bytes: Vec<u8> = values.into_iter().flat_map(u32::to_le_bytes).collect();
    Tensor::new(Encoding::I32, shape.to_vec(), bytes).unwrap()
}

fn halves(shape: [usize; 2], scale: f32) -> Tensor {
    Tensor::new(Encoding::F16, shape.to_vec(), f16::from_f32(scale).to_le_bytes().repeat(shape[0] * shape[1]))
        .unwrap()
}

#[test]
fn each_packing_gives_the_values_of_its_definition() {
    let counting = 0x7654_3210;
    let joined = |packing, is_symmetric, codes, scales, zeros| {
        let widths = vec![Width { bits: 4, group: None }];
        let scheme = Scheme { packing, widths, is_symmetric, is_reordered: false };
        let tensors = IntegerTensors { codes, scales, zeros, groups: None, shape: None };
        let joined = Integers::new(tensors, &scheme).unwrap().join(None).unwrap();
        (joined.encoding(), joined.to_f32())
    };
    let (encoding, values) =
        joined(Packing::Compressed, true, words([1, 4], [counting; 4]), halves([1, 1], 0.5), None);
    assert_eq!((encoding, &values[..3]), (Encoding::Q4_0, &[-4.0, -3.5, -3.0][..]));

    let gptq = Packing::Gptq { is_one_less: true };
    let (encoding, values) = joined(
        gptq,
        false,
        words([4, 8], [counting; 32]),
        halves([1, 8], 1.0),
        Some(words([1, 1], [counting])),
    );
    assert_eq!((encoding, [values[0], values[5], values[32 * 3]]), (Encoding::Q8_0, [-1.0, 4.0, -4.0]));

    let (_, values) = joined(
        Packing::Awq,
        false,
        words([32, 1], [counting; 32]),
        halves([1, 8], 1.0),
        Some(words([1, 1], [0])),
    );
    assert_eq!(Vec::from_iter(values.into_iter().step_by(32)), [0.0, 4.0, 1.0, 5.0, 2.0, 6.0, 3.0, 7.0]);
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Few of these shapes fit each other.
    #[test]
    fn any_tensors_give_an_error_or_a_matrix_of_the_stated_shape(
        packing in prop::sample::select(vec![Packing::Compressed, Packing::Gptq { is_one_less: true }, Packing::Awq]),
        sizes in prop::array::uniform6(prop::sample::select(vec![1_usize, 1, 3, 4, 8, 32])),
        bits in 2_usize..=8,
        group in prop::option::of(prop::sample::select(vec![8_usize, 32])),
        flags: [bool; 3],
        fill: u32,
    ) {
        let filled = |at: usize| words([sizes[at], sizes[at + 1]], vec![fill; sizes[at] * sizes[at + 1]]);
        let scheme = Scheme { packing, widths: vec![Width { bits, group }], is_symmetric: flags[0], is_reordered: flags[1] };
        let scales = halves([sizes[2], sizes[3]], 0.25);
        let tensors = IntegerTensors { codes: filled(0), scales, zeros: flags[2].then(|| filled(4)), groups: None, shape: None };
        if let Ok(integers) = Integers::new(tensors, &scheme) && let Ok(joined) = integers.join(None) {
            prop_assert_eq!(joined.info(""), integers.info(""));
            prop_assert!(joined.to_f32().iter().all(|value| value.abs() <= 0.25 * 255.0));
        }
    }
}
