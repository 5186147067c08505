//! Holds a file's calibrated tensors in its work folder, since an output takes each tensor only once.

use std::collections::HashSet;

use denforge_archs::TensorSpec;
use denforge_formats::{Result, Tensor};
use denforge_runtime::Model;

use super::is_calibrated;
use crate::overlay::Replaced;
use crate::work_files::Draft;
use crate::{CalibratedFile, Choice, Coverage, Output, WorkFiles};

/// An output whose calibrated tensors wait for training. The others pass through.
pub struct Held<'a> {
    pub(super) output: &'a mut dyn Output,
    pub(super) choices: &'a [Choice],
    pub(super) work_files: &'a WorkFiles,
    /// Those that are to wait.
    waiting: Vec<(&'a TensorSpec, &'a Choice)>,
    /// The names of those that are here in whole.
    whole: HashSet<String>,
    /// The tensor that is arriving, and how many of its parts have come.
    arriving: Option<(Draft<'a>, usize)>,
}

fn file_of(name: &str) -> String {
    format!("held-{name}")
}

impl<'a> Held<'a> {
    /// Unless it `trains`, it holds nothing back.
    pub fn new(
        model: &'a Model,
        choices: &'a [Choice],
        output: &'a mut dyn Output,
        work_files: &'a WorkFiles,
        trains: bool,
    ) -> Self {
        let chosen = model.specs.iter().zip(choices);
        let mut waiting = Vec::from_iter(chosen.filter(|(spec, choice)| is_calibrated(model, spec, choice)));
        if !trains || waiting.iter().all(|(spec, _)| output.has(&spec.name)) {
            waiting.clear();
        }
        let names = waiting.iter().map(|(spec, _)| spec.name.clone());
        let whole = names.filter(|name| work_files.is_intact(&file_of(name))).collect();
        Self { output, choices, work_files, waiting, whole, arriving: None }
    }

    /// What calibration writes to.
    pub fn file<'f>(&'f mut self, coverage: &'f mut Vec<Coverage>) -> CalibratedFile<'f> {
        CalibratedFile { choices: self.choices, work_files: self.work_files, output: self, coverage }
    }

    pub fn needs_training(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Those that the output lacks.
    pub(super) fn still_to_come(&self) -> Vec<&'a TensorSpec> {
        self.waiting.iter().map(|&(spec, _)| spec).filter(|spec| !self.output.has(&spec.name)).collect()
    }

    /// Each part lies in its tensor's file as its bytes, and then its tensor scale if it has one.
    pub(super) fn tensors(&self) -> Result<Replaced> {
        let mut tensors = Replaced::new();
        for (spec, Choice { target, .. }) in &self.waiting {
            let bytes = self.work_files.map(&file_of(&spec.name))?;
            let data_bytes = target.byte_len()? / spec.parts();
            let part_bytes = data_bytes + if target.scaled { size_of::<f32>() } else { 0 };
            let shape = vec![target.elements() / spec.parts() / target.columns(), target.columns()];
            let part = |index: usize| {
                let mut data = bytes.slice(index * part_bytes..(index + 1) * part_bytes);
                let scales = data
                    .split_off(data_bytes)
                    .as_chunks()
                    .0
                    .iter()
                    .copied()
                    .map(f32::from_ne_bytes)
                    .collect();
                Tensor::new(target.encoding, shape.clone(), data)?.with_scales(scales)
            };
            tensors.insert(spec.name.clone(), (0..spec.parts()).map(part).collect::<Result<_>>()?);
        }
        Ok(tensors)
    }

    /// Frees the disk, once the output has every tensor.
    pub(super) fn discard(self) {
        self.waiting.iter().for_each(|(spec, _)| self.work_files.discard(&file_of(&spec.name)));
    }
}

impl Output for Held<'_> {
    fn put(&mut self, name: &str, part: &Tensor) -> Result<()> {
        let Some((spec, _)) = self.waiting.iter().find(|(spec, _)| spec.name == name) else {
            return self.output.put(name, part);
        };
        let (mut draft, parts) = match self.arriving.take() {
            Some(arriving) => arriving,
            None => (self.work_files.create(&file_of(name))?, 0),
        };
        draft.write(part.data())?;
        draft.write(bytemuck::cast_slice(part.scales()))?;
        if parts + 1 < spec.parts() {
            self.arriving = Some((draft, parts + 1));
            return Ok(());
        }
        draft.finish()?;
        self.whole.insert(name.to_owned());
        Ok(())
    }

    fn has(&self, name: &str) -> bool {
        let waits = self.waiting.iter().any(|(spec, _)| spec.name == name);
        if waits { self.whole.contains(name) } else { self.output.has(name) }
    }
}
