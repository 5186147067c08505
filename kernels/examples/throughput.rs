//! Prints the speed of the matrix kernels: `cargo run --release -p denforge-kernels --example throughput`.

use std::time::Instant;

use denforge_formats::{Encoding, Result, Tensor};
use denforge_kernels::{Activations, Backend, Cpu, Isa};

/// Weights are cycled through this many bytes, so that no cache holds them.
const STREAMED_BYTES: usize = 400 << 20;

/// GFLOP/s, and GB/s of weights.
fn measure(cpu: &Cpu, encoding: Encoding, [tokens, rows, columns]: [usize; 3]) -> Result<(f64, f64)> {
    let bytes = rows * encoding.row_bytes(columns).unwrap_or(0);
    let copies = if tokens == 1 { STREAMED_BYTES / bytes } else { 8 };
    let weights = (0..copies)
        .map(|_| Tensor::new(encoding, vec![rows, columns], vec![0x3C; bytes]))
        .collect::<Result<Vec<_>>>()?;
    let x = cpu.upload(&vec![0.5; tokens * columns], columns)?;
    let mut best = f64::INFINITY;
    for _ in 0..3 {
        let started = Instant::now();
        weights.iter().try_for_each(|weight| cpu.matmul(&x, [weight]).map(drop))?;
        best = best.min(started.elapsed().as_secs_f64() / copies as f64);
    }
    Ok(((2 * tokens * rows * columns) as f64 / best / 1e9, bytes as f64 / best / 1e9))
}

fn main() -> Result<()> {
    const SHAPES: [[usize; 3]; 4] = [[1, 2560, 1024], [1, 2048, 8192], [128, 1536, 512], [512, 2048, 2048]];
    let work = || {
        for isa in Isa::available().into_iter().skip(1) {
            println!("{isa}, for tokens, rows and columns of {SHAPES:?}");
            let int8 = Encoding::SUPPORTED.into_iter().skip(2).map(|encoding| (encoding, Activations::Int8));
            let wider =
                [Activations::F32, Activations::Int16, Activations::Rough].map(|kind| (Encoding::Bf16, kind));
            for (encoding, activations) in int8.chain(wider) {
                print!("{encoding:<8} × {activations:<6}");
                for shape in SHAPES {
                    let (flops, bytes) = measure(&Cpu::new(isa, activations), encoding, shape)?;
                    let (figure, unit) = if shape[0] == 1 { (bytes, "GB/s") } else { (flops, "GFLOP/s") };
                    print!("  {figure:5.1} {unit}");
                }
                println!();
            }
        }
        Ok(())
    };
    rayon::scope(|_| work())
}
