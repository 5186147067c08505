//! Meets a size with a mix of types.

use std::collections::HashMap;

use denforge_archs::TensorSpec;
use denforge_formats::{Encoding, Result, ensure};
use denforge_quantize::{Mix, Recipe, Sensitivity, Spare, TypeRules};

use super::footprint::needs_card;
use super::{Draft, Fit, Footprint, Planner, bits_per_weight};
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
    /// The most with which llama.cpp runs it in this memory.
    Memory(Fit),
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
            Size::Memory(fit) => self.bytes_within(&least, fit)?,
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
        let mut least = self.draft_with(rules, mix.smallest())?;
        if let Size::Memory(fit) = size {
            least.fit = Some(fit);
        }
        Ok((least, bytes))
    }

    /// The size of the largest file that could run in this memory.
    fn bytes_within(&self, least: &Draft, fit: Fit) -> Result<u64> {
        let path = self.model.path.display();
        ensure!(
            self.format == Format::Gguf,
            "--fit counts what llama.cpp allocates; write a GGUF, or use --target-size"
        );
        ensure!(
            fit.host_bytes.is_none() || self.model.has_experts(),
            "{path}: has no routed experts to keep on the host; give --fit one size"
        );
        let needs = Footprint::of(self.model, &least.tensors, self.serving, Some(fit));
        let [on_card, on_host] =
            [needs.total - needs.on_host, needs.on_host].map(|bytes| bytes.div_ceil(1_000_000));
        let on_host = fit.host_bytes.map(|_| format!("+{on_host}MB")).unwrap_or_default();
        ensure!(
            needs.excess_over(fit) == [0; 2],
            "{path}: its smallest mix needs {on_card}MB{on_host} at a context of {}, of which the cache is {}MB; raise \
             --fit or lower --context",
            needs.context,
            needs.cache.div_ceil(1_000_000)
        );
        let spare = fit.bytes.saturating_add(fit.host_bytes.unwrap_or(0)) - needs.total;
        // No mix is finer than eight and a half bits.
        let finest: usize = least.tensors.iter().map(|info| info.elements() * 17 / 16).sum();
        Ok(least.bytes + spare.min(finest as u64))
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
        let in_all = bytes.saturating_sub(least.bytes + header_slack);
        let mut spare = Spare {
            in_all,
            on_card: u64::MAX,
            needs_card: &|spec: &TensorSpec| needs_card(self.model, spec),
        };
        if let Some(fit) = least.fit.filter(|fit| fit.host_bytes.is_some()) {
            let on_host =
                Footprint::of(self.model, &least.tensors, self.serving, Some(Fit { bytes: 0, ..fit }));
            spare.on_card = fit.bytes.saturating_sub(on_host.total - on_host.on_host);
        }
        // Experts go to the host a block at a time, so a mix may leave some of the card empty and overfill the host.
        loop {
            let types = self.mix(rules)?.best(sensitivity, spare);
            let best = Draft { fit: least.fit, ..self.draft_with(rules, types)? };
            let excess = least.fit.map_or(0, |fit| self.footprint(&best).excess_over(fit).iter().sum());
            if excess == 0 || spare.in_all == 0 {
                return Ok(if excess == 0 && best.bytes <= bytes { best } else { least });
            }
            spare.in_all = spare.in_all.saturating_sub(excess.max(bytes / 1000));
        }
    }
}
