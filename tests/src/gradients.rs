//! Prints the gradients of a loss, for the conformance suite to compare with PyTorch's.
//!
//! It takes a model, and a JSON file with `windows` of tokens and the `loss`: a weight for each logit.

mod backward;

use std::path::Path;

use denforge_formats::Result;
use denforge_kernels::{Activations, Cpu, Isa};
use denforge_runtime::Model;
use serde_json::{Value, json};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let model = Model::open(Path::new(&arguments[1]))?;
    let mut given: Value = serde_json::from_slice(&std::fs::read(&arguments[2]).unwrap()).unwrap();
    let windows: Vec<Vec<u32>> = serde_json::from_value(given["windows"].take()).unwrap();
    let loss: Vec<f32> = serde_json::from_value(given["loss"].take()).unwrap();
    let [input, rows] =
        backward::gradients(&Cpu::new(Isa::best(), Activations::F32), &model, &windows, &loss)?;
    println!("{}", json!({ "input": input, "rows": rows }));
    Ok(())
}
