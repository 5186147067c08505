//! Finds a model's tensor in a file, where another writer may have fused it with a neighbour.
//!
//! denforge keeps the two apart, so that each has its own type and tensor scale.

use denforge_formats::{Container, Result, Source, Tensor, TensorInfo};

use super::spec::{Fused, TensorSpec, check_shape};

impl TensorSpec {
    /// Lets a file hold these vectors, matrices or stacks as one tensor of this name.
    pub(crate) fn may_fuse(pieces: Vec<&mut Self>, name: &str) {
        let mut shape = pieces[0].shape.clone();
        let axis = shape.len().saturating_sub(2);
        shape[axis] = pieces.iter().map(|piece| piece.shape[axis]).sum();
        let mut first = 0;
        for piece in pieces {
            let own_rows = first..first + piece.shape[axis];
            first = own_rows.end;
            piece.fused = Some(Fused { name: name.to_owned(), shape: shape.clone(), own_rows });
        }
    }

    /// The name of the tensor into which another writer may have fused it.
    pub fn fused_name(&self) -> Option<&str> {
        self.fused.as_ref().map(|fused| fused.name.as_str())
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
        match self.fused_in(file) {
            Some(fused) if self.shape.len() == 1 => {
                let column = matrix.reshaped(vec![matrix.columns(), 1])?;
                column.slice(fused.own_rows.clone()).reshaped(self.shape.clone())
            }
            Some(fused) => Ok(matrix.slice(fused.own_rows.clone())),
            None => Ok(matrix),
        }
    }
}
