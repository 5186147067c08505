//! Explains a file's tensors by a transform of the source, and then judges every one against the result.

use std::collections::BTreeSet;

use denforge_formats::{Encoding, Fault, Result};
use denforge_kernels::Backend;

use super::compensation;
use super::control::Control;
use super::tensors::{Compared, Sides};
use super::verdict::Standard;
use crate::transform::{Kind, Recovered, Transform};
use crate::{Model, Progress};

pub struct Explained {
    pub transform: Transform,
    /// In the order of the stages.
    pub tensors: Vec<Compared>,
    /// What neither the transform, nor the types, nor error compensation explain.
    pub faults: Vec<Fault>,
    /// Describes a transform that the file has no record of.
    pub warning: Option<String>,
}

impl Explained {
    pub fn control<'a>(&'a self, reference: &'a Model, candidate: &'a Model) -> Control<'a> {
        Control {
            sides: Sides { reference, transform: &self.transform, candidate },
            tensors: &self.tensors,
            rounds: true,
        }
    }

    pub fn coarsest(&self) -> Encoding {
        Standard::coarsest_of(self.tensors.iter().map(|tensor| tensor.precision.encoding))
    }
}

/// How many of a stage's tensors are damaged, and how many in doubt.
fn trouble(tensors: &[Compared], stage: usize) -> [usize; 2] {
    let own = || tensors.iter().filter(|tensor| tensor.spec.stage == stage);
    [Compared::damage, Compared::doubt].map(|problem| own().filter_map(problem).count())
}

fn describe(kinds: &BTreeSet<Kind>) -> String {
    let name = |kind: &Kind| match kind {
        Kind::Scales => "channel scales",
        Kind::Order => "another order of neurons, heads or experts",
        Kind::HeadRotation => "rotations of the heads of values",
        Kind::StreamRotation => "a rotation or an order of the residual stream",
    };
    let names = Vec::from_iter(kinds.iter().map(name)).join("; ");
    format!(
        "its tensors were compared with the source's after these were folded in, which change no result: {names}"
    )
}

pub struct Explainer<'a, B> {
    /// With F32 activations.
    pub backend: &'a B,
    pub reference: &'a Model,
    pub candidate: &'a Model,
    pub windows: &'a [Vec<u32>],
    pub progress: &'a dyn Progress,
}

impl<B: Backend> Explainer<'_, B> {
    pub fn sides<'t>(&'t self, transform: &'t Transform) -> Sides<'t> {
        Sides { reference: self.reference, transform, candidate: self.candidate }
    }

    fn compare(&self, transform: Transform) -> Result<Explained> {
        self.progress.begin("comparing tensors", self.candidate.parameters() as u64);
        let mut tensors = Vec::new();
        for spec in &self.candidate.specs {
            tensors.extend(self.sides(&transform).compare(spec)?);
            self.progress.step(spec.shape.iter().product::<usize>() as u64)?;
        }
        Ok(Explained { transform, tensors, faults: Vec::new(), warning: None })
    }

    /// For a file whose tensors do not all fit the source's, so that nothing can be run or recovered.
    pub fn compare_only(&self) -> Result<Explained> {
        let mut explained = self.compare(Transform::default())?;
        explained.faults = explained.tensors.iter().filter_map(Compared::damage).collect();
        Ok(explained)
    }

    pub fn explain(&self) -> Result<Explained> {
        let mut explained = self.compare(Transform::recorded_in(self.candidate, self.reference)?)?;
        let is_damaged = explained.tensors.iter().any(|tensor| tensor.damage().is_some());
        let known_faults = if is_damaged { None } else { Some(self.faults(&explained)?) };
        // Most files have nothing to recover, and need not wait for it.
        if known_faults.as_ref().is_some_and(Vec::is_empty) {
            return Ok(explained);
        }
        let has_changed = self.recover(&mut explained)?;
        let faults = match known_faults {
            Some(faults) if !has_changed => faults,
            _ => self.faults(&explained)?,
        };
        explained.faults.extend(faults);
        Ok(explained)
    }

    fn faults(&self, explained: &Explained) -> Result<Vec<Fault>> {
        let expected = Control { rounds: false, ..explained.control(self.reference, self.candidate) };
        let mut faults: Vec<Fault> = explained.tensors.iter().filter_map(Compared::damage).collect();
        let backend = expected.backend(self.backend)?;
        faults.extend(compensation::judge(&backend, &expected, self.windows, self.progress)?);
        Ok(faults)
    }

    /// Takes a recovered transform wherever it explains more. Returns whether it took any.
    fn recover(&self, explained: &mut Explained) -> Result<bool> {
        let in_trouble = |tensor: &&Compared| tensor.damage().or_else(|| tensor.doubt()).is_some();
        let mut stages: BTreeSet<usize> =
            explained.tensors.iter().filter(in_trouble).map(|tensor| tensor.spec.stage).collect();
        let Recovered { transform, fault } =
            Transform::recover(self.candidate, self.reference, &stages, self.progress)?;
        explained.faults.extend(fault);
        if transform.kinds().contains(&Kind::StreamRotation) {
            let warning = Some(describe(&transform.kinds()));
            *explained = Explained { warning, ..self.compare(transform)? };
            return Ok(true);
        }
        let mut tensors = explained.tensors.clone();
        for tensor in tensors.iter_mut().filter(|tensor| stages.contains(&tensor.spec.stage)) {
            if transform.changes(&tensor.spec.name) || explained.transform.changes(&tensor.spec.name) {
                *tensor = self.sides(&transform).compare(&tensor.spec)?.unwrap_or_else(|| tensor.clone());
                self.progress.step(0)?;
            }
        }
        stages.retain(|&stage| trouble(&tensors, stage) < trouble(&explained.tensors, stage));
        for (kept, tensor) in explained.tensors.iter_mut().zip(tensors) {
            if stages.contains(&tensor.spec.stage) {
                *kept = tensor;
            }
        }
        let mut taken = Transform::default();
        taken.take_stages(self.candidate, &transform, &stages);
        explained.warning =
            Some(taken.kinds()).filter(|kinds| !kinds.is_empty()).map(|kinds| describe(&kinds));
        explained.transform.take_stages(self.candidate, &transform, &stages);
        Ok(!stages.is_empty())
    }
}
