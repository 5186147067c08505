//! Turns a Hugging Face checkpoint into a verified NVFP4 file.
//!
//! A [`Job`] is one of the `denforge` command's, run in this process. It prints nothing, and never exits.
//!
//! ```no_run
//! let outcome = denforge::Job::quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.gguf")
//!     .option("method", "fast")
//!     .run()?;
//! assert!(outcome.passed(), "{outcome}");
//! println!("mean KLD {:?}", outcome.mean_kld());
//! # Ok::<(), denforge::Error>(())
//! ```

#![warn(missing_docs)]

mod arguments;
mod commands;
mod device;
mod exhaustion;
mod holding;
mod library;
mod page;
mod report;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use denforge_formats::{ErrorKind, Result};

use arguments::Arguments;
#[doc(hidden)]
pub use exhaustion::ExitOnExhaustion;
pub use library::{Error, Job, Outcome};
use report::Report;
use terminal::Terminal;

const EXIT_CHECK_FAILED: u8 = 1;
const EXIT_BAD_INPUT: u8 = 2;
const EXIT_ENVIRONMENT: u8 = 3;
const EXIT_INTERRUPTED: i32 = 130;

/// The whole program. Public only so that the end-to-end tests can build a binary of their own.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let terminal = Terminal::default();
    // Without the handler, an interrupt merely leaves a hidden partial file behind.
    let tell = |note: &str| Terminal::default().note(&format!("interrupted; {note}"));
    let _ = ctrlc::set_handler(move || denforge_convert::abandon_pending_files(EXIT_INTERRUPTED, tell));
    #[cfg(unix)]
    // SAFETY: no handler is installed. A write past a limit on file sizes then fails, as on a full disk.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }

    let outcome = execute(&arguments, &terminal);
    terminal.finish();
    let outcome = outcome.and_then(|report| {
        terminal::print(&if arguments.json { terminal::json_line(&report.json) } else { report.text })?;
        Ok(report.passed)
    });
    ExitCode::from(match outcome {
        Ok(true) => 0,
        Ok(false) => EXIT_CHECK_FAILED,
        Err(error) => {
            terminal.note(&format!("error: {error}"));
            if arguments.json {
                let _ = terminal::print(&terminal::json_line(
                    &serde_json::json!({ "passed": false, "error": error.to_string() }),
                ));
            }
            if error.kind == ErrorKind::Input { EXIT_BAD_INPUT } else { EXIT_ENVIRONMENT }
        }
    })
}

fn execute(arguments: &Arguments, terminal: &Terminal) -> Result<Report> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(arguments.threads.map_or(0, usize::from)).build();
    let pool = pool.map_err(|error| {
        denforge_formats::Error::environment(format!("cannot start threads ({error}); lower --threads"))
    })?;
    // Running on a worker makes each parallel step a cheap fork, not a hand-over to the pool.
    pool.install(|| device::dispatch(arguments, terminal))
}
