//! Seeded property tests of the data-free encoders.

use denforge_formats::{Encoding, Tensor, TensorInfo, check_values, fp4};
use denforge_quantize::{Choice, encode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn choice(tensor: &Tensor, encoding: Encoding, scaled: bool) -> Choice {
    Choice::new(TensorInfo { encoding, scaled, ..tensor.info("w") }, tensor.encoding())
}

fn round_trip(values: &[f32], encoding: Encoding, scaled: bool) -> Tensor {
    let columns = if values.len().is_multiple_of(256) { 256 } else { 64 };
    let tensor = Tensor::from_f32(vec![values.len() / columns, columns], values).unwrap();
    let encoded = encode(tensor.clone(), &choice(&tensor, encoding, scaled)).unwrap();
    assert_eq!(check_values("w", &encoded), None);
    encoded
}

/// Groups of very different sizes, some of them all zero.
fn any_weights() -> impl Strategy<Value = Vec<f32>> {
    let group = (prop::array::uniform16(-1.0_f32..1.0), prop_oneof![1 => Just(0.0), 9 => 1e-3_f32..1.0]);
    (prop::collection::vec(prop::array::uniform4(group), 1..40), -20..3).prop_map(|(rows, exponent)| {
        rows.concat()
            .iter()
            .flat_map(|(values, size)| values.map(|value| value * size * 2_f32.powi(exponent)))
            .collect()
    })
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| peak.max(value.abs()))
}

/// The squared error of the plain recipe: the scale from the largest weight, each weight to the nearest value.
fn plain_error(group: &[f32], tensor_scale: f32) -> f32 {
    let nearest = |options: &[f32], wanted: f32| {
        options.iter().copied().min_by(|a, b| (a - wanted).abs().total_cmp(&(b - wanted).abs())).unwrap()
    };
    let scale = tensor_scale * nearest(&fp4::SCALES[1..127], peak(group) / 6.0 / tensor_scale);
    group.iter().map(|value| (value - scale * nearest(&fp4::ELEMENTS, value / scale)).powi(2)).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nvfp4_is_never_worse_than_the_plain_recipe(values in any_weights(), scaled: bool) {
        let encoded = round_trip(&values, Encoding::NVFP4, scaled);
        prop_assert_eq!(encoded.scales().len(), usize::from(scaled));
        for (group, decoded) in values.chunks(16).zip(encoded.to_f32().chunks(16)) {
            let error: f32 = group.iter().zip(decoded).map(|(a, b)| (a - b).powi(2)).sum();
            prop_assert!(error <= 1.001 * plain_error(group, encoded.scale_of_row(0)));
        }
    }

    #[test]
    fn integer_types_are_within_a_step_of_the_blocks_largest_weight(values in any_weights()) {
        let values = values.repeat(4);
        let steps = [(Encoding::Q6_K, 25.0), (Encoding::Q5_K, 12.0), (Encoding::Q5_0, 12.0), (Encoding::Q4_K, 6.0), (Encoding::IQ4_NL, 5.0), (Encoding::IQ4_XS, 5.0)];
        for (encoding, steps) in steps {
            for (block, decoded) in values.chunks(256).zip(round_trip(&values, encoding, false).to_f32().chunks(256)) {
                // The smallest F16 bounds how fine a step can be.
                let step = peak(block) / steps + 5e-6;
                prop_assert!(block.iter().zip(decoded).all(|(a, b)| (a - b).abs() <= step), "{}", encoding);
            }
        }
    }

    #[test]
    fn q8_is_within_half_a_step(values in any_weights()) {
        for (block, decoded) in values.chunks(32).zip(round_trip(&values, Encoding::Q8_0, false).to_f32().chunks(32)) {
            // The smallest F16 is the finest step there is.
            let step = peak(block) / 127.0 + 6e-8;
            prop_assert!(block.iter().zip(decoded).all(|(a, b)| (a - b).abs() <= 0.501 * step));
        }
    }
}

#[test]
fn an_all_zero_tensor_stays_zero() {
    for encoding in Encoding::SUPPORTED {
        assert_eq!(round_trip(&[0.0; 512], encoding, encoding == Encoding::NVFP4).to_f32(), [0.0; 512]);
    }
}

#[test]
fn weights_outside_a_types_range_are_refused_with_index_and_count() {
    let mut values = [0.5; 128];
    values[70] = 1e7;
    values[90] = -1e7;
    let tensor = Tensor::from_f32(vec![2, 64], &values).unwrap();
    for encoding in [Encoding::F16, Encoding::Q8_0, Encoding::NVFP4] {
        let message =
            choice(&tensor, encoding, false).check_range([Ok(tensor.clone())]).unwrap_err().to_string();
        assert!(message.contains("2 value(s)") && message.contains("index 70"), "{message}");
    }
    assert!(choice(&tensor, Encoding::NVFP4, true).check_range([Ok(tensor.clone())]).is_ok());
}
