//! Checkpoints that keep several matrices in one tensor: all of a layer's experts, or gate above up.

use std::ops::Range;

use denforge_formats::{Encoding, Result, Tensor, TensorInfo, bail, ensure};

use super::transposition::columns_as_rows;
use crate::config::MAX_EXPERTS;

/// How a family's checkpoints lay out a stack of experts.
#[derive(Clone, Copy, PartialEq)]
pub enum Stacking {
    /// A row for each output, with the gate's above the up's.
    ByRows,
    /// As transformers has it for Qwen3-VL: transposed, unless the model's width shows that it is not.
    PerhapsTransposed { width: usize },
    /// gpt-oss: the gate's outputs and the up's take turns. It is transposed, or else in blocks of MXFP4.
    Interleaved,
}

/// One matrix within such a tensor.
#[derive(Clone)]
pub struct Part {
    pub expert: usize,
    /// Its number among the expert's matrices.
    pub projection: usize,
    pub rows: Range<usize>,
    /// What the stored bytes really are.
    encoding: Option<Encoding>,
    pub picked: Option<Picked>,
}

impl Part {
    /// A view, from which the matrix may still have to be picked.
    pub fn of(&self, tensor: &Tensor) -> Result<Tensor> {
        let Some(encoding) = self.encoding else {
            return Ok(tensor.matrix(self.expert).slice(self.rows.clone()));
        };
        let (stack, row) = tensor.shape().split_at(2);
        let stack = tensor.reinterpreted(encoding, vec![stack[0], stack[1], row.iter().product()])?;
        Ok(stack.matrix(self.expert))
    }
}

/// Rows that lie apart in a matrix, or that are columns there.
#[derive(Clone, Copy)]
pub struct Picked {
    is_transposed: bool,
    first: usize,
    step: usize,
    rows: usize,
}

impl Picked {
    /// Takes that of the whole matrix.
    pub fn info(self, whole: TensorInfo) -> TensorInfo {
        let is_decoded = self.is_transposed && !whole.encoding.is_float();
        TensorInfo {
            shape: vec![self.rows, whole.shape[usize::from(!self.is_transposed)]],
            encoding: if is_decoded { Encoding::F32 } else { whole.encoding },
            ..whole
        }
    }

    pub fn rows_of(self, whole: &Tensor, rows: Option<Range<usize>>) -> Result<Tensor> {
        let rows = rows.unwrap_or(0..self.rows);
        let origin = |row: usize| self.first + (rows.start + row) * self.step;
        match self.is_transposed {
            true => columns_as_rows(whole, rows.len(), origin),
            false => Ok(whole.gathered(rows.len(), origin)),
        }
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

/// The endings of gpt-oss's packed stacks, each with that of its matrices, their type and their dimensions.
const MXFP4_LEAVES: [(&str, &str, Encoding, usize); 2] =
    [("_blocks", "weight", Encoding::I8, 4), ("_scales", "scale", Encoding::E8M0, 3)];

type Parts = Vec<(String, Option<Part>)>;

/// The names of a tensor's matrices with their places, or else its own name.
pub fn unfuse<'a>(
    name: &str,
    stacking: Stacking,
    tensor: impl FnOnce() -> Result<&'a Tensor>,
) -> Result<Parts> {
    if let Some((module, leaf)) = name.rsplit_once('.').filter(|(_, leaf)| *leaf != "weight")
        && let Some((_, fusion)) = fusion_of(module).filter(|(_, fusion)| !fusion.module.contains('*'))
    {
        return cut_packed(module, leaf, fusion, tensor()?.shape());
    }
    for (ending, leaf, encoding, dimensions) in MXFP4_LEAVES {
        let stack = name.strip_suffix(ending).filter(|_| stacking == Stacking::Interleaved);
        let Some((stack, (_, fusion))) = stack.and_then(|stack| Some((stack, fusion_of(stack)?))) else {
            continue;
        };
        let tensor = tensor()?;
        ensure!(
            tensor.encoding() == Encoding::U8 && tensor.shape().len() == dimensions,
            "{name} is {} {:?}, which is no part of MXFP4",
            tensor.encoding(),
            tensor.shape()
        );
        let shape = &tensor.shape()[..3];
        let parts = scattered(cut(stack, fusion, shape)?, fusion, shape[1], stacking, false).into_iter();
        let retyped = |part: Part| Part { encoding: Some(encoding), ..part };
        return Ok(parts.map(|(name, part)| (with_leaf(&name, leaf), part.map(retyped))).collect());
    }
    let Some((_, fusion)) = fusion_of(name) else { return Ok(vec![(name.to_owned(), None)]) };
    let shape = tensor()?.shape();
    let &[experts, down, across] = shape else { return cut(name, fusion, shape) };
    let is_transposed = match stacking {
        Stacking::ByRows => false,
        Stacking::PerhapsTransposed { width } => {
            width != if fusion.projections == ["down"] { down } else { across }
        }
        Stacking::Interleaved => true,
    };
    if !is_transposed {
        return cut(name, fusion, shape);
    }
    Ok(scattered(cut(name, fusion, &[experts, across, down])?, fusion, down, stacking, true))
}

/// Turns runs of rows into rows that are picked out of an expert's whole matrix, which has so many.
fn scattered(
    mut parts: Parts,
    fusion: &Fusion,
    stored_rows: usize,
    stacking: Stacking,
    is_transposed: bool,
) -> Parts {
    for part in parts.iter_mut().filter_map(|(_, part)| part.as_mut()) {
        let (first, step) = match stacking {
            Stacking::Interleaved => (part.projection, fusion.projections.len()),
            _ => (part.rows.start, 1),
        };
        part.picked = (is_transposed || step > 1).then_some(Picked {
            is_transposed,
            first,
            step,
            rows: part.rows.len(),
        });
        part.rows = 0..stored_rows;
    }
    parts
}

fn with_leaf(weight: &str, leaf: &str) -> String {
    format!("{}{leaf}", weight.trim_end_matches("weight"))
}

fn cut(name: &str, fusion: &Fusion, shape: &[usize]) -> Result<Parts> {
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
    let each = rows / projections.len();
    let mut parts = Vec::new();
    for expert in 0..experts {
        for (projection, name) in matrix_names(name, expert).into_iter().enumerate() {
            let rows = projection * each..(projection + 1) * each;
            parts.push((name, Some(Part { expert, projection, rows, encoding: None, picked: None })));
        }
    }
    Ok(parts)
}

/// A quantized module's codes and group scales go by rows. Its matrices share any scale that is one number.
fn cut_packed(module: &str, leaf: &str, fusion: &Fusion, shape: &[usize]) -> Result<Parts> {
    let names = matrix_names(module, 0).into_iter().map(|name| (name, None));
    let parts =
        if shape.iter().all(|&size| size == 1) { names.collect() } else { cut(module, fusion, shape)? };
    Ok(parts.into_iter().map(|(name, part)| (with_leaf(&name, leaf), part)).collect())
}
