//! One range of a model's blocks, made on one machine, and the keys by which it is joined to the others.

use std::ops::RangeInclusive;

use denforge_archs::TensorSpec;
use denforge_formats::{Digest, Metadata, Result, Tensor, TensorInfo, Value, ValueType, ensure};
use denforge_runtime::{Model, PART_COUNT_KEY, PART_INDEX_KEY};

use super::Planner;

pub(crate) const PREFIX: &str = "denforge.part.";
/// The same in all the parts of one job.
pub(crate) const JOB_KEY: &str = "denforge.part.job";
/// The whole model's tensors.
pub(crate) const ORDER_KEY: &str = "denforge.part.order";
/// The reference for the gate.
pub(crate) const SOURCE_KEY: &str = "denforge.part.source";
/// The base, if that is an adapter.
pub(crate) const BASE_KEY: &str = "denforge.part.base";
/// Those that the model's keys say that the gate used.
pub(crate) const ACTIVATIONS_KEY: &str = "denforge.part.activations";
/// Of a larger source, the job's hash takes this much, from all over every tensor.
const SAMPLED_BYTES: usize = 1 << 30;
const SAMPLE_BYTES: usize = 64 << 10;

/// One of several ranges of a model's blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    /// From 1.
    pub index: u32,
    /// How many parts there are.
    pub count: u32,
}

impl Part {
    /// The first part also has what comes before the blocks, and the last what comes after.
    pub(crate) fn stages(self, model: &Model) -> Result<RangeInclusive<usize>> {
        let in_blocks = model.specs.iter().filter(|spec| spec.stage != TensorSpec::DRAFT);
        let mut starts: Vec<_> = in_blocks.filter_map(|spec| Some((spec.block()?, spec.stage))).collect();
        starts.dedup_by_key(|(block, _)| *block);
        let index = self.index as usize;
        let count = self.count as usize;
        let blocks = starts.len();
        ensure!((1..=count).contains(&index), "there is no part {index} of {count}; count from 1");
        ensure!(
            count <= blocks,
            "{}: has {blocks} blocks; use at most that many parts",
            model.path.display()
        );
        let start = |part: usize| starts[part * blocks / count].1;
        Ok(if index == 1 { 0 } else { start(index - 1) }..=if index == count {
            usize::MAX
        } else {
            start(index) - 1
        })
    }

    /// Adds this part's keys to those of the whole model, whose `tensors` these are.
    pub(crate) fn record(self, metadata: &mut Metadata, planner: &Planner, tensors: &[TensorInfo]) {
        let mut job = Digest::default();
        job.metadata(metadata);
        job.debug(tensors);
        sample_weights(planner.model, &mut job);
        metadata.set(PART_INDEX_KEY, self.index);
        metadata.set(PART_COUNT_KEY, self.count);
        metadata.set(JOB_KEY, job.hex());
        metadata
            .set(ORDER_KEY, Value::array(ValueType::String, tensors.iter().map(|info| info.name.clone())));
        metadata.set(SOURCE_KEY, planner.source.argument());
        planner.source.base.iter().for_each(|base| metadata.set(BASE_KEY, base.argument()));
        if let Some(activations) = planner.activations {
            metadata.set(ACTIVATIONS_KEY, activations.to_string());
        }
    }
}

fn sample_weights(model: &Model, job: &mut Digest) {
    let adapter = model.adapter();
    adapter.iter().for_each(|adapter| job.bytes(adapter.settings().as_bytes()));
    let in_shards = model
        .shards()
        .into_iter()
        .chain(adapter.map(|adapter| &adapter.shards))
        .flat_map(|shards| shards.names().filter_map(|name| shards.get(name).ok()?));
    let tensors: Vec<&Tensor> =
        in_shards.chain(model.container().into_iter().flat_map(|file| file.tensors.values())).collect();
    let step = tensors.iter().map(|tensor| tensor.data().len()).sum::<usize>().div_ceil(SAMPLED_BYTES);
    for (_, run) in tensors.iter().flat_map(|tensor| tensor.runs()) {
        let mut crc = crc32fast::Hasher::new();
        run.data().chunks(SAMPLE_BYTES).step_by(step).for_each(|sample| crc.update(sample));
        job.bytes(&crc.finalize().to_le_bytes());
        run.release();
    }
}
