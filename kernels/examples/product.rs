//! `product ISA TYPE TOKENS ROWS COLUMNS TIMES` repeats one product on one thread, for counting its instructions.

use std::error::Error;

use denforge_formats::{Encoding, Tensor};
use denforge_kernels::{Activations, Backend, Cpu, Isa};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, isa, encoding, tokens, rows, columns, times] = &arguments[..] else {
        return Err("usage: product ISA TYPE TOKENS ROWS COLUMNS TIMES".into());
    };
    let isa = Isa::available().into_iter().find(|known| known.to_string() == *isa).ok_or("no such ISA")?;
    let encoding =
        Encoding::SUPPORTED.into_iter().find(|known| known.name() == encoding).ok_or("no such type")?;
    let rows: usize = rows.parse()?;
    let columns: usize = columns.parse()?;
    let row_bytes = encoding.row_bytes(columns).ok_or("the rows are not whole blocks")?;

    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global()?;
    let cpu = Cpu::new(isa, Activations::Int8);
    let weight = Tensor::new(encoding, vec![rows, columns], vec![0x3C; rows * row_bytes])?;
    let x = cpu.upload(&vec![0.5; tokens.parse::<usize>()? * columns], columns)?;
    for _ in 0..times.parse()? {
        cpu.matmul(&x, [&weight])?;
    }
    Ok(())
}
