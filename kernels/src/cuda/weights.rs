//! Weights on the card, as stored. They travel through pinned memory on streams of their own, so an
//! upload runs beside whatever is computing.

use std::sync::Arc;
use std::{ptr, slice};

use bytemuck::{cast_slice, cast_slice_mut};
use cudarc::driver::sys;
use denforge_formats::{Encoding, Layout, Result, Tensor, decode_row, ensure, fp4};
use rayon::prelude::*;

use super::driver::{Card, Handle};
use super::launch::{Argument, Arguments};
use super::memory::Allocation;
use super::stream::Stream;
use super::{Cuda, lock};

const STAGING_BYTES: usize = 16 << 20;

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
}

impl Format {
    fn of(encoding: Encoding) -> Self {
        match encoding {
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
    pub format: Format,
    pub matrices: usize,
    pub rows: usize,
    pub columns: usize,
    pub pitch: usize,
}

impl Argument for View {
    fn push(&self, arguments: &mut Arguments) {
        let Self { data, scales, format, matrices, rows, columns, pitch } = self;
        arguments.structure(&[data, scales, &(*format as usize), matrices, rows, columns, &(*pitch as u64)]);
    }
}

/// One or more matrices of one shape and type.
pub struct Weights {
    _memory: Allocation,
    pub(super) view: View,
    /// As in the file. Types with no kernel of their own are F32 on the card.
    pub(super) encoding: Encoding,
}

/// Pinned memory, and the stream that empties it.
pub struct Staging {
    card: Arc<Card>,
    memory: Handle<u8>,
    stream: Stream,
}

impl Staging {
    pub fn new(card: &Arc<Card>) -> Result<Self> {
        let (stream, mut memory) = (Stream::new(card)?, ptr::null_mut());
        // SAFETY: the pointer is to a local, and on success the driver gives that many bytes to clear.
        unsafe {
            card.call("pinning memory", || sys::cuMemHostAlloc(&mut memory, STAGING_BYTES, 0))?;
            memory.cast::<u8>().write_bytes(0, STAGING_BYTES);
        }
        Ok(Self { card: card.clone(), memory: Handle(memory.cast()), stream })
    }

    /// Starts a copy of what `fill` writes.
    fn send(&mut self, to: u64, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        assert!(bytes <= STAGING_BYTES);
        self.stream.finish()?;
        // SAFETY: the memory is this value's own, and the last copy from it has ended. The next call
        // waits for this copy, as does freeing the memory.
        unsafe {
            fill(slice::from_raw_parts_mut(self.memory.0, bytes));
            let copy = || sys::cuMemcpyHtoDAsync_v2(to, self.memory.0.cast(), bytes, self.stream.handle.0);
            self.card.call("uploading weights", copy)
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.stream.finish();
        // SAFETY: this is the only owner, and no copy is under way.
        let _ = self.card.call("freeing memory", || unsafe { sys::cuMemFreeHost(self.memory.0.cast()) });
    }
}

fn stage_row(matrix: &Tensor, row: usize, out: &mut [u8]) {
    let used = if let Encoding::Other(_) = matrix.encoding() {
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

impl Cuda {
    pub(super) fn upload_weights(&self, matrices: &[Tensor]) -> Result<Weights> {
        let (encoding, shape) = (matrices[0].encoding(), matrices[0].shape());
        ensure!(encoding.is_decodable(), "denforge cannot compute with {encoding}");
        ensure!(shape.len() == 2, "its shape {shape:?} is not that of a matrix");
        ensure!(
            matrices.iter().all(|matrix| matrix.encoding() == encoding && matrix.shape() == shape),
            "its matrices differ in type or shape"
        );
        let (rows, columns, format) = (shape[0], shape[1], Format::of(encoding));
        let stored = if format == Format::F32 { Encoding::F32 } else { encoding };
        let pitch = stored.row_bytes(columns.next_multiple_of(fp4::GROUP)).unwrap_or(usize::MAX);
        let scales: Vec<f32> = matrices.iter().map(|matrix| matrix.scale_of_row(0)).collect();
        let scale_bytes = size_of_val(&*scales).next_multiple_of(256);
        self.check_limit("a row's bytes", pitch.max(scale_bytes), STAGING_BYTES)?;

        let (pitch, all_rows) = (pitch.next_multiple_of(16), matrices.len() * rows);
        let memory = self.device.pool.allocate(scale_bytes + all_rows * pitch)?;
        let data = memory.address + scale_bytes as u64;
        let staging = &mut *lock(&self.device.staging);
        staging[1]
            .send(memory.address, size_of_val(&*scales), |out| out.copy_from_slice(cast_slice(&scales)))?;
        let together = STAGING_BYTES / pitch;
        for (turn, first) in (0..all_rows).step_by(together).enumerate() {
            let bytes = together.min(all_rows - first) * pitch;
            staging[turn % 2].send(data + (first * pitch) as u64, bytes, |out| {
                let places =
                    out.par_chunks_exact_mut(pitch).with_min_len((256 << 10) / pitch + 1).enumerate();
                places.for_each(|(row, out)| {
                    stage_row(&matrices[(first + row) / rows], (first + row) % rows, out)
                });
            })?;
        }
        staging.iter().try_for_each(|staging| staging.stream.finish())?;
        matrices.iter().for_each(Tensor::release);
        let view =
            View { data, scales: memory.address, format, matrices: matrices.len(), rows, columns, pitch };
        Ok(Weights { _memory: memory, view, encoding })
    }
}
