//! Prints the lightning indexer's GFLOP/s beside the same scores composed from separate kernels:
//! `cargo run --release -p denforge-kernels --example indexer QUERIES KEYS`. No key is masked.

use std::time::Instant;

use denforge_formats::{Result, Tensor, invalid};
use denforge_kernels::cpu::indexer::{View, scores};
use denforge_kernels::cpu::lanes;
use denforge_kernels::{Activations, Backend, Cpu, Isa};
use half::f16;
use rayon::prelude::*;

/// As in DeepSeek V4 Flash.
const HEADS: usize = 64;
const DEPTH: usize = 128;

/// The best of the runs that fit in a second.
fn seconds(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    let mut best = f64::INFINITY;
    let mut runs = 0;
    while runs < 3 || began.elapsed().as_secs() < 1 {
        let started = Instant::now();
        work()?;
        best = best.min(started.elapsed().as_secs_f64());
        runs += 1;
    }
    Ok(best)
}

fn compare(count: usize, length: usize) -> Result<()> {
    let isa = Isa::best();
    let mut random = fastrand::Rng::with_seed(1);
    let [queries, keys, weights] = [count * HEADS * DEPTH, length * DEPTH, count * HEADS]
        .map(|size| (0..size).map(|_| random.f32() - 0.5).collect::<Vec<_>>());
    let mask = vec![f16::ZERO; count * length];
    let mut fused = vec![0.0; count * length];
    let inputs = [(&queries, HEADS * DEPTH), (&keys, DEPTH), (&weights, HEADS)]
        .map(|(values, columns)| View::contiguous(values, columns));
    let fused_seconds = seconds(|| scores(isa, inputs, View::contiguous(&mask, length), &mut fused))?;

    // Product, ReLU, weights, sum over heads and mask: each a vectorised, threaded pass of its own.
    let cpu = Cpu::new(isa, Activations::F32);
    let mut composed = vec![0.0; count * length];
    let heads = cpu.upload(&queries, DEPTH)?;
    let keys = Tensor::from_f32(vec![length, DEPTH], &keys)?;
    let composed_seconds = seconds(|| {
        let [mut all] = cpu.matmul(&heads, [&keys])?;
        all.par_chunks_mut(length).for_each(|row| {
            isa.vectorize(
                #[inline(always)]
                || row.iter_mut().for_each(|score| *score = score.max(0.0)),
            )
        });
        all.par_chunks_mut(length).zip(&weights).for_each(|(row, weight)| {
            isa.vectorize(
                #[inline(always)]
                || row.iter_mut().for_each(|score| *score *= weight),
            )
        });
        composed.par_chunks_mut(length).zip(all.par_chunks(HEADS * length)).for_each(|(out, rows)| {
            out.fill(0.0);
            isa.vectorize(
                #[inline(always)]
                || rows.chunks(length).for_each(|row| lanes::add_scaled(out, 1.0, row)),
            );
        });
        composed
            .par_iter_mut()
            .zip(&mask)
            .with_min_len(1 << 14)
            .for_each(|(score, bias)| *score += bias.to_f32());
        Ok(())
    })?;
    assert!(fused.iter().zip(&composed).all(|(a, b)| (a - b).abs() < 1e-3), "the two disagree");
    let rate = |seconds: f64| (2 * count * HEADS * DEPTH * length) as f64 / seconds / 1e9;
    println!("{:.1} {:.1}", rate(fused_seconds), rate(composed_seconds));
    Ok(())
}

fn main() -> Result<()> {
    let sizes: Vec<usize> = std::env::args().skip(1).filter_map(|word| word.parse().ok()).collect();
    let &[count @ (1..), length @ (1..)] = &sizes[..] else {
        return Err(invalid!("give the numbers of queries and keys"));
    };
    rayon::scope(|_| compare(count, length))
}
