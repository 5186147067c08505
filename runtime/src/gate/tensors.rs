//! Each tensor's error against the source, held to what its type and method allow.

use denforge_archs::TensorSpec;
use denforge_formats::{Encoding, Fault, Result, Tensor};
use denforge_kernels::Isa;
use denforge_kernels::cpu::lanes;
use rayon::prelude::*;
use serde::Serialize;

use crate::{Model, Progress};

/// How denforge chose a file's rounded values: `fast` or `best`.
pub const METHOD_KEY: &str = "denforge.method";

#[derive(Clone, Debug, Serialize)]
pub struct TensorError {
    pub name: String,
    /// The error's root mean square over the source's.
    pub relative_error: f64,
    #[serde(skip)]
    pub encoding: &'static str,
}

pub struct Comparison {
    pub errors: Vec<TensorError>,
    pub coarsest: Encoding,
    /// Tensors that are absent or of another shape.
    pub mismatches: Vec<Fault>,
    /// Tensors further from the source than rounding explains.
    pub outliers: Vec<Fault>,
}

pub fn made_by_denforge(model: &Model) -> bool {
    model.container().is_some_and(|file| file.is_sealed() && file.metadata.value(METHOD_KEY).is_some())
}

/// Whether rounding errors may have been compensated, which moves weights further on purpose.
fn may_be_calibrated(model: &Model) -> bool {
    !made_by_denforge(model)
        || model.container().is_some_and(|file| file.metadata.value(METHOD_KEY) != Some(&"fast".into()))
}

/// The relative error allowed over a whole tensor, and for one weight relative to the tensor's largest.
fn allowance(encoding: Encoding, calibrated: bool) -> (f64, f64) {
    match encoding {
        Encoding::F32 => (1e-6, 1e-6),
        Encoding::F16 => (1e-3, 1e-3),
        Encoding::Bf16 => (4e-3, 4e-3),
        Encoding::Q8_0 => (0.03, 0.01),
        _ if encoding.is_integer() || encoding.bits() >= 32.0 => (1e-6, 1e-6),
        _ if encoding.bits() >= 5.0 => (0.2, 0.5),
        _ if encoding.bits() < 3.0 => (0.95, 2.0),
        _ if calibrated || encoding.canonical() != Encoding::NVFP4 => (0.7, 2.0),
        _ => (0.15, 0.35),
    }
}

/// Sums of squares and largest magnitudes, of the source and of the error.
#[derive(Clone, Copy, Default)]
struct Difference {
    energy: f64,
    error_energy: f64,
    peak: f32,
    error_peak: f32,
    worst_row: usize,
}

/// Adds one matrix, whose rows are numbered from `first_row`, to `so_far`.
fn difference(so_far: Difference, first_row: usize, reference: &Tensor, candidate: &Tensor) -> Difference {
    let (isa, columns) = (Isa::best(), reference.columns());
    let row = |(source, error): &mut (Vec<f32>, Vec<f32>), row| {
        reference.decode_rows(row, source);
        candidate.decode_rows(row, error);
        isa.vectorize(
            #[inline(always)]
            || {
                for (source, error) in source.iter_mut().zip(error.iter_mut()) {
                    (*source, *error) = (source.abs(), (*error - *source).abs());
                }
                Difference {
                    energy: lanes::sum_of(source, |value| value * value).into(),
                    error_energy: lanes::sum_of(error, |value| value * value).into(),
                    peak: lanes::max(source),
                    error_peak: lanes::max(error),
                    worst_row: first_row + row,
                }
            },
        )
    };
    let rows: Vec<_> = (0..reference.rows())
        .into_par_iter()
        .map_init(|| (vec![0.0; columns], vec![0.0; columns]), row)
        .collect();
    rows.into_iter().fold(so_far, |all, row| Difference {
        energy: all.energy + row.energy,
        error_energy: all.error_energy + row.error_energy,
        peak: all.peak.max(row.peak),
        error_peak: all.error_peak.max(row.error_peak),
        worst_row: if row.error_peak > all.error_peak { row.worst_row } else { all.worst_row },
    })
}

pub fn compare(reference: &Model, candidate: &Model, progress: &dyn Progress) -> Result<Comparison> {
    let mut comparison = Comparison {
        errors: Vec::new(),
        coarsest: Encoding::F32,
        mismatches: Vec::new(),
        outliers: Vec::new(),
    };
    progress.begin("comparing tensors", reference.parameters() as u64);
    for spec in &reference.specs {
        let name = &spec.name;
        let found = match candidate.info(spec) {
            Ok(found) if spec.has_shape(&found.shape) => found,
            // A file runs without its draft blocks.
            Err(_) if spec.stage == TensorSpec::DRAFT => continue,
            found => {
                let state = found.map_or("missing".to_owned(), |found| format!("{:?}", found.shape));
                comparison
                    .mismatches
                    .push(Fault::new(name, format!("is {state} here and {:?} in the source", spec.shape)));
                continue;
            }
        };
        let (encoding, elements) = (found.encoding, found.elements());
        if encoding.bits() < comparison.coarsest.bits() {
            comparison.coarsest = encoding;
        }
        let (runs, mut first_row) = (spec.runs(), 0);
        let mut runs = (0..spec.parts()).flat_map(|part| runs.iter().map(move |run| (part, run)));
        let difference = runs.try_fold(Difference::default(), |so_far, (part, run)| -> Result<_> {
            let pair = [reference.run(spec, part, run.clone())?, candidate.run(spec, part, run.clone())?];
            let sum = difference(so_far, first_row, &pair[0], &pair[1]);
            first_row += pair[0].rows();
            pair.iter().for_each(Tensor::release);
            Ok(sum)
        })?;
        // Types with a narrow range flush tiny weights to zero, which is no damage.
        let floor: f64 = if encoding.bits() > 8.0 {
            1e-4
        } else if !found.scaled {
            0.01
        } else {
            1e-30
        };
        let relative_error =
            (difference.error_energy / difference.energy.max(floor.powi(2) * elements as f64)).sqrt();
        let relative_peak = f64::from(difference.error_peak) / f64::from(difference.peak).max(floor);
        let (allowed, allowed_peak) = allowance(encoding, may_be_calibrated(candidate));
        if relative_error.is_nan() || relative_error > allowed {
            let problem =
                format!("its relative error is {relative_error:.3e}, and {encoding} allows {allowed}");
            comparison.outliers.push(Fault::new(name, problem));
        } else if relative_peak > allowed_peak {
            let (row, error) = (difference.worst_row, difference.error_peak);
            comparison.outliers.push(Fault::new(
                name,
                format!("a weight in row {row} is off by {error:.3e}, more than {encoding} allows"),
            ));
        }
        comparison.errors.push(TensorError { name: name.clone(), relative_error, encoding: encoding.name() });
        progress.advance(elements as u64);
    }
    Ok(comparison)
}
