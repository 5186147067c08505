//! Finds a model's tensor in a file, where another writer may have fused it with a neighbour.
//!
//! denforge keeps the two apart, so that each has its own type and tensor scale.

use std::ops::Range;

use denforge_formats::{Container, Result, Source, Tensor, TensorInfo};

use super::spec::{TensorSpec, check_shape};

/// A tensor in which each matrix has the rows of two of the model's.
#[derive(Clone, Debug)]
pub(crate) struct Fused {
    name: String,
    shape: Vec<usize>,
    own_rows: Range<usize>,
}

impl TensorSpec {
    /// Lets a file hold this matrix or stack and the next as one tensor of this name.
    pub(crate) fn may_fuse(&mut self, next: &mut Self, name: String) {
        let mut shape = self.shape.clone();
        let axis = shape.len() - 2;
        let cut = shape[axis];
        let end = cut + next.shape[axis];
        shape[axis] = end;
        self.fused = Some(Fused { name: name.clone(), shape: shape.clone(), own_rows: 0..cut });
        next.fused = Some(Fused { name, shape, own_rows: cut..end });
    }

    fn fused_in(&self, file: &Container) -> Option<&Fused> {
        let has = |name: &str| file.tensors.contains_key(name);
        self.fused.as_ref().filter(|fused| has(&fused.name) && !has(&self.name))
    }

    /// The name of the file's tensor that holds it.
    pub fn name_in_file(&self, file: &Container) -> &str {
        self.fused_in(file).map_or(&self.name, |fused| &fused.name)
    }

    pub fn info_in_file(&self, file: &Container) -> Result<TensorInfo> {
        let stored = file.tensor(self.name_in_file(file))?.info(&self.name);
        let Some(fused) = self.fused_in(file) else { return Ok(stored) };
        check_shape(&fused.name, &stored.shape, &fused.shape)?;
        Ok(TensorInfo { shape: self.shape.clone(), ..stored })
    }

    /// A view of one part. The shape must have been checked.
    pub fn part_in_file(&self, file: &Container, part: usize) -> Result<Tensor> {
        let matrix = file.tensor(self.name_in_file(file))?.matrix(part);
        Ok(match self.fused_in(file) {
            Some(fused) => matrix.slice(fused.own_rows.clone()),
            None => matrix,
        })
    }
}
