//! What a user should know about a plan. Every figure and hint comes from the plan itself.

use std::collections::BTreeSet;

use denforge_formats::Encoding;
use denforge_quantize::Choice;

use super::Plan;

fn is_widened(choice: &Choice) -> bool {
    choice.source == Encoding::Fp8 { fits_bf16: false } && choice.target.encoding == Encoding::F32
}

impl Plan {
    /// `size` spells a number of bytes.
    pub fn notes(&self, size: fn(u64) -> String) -> Vec<String> {
        let written: BTreeSet<_> = self.tensors.iter().map(|info| &info.name).collect();
        let weights = |wanted: fn(&Choice) -> bool| -> u64 {
            let chosen =
                self.choices.iter().filter(|choice| wanted(choice) && written.contains(&choice.target.name));
            chosen.map(|choice| choice.target.elements() as u64).sum()
        };
        let mut notes = Vec::new();
        if self.is_guess {
            let note = "these types are a guess from the shapes; a real run, or --save-plan, measures which matrices \
                        matter and meets the same size or share";
            notes.push(note.to_owned());
        }
        if let repacked @ 1.. = weights(Choice::repacks_mxfp4) {
            notes.push(format!(
                "MXFP4 becomes NVFP4 exactly wherever its exponents allow, and is then {} larger than as MXFP4 \
                 (4.5 bits for 4.25); `convert` keeps MXFP4",
                size(repacked / 32)
            ));
        }
        if weights(|choice| choice.rounds() && !choice.source.is_float() && !choice.repacks_mxfp4()) > 0 {
            let note = "some of the source is already quantized, so those weights are rounded twice, and the KLD \
                        is measured against a quantized reference";
            notes.push(note.to_owned());
        }
        if let widened @ 1.. = weights(is_widened) {
            notes.push(format!(
                "only F32 holds FP8 with F32 scales exactly; --tensor-type '{}=bf16' rounds those tensors alone, \
                 and gives {}",
                self.pattern_of_widened(),
                size(self.bytes - 2 * widened)
            ));
        }
        notes
    }

    /// A pattern that matches the widened tensors and no others, by kind where all of a kind are widened.
    fn pattern_of_widened(&self) -> String {
        let pattern = |name: &str| {
            let kind = denforge_archs::name_in_block(name);
            let is_uniform = |kind: &&str| {
                self.choices.iter().filter(|choice| choice.target.name.ends_with(kind)).all(is_widened)
            };
            kind.filter(is_uniform).map_or_else(|| format!("^{name}"), str::to_owned).replace('.', "\\.")
        };
        let widened = self.choices.iter().filter(|choice| is_widened(choice));
        let patterns: BTreeSet<String> = widened.map(|choice| pattern(&choice.target.name)).collect();
        Vec::from_iter(patterns).join("|")
    }
}
