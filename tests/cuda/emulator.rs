//! Builds the stand-in for libcuda, and points commands at it.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::fixture::{Output, Scratch};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/emulator");
const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/cuda");
const BUILT: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/emulator");

/// Warps and blocks go first to last, or last to first.
pub const ORDERS: [&str; 2] = ["REVERSED=0", "REVERSED=1"];

pub struct Emulator {
    folder: PathBuf,
}

fn make(variables: &[(&str, &Path)]) {
    let mut command = Command::new("make");
    command.args(["-s", "-j4", "-C", SOURCES, &format!("OUT={BUILT}"), "CXX=g++"]);
    Output::of(command.args(variables.iter().map(|(name, path)| format!("{name}={}", path.display()))), 0);
}

impl Emulator {
    /// Where it cannot be built, says that the test is skipped, or with `DENFORGE_NO_SKIPS` set fails.
    pub fn get() -> Option<Self> {
        static IS_BUILT: OnceLock<bool> = OnceLock::new();
        let build = || {
            let has = |tool| Command::new(tool).arg("--version").output().is_ok();
            (cfg!(target_os = "linux") && has("g++") && has("make")).then(|| make(&[])).is_some()
        };
        if *IS_BUILT.get_or_init(build) {
            return Some(Self { folder: BUILT.into() });
        }
        let reason = "the CUDA emulator needs Linux, g++ and make";
        assert!(std::env::var_os("DENFORGE_NO_SKIPS").is_none(), "{reason}");
        // The harness would swallow `eprintln!`.
        let notice = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        None
    }

    /// One in which a kernel source has had some text replaced.
    pub fn planted(&self, scratch: &Scratch, file: &str, sound: &str, faulty: &str) -> Self {
        let source = fs::read_to_string(Path::new(KERNELS).join(file)).unwrap();
        assert_eq!(source.matches(sound).count(), 1, "{sound} in {file}");
        scratch.write(file, source.replace(sound, faulty));
        make(&[("PLANTED", &scratch.path(file)), ("LIBRARY", &scratch.path("libcuda.so"))]);
        Self { folder: scratch.path("") }
    }

    /// `settings` are words such as `MEMORY=1000`; see driver.cpp.
    pub fn host<'a>(&self, command: &'a mut Command, settings: &str) -> &'a mut Command {
        let settings = settings.split_whitespace().map(|setting| setting.split_once('=').unwrap());
        command
            .env("LD_LIBRARY_PATH", &self.folder)
            .envs(settings.map(|(name, value)| (format!("EMULATOR_{name}"), value)))
    }

    #[track_caller]
    pub fn run(&self, scratch: &Scratch, settings: &str, line: &str, code: i32) -> Output {
        Output::of(self.host(&mut scratch.command(line), settings), code)
    }
}
