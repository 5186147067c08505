//! Quantizes without calibration, within a gigabyte, and prints the verdict. Enter cancels it.
//!
//!     cargo run --release --example quantize -- HuggingFaceTB/SmolLM2-135M-Instruct fast.gguf

use std::error::Error;

use denforge::{Cancellation, Event, Job, Method, Type};

fn show(event: Event) {
    match event {
        Event::Step { label, done, total: total @ 1.. } => eprint!("\r{label:30} {:3}%", 100 * done / total),
        Event::Warning(message) => eprintln!("\nwarning: {}", message.escape_debug()),
        _ => {}
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [source, output] = &arguments[..] else { return Err("give a source and an output".into()) };

    let cancellation = Cancellation::default();
    let job = Job::quantize(source, output)
        .method(Method::Fast)
        .matrix_type(Type::NVFP4)
        .max_memory(1 << 30)
        .on_progress(show)
        .cancelled_by(&cancellation);
    std::thread::spawn(move || {
        if std::io::stdin().lines().next().is_some() {
            cancellation.cancel();
        }
    });

    let outcome = job.run()?;
    print!("\n{outcome}");
    if outcome.passed() { Ok(()) } else { Err("the file failed its checks".into()) }
}
