//! Checkpoints keep a quantized matrix's codes and scales in tensors of their own. This joins them, and
//! takes them apart again. Neither rounds anything.

use std::ops::Range;

use bytes::Bytes;
use memmap2::MmapMut;
use rayon::prelude::*;

use crate::scaled::{FP8_BLOCK, FP8_BLOCK_BYTES, MX_BLOCK, MX_BLOCK_BYTES};
use crate::{Encoding, Error, Layout, Result, Tensor, TensorInfo, bail, decode_row, ensure, fp4};

/// NVFP4's tensor scale: ModelOpt's multiplies, and compressed-tensors' divides.
pub enum TensorScale {
    Factor(Tensor),
    Divisor(Tensor),
}

pub struct Split<'a> {
    codes: &'a Tensor,
    scales: &'a Tensor,
    tensor_scale: Option<TensorScale>,
    encoding: Encoding,
    shape: [usize; 2],
    /// Rows and columns that share a scale.
    block: [usize; 2],
}

/// FP8 has one scale for the matrix, for each row, or for each block.
fn fp8_block([rows, columns]: [usize; 2], scales: &[usize]) -> Option<[usize; 2]> {
    let (down, across) = match *scales {
        [down] => (down, 1),
        [down, across] => (down, across),
        _ => return None,
    };
    let height = [FP8_BLOCK, 1, rows, MX_BLOCK].into_iter().find(|&height| rows.div_ceil(height) == down)?;
    let width =
        [FP8_BLOCK, columns, MX_BLOCK].into_iter().find(|&width| columns.div_ceil(width) == across)?;
    Some([height, width])
}

/// Whether FP8's scales change within the blocks that a row of [`Encoding::Fp8`] has.
fn is_narrow([_, width]: [usize; 2], columns: usize) -> bool {
    width == MX_BLOCK && columns > MX_BLOCK
}

impl<'a> Split<'a> {
    /// Whether a tensor means nothing without its scales.
    pub fn needs_scales(codes: &Tensor) -> bool {
        [Encoding::E4M3, Encoding::I8, Encoding::U8].contains(&codes.encoding())
    }

    /// Tells the format from types and shapes; no value is read.
    pub fn new(codes: &'a Tensor, scales: &'a Tensor, tensor_scale: Option<TensorScale>) -> Result<Self> {
        let &[rows, stored] = codes.shape() else { bail!("its shape {:?} is not a matrix's", codes.shape()) };
        let unpacked = [rows, 2 * stored];
        let found = scales.shape();
        let in_groups = |size: usize| {
            (unpacked[1].is_multiple_of(size) && found == [rows, unpacked[1] / size]).then_some([1, size])
        };
        let (encoding, shape, block) = match (codes.encoding(), scales.encoding(), &tensor_scale) {
            (Encoding::I8, Encoding::E8M0, None) => (Encoding::Mxfp4, unpacked, in_groups(MX_BLOCK)),
            (Encoding::U8, Encoding::E4M3, Some(_)) => {
                // Tiles are padded, so they hold the rows that GGUF's blocks cannot.
                let layout =
                    if unpacked[1].is_multiple_of(fp4::BLOCK) { Layout::Blocks } else { Layout::TilesN };
                (Encoding::Nvfp4(layout), unpacked, in_groups(fp4::GROUP))
            }
            (Encoding::E4M3, kind, None) if kind == Encoding::E8M0 || kind.is_float() => {
                let block = fp8_block([rows, stored], found);
                let fits_bf16 = kind == Encoding::E8M0;
                let encoding = match block {
                    Some(block) if is_narrow(block, stored) && fits_bf16 => Encoding::Bf16,
                    Some(block) if is_narrow(block, stored) => Encoding::F32,
                    _ => Encoding::Fp8 { fits_bf16 },
                };
                (encoding, [rows, stored], block)
            }
            (codes, scales, given) => bail!(
                "{codes} codes with {scales} scales and {} tensor scale are neither FP8, MXFP4 nor NVFP4",
                if given.is_some() { "a" } else { "no" }
            ),
        };
        let Some(block) = block else {
            bail!("its scales have the shape {found:?}, which does not suit {encoding} {shape:?}")
        };
        Ok(Self { codes, scales, tensor_scale, encoding, shape, block })
    }

    pub fn info(&self, name: &str) -> TensorInfo {
        let scaled = self.tensor_scale.is_some();
        TensorInfo { name: name.to_owned(), encoding: self.encoding, shape: self.shape.to_vec(), scaled }
    }

    fn tensor_scale(&self, block_scales: &Tensor) -> Result<Vec<f32>> {
        let scales = match &self.tensor_scale {
            None => return Ok(Vec::new()),
            Some(TensorScale::Factor(scale)) => scale.to_f32(),
            Some(TensorScale::Divisor(scale)) => scale.to_f32().into_iter().map(f32::recip).collect(),
        };
        ensure!(
            matches!(scales[..], [scale] if scale.is_normal()),
            "its tensor scale is not one finite number other than zero"
        );
        ensure!(
            block_scales.data().iter().all(|&code| code <= fp4::MAX_SCALE_CODE),
            "it has a block scale that is negative or not a number"
        );
        Ok(scales)
    }

    /// The same numbers with each scale beside its codes, for these rows or for all.
    pub fn join(&self, rows: Option<Range<usize>>) -> Result<Tensor> {
        let wanted = rows.unwrap_or(0..self.shape[0]);
        let info = TensorInfo { shape: vec![wanted.len(), self.shape[1]], ..self.info("") };
        let mut data = room_for(&info)?;
        let row_bytes = data.len() / wanted.len();
        let codes = &self.codes.slice(wanted.clone());
        let scales = &match self.encoding {
            Encoding::Fp8 { .. } => self.scales.clone(),
            _ => self.scales.slice(wanted.start / self.block[0]..wanted.end.div_ceil(self.block[0])),
        };
        let rows = data.par_chunks_exact_mut(row_bytes).with_min_len(64).enumerate();
        match self.encoding {
            Encoding::Mxfp4 => rows.for_each(|(row, out)| {
                let blocks = codes.row(row).as_chunks::<16>().0.iter().zip(scales.row(row));
                for (out, (codes, &scale)) in out.as_chunks_mut::<MX_BLOCK_BYTES>().0.iter_mut().zip(blocks) {
                    out[0] = scale;
                    split_halves(codes, &mut out[1..]);
                }
            }),
            Encoding::Nvfp4(layout) => rows.for_each(|(row, out)| {
                let groups = codes.row(row).as_chunks::<8>().0.iter().zip(scales.row(row));
                for (group, (codes, &scale)) in groups.enumerate() {
                    let (scale_at, elements_at) = layout.group_offsets(group);
                    out[scale_at] = scale;
                    split_halves(codes, &mut out[elements_at..]);
                }
            }),
            Encoding::Bf16 | Encoding::F32 => rows.for_each_init(
                || vec![0.0; self.shape[1]],
                |values, (row, out)| {
                    let row = wanted.start + row;
                    decode_narrow(self.codes, self.scales, [row, row / self.block[0]], values);
                    // BF16 is the upper half, and the lower is zero.
                    let size = row_bytes / values.len();
                    for (out, value) in out.chunks_exact_mut(size).zip(values) {
                        out.copy_from_slice(&value.to_le_bytes()[4 - size..]);
                    }
                },
            ),
            _ => {
                let scales = scales.to_f32();
                let [height, width] = self.block;
                rows.for_each(|(row, out)| {
                    let scales = &scales[(wanted.start + row) / height * self.shape[1].div_ceil(width)..];
                    let blocks = out.chunks_exact_mut(FP8_BLOCK_BYTES).zip(codes.row(row).chunks(FP8_BLOCK));
                    for (block, (out, codes)) in blocks.enumerate() {
                        out[..4].copy_from_slice(&scales[block * FP8_BLOCK / width].to_le_bytes());
                        out[4..][..codes.len()].copy_from_slice(codes);
                    }
                });
            }
        }
        let joined = Tensor::new(self.encoding, info.shape, Bytes::from_owner(data))?
            .with_scales(self.tensor_scale(scales)?);
        [codes, scales].into_iter().for_each(Tensor::release);
        joined
    }
}

/// The heap would keep its pages after a layer's experts are dropped; a mapping gives them back.
pub(crate) fn room_for(info: &TensorInfo) -> Result<MmapMut> {
    MmapMut::map_anon(info.byte_len()?)
        .map_err(|error| Error::environment(format!("out of memory ({error}); free some and try again")))
}

/// One row of FP8 codes, times one row of scales that serve 32 columns each.
pub(crate) fn decode_narrow(codes: &Tensor, scales: &Tensor, [row, scale_row]: [usize; 2], out: &mut [f32]) {
    codes.decode_rows(row, out);
    let stored = scales.row(scale_row).chunks_exact(scales.row_bytes() / scales.columns());
    for (values, stored) in out.chunks_mut(MX_BLOCK).zip(stored) {
        let mut scale = [0.0];
        decode_row(scales.encoding(), stored, &mut scale);
        values.iter_mut().for_each(|value| *value *= scale[0]);
    }
}

/// A checkpoint packs adjacent elements into a byte, the even one low. GGUF pairs a group's two halves.
#[inline(always)]
fn split_halves<const N: usize>(codes: &[u8; N], out: &mut [u8]) {
    for (j, pair) in out[..N].as_chunks_mut().0.iter_mut().enumerate() {
        let first = codes[j];
        let second = codes[j + N / 2];
        *pair = [first & 0xF | second << 4, first >> 4 | second & 0xF0];
    }
}

/// A matrix's codes and their scales, as checkpoints keep them. FP8 must have one scale for each row.
pub fn take_apart(matrix: &Tensor) -> Result<[Vec<u8>; 2]> {
    match matrix.encoding() {
        Encoding::Nvfp4(layout) => Ok(take_nvfp4_apart(matrix, layout)),
        Encoding::Fp8 { .. } => Ok(take_fp8_apart(matrix)),
        other => bail!("it is {other}, not NVFP4 or FP8"),
    }
}

fn take_fp8_apart(matrix: &Tensor) -> [Vec<u8>; 2] {
    let mut codes = Vec::new();
    let mut scales = Vec::new();
    for row in matrix.data().chunks_exact(matrix.row_bytes()) {
        scales.extend_from_slice(&row[..4]);
        codes.extend(row.chunks_exact(FP8_BLOCK_BYTES).flat_map(|block| &block[4..]).take(matrix.columns()));
    }
    [codes, scales]
}

fn take_nvfp4_apart(matrix: &Tensor, layout: Layout) -> [Vec<u8>; 2] {
    let mut codes = Vec::new();
    let mut scales = Vec::new();
    for row in matrix.data().chunks_exact(matrix.row_bytes()) {
        for group in 0..matrix.columns() / fp4::GROUP {
            let (scale_at, elements_at) = layout.group_offsets(group);
            let pairs = row[elements_at..][..8].as_chunks::<2>().0;
            codes.extend(pairs.iter().map(|[even, odd]| even & 0xF | odd << 4));
            codes.extend(pairs.iter().map(|[even, odd]| even >> 4 | odd & 0xF0));
            scales.push(row[scale_at]);
        }
    }
    [codes, scales]
}
