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
    let work = || {
        for isa in Isa::available().into_iter().rev().take(3).filter(|isa| isa.to_string() != "portable") {
            for shape in
                [[1, 2560, 960], [1, 2048, 8192], [128, 1536, 576], [512, 960, 2560], [512, 2048, 2048]]
            {
                print!("{isa:<12} {:<18}", format!("{shape:?}"));
                let int8 =
                    [Encoding::Bf16, Encoding::Q8_0, Encoding::NVFP4].map(|kind| (kind, Activations::Int8));
                for (encoding, activations) in int8.into_iter().chain([(Encoding::Bf16, Activations::Int16)])
                {
                    let (flops, bytes) = measure(&Cpu::new(isa, activations), encoding, shape)?;
                    let (figure, unit) = if shape[0] == 1 { (bytes, "GB/s") } else { (flops, "GFLOP/s") };
                    print!("  {encoding} × {activations} {figure:5.1} {unit:<7}");
                }
                println!();
            }
        }
        Ok(())
    };
    rayon::scope(|_| work())
}
