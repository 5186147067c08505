//! The lightning indexer against its definition in f64.

use denforge_kernels::Isa;
use denforge_kernels::cpu::indexer::{View, scores};
use fastrand::Rng;
use half::f16;

fn values(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

#[test]
fn scores_match_with_padded_keys_and_a_mask_that_broadcasts() {
    let random = &mut Rng::with_seed(1);
    for (count, mask_rows, heads, depth, length) in
        [(4, 4, 64, 128, 1700), (6, 1, 35, 20, 33), (6, 2, 3, 64, 1), (1, 1, 17, 7, 9)]
    {
        let stride = depth + 5;
        let [queries, keys, weights] =
            [count * heads * depth, length * stride, count * heads].map(|size| values(random, size));
        let hidden = |at: usize| at % length % 50 >= 30;
        let mask: Vec<f16> = (0..mask_rows * length)
            .map(|at| if hidden(at) { f16::NEG_INFINITY } else { f16::from_f32(random.f32()) })
            .collect();
        let expected = |query: usize, key: usize| {
            let head = |head: usize| {
                let pairs =
                    queries[(query * heads + head) * depth..][..depth].iter().zip(&keys[key * stride..]);
                f64::from(weights[query * heads + head])
                    * pairs.map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>().max(0.0)
            };
            (0..heads).map(head).sum::<f64>() + mask[query % mask_rows * length + key].to_f64()
        };
        let keys_view = View { values: &keys[..], shape: [length, depth], strides: [stride, 1] };
        let inputs =
            [View::contiguous(&queries, heads * depth), keys_view, View::contiguous(&weights, heads)];
        for isa in Isa::available() {
            let mut out = vec![f32::NAN; count * length];
            scores(isa, inputs, View::contiguous(&mask, length), &mut out).unwrap();
            for (at, &found) in out.iter().enumerate() {
                let found = f64::from(found);
                let expected = expected(at / length, at % length);
                assert!(
                    found == expected || (found - expected).abs() < 1e-4,
                    "{isa} {heads}x{depth}: {found} for {expected} at {at}"
                );
            }
        }
    }
}

#[test]
fn transposed_short_and_mismatched_inputs_are_refused() {
    let square = [0.5; 16];
    let mask = [f16::ZERO; 16];
    let plain = View::contiguous(&square, 4);
    let plain_mask = View::contiguous(&mask, 4);
    let weights = View::contiguous(&square[..4], 1);
    let transposed = View { strides: [1, 4], ..plain };
    let refusal =
        |inputs, mask| scores(Isa::best(), inputs, mask, &mut [0.0; 16]).err().map(|error| error.to_string());
    assert_eq!(refusal([plain, plain, weights], plain_mask), None);
    for (inputs, mask, message) in [
        ([transposed, plain, weights], plain_mask, "query is transposed"),
        ([plain, transposed, weights], plain_mask, "key is transposed"),
        ([plain, plain, transposed], plain_mask, "weight is transposed"),
        ([plain, plain, weights], View { strides: [1, 4], ..plain_mask }, "mask is transposed"),
        ([plain, View { strides: [5, 1], ..plain }, weights], plain_mask, "larger than its buffer"),
        ([plain, plain, plain], plain_mask, "disagree"),
        ([plain, plain, weights], View::contiguous(&mask[..12], 4), "does not broadcast"),
    ] {
        assert!(refusal(inputs, mask).is_some_and(|error| error.contains(message)), "{message}");
    }
}
