//! One launch for many matrices, which a table of addresses names.

use denforge_formats::Result;

use crate::cuda::launch::{Argument, Arguments};
use crate::cuda::{Buffer, Cuda};

/// Matrices of one width. The buffers must outlive the launches that use it.
pub struct Matrices {
    addresses: Buffer,
    pitch: usize,
}

/// `Each` in solver.cuh: the matrices, from some entry on.
#[derive(Clone, Copy)]
pub struct Each<'a> {
    matrices: &'a Matrices,
    offset: usize,
}

impl Matrices {
    fn new(cuda: &Cuda, addresses: &[u64], pitch: usize) -> Result<Self> {
        Ok(Self { addresses: cuda.send::<u32>(bytemuck::cast_slice(addresses), 2)?, pitch })
    }

    /// Each in a buffer of its own.
    pub fn apart<'a>(cuda: &Cuda, buffers: impl Iterator<Item = &'a Buffer>) -> Result<Self> {
        let buffers: Vec<_> = buffers.collect();
        let addresses: Vec<_> = buffers.iter().map(|buffer| buffer.address).collect();
        Self::new(cuda, &addresses, buffers.first().map_or(0, |buffer| buffer.columns))
    }

    /// So many, one below another.
    pub fn stacked(cuda: &Cuda, buffer: &Buffer, count: usize) -> Result<Self> {
        let addresses: Vec<_> = (0..count).map(|index| buffer.at(index * buffer.len() / count)).collect();
        Self::new(cuda, &addresses, buffer.columns)
    }

    pub fn count(&self) -> usize {
        self.addresses.rows
    }

    pub fn at(&self, row: usize, column: usize) -> Each<'_> {
        Each { matrices: self, offset: row * self.pitch + column }
    }
}

impl Argument for Each<'_> {
    fn push(&self, arguments: &mut Arguments) {
        arguments.structure(&[&self.matrices.addresses, &(self.offset as u64), &self.matrices.pitch]);
    }
}

pub enum Right<'a> {
    Plain(Each<'a>),
    /// It has a row for each column of the product.
    Turned(Each<'a>),
}

/// What happens to the output.
#[derive(Clone, Copy, PartialEq)]
pub enum Update {
    /// The output may be the left side, if it is a span wide at most.
    Replace,
    Add,
    Subtract,
    /// Entries above the diagonal may be left as they are.
    SubtractFromLower,
}

/// A product's columns, its depth and every offset are multiples of this.
pub const MULTIPLE: usize = 16;

pub struct Product<'a> {
    pub left: Each<'a>,
    pub right: Right<'a>,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

impl Cuda {
    pub(super) fn multiply_each(&self, out: Each, update: Update, product: Product) -> Result<()> {
        let Product { left, right, rows, columns, depth } = product;
        assert!(depth > 0 && depth.is_multiple_of(MULTIPLE) && columns.is_multiple_of(MULTIPLE));
        let is_turned = matches!(right, Right::Turned(_));
        let (Right::Plain(right) | Right::Turned(right)) = right;
        let sign = if matches!(update, Update::Replace | Update::Add) { 1.0_f32 } else { -1.0 };
        let adds = update != Update::Replace;
        let is_lower = update == Update::SubtractFromLower;
        let count = out.matrices.count();
        self.count_for_solver(count * rows * columns * depth / if is_lower { 2 } else { 1 });
        let kernel = self.kernel("multiply_each")?;
        let grid = [rows.div_ceil(kernel.rows), columns.div_ceil(kernel.rows), count];
        self.launch(
            &kernel,
            grid,
            &[&out, &left, &right, &rows, &columns, &depth, &is_turned, &sign, &adds, &is_lower],
        )
    }

    pub(super) fn count_for_solver(&self, count: usize) {
        self.device.card.counters.other_multiplications.add(count);
    }

    /// Starts an elementwise kernel on so many rows, columns and matrices.
    pub(super) fn by_rows_of_each(
        &self,
        name: &str,
        size: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let [rows, columns, matrices] = size;
        let kernel = self.kernel(name)?;
        self.launch(&kernel, [rows, columns.div_ceil(kernel.rows), matrices], arguments)
    }

    /// Starts a kernel with a block for each of so many things in each of so many matrices.
    pub(super) fn for_each_of_each(
        &self,
        name: &str,
        size: [usize; 2],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        self.launch(&*self.kernel(name)?, [size[0], 1, size[1]], arguments)
    }
}
