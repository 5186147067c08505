//! Compares every kernel with the CPU, and measures its speed. It needs no model.

mod cases;
mod inputs;
mod jobs;
mod operations;
mod solver;
mod timing;
mod with_memory;
mod with_weights;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use denforge_formats::{Context, Encoding, Result};

use super::modules::kernel_names;
use crate::rounding::{Grid, RowSolver};
use crate::{Activations, Backend, Cpu, Cuda};
use cases::Case;
pub use cases::Work;
use jobs::prepare;
use operations::{Job, Operation, Results};

/// On a value's error over its size, or over the root mean square of all if that is larger.
/// TF32 or 16-bit operands would exceed the first.
const F32_LIMIT: f64 = 1e-4;
const HALF_LIMIT: f64 = 3e-2;
/// Timed products go round this many bytes of weights, so that no cache holds them.
const ROTATED_BYTES: usize = 400 << 20;
/// What the driver's stand-in calls its card.
const EMULATOR: &str = "emulator";

pub struct Check {
    pub name: String,
    /// Whether it ran the kernels for any card, and not those for this one.
    pub portable: bool,
    pub kernels: Vec<&'static str>,
    pub error: f64,
    pub limit: f64,
    /// The work and the seconds that it took.
    pub speed: Option<(Work, f64)>,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.limit
    }
}

pub struct Summary {
    pub checks: Vec<Check>,
    /// Bytes a second. `None` if nothing was timed.
    pub copy_bandwidth: Option<f64>,
    /// Kernels that no check ran, although none was left out.
    pub untested: Vec<&'static str>,
}

/// Runs the checks whose names contain `only`, and tells `report` of each. The emulator is never timed.
pub fn run(
    cuda: &Cuda,
    cpu: &Cpu,
    host_solver: &impl RowSolver<Sums = [f32]>,
    only: &str,
    timed: bool,
    mut report: impl FnMut(&Check) -> Result<()>,
) -> Result<Summary> {
    let is_card = cuda.device.card.name != EMULATOR;
    let portable = Cuda::on(&cuda.device.card, true)?;
    // The emulator has one build of the kernels.
    let mut plan = vec![(&portable, cases::ragged())];
    plan.extend(is_card.then(|| (cuda, cases::ragged())));
    let copy_bandwidth = (is_card && timed).then(|| timing::copy_bandwidth(cuda)).transpose()?;
    plan.extend(copy_bandwidth.map(|_| (cuda, cases::timed(cuda.has_fp4()))));

    let mut checks = Vec::new();
    for (index, (cuda, cases)) in plan.into_iter().enumerate() {
        for case in cases.into_iter().filter(|case| case.name.contains(only)) {
            let check = check(cuda, cpu, &case, index == 0).within(&case.name)?;
            report(&check)?;
            checks.push(check);
        }
    }
    for encoding in Encoding::SUPPORTED {
        let name = format!("rounding to {}", encoding.name().to_lowercase());
        let Some(grid) = Grid::of(encoding).filter(|_| name.contains(only)) else { continue };
        let before = launches(cuda);
        let error = solver::disagreement(cuda, host_solver, &grid).within(&name)?;
        let kernels = launched_since(cuda, &before);
        let check = Check { name, portable: true, kernels, error, limit: solver::LIMIT, speed: None };
        report(&check)?;
        checks.push(check);
    }
    let tested: BTreeSet<_> = checks.iter().flat_map(|check| &check.kernels).collect();
    // The probe runs whenever a card with the instruction is opened.
    let names = kernel_names().map(|(name, _)| name).filter(|&name| name != "probe_fp4");
    let untested = names.filter(|name| only.is_empty() && !tested.contains(name)).collect();
    Ok(Summary { checks, copy_bandwidth, untested })
}

fn launches(cuda: &Cuda) -> BTreeMap<&'static str, usize> {
    let kernels = cuda.device.kernels.loaded();
    kernels.iter().map(|kernel| (kernel.name, kernel.launches.load(Ordering::Relaxed))).collect()
}

fn launched_since(cuda: &Cuda, before: &BTreeMap<&'static str, usize>) -> Vec<&'static str> {
    let launched = launches(cuda).into_iter().filter(|(name, count)| before.get(name).unwrap_or(&0) < count);
    launched.map(|(name, _)| name).collect()
}

fn results<B: Backend>(backend: &B, job: &mut Job<B>) -> Result<Vec<Vec<f32>>> {
    let mut results = Results::new(backend, true);
    job(&mut results).map(|()| results.values.unwrap_or_default())
}

fn check(cuda: &Cuda, cpu: &Cpu, case: &Case, portable: bool) -> Result<Check> {
    let (copies, limit) = match (case.operation, case.work) {
        (Operation::Product { .. }, Some(Work::Bytes(bytes))) => (ROTATED_BYTES.div_ceil(bytes), F32_LIMIT),
        (
            Operation::Product { activations: Activations::Half, .. }
            | Operation::Hessian { activations: Activations::Half, .. }
            | Operation::Attention { activations: Activations::Half, .. },
            _,
        ) => (1, HALF_LIMIT),
        (Operation::Index { .. } | Operation::Copy(_) | Operation::Transpose(_), _) => (1, 0.0),
        _ => (1, F32_LIMIT),
    };
    let mut job = prepare(case.operation, cuda, copies)?;
    let before = launches(cuda);
    let found = results(cuda, &mut job)?;
    let expected = results(cpu, &mut prepare(case.operation, cpu, 1)?)?;
    let kernels = launched_since(cuda, &before);

    let run = || job(&mut Results::new(cuda, false));
    let seconds = match (case.work, case.operation) {
        (None, _) => None,
        // It returns numbers to the host, which a graph cannot.
        (_, Operation::Divergence(_)) => Some(timing::seconds(cuda, run)?),
        _ => Some(timing::seconds_in_graph(cuda, run)?),
    };
    let errors = found.iter().zip(&expected).map(|(found, expected)| relative_error(found, expected));
    let error = errors.fold(0.0, f64::max);
    Ok(Check { name: case.name.clone(), portable, kernels, error, limit, speed: case.work.zip(seconds) })
}

/// Infinite if a value is not finite, or if the lengths differ.
fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    if found.len() != expected.len() || !found.iter().chain(expected).all(|value| value.is_finite()) {
        return f64::INFINITY;
    }
    let squares: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    let typical = (squares / expected.len() as f64).sqrt().max(1e-30);
    let error =
        |found: f32, expected: f32| f64::from((found - expected).abs()) / typical.max(expected.abs().into());
    found.iter().zip(expected).map(|(&found, &expected)| error(found, expected)).fold(0.0, f64::max)
}
