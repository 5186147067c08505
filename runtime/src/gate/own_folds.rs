//! Undoes the channel scales that denforge folds in for FP4 activations.
//!
//! The architecture says where such scales cancel, so the source with any of them folded in is the same
//! model. The file's tensors are then judged against that, one by one.

use std::collections::HashMap;

use denforge_archs::Channels;
use denforge_formats::{Encoding, Result};

use super::control::{Fold, Folds};
use super::fit;
use super::folds::Examination;
use super::precision::Precision;
use super::rows::{ChannelScales, Difference, Original};
use super::tensors::Compared;

/// One stage's tensors, with the scales that have been found so far.
struct Unfolding<'a> {
    examination: &'a Examination<'a>,
    stage: &'a [Compared],
    /// For each part.
    scales: HashMap<&'a str, Vec<ChannelScales>>,
    /// The vectors that scales were read from.
    replaced: Vec<&'a str>,
}

fn unscaled(tensor: &Compared) -> Vec<ChannelScales> {
    let shape = &tensor.spec.shape;
    let columns = shape[shape.len() - 1];
    let rows = shape.iter().product::<usize>() / columns / tensor.parts.len();
    vec![ChannelScales { rows: vec![1.0; rows], columns: vec![1.0; columns] }; tensor.parts.len()]
}

impl<'a> Unfolding<'a> {
    fn tensor(&self, name: &str) -> Option<&'a Compared> {
        self.stage.iter().find(|tensor| tensor.spec.name == name)
    }

    fn scales_of(&self, tensor: &Compared) -> Vec<ChannelScales> {
        self.scales.get(tensor.spec.name.as_str()).cloned().unwrap_or_else(|| unscaled(tensor))
    }

    fn differences(&self, tensor: &Compared, scales: &[ChannelScales]) -> Result<Vec<Difference>> {
        // The scales come from rounded tensors, so none can be held to more than eight bits.
        let is_float = tensor.precision.encoding.is_float();
        let precision = if is_float { Precision::of(Encoding::Q8_0, false) } else { tensor.precision };
        let compare = |(part, scales)| {
            let source = tensor.source_part(self.examination.reference, part)?;
            let found = self.examination.candidate.part(&tensor.spec, part)?;
            let mut difference = Difference::new(precision);
            difference.add(&Original { tensor: &source, scales: Some(scales) }, &found);
            source.release();
            found.release();
            Ok(difference)
        };
        scales.iter().enumerate().map(compare).collect()
    }

    fn error(&self, tensor: &Compared, scales: &[ChannelScales]) -> Result<f64> {
        Ok(self.differences(tensor, scales)?.iter().map(|part| part.sums.error_energy).sum())
    }

    /// The factor by which the file has each channel of one part of the producer.
    fn gains(&self, producer: &Compared, scales: &ChannelScales, part: usize) -> Result<Vec<f32>> {
        let source = producer.source_part(self.examination.reference, part)?;
        let found = self.examination.candidate.part(&producer.spec, part)?;
        if producer.spec.input().is_some() {
            return Ok(fit::row_scales(&source, &found, &scales.columns).rows);
        }
        let ratio = |(source, found): (f32, f32)| if source == found { 1.0 } else { found / source };
        Ok(source.to_f32().into_iter().zip(found.to_f32()).map(ratio).collect())
    }

    /// Takes these channels' scales, if the readers show them too.
    fn take(&mut self, channels: &Channels) -> Result<()> {
        let Some(producer) = self.tensor(&channels.producer).filter(|tensor| !tensor.is_exact()) else {
            return Ok(());
        };
        let mut own = self.scales_of(producer);
        let gains = own.iter().enumerate().map(|(part, scales)| self.gains(producer, scales, part));
        let mut gains = gains.collect::<Result<Vec<_>>>()?;
        let bias = self.tensor(&producer.spec.name.replace(".weight", ".bias"));
        if let Some(bias) = bias {
            // It is less rounded than the rows. An entry of zero says nothing.
            let known = self.gains(bias, &own[0], 0)?;
            gains[0]
                .iter_mut()
                .zip(known)
                .filter(|(_, known)| *known != 1.0)
                .for_each(|(gain, known)| *gain = known);
        }
        if !gains.iter().flatten().all(|gain| gain.is_normal()) {
            return Ok(());
        }
        let mut readers = Vec::new();
        let mut saved = 0.0;
        for reader in channels.readers.iter().filter_map(|name| self.tensor(name)) {
            let mut scales = self.scales_of(reader);
            saved += self.error(reader, &scales)?;
            for (scales, gains) in scales.iter_mut().zip(gains.iter().cycle()) {
                let columns = scales.columns.iter_mut().enumerate();
                columns.for_each(|(column, scale)| *scale = gains[channels.of_column(column)].recip());
            }
            saved -= self.error(reader, &scales)?;
            readers.push((reader.spec.name.as_str(), scales));
        }
        if saved > 0.0 {
            self.scales.extend(readers);
            if producer.spec.input().is_none() {
                self.replaced.push(&producer.spec.name);
                return Ok(());
            }
            if let Some(bias) = bias {
                self.scales.insert(
                    &bias.spec.name,
                    vec![ChannelScales { rows: vec![1.0], columns: gains[0].clone() }],
                );
            }
            own.iter_mut().zip(gains).for_each(|(scales, gains)| scales.rows = gains);
            self.scales.insert(&producer.spec.name, own);
        }
        Ok(())
    }

    fn explains(&self, tensor: &Compared) -> Result<bool> {
        let rounding = self.examination.comparison.rounding;
        let name = tensor.spec.name.as_str();
        let Some(scales) = self.scales.get(name) else {
            return Ok(self.replaced.contains(&name) || tensor.fault(rounding).is_none());
        };
        Ok(self.differences(tensor, scales)?.iter().all(|part| part.problem(rounding).is_none()))
    }
}

impl Examination<'_> {
    /// `None` unless they explain all that is off in this stage.
    pub(super) fn own_folds(&self, stage: &[Compared]) -> Result<Option<Folds>> {
        let mut unfolding =
            Unfolding { examination: self, stage, scales: HashMap::new(), replaced: Vec::new() };
        self.reference.arch.channels().iter().try_for_each(|channels| unfolding.take(channels))?;
        for tensor in stage {
            if !unfolding.explains(tensor)? {
                return Ok(None);
            }
        }
        let rescaled = unfolding.scales.into_iter().map(|(name, scales)| (name, Fold::Rescaled(scales)));
        let replaced = unfolding.replaced.into_iter().map(|name| (name, Fold::Replaced));
        Ok(Some(rescaled.chain(replaced).map(|(name, fold)| (name.to_owned(), fold)).collect()))
    }
}
