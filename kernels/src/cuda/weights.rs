//! Weights on the card, as stored.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use denforge_formats::{Encoding, InputMark, Layout, Result, Tensor, codebooks, decode_row, ensure, fp4};
use rayon::prelude::*;

use super::launch::{Argument, Arguments};
use super::overflow::Overflow;
use super::sharing::{Held, can_be_shared};
use super::uploader::{PINNED_BYTES, Uploader};
use super::{Cuda, lock};

/// `Format` in weights.cuh.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    Q8_0,
    Fp8,
    Mxfp4,
    Nvfp4Blocks,
    Nvfp4TilesS,
    Nvfp4TilesN,
    Packed(Encoding),
}

/// The types of packed.cuh.
pub const PACKED: [Encoding; 16] = [
    Encoding::Q4_0,
    Encoding::Q5_0,
    Encoding::IQ4_NL,
    Encoding::IQ4_XS,
    Encoding::Q2_K,
    Encoding::Q3_K,
    Encoding::Q4_K,
    Encoding::Q5_K,
    Encoding::Q6_K,
    Encoding::IQ2_XXS,
    Encoding::IQ2_XS,
    Encoding::IQ2_S,
    Encoding::IQ3_XXS,
    Encoding::IQ3_S,
    Encoding::IQ1_S,
    Encoding::IQ1_M,
];

fn codebook(encoding: Encoding) -> &'static [i8] {
    match encoding {
        Encoding::IQ1_S | Encoding::IQ1_M => codebooks::IQ1.as_flattened(),
        Encoding::IQ2_XXS => codebooks::IQ2_XXS.as_flattened(),
        Encoding::IQ2_XS => codebooks::IQ2_XS.as_flattened(),
        Encoding::IQ2_S => codebooks::IQ2_S.as_flattened(),
        Encoding::IQ3_XXS => codebooks::IQ3_XXS.as_flattened(),
        Encoding::IQ3_S => codebooks::IQ3_S.as_flattened(),
        _ => &[],
    }
}

impl Format {
    fn of(encoding: Encoding) -> Self {
        match encoding {
            _ if PACKED.contains(&encoding) => Self::Packed(encoding),
            Encoding::F32 | Encoding::Other(_) => Self::F32,
            Encoding::F16 => Self::F16,
            Encoding::Bf16 => Self::Bf16,
            Encoding::Q8_0 => Self::Q8_0,
            Encoding::Fp8 { .. } => Self::Fp8,
            Encoding::Mxfp4 => Self::Mxfp4,
            Encoding::Nvfp4(Layout::Blocks) => Self::Nvfp4Blocks,
            Encoding::Nvfp4(Layout::TilesS) => Self::Nvfp4TilesS,
            Encoding::Nvfp4(Layout::TilesN) => Self::Nvfp4TilesN,
        }
    }

    /// How the names of its kernels end.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8_0 => "q8_0",
            Self::Fp8 => "fp8",
            Self::Mxfp4 => "mxfp4",
            Self::Nvfp4Blocks => "nvfp4_blocks",
            Self::Nvfp4TilesS | Self::Nvfp4TilesN => "nvfp4_tiles",
            Self::Packed(_) => "packed",
        }
    }

    fn number(self) -> usize {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Bf16 => 2,
            Self::Q8_0 => 3,
            Self::Fp8 => 4,
            Self::Mxfp4 => 5,
            Self::Nvfp4Blocks => 6,
            Self::Nvfp4TilesS => 7,
            Self::Nvfp4TilesN => 8,
            Self::Packed(encoding) => 16 + encoding.ggml_id() as usize,
        }
    }

    /// Whether the tensor cores get it as BF16 and not as F16.
    pub fn decodes_to_bf16(self) -> bool {
        matches!(self, Self::Bf16 | Self::Fp8 | Self::Mxfp4)
    }
}

/// `Weights` in weights.cuh.
#[derive(Clone, Copy)]
pub struct View {
    pub data: u64,
    pub scales: u64,
    pub codebook: u64,
    pub format: Format,
    pub matrices: usize,
    pub rows: usize,
    pub columns: usize,
    pub pitch: usize,
}

impl Argument for View {
    fn push(&self, arguments: &mut Arguments) {
        let Self { data, scales, codebook, format, matrices, rows, columns, pitch } = self;
        arguments.structure(&[
            data,
            scales,
            codebook,
            &format.number(),
            matrices,
            rows,
            columns,
            &(*pitch as u64),
        ]);
    }
}

/// One or more matrices of one shape and type.
pub struct Weights {
    held: Arc<Held>,
    pub(super) view: View,
    /// As in the file. Types with no kernel of their own are F32 on the card.
    pub(super) encoding: Encoding,
    pub(super) mark: InputMark,
    /// With this, the view has only the resident experts.
    pub(super) overflow: Option<Box<Overflow>>,
}

/// The bytes that a row takes on the card.
pub fn pitch(encoding: Encoding, columns: usize) -> usize {
    let stored = if Format::of(encoding) == Format::F32 { Encoding::F32 } else { encoding };
    stored.row_bytes(columns.next_multiple_of(fp4::GROUP)).unwrap_or(usize::MAX / 2).next_multiple_of(16)
}

/// The matrices' scales come first in their memory.
fn scale_bytes(matrices: usize) -> usize {
    (matrices.max(1) * size_of::<f32>()).next_multiple_of(256)
}

pub fn check_matrices(matrices: &[Tensor]) -> Result<()> {
    let encoding = matrices[0].encoding();
    let shape = matrices[0].shape();
    ensure!(encoding.is_decodable(), "denforge cannot compute with {encoding}");
    ensure!(shape.len() == 2, "its shape {shape:?} is not that of a matrix");
    ensure!(
        matrices.iter().all(|matrix| matrix.encoding() == encoding && matrix.shape() == shape),
        "its matrices differ in type or shape"
    );
    Ok(())
}

fn stage_row(matrix: &Tensor, row: usize, out: &mut [u8]) {
    let used = if matrix.encoding() != Encoding::F32 && Format::of(matrix.encoding()) == Format::F32 {
        decode_row(matrix.encoding(), matrix.row(row), &mut cast_slice_mut(out)[..matrix.columns()]);
        matrix.columns() * size_of::<f32>()
    } else {
        out[..matrix.row_bytes()].copy_from_slice(matrix.row(row));
        matrix.row_bytes()
    };
    out[used..].fill(0);
    // Nothing checks a last tile's padding, and a NaN scale there would spoil the whole row.
    if let Encoding::Nvfp4(layout @ (Layout::TilesS | Layout::TilesN)) = matrix.encoding() {
        let padding =
            matrix.columns().div_ceil(fp4::GROUP)..matrix.columns().next_multiple_of(fp4::TILE) / fp4::GROUP;
        padding.for_each(|group| out[layout.group_offsets(group).0] = 0);
    }
}

impl Weights {
    /// Starts copying matrices to the places from `first` on.
    pub(super) fn fill(&self, uploader: &mut Uploader, first: usize, matrices: &[&Tensor]) -> Result<()> {
        let View { data, scales, rows, pitch, .. } = self.view;
        assert!(first + matrices.len() <= self.view.matrices);
        let data = data + (first * rows * pitch) as u64;
        let all_rows = matrices.len() * rows;
        let together = PINNED_BYTES / pitch;
        for start in (0..all_rows).step_by(together) {
            uploader.send(data + (start * pitch) as u64, together.min(all_rows - start) * pitch, |out| {
                let places =
                    out.par_chunks_exact_mut(pitch).with_min_len((256 << 10) / pitch + 1).enumerate();
                places.for_each(|(row, out)| {
                    stage_row(matrices[(start + row) / rows], (start + row) % rows, out)
                });
            })?;
        }
        let values: Vec<f32> = matrices.iter().map(|matrix| matrix.scale_of_row(0)).collect();
        uploader.send_few(scales + (first * size_of::<f32>()) as u64, cast_slice(&values))
    }
}

impl Cuda {
    /// The address of a type's points, which stay on the card from their first use. Zero if it has none.
    fn codebook(&self, encoding: Encoding) -> Result<u64> {
        let points = codebook(encoding);
        Ok(match lock(&self.device.codebooks).entry(encoding) {
            _ if points.is_empty() => 0,
            Entry::Occupied(sent) => sent.get().address,
            Entry::Vacant(place) => {
                let words: Vec<u32> =
                    points.chunks(4).map(|four| bytemuck::pod_read_unaligned(cast_slice(four))).collect();
                place.insert(self.send(&words, 1)?).address
            }
        })
    }

    /// Room for `matrices` of this one's type and shape.
    pub(super) fn room_for(&self, like: &Tensor, matrices: usize) -> Result<Weights> {
        let pitch = pitch(like.encoding(), like.columns());
        self.check_limit("a row's bytes", pitch, PINNED_BYTES)?;
        let memory = self.device.pool.allocate(scale_bytes(matrices) + matrices * like.rows() * pitch)?;
        self.weights_in(Arc::new(Held { memory, originals: Vec::new() }), like, matrices)
    }

    /// All of the `matrices` that this memory has room for.
    fn weights_in(&self, held: Arc<Held>, like: &Tensor, matrices: usize) -> Result<Weights> {
        let encoding = like.encoding();
        let view = View {
            data: held.memory.address + scale_bytes(matrices) as u64,
            scales: held.memory.address,
            codebook: self.codebook(encoding)?,
            format: Format::of(encoding),
            matrices,
            rows: like.rows(),
            columns: like.columns(),
            pitch: pitch(encoding, like.columns()),
        };
        Ok(Weights { held, view, encoding, mark: like.mark(), overflow: None })
    }

    pub(super) fn fill_and_wait(&self, weights: &Weights, matrices: &[Tensor]) -> Result<()> {
        let uploader = &mut *lock(&self.device.uploader);
        weights.fill(uploader, 0, &Vec::from_iter(matrices))?;
        matrices.iter().for_each(Tensor::release);
        uploader.stream.finish()
    }

    pub(super) fn upload_weights(&self, matrices: &[Tensor]) -> Result<Weights> {
        check_matrices(matrices)?;
        let like = &matrices[0];
        let found = lock(&self.device.uploads).find(matrices);
        if let Some((held, first)) = found {
            let count = held.originals.len();
            let mut weights = self.weights_in(held, like, count)?;
            let view = &mut weights.view;
            view.data += (first * view.rows * view.pitch) as u64;
            view.scales += (first * size_of::<f32>()) as u64;
            view.matrices = matrices.len();
            return Ok(weights);
        }
        let mut weights = self.room_for(like, matrices.len())?;
        self.fill_and_wait(&weights, matrices)?;
        if let Some(held) = Arc::get_mut(&mut weights.held).filter(|_| can_be_shared(matrices)) {
            held.originals = matrices.to_vec();
            lock(&self.device.uploads).add(&weights.held);
        }
        Ok(weights)
    }
}
