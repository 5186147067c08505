//! The keys that say what a file is and how it was made.

use denforge_formats::{Encoding, Metadata, marks};
use denforge_quantize::{Choice, Recipe};
use denforge_runtime::gate::METHOD_KEY;

use super::names::{model_name, source_name};
use super::{Method, Planner};
use crate::source::Located;
use crate::source::card::{BASE_KEY, RELATION_KEY, REVISION_KEY, SOURCE_KEY};

pub fn record(
    metadata: &mut Metadata,
    planner: &Planner,
    choices: &[Choice],
    label: Option<Recipe>,
    method: Option<Method>,
) {
    let Planner { source, model, calibration, .. } = *planner;
    if metadata.value("general.name").is_none() {
        metadata.set("general.type", "model");
        metadata.set("general.name", model_name(source));
    }
    metadata.set("general.file_type", label.map_or_else(|| file_type(choices), Recipe::number));
    metadata.set("general.quantization_version", 2_u32);

    let lineage = lineage(metadata, source);
    metadata.remove_prefixed("denforge.");
    metadata.set("denforge.version", env!("CARGO_PKG_VERSION"));
    metadata.extend(lineage);
    let was_quantized = choices.iter().any(|choice| !choice.source.is_float() && !choice.source.is_integer());
    let name = method.map_or("none".to_owned(), |method| method.to_string());
    metadata.set(METHOD_KEY, if was_quantized { format!("{name}, from a quantized file") } else { name });
    if let Some(description) = calibration.describe().filter(|_| method == Some(Method::Best)) {
        metadata.set("denforge.calibration", description);
        if let Some(text) = calibration.text() {
            metadata
                .set("denforge.effort", serde_json::json!(text.effort.for_file(model, choices)).to_string());
        }
    }
}

/// A file that is made from another file of denforge's comes from the same model as that one.
fn lineage(inherited: &Metadata, source: &Located) -> Metadata {
    let mut lineage = Metadata::default();
    if inherited.value(SOURCE_KEY).is_none() {
        lineage.set(SOURCE_KEY, source_name(source));
        source.revision.iter().for_each(|revision| lineage.set(REVISION_KEY, revision.as_str()));
        source.base.iter().for_each(|base| lineage.set(BASE_KEY, source_name(base)));
    }
    for key in [SOURCE_KEY, REVISION_KEY, BASE_KEY, RELATION_KEY] {
        inherited.value(key).into_iter().for_each(|value| lineage.set(key, value.clone()));
    }
    lineage
}

/// On Blackwell, llama.cpp rounds a 4-bit tensor's activations to 4 bits too, unless the file says otherwise.
pub fn mark_activations(metadata: &mut Metadata, choices: &[Choice]) {
    let has_four_bits =
        |choice: &&Choice| matches!(choice.target.encoding, Encoding::Mxfp4 | Encoding::Nvfp4(_));
    let all =
        choices.iter().filter(has_four_bits).map(|choice| (choice.target.name.as_str(), choice.fp4_inputs));
    marks::write(metadata, &all.collect::<Vec<_>>());
}

/// llama.cpp's number for the type that holds most of the blocks' weights.
fn file_type(choices: &[Choice]) -> u32 {
    let in_blocks = || {
        choices
            .iter()
            .map(|choice| &choice.target)
            .filter(|info| denforge_archs::block_of(&info.name).is_some())
    };
    let weights = |encoding| {
        in_blocks().filter(|info| info.encoding == encoding).map(|info| info.elements()).sum::<usize>()
    };
    let numbers = [
        (Encoding::F32, 0),
        (Encoding::F16, 1),
        (Encoding::Q4_0, 2),
        (Encoding::Q8_0, 7),
        (Encoding::Q5_0, 8),
        (Encoding::Q2_K, 10),
        (Encoding::Q3_K, 11),
        (Encoding::Q4_K, 14),
        (Encoding::Q5_K, 16),
        (Encoding::Q6_K, 18),
        (Encoding::IQ2_XXS, 19),
        (Encoding::IQ2_XS, 20),
        (Encoding::IQ3_XXS, 23),
        (Encoding::IQ4_NL, 25),
        (Encoding::IQ3_S, 26),
        (Encoding::IQ2_S, 29),
        (Encoding::IQ4_XS, 30),
        (Encoding::Bf16, 32),
        (Encoding::E4M3, 42),
        (Encoding::Mxfp4, 38),
        (Encoding::NVFP4, 39),
    ];
    numbers.into_iter().max_by_key(|&(encoding, _)| weights(encoding)).map_or(0, |(_, number)| number)
}
