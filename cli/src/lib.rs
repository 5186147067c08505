//! Turns a Hugging Face checkpoint into a verified, quantized file.
//!
//! A [`Job`] is one of the `denforge` command's, run in this process. It prints nothing, and never exits.
//!
//! ```no_run
//! use denforge::{Event, Job, Method};
//!
//! let outcome = Job::quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "smol.gguf")
//!     .method(Method::Fast)
//!     .on_progress(|event| {
//!         if let Event::Step { label, done, total } = event {
//!             eprintln!("{label}: {done} of {total}");
//!         }
//!     })
//!     .run()?;
//! assert!(outcome.passed(), "{outcome}");
//! println!("mean KLD {:?}", outcome.mean_kld());
//! # Ok::<(), denforge::Error>(())
//! ```

#![warn(missing_docs)]

mod arguments;
mod commands;
mod device;
mod exit;
mod library;
mod page;
mod program;
mod terminal;
mod text;

pub use denforge_convert::{
    CalibrationPlan, CheaperChoice, Estimate, Fit, Footprint, Format, Method, Mmproj, NamedSource, Part, Size,
};
pub use denforge_kernels::{Activations, Counts, Isa};
pub use denforge_quantize::{Coverage, Recipe};
pub use denforge_runtime::gate::{
    AnswerReport, AnswerScores, Conduct, ControlScores, Distribution, Perplexity, TensorError,
};
pub use denforge_runtime::{Costs, Phase, PhaseCost};
pub use device::Device;
#[doc(hidden)]
pub use exit::ExitOnExhaustion;
pub use library::{
    Cancellation, Comparison, DraftHead, Dropped, Error, Event, Failure, FileReport, Job, Ladder, Neighbours,
    Outcome, PlanReport, PlannedMmproj, PlannedTensor, Type, WriteReport,
};
#[doc(hidden)]
pub use program::main;
