//! The quantized model, with the factors that it is learning.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use denforge_formats::{Result, RowTable, Source, Tensor};
use denforge_kernels::cpu::lanes;
use denforge_runtime::Model;
use denforge_runtime::sweep::Network;
use denforge_tape::WeightGradient;

use super::adam::Adam;
use super::scales::{coarseness, rescaled, span_of};
use crate::overlay::Overlay;

/// One matrix of a tensor.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub name: String,
    pub part: usize,
}

pub struct Student<'a> {
    /// As calibration left it.
    pub rounded: Overlay<'a>,
    pub learners: BTreeMap<Key, Adam>,
}

impl<'a> Student<'a> {
    /// It trains those of the named tensors whose types have scales for it.
    pub fn new<'n>(rounded: Overlay<'a>, names: impl Iterator<Item = &'n str>) -> Self {
        let mut learners = BTreeMap::new();
        for name in names {
            for (part, matrix) in rounded.finished.get(name).into_iter().flatten().enumerate() {
                let Some(span) = span_of(matrix) else { continue };
                let adam = Adam::new(matrix.rows() * matrix.columns() / span, coarseness(matrix.encoding()));
                learners.insert(Key { name: name.to_owned(), part }, adam);
            }
        }
        Self { rounded, learners }
    }

    /// With its factors as they now are.
    pub fn matrix(&self, key: &Key, rounded: Tensor) -> Result<Tensor> {
        let Some(adam) = self.learners.get(key) else { return Ok(rounded) };
        let matrix = rescaled(&rounded, adam.logarithms());
        rounded.release();
        matrix
    }

    pub fn forget(&mut self) {
        self.learners.values_mut().for_each(|adam| adam.state.fill(0.0));
    }
}

/// Hands out a student's weights, and can tell whose a gradient is.
pub struct Lender<'a> {
    student: &'a Student<'a>,
    /// By the address of their bytes, since a backend knows no names.
    lent: Mutex<BTreeMap<usize, (Key, Tensor)>>,
}

impl<'a> Lender<'a> {
    pub fn new(student: &'a Student) -> Self {
        Self { student, lent: Mutex::default() }
    }

    fn lend(&self, name: &str, part: usize, rounded: Tensor) -> Result<Tensor> {
        let key = Key { name: name.to_owned(), part };
        let matrix = self.student.matrix(&key, rounded)?;
        if self.student.learners.contains_key(&key) {
            let mut lent = self.lent.lock().unwrap_or_else(PoisonError::into_inner);
            lent.insert(matrix.data().as_ptr().addr(), (key, matrix.clone()));
        }
        Ok(matrix)
    }

    /// Adds gradients to the sums of the matrices that they are of.
    pub fn add_to(&self, sums: &mut BTreeMap<Key, Vec<f32>>, gradients: Vec<WeightGradient>) {
        let lent = self.lent.lock().unwrap_or_else(PoisonError::into_inner);
        for WeightGradient { rows, spans } in gradients {
            let address = rows.data().as_ptr().addr();
            let Some((start, (key, matrix))) = lent.range(..=address).next_back() else { continue };
            let first_row = (address - start) / matrix.row_bytes();
            if first_row < matrix.rows() {
                let per_row = spans.len() / rows.rows();
                let sum = sums.entry(key.clone()).or_insert_with(|| vec![0.0; matrix.rows() * per_row]);
                lanes::add_scaled(&mut sum[first_row * per_row..], 1.0, &spans);
            }
        }
    }
}

impl Source for Lender<'_> {
    fn tensor(&self, name: &str) -> Result<Tensor> {
        self.lend(name, 0, self.student.rounded.tensor(name)?)
    }

    fn matrices(&self, name: &str) -> Result<Vec<Tensor>> {
        let parts = self.student.rounded.matrices(name)?.into_iter().enumerate();
        parts.map(|(part, rounded)| self.lend(name, part, rounded)).collect()
    }

    fn table(&self, name: &str) -> Result<RowTable> {
        self.student.rounded.table(name)
    }
}

impl Network for Lender<'_> {
    fn model(&self) -> &Model {
        self.student.rounded.model
    }

    fn release(&self, stage: usize) {
        self.lent.lock().unwrap_or_else(PoisonError::into_inner).clear();
        self.student.rounded.release(stage);
    }
}
