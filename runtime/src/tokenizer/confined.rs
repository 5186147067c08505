//! Runs a chat template in a process of its own. Its fuel counts instructions, and one of those can ask for
//! any amount of memory or time.
//!
//! The process is this same program, started anew. It turns aside before `main`, so that a program that uses
//! denforge as a library needs to do nothing for it.

use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;

use denforge_platform::child::{self, Limits};
use denforge_platform::{before_main, signals};

use super::jinja::{Failure, Request};

const VARIABLE: &str = "DENFORGE_RENDER_TEMPLATE";
const SECONDS: u64 = 5;
const MEGABYTES: u64 = 256;

before_main!(serve_if_asked);

extern "C" fn serve_if_asked() {
    if std::env::var_os(VARIABLE).is_none() {
        return;
    }
    if let Ok(request) = serde_json::from_reader::<_, Request>(io::stdin().lock()) {
        let limits = Limits { time: Duration::from_secs(SECONDS), bytes: MEGABYTES << 20 };
        if let Some(answer) = limits.watch(move || serde_json::json!(request.render())) {
            let _ = writeln!(io::stdout(), "{answer}");
        }
    }
    signals::exit_at_once(0)
}

pub fn render(request: &Request) -> Result<String, Failure> {
    if !child::is_in_this_program(BEFORE_MAIN) {
        return request.render();
    }
    let ask = || -> io::Result<Vec<u8>> {
        let mut command = child::this_program()?;
        command.env(VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            // If the child has died, its answer shows that.
            let _ = input.write_all(&serde_json::to_vec(request)?);
        }
        Ok(child.wait_with_output()?.stdout)
    };
    let answer =
        ask().map_err(|error| Failure::new(format!("no process could be started for it: {error}")))?;
    let over = || Failure::new(format!("it is over the limit of {SECONDS} seconds or {MEGABYTES} MB"));
    serde_json::from_slice(&answer).unwrap_or_else(|_| Err(over()))
}
