//! Quantizes without calibration, within a gigabyte, and prints the verdict.
//!
//!     cargo run --release --example quantize -- HuggingFaceTB/SmolLM2-135M-Instruct fast.gguf

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [source, output] = &arguments[..] else { return Err("give a source and an output".into()) };
    let job = denforge::Job::quantize(source, output).option("method", "fast").option("max-memory", "1GB");
    let outcome = job.run()?;
    outcome.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    print!("{outcome}");
    if outcome.passed() { Ok(()) } else { Err("the file failed its gate".into()) }
}
