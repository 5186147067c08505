//! Matrices of small integers, as GPTQ, AWQ and compressed-tensors store them. A weight is its code, less its
//! group's zero point, times its group's scale. Joining gives the smallest of ggml's types that holds those.

mod packing;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytes::Bytes;
use half::f16;
use rayon::prelude::*;

use crate::split::room_for;
use crate::{Encoding, Q8_BLOCK, Result, Tensor, TensorInfo, bail, ensure, invalid};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    /// Codes run along each row.
    Compressed,
    /// Codes run along each row too, but the words are transposed. The first version stores zero points less one.
    Gptq { is_one_less: bool },
    /// A word has eight rows of one column.
    Awq,
}

/// What a config says of its integers.
#[derive(Clone, Debug)]
pub struct Scheme {
    pub packing: Packing,
    /// Those that its matrices may have.
    pub widths: Vec<Width>,
    /// Whether stored zero points all lie in the middle of the codes.
    pub is_symmetric: bool,
    /// Whether a stored list of groups may put any column in any group.
    pub is_reordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Width {
    /// From 2 to 8.
    pub bits: usize,
    /// The columns that share a scale. `None` means a whole row.
    pub group: Option<usize>,
}

/// One matrix's.
pub struct IntegerTensors {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zeros: Option<Tensor>,
    /// Each column's group.
    pub groups: Option<Tensor>,
    /// The rows and the columns.
    pub shape: Option<Tensor>,
}

pub struct Integers<'a> {
    tensors: IntegerTensors,
    scheme: &'a Scheme,
    rows: usize,
    columns: usize,
    pub bits: usize,
    /// The columns that share a scale.
    pub group: usize,
}

impl<'a> Integers<'a> {
    /// Tells the format from types and shapes.
    pub fn new(tensors: IntegerTensors, scheme: &'a Scheme) -> Result<Self> {
        let IntegerTensors { codes, scales, .. } = &tensors;
        let unfit = || {
            invalid!(
                "its {} codes {:?} and {} scales {:?} fit nothing that quantization_config describes",
                codes.encoding(),
                codes.shape(),
                scales.encoding(),
                scales.shape()
            )
        };
        let (&[down, across], &[_, _]) = (codes.shape(), scales.shape()) else { return Err(unfit()) };
        let (rows, groups) = match scheme.packing {
            Packing::Compressed => (scales.rows(), scales.columns()),
            _ => (scales.columns(), scales.rows()),
        };
        // A dry run has only the headers, and so reads zeros here.
        let stated = tensors.shape.as_ref().and_then(|shape| shape.to_f32().get(1).copied());
        let stated = stated.filter(|&columns| columns != 0.0).map(|columns| columns as usize);
        let columns_for = |&Width { bits, group }: &Width| {
            let (columns, fits) = match (scheme.packing, codes.encoding()) {
                (Packing::Compressed, Encoding::I8) => (across, down == rows),
                (Packing::Compressed, Encoding::I32) => {
                    let columns = stated.or(group.map(|group| group * groups)).unwrap_or(across * 32 / bits);
                    (columns, down == rows && columns.saturating_mul(bits).div_ceil(32) == across)
                }
                (Packing::Gptq { .. }, Encoding::I32) => {
                    (down * 32 / bits, across == rows && (down * 32).is_multiple_of(bits))
                }
                (Packing::Awq, Encoding::I32) => (down, bits == 4 && across * 8 == rows),
                _ => return None,
            };
            let group = group.unwrap_or(columns).min(columns);
            let bits = if codes.encoding() == Encoding::I8 { 8 } else { bits };
            (fits && columns.div_ceil(group) == groups).then_some((columns, bits, group))
        };
        let found = scheme.widths.iter().find_map(columns_for).filter(|_| scales.encoding().is_float());
        let (columns, bits, group) = found.ok_or_else(unfit)?;
        let integers = Self { tensors, scheme, rows, columns, bits, group };
        integers.check_companions(groups).map(|()| integers)
    }

    fn check_companions(&self, groups: usize) -> Result<()> {
        let words = (self.rows * self.bits).div_ceil(32);
        let expected = match self.scheme.packing {
            Packing::Compressed if self.is_unpacked() => [self.rows, groups],
            Packing::Compressed => [words, groups],
            _ => [groups, words],
        };
        match &self.tensors.zeros {
            Some(zeros) => ensure!(
                zeros.shape() == expected && zeros.encoding() == self.tensors.codes.encoding(),
                "its zero points are {} {:?}, and must have the codes' type and the shape {expected:?}",
                zeros.encoding(),
                zeros.shape()
            ),
            None => {
                ensure!(self.scheme.packing == Packing::Compressed, "its zero points, qzeros, are missing")
            }
        }
        let lists_each = |list: &Tensor| list.shape() == [self.columns] && list.encoding().is_integer();
        ensure!(
            self.tensors.groups.as_ref().is_none_or(lists_each),
            "its g_idx has no number for each column"
        );
        Ok(())
    }

    /// Whether each code has a byte of its own.
    fn is_unpacked(&self) -> bool {
        self.tensors.codes.encoding() == Encoding::I8
    }

    fn encoding(&self) -> Encoding {
        let is_reordered = self.scheme.is_reordered && self.tensors.groups.is_some();
        let is_in_blocks = [self.columns, self.group].iter().all(|size| size.is_multiple_of(Q8_BLOCK));
        let is_symmetric = self.scheme.is_symmetric || self.tensors.zeros.is_none();
        match self.bits {
            _ if is_reordered || !is_in_blocks || self.tensors.scales.encoding() == Encoding::F32 => {
                Encoding::F32
            }
            ..=4 if is_symmetric => Encoding::Q4_0,
            8 if !is_symmetric => Encoding::F32,
            _ => Encoding::Q8_0,
        }
    }

    pub fn info(&self, name: &str) -> TensorInfo {
        let shape = vec![self.rows, self.columns];
        TensorInfo { name: name.to_owned(), encoding: self.encoding(), shape, scaled: false }
    }

    fn group_of_each_column(&self) -> Result<Vec<usize>> {
        let in_order = Vec::from_iter((0..self.columns).map(|column| column / self.group));
        let Some(list) = &self.tensors.groups else { return Ok(in_order) };
        let listed = list.to_f32();
        let groups = 0.0..self.columns.div_ceil(self.group) as f32;
        ensure!(listed.iter().all(|group| groups.contains(group)), "its g_idx names a group that it lacks");
        let listed = Vec::from_iter(listed.into_iter().map(|group| group as usize));
        ensure!(
            self.scheme.is_reordered || listed == in_order,
            "its g_idx reorders the columns, but desc_act is not true in quantization_config; correct that"
        );
        Ok(listed)
    }

    /// For these rows, or for all.
    pub fn join(&self, rows: Option<Range<usize>>) -> Result<Tensor> {
        let wanted = rows.unwrap_or(0..self.rows);
        let info = TensorInfo { shape: vec![wanted.len(), self.columns], ..self.info("") };
        let groups = self.group_of_each_column()?;
        let mut data = room_for(&info)?;
        let row_bytes = data.len() / wanted.len();
        data.par_chunks_exact_mut(row_bytes).zip(wanted).with_min_len(64).try_for_each_init(
            || vec![0; self.columns],
            |codes, (out, row)| {
                self.codes_of(row, codes);
                if info.encoding != Encoding::F32 {
                    return self.write_blocks(row, codes, out);
                }
                self.write_values(row, codes, &groups, out);
                Ok(())
            },
        )?;
        [&self.tensors.codes, &self.tensors.scales].into_iter().for_each(Tensor::release);
        Tensor::new(info.encoding, info.shape, Bytes::from_owner(data))
    }

    fn write_values(&self, row: usize, codes: &[u8], groups: &[usize], out: &mut [u8]) {
        let of_group = |group| (self.scale(row, group), f32::from(self.zero_point(row, group)));
        let of_groups = Vec::from_iter((0..self.columns.div_ceil(self.group)).map(of_group));
        for ((out, &code), &group) in out.as_chunks_mut().0.iter_mut().zip(codes).zip(groups) {
            let (scale, zero) = of_groups[group];
            *out = ((f32::from(code) - zero) * scale).to_le_bytes();
        }
    }

    /// In Q4_0 or Q8_0. F16 holds every BF16 scale from 2⁻¹⁷ up.
    fn write_blocks(&self, row: usize, codes: &[u8], out: &mut [u8]) -> Result<()> {
        let block_bytes = out.len() / (self.columns / Q8_BLOCK);
        let blocks = codes.as_chunks::<Q8_BLOCK>().0.iter().zip(out.chunks_exact_mut(block_bytes));
        for (block, (codes, out)) in blocks.enumerate() {
            let group = block * Q8_BLOCK / self.group;
            let zero = self.zero_point(row, group);
            if self.scheme.is_symmetric && zero != 1 << (self.bits - 1) {
                bail!(
                    "it has the zero point {zero}, but quantization_config says that it is symmetric; correct that"
                );
            }
            let (scale, elements) = out.split_at_mut(2);
            scale.copy_from_slice(&f16::from_f32(self.scale(row, group)).to_le_bytes());
            let signed = codes.map(|code| code.wrapping_sub(zero));
            if elements.len() == Q8_BLOCK {
                elements.copy_from_slice(&signed);
                continue;
            }
            let (low, high) = signed.split_at(Q8_BLOCK / 2);
            for ((pair, low), high) in elements.iter_mut().zip(low).zip(high) {
                *pair = low.wrapping_add(8) | high.wrapping_add(8) << 4;
            }
        }
        Ok(())
    }
}
