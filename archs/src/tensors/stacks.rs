//! Checkpoints that keep several matrices in one tensor: all of a layer's experts, or gate above up.

use std::ops::Range;

use denforge_formats::{Result, Tensor, bail, ensure};

use crate::config::MAX_EXPERTS;

/// One matrix within such a tensor.
#[derive(Clone)]
pub struct Part {
    pub expert: usize,
    pub rows: Range<usize>,
}

impl Part {
    pub fn of(&self, tensor: &Tensor) -> Tensor {
        tensor.matrix(self.expert).slice(self.rows.clone())
    }
}

struct Fusion {
    /// The end of the tensor's name, without `.weight`.
    ending: &'static str,
    /// What replaces that in a matrix's name. The expert's number replaces any `*`.
    module: &'static str,
    /// From the first rows to the last.
    projections: &'static [&'static str],
}

const GATE_AND_UP: &[&str] = &["gate", "up"];
const FUSIONS: [Fusion; 6] = [
    Fusion { ending: ".experts.gate_up_proj", module: ".experts.*", projections: GATE_AND_UP },
    Fusion { ending: ".experts.up_proj", module: ".experts.*", projections: &["up"] },
    Fusion { ending: ".experts.down_proj", module: ".experts.*", projections: &["down"] },
    Fusion { ending: "_moe.input_linear", module: "_moe.experts.*", projections: GATE_AND_UP },
    Fusion { ending: "_moe.output_linear", module: "_moe.experts.*", projections: &["down"] },
    Fusion { ending: ".shared_mlp.input_linear", module: ".shared_mlp", projections: GATE_AND_UP },
];

/// The start of a tensor's name, and how it is fused.
fn fusion_of(name: &str) -> Option<(&str, &'static Fusion)> {
    let bare = name.trim_end_matches(".weight");
    FUSIONS.iter().find_map(|fusion| Some((bare.strip_suffix(fusion.ending)?, fusion)))
}

/// One expert's matrices within a tensor, from the first rows to the last, or else its own name.
pub fn matrix_names(name: &str, expert: usize) -> Vec<String> {
    let Some((stem, Fusion { module, projections, .. })) = fusion_of(name) else {
        return vec![name.to_owned()];
    };
    let module = module.replace('*', &expert.to_string());
    projections.iter().map(|projection| format!("{stem}{module}.{projection}_proj.weight")).collect()
}

/// The names of a tensor's matrices with their places, or else its own name.
pub fn unfuse<'a>(
    name: &str,
    shape: impl FnOnce() -> Result<&'a [usize]>,
) -> Result<Vec<(String, Option<Part>)>> {
    if let Some((module, leaf)) = name.rsplit_once('.').filter(|(_, leaf)| *leaf != "weight")
        && let Some((_, fusion)) = fusion_of(module).filter(|(_, fusion)| !fusion.module.contains('*'))
    {
        return cut_packed(module, leaf, fusion, shape()?);
    }
    fusion_of(name).map_or(Ok(vec![(name.to_owned(), None)]), |(_, fusion)| cut(name, fusion, shape()?))
}

fn cut(name: &str, fusion: &Fusion, shape: &[usize]) -> Result<Vec<(String, Option<Part>)>> {
    let Fusion { module, projections, .. } = fusion;
    let (experts, rows) = match (shape, module.contains('*')) {
        (&[experts, rows, _], true) => (experts, rows),
        (&[rows, _], false) => (1, rows),
        (_, true) => bail!("{name} has the shape {shape:?}, not that of a stack"),
        (_, false) => bail!("{name} has the shape {shape:?}, not that of a matrix"),
    };
    ensure!(
        experts <= MAX_EXPERTS && rows.is_multiple_of(projections.len()),
        "{name} has the impossible shape {shape:?}"
    );
    let rows = rows / projections.len();
    let mut parts = Vec::new();
    for expert in 0..experts {
        for (index, name) in matrix_names(name, expert).into_iter().enumerate() {
            parts.push((name, Some(Part { expert, rows: index * rows..(index + 1) * rows })));
        }
    }
    Ok(parts)
}

/// A quantized module's codes and group scales go by rows. Its matrices share any scale that is one number.
fn cut_packed(
    module: &str,
    leaf: &str,
    fusion: &Fusion,
    shape: &[usize],
) -> Result<Vec<(String, Option<Part>)>> {
    let names = matrix_names(module, 0).into_iter().map(|name| (name, None));
    let parts =
        if shape.iter().all(|&size| size == 1) { names.collect() } else { cut(module, fusion, shape)? };
    Ok(parts
        .into_iter()
        .map(|(name, part)| (format!("{}{leaf}", name.trim_end_matches("weight")), part))
        .collect())
}
