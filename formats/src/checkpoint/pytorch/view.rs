//! A PyTorch tensor is a strided view of a storage, which others may share.

use bytes::Bytes;

use crate::tensor::byte_len;
use crate::{Encoding, Result, Tensor, ensure, invalid};

#[derive(Clone, Copy)]
pub struct Storage<'a> {
    /// Its name in the archive's `data` folder.
    pub key: &'a str,
    pub class: &'static str,
    pub encoding: Option<Encoding>,
}

/// The offset and strides count elements.
#[derive(Clone)]
pub struct View<'a> {
    pub storage: Storage<'a>,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl View<'_> {
    /// Sizes and strides, innermost first.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).rev()
    }

    fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.axes().all(|(size, stride)| {
            let is_next = size == 1 || stride == expected;
            expected *= size;
            is_next
        })
    }

    /// Shares the storage's bytes where they are in order, and otherwise copies up to `copy_budget` of them.
    pub fn tensor(&self, storage: &Bytes, copy_budget: &mut usize) -> Result<Tensor> {
        let encoding = self.storage.encoding.ok_or_else(|| {
            invalid!("its type {} is not supported; use the F32, F16 or BF16 release", self.storage.class)
        })?;
        let length = byte_len(encoding, &self.shape)?;
        let width = byte_len(encoding, &[1])?;
        let last = self
            .axes()
            .try_fold(self.offset, |at, (size, stride)| at.checked_add(stride.checked_mul(size - 1)?));
        ensure!(
            last.is_some_and(|last| last < storage.len() / width),
            "it runs past the end of its storage; download the file again"
        );
        if self.is_contiguous() {
            let start = self.offset * width;
            return Tensor::new(encoding, self.shape.clone(), storage.slice(start..start + length));
        }
        *copy_budget = copy_budget.checked_sub(length).ok_or_else(|| {
            invalid!("it is a view that repeats its storage many times; save the model in safetensors format")
        })?;
        let mut data = Vec::with_capacity(length);
        for index in 0..length / width {
            let mut at = self.offset;
            let mut rest = index;
            for (size, stride) in self.axes() {
                at += rest % size * stride;
                rest /= size;
            }
            data.extend_from_slice(&storage[at * width..][..width]);
        }
        Tensor::new(encoding, self.shape.clone(), data)
    }
}
