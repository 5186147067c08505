//! Does the file have the adapter's effect? That is often smaller than a type's rounding error, so no single
//! weight shows it, but all of them together do.

use denforge_archs::TensorSpec;
use denforge_formats::{Encoding, Fault, Result};

use super::tensors::Sides;
use crate::Model;
use crate::precision::SIGNIFICANCE;

/// The share of the effect that may be missing, or be there too much.
const TOLERANCE: f64 = 0.35;
/// A smaller change, relative to the weights, is mostly lost where the merged weights are held in 16 bits.
const LEAST_CHANGE: f64 = 3e-3;
/// So many experts of a stack, and the first run of rows of each, are enough.
const MOST_PARTS: usize = 4;

/// Products of the base `w`, the adapter's change `d`, and the file's error `e` against their sum.
#[derive(Default)]
struct Products {
    ww: f64,
    wd: f64,
    dd: f64,
    we: f64,
    de: f64,
    ee: f64,
    weights: usize,
}

/// The share of the change that the file has, and that figure's variance.
struct Share {
    share: f64,
    variance: f64,
}

impl Products {
    fn add(&mut self, [base, merged, found]: [Vec<f32>; 3]) {
        self.weights += base.len();
        for ((w, merged), found) in base.into_iter().zip(merged).zip(found) {
            let [w, d, e] = [w, merged - w, found - merged].map(f64::from);
            self.ww += w * w;
            self.wd += w * d;
            self.dd += d * d;
            self.we += w * e;
            self.de += d * e;
            self.ee += e * e;
        }
    }

    /// Fits `e` to `w` and `d` together, since an encoder may shrink both. `None` if that cannot be done.
    fn share(&self, least_change: f64) -> Option<Share> {
        let apart = self.dd - self.wd * self.wd / self.ww;
        let of_change = (self.de - self.wd * self.we / self.ww) / apart;
        let of_base = (self.we - self.wd * of_change) / self.ww;
        let noise =
            (self.ee - of_change * self.de - of_base * self.we).max(1e-12 * self.ww) / self.weights as f64;
        let share = Share { share: (1.0 + of_change) / (1.0 + of_base), variance: noise / apart };
        (apart > least_change * least_change * self.ww && share.share.is_finite()).then_some(share)
    }
}

impl Share {
    fn fault(&self, subject: &str) -> Option<Fault> {
        let is_off = (self.share - 1.0).abs() > TOLERANCE.max(SIGNIFICANCE * self.variance.sqrt());
        let percent = (100.0 * self.share).round() + 0.0;
        let problem = format!(
            "it has {percent}% of the adapter's effect; make the file from the adapter, not from its base"
        );
        is_off.then(|| Fault::new(subject, problem))
    }
}

fn measure(sides: &Sides, base: &Model, spec: &TensorSpec) -> Result<Option<Share>> {
    let unmerged = Sides { reference: base, ..*sides };
    let stored = sides.reference.counterpart(spec).and_then(|spec| sides.reference.type_before_merging(spec));
    let (Some(stored), Some(runs)) = (stored, unmerged.runs(spec)) else { return Ok(None) };
    let mut products = Products::default();
    for part in 0..spec.parts().min(MOST_PARTS) {
        let run = &runs[0];
        let all = [
            unmerged.expected(spec, part, run.clone())?,
            sides.expected(spec, part, run.clone())?,
            sides.candidate.run(spec, part, run.clone())?,
        ];
        products.add(all.map(|tensor| tensor.to_f32()));
    }
    [base, sides.reference, sides.candidate].iter().for_each(|model| model.release(spec));
    let is_exact = stored == Encoding::F32 && sides.candidate.info(spec)?.encoding == Encoding::F32;
    Ok(products.share(if is_exact { 1e-5 } else { LEAST_CHANGE }))
}

/// One fault if the whole model is off, or else one for each tensor that is.
pub fn check(sides: &Sides) -> Result<Vec<Fault>> {
    let Some(base) = &sides.reference.base else { return Ok(Vec::new()) };
    let base = Model::open(base)?;
    let mut faults = Vec::new();
    let mut weights = 0.0;
    let mut weighted = 0.0;
    for spec in &sides.candidate.specs {
        let Some(share) = measure(sides, &base, spec)? else { continue };
        faults.extend(share.fault(&spec.name));
        weights += share.variance.recip();
        weighted += share.share / share.variance;
    }
    let whole = Share { share: weighted / weights, variance: weights.recip() };
    Ok(whole.fault("adapter").map_or(faults, |fault| vec![fault]))
}
