//! Readies a job for FP4 activations: folds channel scales into its source, and picks the layers for a share.

use denforge_formats::{Result, ensure};
use denforge_kernels::Backend;
use denforge_quantize::{Fp4Costs, Smoothing, Units};
use denforge_runtime::transform::ChannelSteps;
use denforge_runtime::{Model, Progress, Silent};

use super::Conversion;
use super::checked::Checked;
use crate::output::Format;
use crate::plan::{Draft, Planner};
use crate::work::{Dependencies, WorkFolder};

/// Where a job keeps what it has measured.
#[derive(Clone, Copy)]
pub struct Memo<'a> {
    pub folder: &'a WorkFolder<'a>,
    pub source: &'a Dependencies,
}

impl Conversion {
    pub(super) fn fp4_share(&self) -> Option<f64> {
        self.types[0].fp4_share
    }

    fn units<'a>(&self, model: &'a Model, draft: &Draft) -> Units<'a> {
        Units::new(model, &draft.choices, self.format == Format::CompressedTensors)
    }

    pub(super) fn check_fp4_share(&self, model: &Model, draft: &Draft) -> Result<()> {
        let most = self.units(model, draft).largest_share();
        ensure!(
            self.fp4_share().is_none_or(|share| share <= most),
            "{}: with these types, at most {} of its multiplications can have FP4 activations, which need NVFP4 \
             weights; lower --fp4-share",
            self.source.display(),
            (most * 1e3).floor() / 1e3
        );
        Ok(())
    }

    /// Gives the draft its share, by these costs.
    fn narrow(&self, planner: &Planner, draft: &mut Draft, costs: &Fp4Costs) -> Result<()> {
        let Some(share) = self.fp4_share() else { return Ok(()) };
        self.check_fp4_share(planner.model, draft)?;
        draft.rules.fp4_inputs = self.units(planner.model, draft).choose(costs, share);
        *draft = planner.draft(&draft.rules)?;
        Ok(())
    }

    /// For a dry run that measures nothing.
    pub(super) fn guess_fp4(&self, planner: &Planner, draft: &mut Draft) -> Result<()> {
        self.narrow(planner, draft, &Fp4Costs::default())
    }

    /// Gives the source with its scales folded in, if it is to have any.
    pub(super) fn prepare_fp4<B: Backend>(
        &self,
        backend: &B,
        checked: &Checked,
        draft: &mut Draft,
        memo: Option<Memo>,
        progress: &dyn Progress,
    ) -> Result<Option<Model>> {
        let planner = &checked.planner;
        let folds = planner.folds(&draft.choices);
        if !folds && self.fp4_share().is_none() {
            return Ok(None);
        }
        let targets: Vec<_> =
            draft.choices.iter().map(|choice| (&choice.target, choice.fp4_inputs)).collect();
        let memo =
            memo.map(|Memo { folder, source }| (folder, source.clone().with("the types", (targets, folds))));
        let mut folded = None;
        let mut scales = ChannelSteps::default();
        if folds {
            let measure = || {
                checked.begin_measuring(progress)?;
                Smoothing::measure(backend, planner.model, &draft.choices, progress)
            };
            let smoothing =
                memo.as_ref().map_or_else(measure, |(folder, own)| folder.once("scales", own, measure))?;
            folded = Some(smoothing.apply(self.open(planner.source, &Silent)?, &draft.choices)?);
            scales = smoothing.0;
        }
        if self.fp4_share().is_some() {
            let units = self.units(folded.as_ref().unwrap_or(planner.model), draft);
            let measure = || {
                checked.begin_measuring(progress)?;
                units.measure(backend, progress)
            };
            let costs =
                memo.as_ref().map_or_else(measure, |(folder, own)| folder.once("fp4", own, measure))?;
            self.narrow(planner, draft, &costs)?;
            draft.fp4_curve = units.curve(&costs);
        }
        if !planner.folds(&draft.choices) {
            return Ok(None);
        }
        draft.scales = scales;
        Ok(folded)
    }
}
