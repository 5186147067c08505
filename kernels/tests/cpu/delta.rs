//! The gated delta rule.

use denforge_kernels::{Activations, Backend, Batch, DeltaRule, DeltaShape};
use fastrand::Rng;

use crate::{assert_close, dot, each_cpu, values};

const TOKENS: usize = 70;
const STEP_BIAS: f32 = 0.3;
const DECAY: f32 = -0.2;

fn plain_rule(shape: DeltaShape, [mixed, alphas, betas]: &[Vec<f32>; 3]) -> Vec<f64> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim } = shape;
    let unit = |x: &[f32]| Vec::from_iter(x.iter().map(|&value| f64::from(value) / dot(x, x).sqrt()));
    let times = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut columns = vec![vec![0.0; key_dim]; shape.values()];
    let mut out = Vec::new();
    for (token, row) in mixed.chunks(shape.channels()).enumerate() {
        for (index, column) in columns.iter_mut().enumerate() {
            let head = index / value_dim;
            let query = unit(&row[head % key_heads * key_dim..][..key_dim]);
            let key = unit(&row[shape.keys() + head % key_heads * key_dim..][..key_dim]);
            let step = f64::from(alphas[token * value_heads + head] + STEP_BIAS).exp().ln_1p();
            let strength = 1.0 / (1.0 + f64::from(-betas[token * value_heads + head]).exp());
            column.iter_mut().for_each(|held| *held *= (step * f64::from(DECAY)).exp());
            let change = strength * (f64::from(row[2 * shape.keys() + index]) - times(&key, column));
            column.iter_mut().zip(&key).for_each(|(held, key)| *held += key * change);
            out.push(times(&query, column) / (key_dim as f64).sqrt());
        }
    }
    out
}

#[test]
fn the_delta_rule_matches_its_definition_with_the_same_bits_however_tokens_are_batched() {
    let random = &mut Rng::with_seed(16);
    for (key_dim, value_dim) in [(19, 35), (8, 4), (32, 64)] {
        let shape = DeltaShape { key_heads: 2, value_heads: 4, key_dim, value_dim };
        let widths = [shape.channels(), 4, 4];
        let inputs = widths.map(|width| values(random, TOKENS * width));
        let expected = plain_rule(shape, &inputs);
        for (isa, cpu) in each_cpu(Activations::F32) {
            let [step_bias, decay] = [STEP_BIAS, DECAY].map(|value| cpu.upload(&[value; 4], 4).unwrap());
            let rule = DeltaRule { shape, key_run: 1, epsilon: 0.0, step_bias, decay, lower_bound: None };
            let feed = |together: usize| {
                let mut state = cpu.zeros(shape.values(), key_dim).unwrap();
                let mut out = Vec::new();
                for first in (0..TOKENS).step_by(together) {
                    let mut batch = Batch::default();
                    batch.push(&vec![0; together], first);
                    let rows = [0, 1, 2].map(|part| {
                        let width = widths[part];
                        cpu.upload(&inputs[part][first * width..][..together * width], width).unwrap()
                    });
                    out.extend_from_slice(
                        &cpu.delta_rule(rows.each_ref(), &rule, &batch, &mut [&mut state]).unwrap(),
                    );
                }
                out
            };
            assert_close(&feed(TOKENS), &expected, 1e-5, &format!("{isa} {shape:?}"));
            assert!(feed(1) == feed(TOKENS), "{isa} {shape:?}");
        }
    }
}
