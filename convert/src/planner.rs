//! Settles each tensor's type: from the rules, a saved plan, or a size to meet.

use std::collections::HashMap;
use std::path::PathBuf;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{ContainerKind, Encoding, Metadata, Result, ensure};
use denforge_kernels::{Activations, Backend};
use denforge_quantize::{Mix, TypeRules};
use denforge_runtime::{Model, Progress};

use crate::guidance::Guidance;
use crate::target::Layout;
use crate::workspace::Workspace;
use crate::{Format, Located, Plan, plan_file};

#[derive(Clone, Copy, Debug)]
pub enum Size {
    Bytes(u64),
    /// Of the whole file, for each weight.
    Bits(f64),
}

pub struct Types {
    pub rules: TypeRules,
    pub saved_plan: Option<PathBuf>,
    pub size: Option<Size>,
}

pub(crate) struct Planner<'a> {
    pub source: &'a Located,
    pub model: &'a Model,
    pub format: Format,
    pub guidance: &'a Guidance,
    /// The gate's, unless it is off.
    pub activations: Option<Activations>,
    pub metadata: Metadata,
}

/// A mix does not choose for the draft head, which would otherwise keep its source's size.
fn pin_draft_head(model: &Model, rules: &mut TypeRules) -> Result<()> {
    for spec in model.specs.iter().filter(|spec| spec.stage == TensorSpec::DRAFT && spec.role != Role::Float)
    {
        if model.info(spec)?.encoding.bits() >= 8.0 {
            rules.pinned.entry(spec.name.clone()).or_insert(Encoding::Q8_0);
        }
    }
    Ok(())
}

impl Planner<'_> {
    /// The container whose limits on types apply.
    pub fn container(&self) -> ContainerKind {
        if let Format::Container(kind) = self.format { kind } else { ContainerKind::Gguf }
    }

    /// With the saved plan's types.
    pub fn rules(&self, types: &Types) -> Result<TypeRules> {
        let mut rules = types.rules.clone();
        let saved = types.saved_plan.as_deref().map(|path| plan_file::load(path, self.model));
        rules.pinned.extend(saved.transpose()?.unwrap_or_default());
        if types.size.is_some() && rules.default.is_none() {
            pin_draft_head(self.model, &mut rules)?;
        }
        Ok(rules)
    }

    fn with(&self, rules: &TypeRules, more: HashMap<String, Encoding>) -> Result<(Plan, Layout)> {
        let mut rules = rules.clone();
        rules.pinned.extend(more);
        Plan::new(self, &rules)
    }

    /// Reads no weight. With a size to meet, it is the smallest mix, and comes with that size in bytes.
    pub fn draft(&self, rules: &TypeRules, size: Option<Size>) -> Result<((Plan, Layout), Option<u64>)> {
        let (model, Some(size)) = (self.model, size) else { return Ok((Plan::new(self, rules)?, None)) };
        ensure!(
            self.format != Format::CompressedTensors,
            "compressed-tensors has one quantized type; leave out --bits and --target-size"
        );
        ensure!(
            self.format != Format::DenCompat,
            "Den's loader has one quantized type; leave out --bits and --target-size, or --den-compat"
        );
        let (least, layout) = self.with(rules, Mix::new(model, rules, self.container())?.smallest())?;
        let bytes = match size {
            Size::Bytes(bytes) => bytes,
            Size::Bits(bits) => (bits / least.bits_per_weight() * least.bytes as f64) as u64,
        };
        ensure!(
            least.bytes <= bytes,
            "{}: its smallest mix takes {} bytes, {:.3} bits for each weight; ask for at least that",
            model.path.display(),
            least.bytes,
            (least.bits_per_weight() * 1e3).ceil() / 1e3
        );
        Ok(((least, layout), Some(bytes)))
    }

    /// The best mix within `bytes`. A workspace keeps the measurement.
    pub fn mix<B: Backend>(
        &self,
        backend: &B,
        (rules, least, bytes): (&TypeRules, (Plan, Layout), u64),
        workspace: Option<&Workspace>,
        progress: &dyn Progress,
    ) -> Result<(Plan, Layout)> {
        // Other types have longer or shorter names in the header, which is then padded to a page.
        let header_slack = 4096 + 2 * least.0.choices.len() as u64;
        let spare = (bytes - least.0.bytes).saturating_sub(header_slack);
        let measure = || -> Result<HashMap<String, u32>> {
            progress.begin("checking the weights", 0);
            self.model.check_values()?;
            let mix = Mix::new(self.model, rules, self.container())?;
            let types = mix.best(backend, spare, self.guidance.text().is_some(), progress)?;
            Ok(types.into_iter().map(|(name, encoding)| (name, encoding.ggml_id())).collect())
        };
        let ids = workspace.map_or_else(measure, |workspace| workspace.once("mix", measure))?;
        let types = ids.into_iter().filter_map(|(name, id)| Some((name, Encoding::from_ggml_id(id)?)));
        let best = self.with(rules, types.collect())?;
        Ok(if best.0.bytes <= bytes { best } else { least })
    }
}
