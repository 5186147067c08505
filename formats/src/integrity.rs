//! What can be checked in a file without a reference: checksums, and values that no writer should store.

use std::fmt;

use rayon::prelude::*;

use crate::scaled::{FP8_BLOCK_BYTES, MX_BLOCK_BYTES};
use crate::tensor::scale_name;
use crate::{Encoding, Layout, Q8_BLOCK_BYTES, Tensor, fp4};

/// Work is cut into pieces that stay in a core's cache between being checked, summed and written.
const PIECE_BYTES: usize = 256 << 10;

/// One failed check.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// The tensor, key or part at fault.
    pub subject: String,
    pub problem: String,
}

impl Fault {
    pub fn new(subject: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { subject: subject.into(), problem: problem.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.problem)
    }
}

/// CRC-32 of a tensor's stored bytes and of its tensor scales.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Checksum {
    pub data: u32,
    pub scales: u32,
}

pub(crate) fn scale_bytes(scales: &[f32]) -> Vec<u8> {
    scales.iter().flat_map(|scale| scale.to_le_bytes()).collect()
}

/// Runs of whole rows, each with the index of its first.
pub(crate) fn pieces(tensor: &Tensor) -> impl IndexedParallelIterator<Item = (usize, &[u8])> {
    let rows = PIECE_BYTES.div_ceil(tensor.row_bytes());
    let pieces = tensor.data().par_chunks(rows * tensor.row_bytes());
    pieces.enumerate().map(move |(index, piece)| (index * rows, piece))
}

pub(crate) fn crc_of(piece: &[u8]) -> crc32fast::Hasher {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(piece);
    hasher
}

pub(crate) fn join_crcs<'a>(pieces: impl IntoIterator<Item = &'a crc32fast::Hasher>) -> u32 {
    let mut whole = crc32fast::Hasher::new();
    pieces.into_iter().for_each(|piece| whole.combine(piece));
    whole.finalize()
}

pub(crate) fn data_crc(tensor: &Tensor) -> u32 {
    let mut crcs = Vec::new();
    for (_, run) in tensor.runs() {
        crcs.par_extend(pieces(&run).map(|(_, piece)| crc_of(piece)));
        run.release();
    }
    join_crcs(&crcs)
}

/// Whether rows hold only finite numbers. No early exit, so that the loops vectorise.
pub(crate) fn is_finite(encoding: Encoding, rows: &[u8]) -> bool {
    let halves = |exponent: i16| {
        rows.as_chunks().0.iter().fold(0, |largest, &bytes| (i16::from_le_bytes(bytes) & 0x7FFF).max(largest))
            < exponent
    };
    let scales_valid = |stride: usize, at: usize, count: usize| {
        rows.chunks_exact(stride)
            .all(|unit| unit[at..at + count].iter().all(|&code| code <= fp4::MAX_SCALE_CODE))
    };
    match encoding {
        Encoding::F32 => {
            rows.as_chunks().0.iter().fold(true, |all, &bytes| all & f32::from_le_bytes(bytes).is_finite())
        }
        Encoding::F16 => halves(0x7C00),
        Encoding::Bf16 => halves(0x7F80),
        Encoding::Q8_0 => rows.chunks_exact(Q8_BLOCK_BYTES).all(|block| block[1] & 0x7C != 0x7C),
        Encoding::Nvfp4(Layout::Blocks) => scales_valid(fp4::BLOCK_BYTES, 0, 4),
        Encoding::Nvfp4(tiles) => scales_valid(fp4::TILE_BYTES, tiles.block_offsets(0).0, 16),
        Encoding::Mxfp4 => rows.chunks_exact(MX_BLOCK_BYTES).all(|block| block[0] != 0xFF),
        Encoding::Fp8 { .. } => rows
            .chunks_exact(FP8_BLOCK_BYTES)
            .all(|block| is_finite(Encoding::F32, &block[..4]) && is_finite(Encoding::E4M3, &block[4..])),
        Encoding::E4M3 => rows.iter().fold(true, |all, code| all & (code & 0x7F != 0x7F)),
        Encoding::E8M0 => !rows.contains(&0xFF),
        Encoding::Other(other) => other.is_finite(rows),
    }
}

/// Says where a tensor that failed [`is_finite`] is wrong.
pub(crate) fn describe_non_finite(tensor: &Tensor) -> String {
    let bad_rows = || (0..tensor.rows()).filter(|&row| !is_finite(tensor.encoding(), tensor.row(row)));
    let row = bad_rows().next().unwrap_or(0);
    if !tensor.encoding().is_float() {
        let count = bad_rows().count();
        return format!("{count} row(s) hold a block scale that is not a number, the first being row {row}");
    }
    let mut values = vec![0.0; tensor.columns()];
    let mut count = 0;
    for row in bad_rows() {
        tensor.decode_rows(row, &mut values);
        count += values.iter().filter(|value| !value.is_finite()).count();
    }
    tensor.decode_rows(row, &mut values);
    let column = values.iter().position(|value| !value.is_finite()).unwrap_or(0);
    let index = row * tensor.columns() + column;
    let value = values[column];
    format!(
        "{count} value(s) are not finite, the first ({value}) at index {index} (row {row}, column {column})"
    )
}

/// The first S tile in `rows`, counted from the tensor's start, whose norm is not the tensor scale.
pub(crate) fn stray_tile_norm(tensor: &Tensor, first_row: usize, rows: &[u8]) -> Option<usize> {
    if tensor.encoding() != Encoding::Nvfp4(Layout::TilesS) {
        return None;
    }
    let per_row = tensor.row_bytes() / fp4::TILE_BYTES;
    let mut tiles = (first_row * per_row..).zip(rows.chunks_exact(fp4::TILE_BYTES));
    tiles.find_map(|(index, tile)| {
        (tile[fp4::TILE_NORM_AT..][..4] != tensor.scale_of_row(index / per_row).to_le_bytes())
            .then_some(index)
    })
}

pub(crate) fn check_tensor(name: &str, tensor: &Tensor, recorded: Option<Checksum>) -> Option<Fault> {
    if let Some(scale) = tensor.scales().iter().find(|scale| !scale.is_finite() || **scale == 0.0) {
        return Some(Fault::new(scale_name(name), format!("the tensor scale of {name} is {scale}")));
    }
    if recorded.is_some_and(|sum| sum.scales != crc32fast::hash(&scale_bytes(tensor.scales()))) {
        let problem =
            format!("the tensor scale of {name} changed after the file was written (checksum mismatch)");
        return Some(Fault::new(scale_name(name), problem));
    }
    let mut checked = Vec::new();
    for (first, run) in tensor.runs() {
        checked.par_extend(pieces(&run).map(|(row, piece)| {
            let stray = stray_tile_norm(tensor, first + row, piece);
            (is_finite(tensor.encoding(), piece), stray, recorded.map(|_| crc_of(piece)))
        }));
        run.release();
    }
    let problem = if checked.iter().any(|piece| !piece.0) {
        describe_non_finite(tensor)
    } else if let Some(tile) = checked.iter().find_map(|piece| piece.1) {
        format!("block {tile} of 256 weights holds another tensor scale than the first")
    } else if recorded.is_some_and(|sum| sum.data != join_crcs(checked.iter().flat_map(|piece| &piece.2))) {
        "its bytes changed after the file was written (checksum mismatch)".to_owned()
    } else {
        return None;
    };
    Some(Fault::new(name, problem))
}

/// Finds infinities, NaNs and invalid scales.
pub fn check_values(name: &str, tensor: &Tensor) -> Option<Fault> {
    check_tensor(name, tensor, None)
}
