//! Encoders that need no data.

use std::ops::Range;

use denforge_archs::TensorSpec;
use denforge_formats::scaled::{FP8_BLOCK, FP8_BLOCK_BYTES};
use denforge_formats::split::take_apart;
use denforge_formats::{Encoding, Q8_BLOCK, Q8_BLOCK_BYTES, Result, Tensor, TensorInfo, bail};
use denforge_kernels::cpu::nearest_scale_code;
use denforge_runtime::{Model, Progress};
use half::{bf16, f16};
use rayon::prelude::*;

use crate::rounding::Target;
use crate::rounding::rows::{encode_rows, largest_magnitude, peak, row_peaks};
use crate::{Choice, Imatrix, mxfp4, rounding};

/// Receives a tensor's rows in order.
pub type Sink<'a> = dyn FnMut(&str, &Tensor) -> Result<()> + 'a;

/// Hands `sink` one tensor, a run of rows at a time, rounded with no forward pass.
pub fn encode_runs(
    model: &Model,
    spec: &TensorSpec,
    choice: &Choice,
    imatrix: Option<&Imatrix>,
    progress: &dyn Progress,
    sink: &mut Sink,
) -> Result<()> {
    // Repacking chooses the tensor scale from all the blocks of a matrix.
    let runs = if choice.repacks_mxfp4() { vec![None] } else { spec.runs() };
    encode_in(model, spec, &runs, choice, imatrix, progress, sink)
}

/// The largest weight of one part.
pub(crate) fn peak_of(model: &Model, spec: &TensorSpec, part: usize) -> Result<f32> {
    spec.runs().into_iter().try_fold(0.0_f32, |largest, run| {
        let rows = model.run(spec, part, run)?;
        let own = peak(&rows);
        rows.release();
        Ok(largest.max(own))
    })
}

pub(crate) fn encode_in(
    model: &Model,
    spec: &TensorSpec,
    runs: &[Option<Range<usize>>],
    choice: &Choice,
    imatrix: Option<&Imatrix>,
    progress: &dyn Progress,
    sink: &mut Sink,
) -> Result<()> {
    let mut inexact = 0;
    let mut choice = choice.clone();
    if runs.len() > 1 && choice.target.scaled && choice.is_searched() && choice.shared_peaks.is_empty() {
        choice.shared_peaks =
            (0..spec.parts()).map(|part| peak_of(model, spec, part)).collect::<Result<_>>()?;
    }
    for (index, run) in (0..spec.parts()).flat_map(|index| runs.iter().map(move |run| (index, run))) {
        let source = model.run(spec, index, run.clone())?;
        let (rows, exact) = if choice.repacks_mxfp4() {
            mxfp4::repack(&source)?
        } else {
            // A grouped matrix has several sets of inputs, which one importance cannot serve.
            let importance = imatrix
                .filter(|_| spec.matrices() == spec.parts())
                .and_then(|imatrix| imatrix.of(spec, index, source.columns()));
            (encode_part(source.clone(), &choice, index, importance)?, true)
        };
        inexact += usize::from(!exact);
        sink(&spec.name, &rows)?;
        source.release();
    }
    model.release(spec);
    if inexact > 0 {
        progress.warn(&format!(
            "{}: the scales of {inexact} of its {} matrices span more than NVFP4's, so their smallest blocks were rounded",
            spec.name,
            spec.parts()
        ));
    }
    Ok(())
}

/// A matrix in its chosen type, rounded with no calibration. Call [`Choice::check_range`] first.
pub fn encode(tensor: Tensor, choice: &Choice) -> Result<Tensor> {
    encode_part(tensor, choice, 0, None)
}

pub(crate) fn encode_part(
    tensor: Tensor,
    choice: &Choice,
    part: usize,
    importance: Option<&[f32]>,
) -> Result<Tensor> {
    // A rescaled tensor has left the type of its source.
    if choice.is_copy() && tensor.encoding() == choice.source {
        return Ok(tensor);
    }
    // A plain copy keeps its tensor scale apart, and so does one that was rescaled.
    if choice.is_copy() && !tensor.scales().is_empty() {
        let scales = tensor.scales().to_vec();
        return encode_part(tensor.with_scales(Vec::new())?, choice, part, None)?.with_scales(scales);
    }
    match choice.target.encoding {
        Encoding::Fp8 { .. } => encode_rows(&tensor, choice.target.encoding, encode_fp8),
        Encoding::E4M3 => with_one_scale(&tensor),
        Encoding::F32 => {
            encode_rows(&tensor, Encoding::F32, |values, out| encode_each(values, out, f32::to_le_bytes))
        }
        Encoding::F16 => encode_rows(&tensor, Encoding::F16, |values, out| {
            encode_each(values, out, |value| f16::from_f32(value).to_le_bytes())
        }),
        Encoding::Bf16 => encode_rows(&tensor, Encoding::Bf16, |values, out| {
            encode_each(values, out, |value| bf16::from_f32(value).to_le_bytes())
        }),
        Encoding::Q8_0 => encode_rows(&tensor, Encoding::Q8_0, encode_q8),
        encoding => {
            let target = Target::new(&tensor, encoding, choice.scaled_peak(&tensor, part))?;
            rounding::round(&tensor, &target, importance)
        }
    }
}

/// FP8 whose blocks all have the same scale keeps its codes, and that scale becomes its tensor scale.
fn with_one_scale(fp8: &Tensor) -> Result<Tensor> {
    let [codes, scales] = take_apart(fp8)?;
    let scale = f32::from_le_bytes(scales.as_chunks().0[0]) * fp8.scale_of_row(0);
    // A matrix of zeros may have the scale zero, which no file may.
    let (codes, scale) = if scale == 0.0 { (vec![0; codes.len()], 1.0) } else { (codes, scale) };
    Tensor::new(Encoding::E4M3, fp8.shape().to_vec(), codes)?.with_scales(vec![scale])
}

fn encode_each<const N: usize>(values: &[f32], out: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    for (out, &value) in out.as_chunks_mut().0.iter_mut().zip(values) {
        *out = encode(value);
    }
}

fn encode_q8(values: &[f32], out: &mut [u8]) {
    for (values, block) in values.chunks_exact(Q8_BLOCK).zip(out.chunks_exact_mut(Q8_BLOCK_BYTES)) {
        let wanted = largest_magnitude(values) / 127.0;
        let nearest = f16::from_f32(wanted);
        // A subnormal scale can fall well short, which would clip the block's largest weight.
        let scale =
            if nearest.to_f32() < 0.998 * wanted { f16::from_bits(nearest.to_bits() + 1) } else { nearest };
        // Dividing by the stored scale, not the exact one, keeps its rounding out of the error.
        let gain = if wanted == 0.0 { 0.0 } else { 1.0 / scale.to_f32() };
        block[..2].copy_from_slice(&scale.to_le_bytes());
        encode_each(values, &mut block[2..], |value| {
            ((value * gain + 0.5_f32.copysign(value)) as i8).to_le_bytes()
        });
    }
}

/// The scale is a power of two, which costs a floating-point type nothing and keeps each weight exact in BF16.
fn encode_fp8(values: &[f32], out: &mut [u8]) {
    let scale = power_of_two_above((largest_magnitude(values) / 448.0).max(1e-30));
    for (values, block) in values.chunks(FP8_BLOCK).zip(out.chunks_exact_mut(FP8_BLOCK_BYTES)) {
        block[..4].copy_from_slice(&scale.to_le_bytes());
        encode_each(values, &mut block[4..], |value| {
            [nearest_scale_code(value.abs() / scale) as u8 | u8::from(value < 0.0) << 7]
        });
    }
}

pub(crate) fn power_of_two_above(value: f32) -> f32 {
    2_f32.powi(value.log2().ceil() as i32)
}

impl Choice {
    /// The largest weight that a part's tensor scale is to suit, if it has one.
    pub(crate) fn scaled_peak(&self, tensor: &Tensor, part: usize) -> Option<f32> {
        let shared = || self.shared_peaks.get(part).copied().unwrap_or_else(|| peak(tensor));
        self.target.scaled.then(shared)
    }

    /// The largest weight that the chosen type holds, and a type that holds more, where that matters.
    pub fn range(&self) -> Option<(f32, &'static str)> {
        match self.target.encoding {
            _ if !self.rounds() => None,
            Encoding::F16 => Some((f16::MAX.to_f32(), "bf16")),
            Encoding::Bf16 => Some((bf16::MAX.to_f32(), "f32")),
            Encoding::Q8_0 => Some((127.0 * f16::MAX.to_f32(), "bf16")),
            Encoding::NVFP4 => (!self.target.scaled).then_some((6.0 * 448.0, "q8_0")),
            _ => Some((15.0 * f16::MAX.to_f32(), "bf16")),
        }
    }

    /// Refuses weights that the chosen type would turn into infinities or clip. `runs` are one matrix's rows.
    pub fn check_range(&self, runs: impl IntoIterator<Item = Result<Tensor>>) -> Result<()> {
        let Some((limit, remedy)) = self.range() else { return Ok(()) };
        let mut first = None;
        let mut count = 0;
        let mut start = 0;
        for run in runs {
            let run = run?;
            if !row_peaks(&run).all(|peak| peak <= limit) {
                let values = (start..).zip(run.to_f32());
                for found in values.filter(|(_, value)| value.is_nan() || value.abs() > limit) {
                    first = first.or(Some(found));
                    count += 1;
                }
            }
            start += run.rows() * run.columns();
            run.release();
        }
        let Some((index, value)) = first else { return Ok(()) };
        let TensorInfo { name, encoding, .. } = &self.target;
        bail!(
            "{name}: {count} value(s) do not fit {encoding}, the first ({value}) at index {index}; use {remedy} for it, \
             with --type or --tensor-type"
        )
    }
}
