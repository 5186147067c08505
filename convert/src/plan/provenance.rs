//! The keys that say what a file is and how it was made.

use denforge_formats::{Encoding, Metadata, marks};
use denforge_quantize::{Choice, Recipe};
use denforge_runtime::gate::METHOD_KEY;

use super::Method;
use crate::source::Located;

pub fn record(
    metadata: &mut Metadata,
    source: &Located,
    choices: &[Choice],
    label: Option<Recipe>,
    method: Option<Method>,
    calibration: Option<&str>,
) {
    if metadata.value("general.name").is_none() {
        metadata.set("general.type", "model");
        metadata.set("general.name", source.name.rsplit('/').next().unwrap_or_default());
    }
    metadata.set("general.file_type", label.map_or_else(|| file_type(choices), Recipe::number));
    metadata.set("general.quantization_version", 2_u32);

    metadata.remove_prefixed("denforge.");
    metadata.set("denforge.version", env!("CARGO_PKG_VERSION"));
    metadata.set("denforge.source", source.name.as_str());
    if let Some(revision) = &source.revision {
        metadata.set("denforge.revision", revision.as_str());
    }
    source.base.iter().for_each(|base| metadata.set("denforge.base", base.name.as_str()));
    let was_quantized = choices.iter().any(|choice| !choice.source.is_float() && !choice.source.is_integer());
    let name = method.map_or("none".to_owned(), |method| method.to_string());
    metadata.set(METHOD_KEY, if was_quantized { format!("{name}, from a quantized file") } else { name });
    if let Some(calibration) = calibration.filter(|_| method == Some(Method::Best)) {
        metadata.set("denforge.calibration", calibration);
    }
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
    let in_blocks =
        || choices.iter().map(|choice| &choice.target).filter(|info| info.name.starts_with("blk."));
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
