//! Finds a table's tensor in a file, where another writer may have fused it with a neighbour.
//!
//! denforge keeps the two apart, so that each has its own type and tensor scale.

use std::ops::Range;

use denforge_formats::{Container, Result, Source, Tensor, TensorInfo};

use crate::TensorSpec;
use crate::table::{Table, check_shape};

/// A tensor in which each matrix has the rows of two of the table's.
#[derive(Clone, Debug)]
pub(crate) struct Fused {
    name: String,
    shape: Vec<usize>,
    own_rows: Range<usize>,
}

impl Table {
    /// Lets a file hold the last two matrices or stacks as one, under this stem.
    pub fn may_fuse(&mut self, stem: &str) {
        let name = self.name(&format!("{stem}.weight"));
        let Some([first, second]) = self.specs.last_chunk_mut() else { return };
        let (mut shape, axis) = (first.shape.clone(), first.shape.len() - 2);
        shape[axis] += second.shape[axis];
        let (cut, end) = (first.shape[axis], shape[axis]);
        first.fused = Some(Fused { name: name.clone(), shape: shape.clone(), own_rows: 0..cut });
        second.fused = Some(Fused { name, shape, own_rows: cut..end });
    }
}

impl TensorSpec {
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
