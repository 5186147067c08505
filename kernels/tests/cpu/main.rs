//! Every kernel, on every instruction set that this processor has, against plain f64 arithmetic.

mod attention;
mod delta;
mod rough;

use denforge_formats::{Encoding, Layout, Tensor, decode_row};
use denforge_kernels::{Activations, Backend, Batch, Cpu, Isa, Norm, Pairing, Rope, Routes};
use fastrand::Rng;
use half::{bf16, f16};

fn values(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn assert_close(found: &[f32], expected: &[f64], tolerance: f64, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let peak = expected.iter().fold(0.0, |peak: f64, value| peak.max(value.abs()));
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(found) - expected).abs() <= tolerance * peak,
            "{what}: {found} for {expected} at {index}"
        );
    }
}

fn each_cpu(activations: Activations) -> impl Iterator<Item = (Isa, Cpu)> {
    Isa::available().into_iter().map(move |isa| (isa, Cpu::new(isa, activations)))
}

fn random_weight(random: &mut Rng, encoding: Encoding, rows: usize, columns: usize) -> Option<Tensor> {
    let row_bytes = encoding.row_bytes(columns)?;
    let floats = values(random, rows * columns);
    let mut data: Vec<u8> = (0..rows * row_bytes).map(|_| random.u8(..)).collect();
    match encoding {
        Encoding::F32 => data = floats.iter().flat_map(|value| value.to_le_bytes()).collect(),
        Encoding::F16 => data = floats.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        Encoding::Bf16 => {
            data = floats.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
        }
        Encoding::Nvfp4(layout) => {
            // Some tensors have subnormal scales only, which larger ones would hide.
            let limit = if random.bool() { 0x7F } else { 8 };
            for row in data.chunks_mut(row_bytes) {
                (0..columns.div_ceil(16))
                    .for_each(|group| row[layout.group_offsets(group).0] = random.u8(..limit));
            }
        }
        Encoding::Mxfp4 => data.chunks_mut(17).for_each(|block| block[0] = random.u8(120..128)),
        Encoding::Fp8 { .. } => data.chunks_mut(132).for_each(|block| {
            block.iter_mut().for_each(|code| *code &= 0xFE);
            block[..4].copy_from_slice(&random.f32().to_le_bytes());
        }),
        // Every code occurs, in blocks whose scales are finite.
        Encoding::Other(_) => {
            let block = [32, 256].into_iter().find(|&block| encoding.row_bytes(block).is_some())?;
            let mut decoded = vec![0.0; block];
            for bytes in data.chunks_mut(encoding.row_bytes(block)?) {
                while {
                    decode_row(encoding, bytes, &mut decoded);
                    !decoded.iter().all(|value| value.abs() < 100.0)
                } {
                    random.fill(bytes);
                }
            }
        }
        _ => data
            .chunks_mut(34)
            .for_each(|block| block[..2].copy_from_slice(&f16::from_f32(random.f32()).to_le_bytes())),
    }
    Tensor::new(encoding, vec![rows, columns], data).and_then(|tensor| tensor.with_scales(vec![0.37])).ok()
}

/// Q8_0, as its definition has it.
fn rounded(x: &[f32], columns: usize) -> Vec<f32> {
    let block = |block: &[f32]| {
        let peak = block.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
        let round =
            |value: &f32| (value * (127.0 / peak)).round_ties_even() * f16::from_f32(peak / 127.0).to_f32();
        if block.len() == 32 { block.iter().map(round).collect() } else { block.to_vec() }
    };
    x.chunks(columns).flat_map(|row| row.chunks(32).flat_map(block)).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[test]
fn a_token_among_guesses_gets_the_bits_that_it_does_alone() {
    let random = &mut Rng::with_seed(9);
    for encoding in Encoding::SUPPORTED {
        let columns = if encoding == Encoding::NVFP4 { 448 } else { 512 };
        let tokens = 1 + denforge_kernels::MAX_GUESSES;
        let weight = random_weight(random, encoding, 37, columns).unwrap();
        let x = values(random, tokens * columns);
        for (isa, cpu) in each_cpu(Activations::Int8) {
            let product =
                |x: &[f32]| cpu.matmul(&cpu.upload(x, columns).unwrap(), [&weight]).unwrap()[0].to_vec();
            let alone: Vec<f32> = x.chunks(columns).flat_map(product).collect();
            for count in 2..=tokens {
                assert!(product(&x[..count * columns]) == alone[..count * 37], "{isa} {encoding} {count}");
            }
        }
    }
}

#[test]
fn matmul_matches_decoded_weights_on_ragged_shapes() {
    let names: Vec<_> = Isa::available().iter().map(Isa::to_string).collect();
    println!("instruction sets tested: {names:?}");
    let random = &mut Rng::with_seed(1);
    let encodings = Encoding::SUPPORTED
        .into_iter()
        .chain([Layout::TilesS, Layout::TilesN].map(Encoding::Nvfp4))
        .chain([Encoding::IQ1_S, Encoding::IQ1_M, Encoding::Fp8 { fits_bf16: false }]);
    #[rustfmt::skip]
    let shapes = [
        (1, 1, 64), (1, 70, 576), (2, 33, 128), (3, 17, 960), (4, 200, 1024), (1, 9, 96), (2, 5, 80), (1, 7, 72),
        (5, 64, 64), (7, 201, 832), (10, 64, 64), (13, 201, 832), (70, 37, 192), (131, 400, 448), (12, 70, 512), (9, 20, 96), (11, 19, 421),
        (2, 3, 2304), (9, 11, 2304),
    ];
    for (encoding, (tokens, rows, columns)) in
        encodings.flat_map(|encoding| shapes.map(|shape| (encoding, shape)))
    {
        let Some(weight) = random_weight(random, encoding, rows, columns) else { continue };
        let x = values(random, tokens * columns);
        let decoded = weight.to_f32();
        for (activations, tolerance) in
            [(Activations::F32, 2e-5), (Activations::Int8, 2e-5), (Activations::Int16, 5e-4)]
        {
            let seen = if activations == Activations::Int8 && !encoding.is_float() && encoding.name() != "FP8"
            {
                rounded(&x, columns)
            } else {
                x.clone()
            };
            let expected: Vec<f64> =
                seen.chunks(columns).flat_map(|x| decoded.chunks(columns).map(|row| dot(x, row))).collect();
            for (isa, cpu) in each_cpu(activations) {
                let [found] = cpu.matmul(&cpu.upload(&x, columns).unwrap(), [&weight]).unwrap();
                let what = format!("{isa} {encoding:?} {activations} {tokens}x{rows}x{columns}");
                assert_close(&found, &expected, tolerance, &what);
            }
        }
    }
}

#[test]
fn int16_sums_do_not_overflow_and_keep_nan() {
    let weight = Tensor::from_f32(vec![3, 2048], &[-2.0; 3 * 2048]).unwrap();
    // A few tokens would be multiplied in F32.
    let tokens = 2 * (1 + denforge_kernels::MAX_GUESSES);
    let mut x = vec![0.5; tokens * 2048];
    let finite = 3 * (tokens - 1);
    x[(tokens - 1) * 2048 + 600] = f32::NAN;
    for (isa, cpu) in each_cpu(Activations::Int16) {
        let [found] = cpu.matmul(&cpu.upload(&x, 2048).unwrap(), [&weight]).unwrap();
        assert_close(&found[..finite], &vec![-2048.0; finite], 1e-5, &isa.to_string());
        assert!(found[finite..].iter().all(|value| value.is_nan()), "{isa}");
    }
}

#[test]
fn int16_sums_of_a_row_with_itself_fit_at_any_size() {
    let random = &mut Rng::with_seed(10);
    let mut row = values(random, 512);
    for (outlier, size) in [(1.0, 1.0), (12.0, 1.0), (5000.0, 1.0), (12.0, 1e-24), (12.0, 1e24)] {
        row[7] = outlier;
        let times = |factor: f32| Vec::from_iter(row.iter().map(|value| value * factor));
        let weight = Tensor::from_f32(vec![1, 512], &times(1.0 / size)).unwrap();
        for (isa, cpu) in each_cpu(Activations::Int16) {
            let [found] = cpu.matmul(&cpu.upload(&times(size).repeat(12), 512).unwrap(), [&weight]).unwrap();
            assert_close(&found, &[dot(&row, &row); 12], 5e-4, &format!("{isa} {outlier} {size}"));
        }
    }
}

#[test]
fn weights_of_mixed_types_give_the_same_bits_together_and_on_any_number_of_threads() {
    let random = &mut Rng::with_seed(2);
    let cpu = Cpu::new(Isa::best(), Activations::Int8);
    let weights = Encoding::SUPPORTED.map(|encoding| random_weight(random, encoding, 300, 512).unwrap());
    for tokens in [1, 200] {
        let x = cpu.upload(&values(random, tokens * 512), 512).unwrap();
        let alone = weights.each_ref().map(|weight| cpu.matmul(&x, [weight]).unwrap()[0].to_vec());
        for threads in [1, 5] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert!(
                pool.install(|| cpu.matmul(&x, weights.each_ref())).unwrap().map(|out| out.to_vec()) == alone
            );
        }
    }
}

#[test]
fn each_slot_meets_its_own_expert() {
    let random = &mut Rng::with_seed(7);
    let rows = 70;
    let columns = 256;
    for (encoding, tokens) in [Encoding::Bf16, Encoding::Q8_0, Encoding::NVFP4, Encoding::Mxfp4]
        .into_iter()
        .flat_map(|encoding| [1, 5, 19, 150].map(|tokens| (encoding, tokens)))
    {
        let expert = |index: usize| {
            let weight = random_weight(random, encoding, rows, columns).unwrap();
            weight.with_scales(vec![1.0 + index as f32]).unwrap()
        };
        let stack: Vec<Tensor> = (0..7).map(expert).collect();
        let x = values(random, tokens * columns);
        let chosen: Vec<f32> = (0..3 * tokens).map(|_| random.u8(1..7).into()).collect();
        let seen = if encoding.is_float() { x.clone() } else { rounded(&x, columns) };
        let mut expected = Vec::new();
        for (slot, &expert) in chosen.iter().enumerate() {
            let weights = stack[expert as usize].to_f32();
            expected.extend(weights.chunks(columns).map(|row| dot(row, &seen[slot / 3 * columns..])));
        }
        for (isa, cpu) in each_cpu(Activations::Int8) {
            let routes =
                Routes { experts: cpu.upload(&chosen, 3).unwrap(), weights: cpu.zeros(tokens, 3).unwrap() };
            let [found] = cpu.expert_matmul(&cpu.upload(&x, columns).unwrap(), &routes, [&stack]).unwrap();
            assert_close(&found, &expected, 2e-5, &format!("{isa} {encoding} {tokens}"));
        }
    }
}

#[test]
fn rowwise_operations_match_their_definitions() {
    let random = &mut Rng::with_seed(4);
    let width = 54;
    let x: Vec<f32> = values(random, 700 * width).iter().map(|value| 90.0 * value.powi(3)).collect();
    let y = values(random, 700 * width);
    let expect = |value: &dyn Fn(usize, usize) -> f64| {
        (0..x.len()).map(|at| value(at, at / width)).collect::<Vec<_>>()
    };
    let wide = |values: &[f32], at: usize| f64::from(values[at]);
    let frequencies = vec![1.0, 0.25, 0.0625];
    let rope = Rope { pairing: Pairing::Adjacent, frequencies, magnitude: 1.1, ..Rope::none(6) };
    let positions = (0..700).rev().collect::<Vec<u32>>();
    for (isa, cpu) in each_cpu(Activations::F32) {
        let upload = |values: &[f32]| cpu.upload(values, width).unwrap();
        let name = &isa.to_string();
        let rms =
            |row: usize| (dot(&x[row * width..][..width], &x[row * width..]) / width as f64 + 0.5).sqrt();
        let normed = cpu
            .norm(&upload(&x), Some(&upload(&y[..width])), Norm { width, epsilon: 0.5, centred: false })
            .unwrap();
        assert_close(&normed, &expect(&|at, row| wide(&x, at) / rms(row) * wide(&y, at % width)), 1e-6, name);

        let [mut gated, mut biased, mut turned] = [(); 3].map(|()| upload(&x));
        cpu.swiglu(&mut gated, &upload(&y), denforge_kernels::Swiglu::PLAIN).unwrap();
        let expected = expect(&|at, _| wide(&x, at) / (1.0 + (-wide(&x, at)).exp()) * wide(&y, at));
        assert_close(&gated, &expected, 3e-7, name);
        cpu.add(&mut biased, &upload(&y[..width]), 1.0).unwrap();
        assert_close(&biased, &expect(&|at, _| wide(&x, at) + wide(&y, at % width)), 1e-7, name);
        cpu.rope(&mut turned, &rope, &Batch { positions: positions.clone(), ..Batch::default() }).unwrap();
        let rotate = |at: usize, row: usize| {
            let (sin, cos) = (f64::from(positions[row]) * wide(&rope.frequencies, at % 6 / 2)).sin_cos();
            1.1 * (wide(&x, at) * cos + wide(&x, at ^ 1) * if at.is_multiple_of(2) { -sin } else { sin })
        };
        assert_close(&turned, &expect(&rotate), 1e-6, name);
    }
}

#[test]
fn divergence_is_kl_from_the_reference_and_lets_nan_through() {
    let random = &mut Rng::with_seed(5);
    let reference: Vec<f32> = values(random, 1003).iter().map(|value| 12.0 * value).collect();
    let mut candidate: Vec<f32> =
        reference.iter().zip(values(random, 1003)).map(|(logit, noise)| 0.8 * logit + noise + 5.0).collect();
    candidate[1002] = 16.0;
    let log_softmax = |logits: &[f32]| {
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        logits.iter().map(|&logit| f64::from(logit) - total.ln()).collect::<Vec<_>>()
    };
    let p = log_softmax(&reference);
    let q = log_softmax(&candidate);
    let kld: f64 = p.iter().zip(&q).map(|(p, q)| p.exp() * (p - q)).sum();
    for (_, cpu) in each_cpu(Activations::F32) {
        let compare = |other: &[f32]| {
            cpu.divergence(&cpu.upload(&reference, 1003).unwrap(), &cpu.upload(other, 1003).unwrap(), &[7])
                .unwrap()[0]
        };
        let found = compare(&candidate);
        let same = compare(&reference);
        assert!((found.kld - kld).abs() < 1e-6 && !found.same_top_token);
        assert!((found.reference_loss + p[7]).abs() < 1e-5 && (found.candidate_loss + q[7]).abs() < 1e-5);
        assert!(same.kld == 0.0 && same.same_top_token);
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(compare(&[&candidate[1..], &[bad]].concat()).kld.is_nan());
        }
    }
}

#[test]
fn products_accumulate_whole_or_above_the_diagonal() {
    [(401, 300), (96, 403), (30, 7), (1100, 50)]
        .into_iter()
        .for_each(|(tokens, width)| check_products(tokens, width));
}

fn check_products(tokens: usize, width: usize) {
    let random = &mut Rng::with_seed(6);
    let a = values(random, tokens * width);
    let b = values(random, tokens * width);
    for upper_only in [false, true] {
        let right = if upper_only { &a } else { &b };
        let entry = |at: usize| {
            (0..tokens)
                .map(|t| {
                    2.0 * f64::from(a[t * width + at / width]) * f64::from(right[t * width + at % width])
                })
                .sum()
        };
        let wanted = || (0..width * width).filter(|at| !upper_only || at % width >= at / width);
        let expected: Vec<f64> = wanted().map(entry).collect();
        for (isa, cpu) in each_cpu(Activations::F32).chain(each_cpu(Activations::Rough)) {
            let tolerance = if cpu.activations() == Activations::F32 { 1e-5 } else { 0.025 };
            let [x, errors] = [&a, &b].map(|values| cpu.upload(values, width).unwrap());
            let [mut gram, mut cross] = [(); 2].map(|()| cpu.zeros(width, width).unwrap());
            for _ in 0..2 {
                let cross = denforge_kernels::CrossSum { errors: &errors, sum: &mut cross };
                cpu.add_sums(&x, Some(&mut gram), Some(cross)).unwrap();
            }
            let sum = if upper_only { gram } else { cross };
            let found: Vec<_> = wanted().map(|at| sum[at]).collect();
            assert_close(&found, &expected, tolerance, &isa.to_string());
        }
    }
}
