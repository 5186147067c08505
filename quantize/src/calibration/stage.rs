//! Calibrates one stage of every output, a group of layers at a time.

use std::collections::{BTreeMap, HashMap};

use denforge_archs::{Probes, Role, Stage, TensorSpec};
use denforge_formats::{Result, Source};
use denforge_kernels::Backend;
use denforge_runtime::Progress;

use super::group::Group;
use super::members::Members;
use super::stream::ResidualStream;
use super::{CalibratedFile, CalibrationJob, input_of};
use crate::Choice;
use crate::overlay::Overlay;

/// Probes concern one head at a time, for which few tokens are enough.
const PROBED_BATCHES: usize = 4;

/// An output, and its partly quantized model's stream.
pub struct Follower<'a, 'f, B: Backend> {
    pub file: &'a mut CalibratedFile<'f>,
    pub stream: ResidualStream<'a, B>,
    pub last_stage: usize,
}

/// One output's side of the stage.
struct Side<'a> {
    overlay: Overlay<'a>,
    /// The layers that share each input.
    groups: BTreeMap<usize, Vec<(&'a TensorSpec, &'a Choice)>>,
    /// The weight of the stage's last layer and its multiplier, if it adds to the stream.
    last_layer: Option<(&'a str, f32)>,
}

/// The layers that share one input, in the source.
struct Input<'a, B: Backend> {
    number: usize,
    /// The weight of one of them.
    name: &'a str,
    stage: &'a dyn Stage<B>,
    /// Whether the source's stream moves past the stage as this input is read.
    advances: bool,
}

pub struct StageWork<'a, B: Backend> {
    pub job: &'a CalibrationJob<'a>,
    pub source: &'a ResidualStream<'a, B>,
    pub index: usize,
    pub progress: &'a dyn Progress,
}

impl<'a, B: Backend> StageWork<'a, B> {
    pub fn run<'f: 'a>(&self, followers: &mut [Follower<'_, 'f, B>]) -> Result<()> {
        let Self { job, source, index, .. } = *self;
        let mut sides =
            followers.iter().map(|follower| self.side(follower.file)).collect::<Result<Vec<_>>>()?;
        let groups = sides.iter().flat_map(|side| &side.groups);
        let inputs: BTreeMap<usize, &TensorSpec> =
            groups.map(|(&input, members)| (input, members[0].0)).collect();
        let stage = job.model.stage(index, source.backend)?;
        let goes_on = followers.iter().any(|follower| follower.last_stage > index);
        for (position, (&number, spec)) in inputs.iter().enumerate() {
            let advances = goes_on && position + 1 == inputs.len();
            let input = Input { number, name: &spec.name, stage: &*stage, advances };
            self.encode(&input, followers, &mut sides)?;
        }
        if goes_on && inputs.is_empty() {
            source.advance(index, &*stage)?;
        }
        followers.iter_mut().zip(sides).try_for_each(|(follower, side)| self.finish(follower, &side))
    }

    /// Rounds what needs no data.
    fn side<'f: 'a>(&self, file: &CalibratedFile<'f>) -> Result<Side<'a>> {
        let overlay = Overlay { model: self.job.model, finished: HashMap::new() };
        let mut side = Side { overlay, groups: BTreeMap::new(), last_layer: None };
        for (spec, choice) in self.job.tensors(file.choices).filter(|(spec, _)| spec.stage == self.index) {
            match input_of(spec, choice) {
                Some(input) => side.groups.entry(input).or_default().push((spec, choice)),
                None if spec.role == Role::Table => {}
                None => side.overlay.encode(spec, choice, self.progress, Some(file.work_files))?,
            }
        }
        Ok(side)
    }

    /// The layer that is asked follows from the model alone, so that no output's types bear on another's.
    fn probes(&self, input: &Input<B>) -> Result<Vec<Probes>> {
        let Self { job, source, index, .. } = *self;
        let role = Role::Linear { group: input.number };
        if !job
            .model
            .specs
            .iter()
            .any(|spec| spec.stage == index && spec.role == role && spec.probes.is_some())
        {
            return Ok(Vec::new());
        }
        let mut probes = Vec::new();
        let batches = source.batches.len();
        for number in (0..batches).step_by(batches.div_ceil(PROBED_BATCHES).max(1)) {
            probes.extend(source.probes(index, number, input.stage)?);
        }
        Ok(probes)
    }

    fn encode(&self, input: &Input<B>, followers: &mut [Follower<B>], sides: &mut [Side<'a>]) -> Result<()> {
        let Self { job, source, index, progress } = *self;
        let probes = self.probes(input)?;
        let mut takers = Vec::new();
        for (follower, Side { overlay, groups, last_layer }) in followers.iter_mut().zip(sides) {
            let Some(tensors) = groups.get(&input.number) else { continue };
            let mut members = Members::new(job.model, tensors);
            probes.iter().for_each(|probes| members.add_probes(probes));
            takers.push(Taker {
                stage: job.model.arch.stage(index, follower.stream.backend, overlay)?,
                group: Group::new(source.backend, follower.file.work_files, members, job.has_static_scales)?,
                is_last: follower.last_stage > index && groups.keys().next_back() == Some(&input.number),
                follower,
                tensors,
                overlay,
                last_layer,
            });
        }
        drop(probes);
        for (number, batch) in source.batches.iter().enumerate() {
            let mut expected = source.tap(index, number, input.stage, input.name, input.advances)?;
            expected.apply_gates(source.backend)?;
            for taker in &mut takers {
                let name = taker.tensors[0].0.name.as_str();
                let stream = &taker.follower.stream;
                let found = stream.tap(index, number, &*taker.stage, name, false)?;
                if taker.is_last {
                    *taker.last_layer = stream.keep_last_tap(number, &found)?.map(|scale| (name, scale));
                }
                taker.group.add(&expected, found, batch)?;
                progress
                    .step(taker.tensors.iter().map(|(_, choice)| choice.target.elements() as u64).sum())?;
            }
        }
        for Taker { follower, tensors, overlay, group, .. } in takers {
            let mark = group.mark();
            let encoded = group.encode(job.experts_at_once, progress, follower.file.coverage)?;
            for ((spec, _), parts) in tensors.iter().zip(encoded) {
                overlay
                    .finished
                    .insert(spec.name.clone(), parts.into_iter().map(|part| part.with_mark(mark)).collect());
            }
        }
        Ok(())
    }

    /// Puts the stage's tensors out, and moves the stream past them.
    fn finish(&self, follower: &mut Follower<B>, side: &Side) -> Result<()> {
        let Follower { file, stream, last_stage } = follower;
        for (name, parts) in &side.overlay.finished {
            if !file.output.has(name) {
                parts.iter().try_for_each(|part| file.output.put(name, part))?;
            }
        }
        if self.index == *last_stage {
            return Ok(());
        }
        let stage = self.job.model.arch.stage(self.index, stream.backend, &side.overlay)?;
        match side.last_layer {
            Some((name, scale)) => {
                stream.advance_from_last_taps(self.index, &*stage, side.overlay.tensor(name)?, scale)
            }
            None => stream.advance(self.index, &*stage),
        }
    }
}

/// An output that calibrates some of the layers on one input.
struct Taker<'t, 'a, 's, 'f, B: Backend> {
    follower: &'t mut Follower<'s, 'f, B>,
    tensors: &'t [(&'a TensorSpec, &'a Choice)],
    overlay: &'t mut Overlay<'a>,
    last_layer: &'t mut Option<(&'a str, f32)>,
    stage: Box<dyn Stage<B>>,
    group: Group<'t, B>,
    /// Whether no later input is its own, in a stage that its stream will pass.
    is_last: bool,
}
