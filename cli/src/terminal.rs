//! All that reaches the terminal. Text from a model file passes through here and stays text.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

use denforge_formats::{Error, Result};
use denforge_runtime::Progress;
use indicatif::{ProgressBar, ProgressStyle};

/// Control characters, and those that reorder the text around them.
fn is_active(letter: char) -> bool {
    (letter.is_control() && !matches!(letter, '\n' | '\t'))
        || matches!(letter, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Spells out active characters the way JSON does, so that it is safe on JSON too.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if is_active(letter) { format!("\\u{:04x}", u32::from(letter)) } else { letter.into() })
        .collect()
}

/// For names that must not start a line of their own.
pub fn one_line(text: &str) -> String {
    text.replace('\n', "\\n")
}

pub fn json_line(json: &serde_json::Value) -> String {
    format!("{json:#}\n")
}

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
    /// For the library, which prints nothing and hands these to its caller.
    warnings: Option<Mutex<Vec<String>>>,
}

impl Terminal {
    pub fn silent() -> Self {
        Self { warnings: Some(Mutex::default()), ..Self::default() }
    }

    pub fn into_warnings(self) -> Vec<String> {
        self.warnings.and_then(|warnings| warnings.into_inner().ok()).unwrap_or_default()
    }

    fn bar(&self) -> MutexGuard<'_, Option<ProgressBar>> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes a line to stderr.
    pub fn note(&self, text: &str) {
        if self.warnings.is_some() {
            return;
        }
        let write = || drop(writeln!(io::stderr(), "{}", printable(text)));
        self.bar().as_ref().map_or_else(write, |bar| bar.suspend(write));
    }

    pub fn finish(&self) {
        if let Some(bar) = self.bar().take() {
            bar.finish_and_clear();
        }
    }
}

impl Progress for Terminal {
    fn begin(&self, label: &str, total: u64) {
        self.finish();
        if self.warnings.is_some() || !io::stderr().is_terminal() {
            return self.note(&format!("{label}..."));
        }
        let template = if total == 0 {
            "{msg}..."
        } else {
            "{msg:26} [{wide_bar}] {percent:>3}%  {elapsed}, {eta} left"
        };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar =
            ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_message(printable(label));
        bar.tick();
        *self.bar() = Some(bar);
    }

    fn advance(&self, steps: u64) {
        if let Some(bar) = self.bar().as_ref() {
            bar.inc(steps);
        }
    }

    fn warn(&self, message: &str) {
        if let Some(warnings) = &self.warnings {
            warnings.lock().unwrap_or_else(PoisonError::into_inner).push(message.to_owned());
        }
        self.note(&format!("warning: {}", one_line(message)));
    }
}
