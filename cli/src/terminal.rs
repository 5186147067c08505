//! All that reaches the terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use denforge_formats::{Error, Result};
use denforge_runtime::Progress;
use indicatif::{ProgressBar, ProgressStyle};

use crate::text::{one_line, printable};

/// Writes to stdout. A reader that has left, as `head` does, is not an error.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(printable(text).as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::environment(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Progress bars on a terminal, and one line for each phase in a log.
#[derive(Default)]
pub struct Terminal {
    bar: Mutex<Option<ProgressBar>>,
    /// Starts each label, such as "step 2 of 4: ".
    step: Mutex<String>,
    warnings: Mutex<Vec<String>>,
}

impl Terminal {
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes a line to stderr.
    pub fn note(&self, text: &str) {
        let write = || drop(writeln!(io::stderr(), "{}", printable(text)));
        self.bar().as_ref().map_or_else(write, |bar| bar.suspend(write));
    }

    /// Moves the bar to so many steps in all.
    pub fn reach(&self, done: u64) {
        self.bar().iter().for_each(|bar| bar.set_position(done));
    }

    pub fn finish(&self) {
        self.bar().take().iter().for_each(ProgressBar::finish_and_clear);
    }
}

impl Progress for Terminal {
    fn begin(&self, label: &str, total: u64) {
        self.finish();
        let label =
            self.step.lock().unwrap_or_else(PoisonError::into_inner).clone() + &printable(&one_line(label));
        if !io::stderr().is_terminal() {
            return self.note(&format!("{label}..."));
        }
        let template = if total == 0 {
            "{msg}..."
        } else {
            "{msg:38} [{wide_bar}] {percent:>3}%  {elapsed}, {eta} left"
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_message(label);
        bar.tick();
        *self.bar() = Some(bar);
    }

    fn advance(&self, steps: u64) {
        self.bar().iter().for_each(|bar| bar.inc(steps));
    }

    fn number(&self, step: usize, steps: usize) {
        *self.step.lock().unwrap_or_else(PoisonError::into_inner) = format!("step {step} of {steps}: ");
    }

    fn warn(&self, message: &str) {
        self.warnings.lock().unwrap_or_else(PoisonError::into_inner).push(message.to_owned());
        self.note(&format!("warning: {}", one_line(message)));
    }
}
