//! `selftest`.

use denforge_formats::{Result, ensure};
use denforge_kernels::cuda::selftest::{self, Check, Work};
use denforge_kernels::{Backend, Cpu, Cuda};
use denforge_quantize::HostSolver;
use serde_json::{Value, json};

use super::Report;
use crate::arguments::Selftest;
use crate::terminal;
use crate::text::line;

/// With `stream`, each check is printed as it ends.
pub fn selftest(cuda: &Cuda, cpu: &Cpu, options: &Selftest, stream: bool) -> Result<Report> {
    let print = |check: &Check| if stream { terminal::print(&check_text(check)) } else { Ok(()) };
    let summary = selftest::run(cuda, cpu, &HostSolver, &options.only, !options.quick, print)?;
    let checks = &summary.checks;
    let untested = &summary.untested;
    ensure!(
        !checks.is_empty(),
        "no check's name contains {:?}; leave out --only to see them all",
        options.only
    );

    let failures = checks.iter().filter(|check| !check.passed()).count();
    let passed = failures == 0 && untested.is_empty();
    let mut text = format!("{} {}\n", if passed { "PASSED" } else { "FAILED" }, cuda.name());
    text += &line("checks", format!("{} of {} agree with the CPU", checks.len() - failures, checks.len()));
    text.extend(
        summary
            .copy_bandwidth
            .map(|rate| line("copy bandwidth", format!("{:.0} GB/s, read plus written", rate / 1e9))),
    );
    if !untested.is_empty() {
        text += &line("never run", untested.join(", "));
    }
    if failures > 0 {
        text += &line("remedy", "use --device cpu, and report this output with the driver's version");
    }
    let json = json!({
        "passed": passed,
        "device": cuda.name(),
        "copy_bytes_per_second": summary.copy_bandwidth,
        "checks": checks.iter().map(check_json).collect::<Vec<_>>(),
        "untested": untested,
    });
    Ok(Report { passed, text, json })
}

fn check_text(check: &Check) -> String {
    let speed = match check.speed {
        Some((Work::Bytes(bytes), seconds)) => {
            format!("{:>8.1} µs {:>7.0} GB/s", seconds * 1e6, bytes as f64 / seconds / 1e9)
        }
        Some((Work::Flops(flops), seconds)) => {
            format!("{:>8.1} µs {:>7.1} TFLOP/s", seconds * 1e6, flops as f64 / seconds / 1e12)
        }
        None if check.portable => "  kernels for any card".to_owned(),
        None => String::new(),
    };
    let verdict = if check.passed() { "ok" } else { "FAILED" };
    format!("{verdict:<7}{:<40}error {:<8.1e}{speed}", check.name, check.error).trim_end().to_owned() + "\n"
}

fn check_json(check: &Check) -> Value {
    let (bytes, flops) = match check.speed {
        Some((Work::Bytes(bytes), seconds)) => (Some(bytes as f64 / seconds), None),
        Some((Work::Flops(flops), seconds)) => (None, Some(flops as f64 / seconds)),
        None => (None, None),
    };
    json!({
        "name": check.name,
        "passed": check.passed(),
        "portable": check.portable,
        "kernels": check.kernels,
        "error": check.error,
        "limit": check.limit,
        "bytes_per_second": bytes,
        "flops_per_second": flops,
    })
}
