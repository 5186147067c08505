//! The products for calibration, which are within about a percent.

use denforge_formats::{Encoding, Layout, Tensor};
use denforge_kernels::{Activations, Backend, Cpu, Isa, Routes};
use fastrand::Rng;

use super::{dot, each_cpu, random_weight, values};

fn product(cpu: &Cpu, x: &[f32], weight: &Tensor) -> Vec<f32> {
    cpu.matmul(&cpu.upload(x, weight.columns()).unwrap(), [weight]).unwrap()[0].to_vec()
}

/// The norm of the error over that of the product.
fn error_of(found: &[f32], x: &[f32], weight: &Tensor) -> f64 {
    let decoded = weight.to_f32();
    let columns = weight.columns();
    let expected: Vec<f64> =
        x.chunks(columns).flat_map(|x| decoded.chunks(columns).map(|row| dot(x, row))).collect();
    assert_eq!(found.len(), expected.len());
    let error: f64 =
        found.iter().zip(&expected).map(|(&found, expected)| (f64::from(found) - expected).powi(2)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

/// Sums in sixteen bits leave fewer codes.
fn tolerance(isa: Isa) -> f64 {
    if matches!(isa.to_string().as_str(), "avx2" | "avx512") { 0.02 } else { 0.011 }
}

#[test]
fn every_type_is_within_about_a_percent_on_ragged_shapes() {
    let random = &mut Rng::with_seed(11);
    let tiled = [Layout::TilesS, Layout::TilesN].map(Encoding::Nvfp4);
    for encoding in Encoding::SUPPORTED.into_iter().chain(tiled).chain([Encoding::Fp8 { fits_bf16: false }]) {
        for (tokens, rows, columns) in
            [(3, 200, 256), (17, 201, 576), (70, 37, 96), (21, 50, 2304), (11, 70, 421)]
        {
            let Some(weight) = random_weight(random, encoding, rows, columns) else { continue };
            let x = values(random, tokens * columns);
            for (isa, cpu) in each_cpu(Activations::Rough) {
                let error = error_of(&product(&cpu, &x, &weight), &x, &weight);
                assert!(error < tolerance(isa), "{isa} {encoding:?} {tokens}x{rows}x{columns}: {error}");
            }
        }
    }
}

#[test]
fn outliers_means_and_rows_that_match_their_weights_stay_as_close() {
    let random = &mut Rng::with_seed(12);
    let columns = 192;
    let plain = values(random, 40 * columns);
    let mut spiked = plain.clone();
    spiked.iter_mut().skip(5).step_by(columns + 1).for_each(|value| *value = 5000.0);
    let shifted: Vec<f32> = plain.iter().map(|value| value + 3.0).collect();
    // A row times itself is the largest sum that its codes can give.
    for (x, weights) in [(&spiked, &plain), (&spiked, &spiked), (&shifted, &plain), (&plain, &plain)] {
        let weight = Tensor::from_f32(vec![40, columns], weights).unwrap();
        for (isa, cpu) in each_cpu(Activations::Rough) {
            let error = error_of(&product(&cpu, x, &weight), x, &weight);
            assert!(error < tolerance(isa), "{isa}: {error}");
        }
    }
}

#[test]
fn zeros_stay_zeros_and_what_is_not_finite_spoils_its_own_row() {
    let random = &mut Rng::with_seed(13);
    let weight = random_weight(random, Encoding::Bf16, 5, 128).unwrap();
    let mut x = vec![0.0; 20 * 128];
    x[18 * 128 + 3] = f32::NAN;
    x[19 * 128 + 100] = f32::INFINITY;
    for (isa, cpu) in each_cpu(Activations::Rough) {
        let found = product(&cpu, &x, &weight);
        assert!(found[..18 * 5].iter().all(|&value| value == 0.0), "{isa}");
        assert!(found[18 * 5..].iter().all(|value| !value.is_finite()), "{isa}");
    }
}

#[test]
fn bits_depend_neither_on_threads_nor_on_the_other_tokens() {
    let random = &mut Rng::with_seed(14);
    let (tokens, rows, columns) = (150, 70, 1280);
    let x = values(random, tokens * columns);
    let chosen: Vec<f32> = (0..tokens).map(|_| random.u8(..5).into()).collect();
    for encoding in [Encoding::Bf16, Encoding::NVFP4, Encoding::Q4_K] {
        let stack: Vec<Tensor> =
            (0..5).map(|_| random_weight(random, encoding, rows, columns).unwrap()).collect();
        for (isa, cpu) in each_cpu(Activations::Rough) {
            let results = |first: usize, threads: usize| {
                let x = cpu.upload(&x[first * columns..], columns).unwrap();
                let experts = cpu.upload(&chosen[first..], 1).unwrap();
                let routes = Routes { experts, weights: cpu.zeros(tokens - first, 1).unwrap() };
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                let [dense] = pool.install(|| cpu.matmul(&x, [&stack[0]])).unwrap();
                let [routed] = pool.install(|| cpu.expert_matmul(&x, &routes, [&stack])).unwrap();
                [dense, routed].map(|out| out[out.len() - 17 * rows..].to_vec())
            };
            assert!(results(0, 1) == results(tokens - 17, 1), "{isa} {encoding}");
            assert!(results(0, 1) == results(0, 5), "{isa} {encoding}");
        }
    }
}

#[test]
fn a_gram_of_few_tokens_has_no_negative_direction() {
    let random = &mut Rng::with_seed(15);
    let width = 100;
    let x = values(random, 30 * width);
    for (isa, cpu) in each_cpu(Activations::Rough) {
        let mut gram = cpu.zeros(width, width).unwrap();
        cpu.add_sums(&cpu.upload(&x, width).unwrap(), Some(&mut gram), None).unwrap();
        // With a trace of damping, Gaussian elimination meets only positive pivots.
        let mut upper: Vec<f64> = gram.iter().map(|&value| value.into()).collect();
        for step in 0..width {
            let pivot = upper[step * width + step] + 1e-4;
            assert!(pivot > 0.0, "{isa}: {pivot} at {step}");
            for row in step + 1..width {
                for column in row..width {
                    upper[row * width + column] -=
                        upper[step * width + row] * upper[step * width + column] / pivot;
                }
            }
        }
    }
}
