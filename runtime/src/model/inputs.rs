//! Which of a model's matrices get FP4 activations, by its own marks and by a device's rules.

use denforge_archs::TensorSpec;
use denforge_formats::{Encoding, Fp4Scale, InputMark, Result, marks};
use denforge_kernels::{InputRules, Multiplication};
use serde_json::Value;

use super::{Model, Storage};

/// The scales alone do not say so: some checkpoints with 16-bit activations have them too.
fn declares_fp4_inputs(config: &Value) -> bool {
    let storage = &config["quantization_config"];
    let mut groups = storage["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    storage["quant_algo"] == "NVFP4" || groups.any(|group| group["input_activations"]["num_bits"] == 4)
}

impl Model {
    fn read_marks(&self) -> Result<Vec<InputMark>> {
        match &self.storage {
            Storage::File(file) => {
                let marks = marks::read(&file.metadata);
                let mark =
                    |spec: &TensorSpec| match (marks.get(spec.name_in_file(file)), self.info(spec)?.encoding)
                    {
                        (Some(&mark), Encoding::Nvfp4(_)) => Ok(mark),
                        _ => Ok(InputMark::Unmarked),
                    };
                self.specs.iter().map(mark).collect()
            }
            Storage::Checkpoint { checkpoint, config, .. } => {
                let mark = |spec: &TensorSpec| {
                    if !declares_fp4_inputs(config)
                        || !matches!(self.info(spec)?.encoding, Encoding::Nvfp4(_))
                    {
                        return Ok(InputMark::Wide);
                    }
                    let scale = spec.input_scale_in(checkpoint)?;
                    Ok(scale.map_or(InputMark::Wide, |scale| InputMark::Fp4(Fp4Scale::Static(scale))))
                };
                self.specs.iter().map(mark).collect()
            }
        }
    }

    pub fn mark(&self, name: &str) -> Result<InputMark> {
        let marks = self.marks.get_or_init(|| self.read_marks()).as_ref().map_err(Clone::clone)?;
        Ok(self.by_name.get(name).map_or(InputMark::Unmarked, |&index| marks[index]))
    }

    /// For each token, in one of the blocks' large matrices. Other tensors count for none.
    pub fn multiplications(&self, spec: &TensorSpec) -> f64 {
        let counts = spec.input().is_some() && spec.stage != TensorSpec::DRAFT;
        if counts {
            spec.shape.iter().product::<usize>() as f64 * self.arch.share_of_tokens(spec)
        } else {
            0.0
        }
    }

    /// The share of all [multiplications](Self::multiplications) that these tensors do.
    pub fn share_of<'a>(&self, specs: impl IntoIterator<Item = &'a TensorSpec>) -> f64 {
        let own = specs.into_iter().fold(0.0, |sum, spec| sum + self.multiplications(spec));
        own / self.specs.iter().map(|spec| self.multiplications(spec)).sum::<f64>().max(1.0)
    }

    /// The share that a prompt does in FP4.
    pub fn fp4_share(&self, rules: InputRules) -> Result<f64> {
        let mut in_fp4 = Vec::new();
        for spec in &self.specs {
            let multiplication = Multiplication {
                encoding: self.info(spec)?.encoding,
                mark: self.mark(&spec.name)?,
                is_routed: spec.is_routed(),
                tokens: usize::MAX,
            };
            in_fp4.extend(rules.fp4(multiplication).map(|_| spec));
        }
        Ok(self.share_of(in_fp4))
    }
}
