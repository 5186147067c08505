//! Finds, from the tensors alone, the transform that another tool applied before it rounded.
//!
//! A poor estimate can only make a sound file fail: whatever is found here is still a [`Transform`].

mod gains;
mod orders;
mod rotations;
mod scales;

use std::collections::BTreeSet;

use denforge_archs::{Channels, Side};
use denforge_formats::{Fault, Result, Tensor};

use super::{Kind, Transform, side_of_producer};
use crate::{Model, Progress};

/// Tools often save a transformed checkpoint in BF16 before they round it.
const STORAGE_ERROR: f32 = 3e-3;

pub struct Recovered {
    pub transform: Transform,
    /// Set if the file's stream is rotated, although that changes what it computes.
    pub fault: Option<Fault>,
}

struct Recovery<'a> {
    source: &'a Model,
    file: &'a Model,
    found: Transform,
    /// The scales that the file's norms claim, until their readers can be asked.
    claimed: Transform,
}

/// One part of a tensor on both sides, with all that has been found so far applied to the source's.
struct Pair {
    expected: Tensor,
    found: Tensor,
    /// The share of the energy that the file's type usually adds as noise.
    noise: f32,
}

impl Recovery<'_> {
    fn noise(&self, name: &str) -> Result<f32> {
        let Some(spec) = self.file.spec(name) else { return Ok(1.0) };
        let uncertainty = self.found.uncertainty(name).max(STORAGE_ERROR);
        Ok(self.file.precision(spec, self.file.info(spec)?.encoding, true).usual_noise()
            + uncertainty.powi(2))
    }

    /// `None` unless both sides have the tensor.
    fn pair(&self, name: &str, part: usize) -> Result<Option<Pair>> {
        let Some(spec) = self.file.spec(name) else { return Ok(None) };
        let Some(source_spec) = self.source.counterpart(spec) else { return Ok(None) };
        let read = |part, run| {
            self.found.apply(name, part, run, |part, run| self.source.run(source_spec, part, run))
        };
        let expected = self.claimed.apply(name, part, None, read)?;
        Ok(Some(Pair { expected, found: self.file.part(spec, part)?, noise: self.noise(name)? }))
    }

    fn parts(&self, name: &str) -> usize {
        self.file.spec(name).map_or(0, |spec| spec.parts())
    }

    /// Orders are found within their norms' scales, and a norm's scales are confirmed within the orders.
    fn find_within(&mut self, stage: usize) -> Result<()> {
        let file = self.file;
        let symmetries = file.arch.symmetries();
        let is_wanted = |name: &str| file.spec(name).is_some_and(|spec| spec.stage == stage);
        let channels = symmetries.channels.iter().filter(|channels| is_wanted(&channels.producer));
        let (of_norms, of_matrices): (Vec<&Channels>, Vec<&Channels>) =
            channels.partition(|channels| side_of_producer(file, channels) == Side::Columns);

        of_norms.iter().try_for_each(|channels| self.claim_scales(channels))?;
        for order in symmetries.orders.iter().filter(|order| is_wanted(&order.members[0].tensor)) {
            self.find_order(order)?;
        }
        for heads in symmetries.value_heads.iter().filter(|heads| is_wanted(&heads.producer)) {
            self.find_head_rotations(heads)?;
        }
        of_matrices.iter().try_for_each(|channels| self.find_scales(channels))?;
        for channels in of_norms {
            self.withdraw_claim(channels);
            self.find_scales(channels)?;
        }
        Ok(())
    }
}

impl Transform {
    /// Looks at these stages only, unless the first is among them and shows that the stream is rotated. The
    /// two models must have tensors of the same shapes.
    pub(crate) fn recover(
        file: &Model,
        source: &Model,
        stages: &BTreeSet<usize>,
        progress: &dyn Progress,
    ) -> Result<Recovered> {
        let mut recovery = Recovery { source, file, found: Self::default(), claimed: Self::default() };
        let fault = if stages.contains(&0) { recovery.find_stream_rotation()? } else { None };
        let is_rotated = !recovery.found.edits.is_empty();
        let all = file.specs.iter().map(|spec| spec.stage).collect();
        let stages = if is_rotated { &all } else { stages };
        progress.begin("looking for a transform", stages.len() as u64);
        for &stage in stages {
            recovery.find_within(stage)?;
            [source, file].iter().for_each(|model| model.release_stage(stage));
            progress.step(1)?;
        }
        let mut transform = recovery.found;
        for edit in transform.edits.values_mut() {
            let is_exact = edit.kinds.iter().all(|&kind| kind == Kind::Order);
            edit.uncertainty = edit.uncertainty.hypot(if is_exact { 0.0 } else { STORAGE_ERROR });
        }
        Ok(Recovered { transform, fault })
    }
}
