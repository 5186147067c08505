//! Meets a size with a mix of types.

use std::collections::HashMap;

use denforge_formats::{Encoding, Result, ensure};
use denforge_quantize::{Mix, Recipe, Sensitivity, TypeRules};

use super::{Draft, Planner, bits_per_weight};
use crate::output::Format;

/// A size for a mix of types to meet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// Of the whole file.
    Bytes(u64),
    /// Of the whole file, for each weight.
    Bits(f64),
    /// That of llama.cpp's file of this type.
    Like(Recipe),
}

impl Planner<'_> {
    pub fn mix(&self, rules: &TypeRules) -> Result<Mix<'_>> {
        Mix::new(self.model, rules, self.container())
    }

    fn draft_with(&self, rules: &TypeRules, more: HashMap<String, Encoding>) -> Result<Draft> {
        let mut rules = rules.clone();
        rules.pinned.extend(more);
        self.draft(&rules)
    }

    /// The smallest mix, and `size` in bytes. It labels the rules, and reads no weight.
    pub fn smallest_mix(&self, rules: &mut TypeRules, size: Size) -> Result<(Draft, u64)> {
        ensure!(
            self.format != Format::CompressedTensors,
            "compressed-tensors has one quantized type; leave out --bits, --target-size and names of mixes"
        );
        ensure!(
            self.format != Format::DenCompat,
            "Den's loader has one quantized type; leave out --bits, --target-size and names of mixes, or --den-compat"
        );
        let mix = self.mix(rules)?;
        let least = self.draft_with(rules, mix.smallest())?;
        let least_bits = bits_per_weight(least.bytes, &least.tensors);
        let bytes_of = |recipe: Recipe| least.bytes + mix.excess_in(recipe).max(0) as u64;
        let bytes = match size {
            Size::Bytes(bytes) => bytes,
            Size::Bits(bits) => (bits / least_bits * least.bytes as f64) as u64,
            Size::Like(recipe) => bytes_of(recipe),
        };
        ensure!(
            least.bytes <= bytes,
            "{}: its smallest mix takes {} bytes, {:.3} bits for each weight; ask for at least that",
            self.model.path.display(),
            least.bytes,
            (least_bits * 1e3).ceil() / 1e3
        );
        rules.label = match size {
            Size::Like(recipe) => Some(recipe),
            // The label would hide that it needs a newer runtime.
            _ if rules.default == Some(Encoding::NVFP4) => None,
            _ => Recipe::ALL.into_iter().min_by_key(|&recipe| bytes_of(recipe).abs_diff(bytes)),
        };
        Ok((self.draft_with(rules, mix.smallest())?, bytes))
    }

    pub fn best_mix(
        &self,
        rules: &TypeRules,
        least: Draft,
        bytes: u64,
        sensitivity: &Sensitivity,
    ) -> Result<Draft> {
        // Other types have longer or shorter names in the header, which is then padded to a page.
        let header_slack = 4096 + 2 * least.choices.len() as u64;
        let spare = bytes.saturating_sub(least.bytes + header_slack);
        let types = self.mix(rules)?.best(sensitivity, spare, self.calibration.text().is_some());
        let best = self.draft_with(rules, types)?;
        Ok(if best.bytes <= bytes { best } else { least })
    }
}
