//! Finds a model's tensor in a file, where another writer may have fused it with a neighbour.
//!
//! denforge keeps the two apart, so that each has its own type and tensor scale.

use denforge_formats::{Container, Encoding, Result, Source, Tensor, TensorInfo};

use super::origin::{HeadRows, Origin};
use super::spec::{Fused, TensorSpec, check_shape};
use super::transposition::transposed;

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

    /// Lets a file hold a stack of heads as its checkpoint does, in one matrix of this name.
    pub(crate) fn may_stay_whole(&mut self, name: String) {
        let own_rows = self.head_rows().map(|rows| rows.own.clone());
        self.fused = own_rows.map(|own_rows| Fused { name, shape: self.source_shape(), own_rows });
    }

    fn head_rows(&self) -> Option<&HeadRows> {
        if let Origin::HeadRows(rows) = &self.origin { Some(rows) } else { None }
    }

    /// The type in which a file holds it, if that is with its rows as columns. It then comes as floating point.
    pub fn transposed_type_in(&self, file: &Container) -> Option<Encoding> {
        let fused =
            self.fused_in(file).filter(|_| self.head_rows().is_some_and(|rows| rows.is_transposed))?;
        Some(file.tensors.get(&fused.name)?.encoding())
    }

    /// The name of the tensor with the same input into which another writer may have fused it.
    pub fn fused_name(&self) -> Option<&str> {
        self.fused.as_ref().filter(|_| self.head_rows().is_none()).map(|fused| fused.name.as_str())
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
        let is_decoded = self.transposed_type_in(file).is_some_and(|stored| !stored.is_float());
        let encoding = if is_decoded { Encoding::F32 } else { stored.encoding };
        Ok(TensorInfo { shape: self.shape.clone(), encoding, ..stored })
    }

    /// One part, mostly as a view. The shape must have been checked.
    pub fn part_in_file(&self, file: &Container, part: usize) -> Result<Tensor> {
        let stored = file.tensor(self.name_in_file(file))?;
        if let Some(rows) = self.head_rows().filter(|_| self.fused_in(file).is_some()) {
            let own = stored.slice(rows.of_head(part));
            return if rows.is_transposed { transposed(&own) } else { Ok(own) };
        }
        let matrix =
            if self.shape.len() == 3 && !self.is_stack() { stored.clone() } else { stored.matrix(part) };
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
