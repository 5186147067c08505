//! Tensors as cheap, validated views of mapped or owned bytes.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use crate::{Encoding, InputMark, Result, RowTable, decode_row, ensure, invalid};

/// Containers take four. A vision tower's first convolution has five in its checkpoint.
const MAX_DIMENSIONS: usize = 5;
const MAX_DIMENSION: usize = 1 << 31;
/// Large tensors stream in runs of about this many values.
const RUN_VALUES: usize = 4 << 20;

/// Cuts a matrix into runs of rows, each but the last a multiple of `unit`.
pub fn row_runs(rows: usize, columns: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let step = RUN_VALUES.div_ceil(columns).next_multiple_of(unit);
    (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
}

/// Anything that hands out tensors under their GGUF names and conventions.
pub trait Source: Sync {
    fn tensor(&self, name: &str) -> Result<Tensor>;

    /// A stacked tensor's matrices, which need not lie together.
    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        let tensor = self.tensor(name)?;
        Ok((0..matrix_count(&tensor.shape)).map(|index| tensor.matrix(index)).collect())
    }

    /// A matrix of which nothing is copied.
    fn table(&self, name: &str) -> Result<RowTable> {
        Ok(RowTable::of(self.tensor(name)?))
    }
}

/// What a container must know of a tensor to make room for it.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    pub encoding: Encoding,
    /// Outermost first; the last is the row length.
    pub shape: Vec<usize>,
    /// Whether each of its matrices has a tensor scale.
    pub scaled: bool,
}

impl TensorInfo {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn byte_len(&self) -> Result<usize> {
        byte_len(self.encoding, &self.shape)
    }

    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(0)
    }

    pub(crate) fn scale_count(&self) -> usize {
        if self.scaled { matrix_count(&self.shape) } else { 0 }
    }
}

/// Invariant: `data` is exactly `rows() * row_bytes()` long and no dimension is zero. Kernels rely on it.
#[derive(Clone, Debug)]
pub struct Tensor {
    encoding: Encoding,
    shape: Vec<usize>,
    scales: Vec<f32>,
    mark: InputMark,
    data: Bytes,
}

/// The name under which GGUF stores a weight's tensor scale.
pub(crate) fn scale_name(weight: &str) -> String {
    format!("{}.scale", weight.strip_suffix(".weight").unwrap_or(weight))
}

pub(crate) fn matrix_count(shape: &[usize]) -> usize {
    shape.iter().rev().skip(2).product()
}

pub(crate) fn byte_len(encoding: Encoding, shape: &[usize]) -> Result<usize> {
    let elements = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
    let impossible = || invalid!("its shape {shape:?} is impossible");
    ensure!(
        (1..=MAX_DIMENSIONS).contains(&shape.len()),
        "it has {} dimensions, not 1 to {MAX_DIMENSIONS}",
        shape.len()
    );
    let elements = elements.filter(|&count| count > 0).ok_or_else(impossible)?;
    ensure!(
        shape.iter().all(|&size| size <= MAX_DIMENSION),
        "its shape {shape:?} has a dimension over the limit of {MAX_DIMENSION}"
    );
    let columns = shape[shape.len() - 1];
    let row =
        encoding.row_bytes(columns).ok_or_else(|| invalid!("{encoding} cannot hold rows of {columns}"))?;
    row.checked_mul(elements / columns).ok_or_else(impossible)
}

impl Tensor {
    pub fn new(encoding: Encoding, shape: Vec<usize>, data: impl Into<Bytes>) -> Result<Self> {
        let data = data.into();
        let expected = byte_len(encoding, &shape)?;
        let found = data.len();
        ensure!(found == expected, "it has {found} bytes where {encoding} {shape:?} needs {expected}");
        Ok(Self { encoding, shape, scales: Vec::new(), mark: InputMark::Unmarked, data })
    }

    /// The tensor that starts `offset` bytes into a file.
    pub(crate) fn within_file(
        encoding: Encoding,
        shape: Vec<usize>,
        file: &Bytes,
        offset: u64,
    ) -> Result<Self> {
        let end = u128::from(offset) + byte_len(encoding, &shape)? as u128;
        let found = file.len() as u128;
        ensure!(end <= found, "the file is cut short: it needs {end} bytes and has {found}");
        Self::new(encoding, shape, file.slice(offset as usize..end as usize))
    }

    pub fn from_f32(shape: Vec<usize>, values: &[f32]) -> Result<Self> {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self::new(Encoding::F32, shape, bytes)
    }

    /// Sets one tensor scale for each matrix, or none.
    pub fn with_scales(self, scales: Vec<f32>) -> Result<Self> {
        let matrices = matrix_count(&self.shape);
        let count = scales.len();
        ensure!(count == 0 || count == matrices, "it has {count} scales for {matrices} matrices");
        Ok(Self { scales, ..self })
    }

    /// Sets a tensor scale for each of as many equal runs of rows, which must not span matrices. A matrix with
    /// several must be [sliced](Self::slice) before it is used.
    pub(crate) fn with_run_scales(self, scales: Vec<f32>) -> Self {
        Self { scales, ..self }
    }

    pub fn with_mark(self, mark: InputMark) -> Self {
        Self { mark, ..self }
    }

    pub fn mark(&self) -> InputMark {
        self.mark
    }

    pub fn info(&self, name: &str) -> TensorInfo {
        let scaled = !self.scales.is_empty();
        TensorInfo { name: name.to_owned(), encoding: self.encoding, shape: self.shape.clone(), scaled }
    }

    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    pub fn data(&self) -> &[u8] {
        &self.data
    }

    pub fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    pub fn row_bytes(&self) -> usize {
        self.data.len() / self.rows()
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let length = self.row_bytes();
        &self.data[row * length..][..length]
    }

    /// The tensor scale of the matrix that holds `row`.
    pub fn scale_of_row(&self, row: usize) -> f32 {
        if self.scales.is_empty() { 1.0 } else { self.scales[row / (self.rows() / self.scales.len())] }
    }

    /// Decodes whole rows, from `first` on, until `out` is full. The tensor scale is applied.
    pub fn decode_rows(&self, first: usize, out: &mut [f32]) {
        for (row, out) in (first..).zip(out.chunks_mut(self.columns())) {
            decode_row(self.encoding, self.row(row), out);
            if !self.scales.is_empty() {
                let scale = self.scale_of_row(row);
                out.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns()];
        self.decode_rows(0, &mut values);
        values
    }

    /// A view of one matrix of a stack. A matrix or a vector is its own only one.
    pub fn matrix(&self, index: usize) -> Self {
        let [length, scales] =
            [self.data.len(), self.scales.len()].map(|all| all / matrix_count(&self.shape));
        Self {
            encoding: self.encoding,
            shape: self.shape[self.shape.len().saturating_sub(2)..].to_vec(),
            scales: self.scales[index * scales..][..scales].to_vec(),
            mark: self.mark,
            data: self.data.slice(index * length..(index + 1) * length),
        }
    }

    /// A view of some rows of one matrix.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            encoding: self.encoding,
            shape: vec![rows.len(), self.columns()],
            scales: self.scales.first().map(|_| self.scale_of_row(rows.start)).into_iter().collect(),
            mark: self.mark,
            data: self.data.slice(rows.start * self.row_bytes()..rows.end * self.row_bytes()),
        }
    }

    /// Views of its rows in order, each with the index of its first. None is large, or spans two matrices.
    pub fn runs(&self) -> impl Iterator<Item = (usize, Self)> {
        let height = self.rows() / matrix_count(&self.shape).max(self.scales.len());
        (0..self.rows()).step_by(height).flat_map(move |first| {
            row_runs(height, self.columns(), 1)
                .map(move |run| (first + run.start, self.slice(first + run.start..first + run.end)))
        })
    }

    /// Some of a matrix's rows in the target's layout. Tiles are always rebuilt, so that they carry the tensor scale.
    pub(crate) fn arrange<'a>(&self, rows: &'a [u8], target: Encoding, row_bytes: usize) -> Cow<'a, [u8]> {
        let (Encoding::Nvfp4(from), Encoding::Nvfp4(to)) = (self.encoding, target) else {
            return rows.into();
        };
        let sources = rows.chunks_exact(self.row_bytes());
        let mut out = vec![0; sources.len() * row_bytes];
        for (source, target) in sources.zip(out.chunks_exact_mut(row_bytes)) {
            from.copy_row(source, to, target, self.columns(), self.scale_of_row(0));
        }
        out.into()
    }

    /// The same bytes under a shape of the same size, with no tensor scale.
    pub fn reshaped(&self, shape: Vec<usize>) -> Result<Self> {
        self.reinterpreted(self.encoding, shape)
    }

    /// The same, under another type too.
    pub fn reinterpreted(&self, encoding: Encoding, shape: Vec<usize>) -> Result<Self> {
        Self::new(encoding, shape, self.data.clone())
    }

    /// Says that the bytes will not be read for a while, so that mapped ones stop counting as memory in use.
    pub fn release(&self) {
        crate::mapping::release(&self.data);
    }

    /// A copy whose `i`th entry along the outermost dimension is this tensor's `origin(i)`th.
    pub fn reordered(&self, origin: impl Fn(usize) -> usize) -> Self {
        self.gathered(self.shape[0], origin)
    }

    /// The same, for a copy with so many entries. There must be at least one.
    pub fn gathered(&self, count: usize, origin: impl Fn(usize) -> usize) -> Self {
        assert!(count > 0);
        let length = self.data.len() / self.shape[0];
        let mut data = Vec::with_capacity(count * length);
        for index in 0..count {
            data.extend_from_slice(&self.data[origin(index) * length..][..length]);
        }
        let mut shape = self.shape.clone();
        shape[0] = count;
        Self { data: data.into(), shape, ..self.clone() }
    }
}
