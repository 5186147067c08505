//! Damps Gram matrices and factors them, many side by side.

use denforge_formats::Result;

use super::each::{MULTIPLE, Matrices, Product, Right, Update};
use crate::Backend;
use crate::cuda::launch::Argument;
use crate::cuda::{Buffer, Cuda};
use crate::rounding::{Damped, Factored, MAX_GROUP, Purpose, RowSolver, SPAN, runs};

/// The floats of `Feedback` in solver.cuh.
const FEEDBACK: usize = MAX_GROUP + MAX_GROUP * MAX_GROUP;

/// How errors bear on each other in one kind of pass.
pub(super) struct Coupling {
    pub matrix: Buffer,
    /// A row for each group. The regression has none.
    pub feedback: Buffer,
}

pub struct CardFactor {
    /// Only its lower triangle means anything.
    pub(super) lower: Coupling,
    /// Of its square on the diagonal in each span, one below another.
    pub(super) inverses: Buffer,
    /// The whole matrix, for descent.
    pub(super) gram: Option<Coupling>,
}

impl Cuda {
    pub(super) fn factor_together(
        &self,
        matrices: &[Damped<Buffer>],
    ) -> Result<Vec<Option<Factored<CardFactor>>>> {
        let factors = matrices.iter().map(|damped| self.unfactored(damped)).collect::<Result<Vec<_>>>()?;
        self.cholesky(&factors)?;
        self.fill_feedback(factors.iter().map(|factor| &factor.lower), true)?;
        self.fill_feedback(factors.iter().filter_map(|factor| factor.gram.as_ref()), false)?;
        let diagonals = self.diagonals(&Vec::from_iter(factors.iter().map(|factor| &factor.lower.matrix)))?;
        let checked = |(factor, diagonal): (CardFactor, Vec<f32>)| {
            let squares = diagonal.iter().map(|entry| entry * entry).sum();
            diagonal.iter().all(|entry| entry.is_normal()).then_some(Factored { factor, squares })
        };
        Ok(factors.into_iter().zip(diagonals).map(checked).collect())
    }

    /// With the damped matrix where its factor will be.
    fn unfactored(&self, damped: &Damped<Buffer>) -> Result<CardFactor> {
        let size = damped.order.len();
        let matrix = self.buffer(size, size)?;
        let addend = damped.addend.map(|addend| self.send(addend, size)).transpose()?;
        let order = self.send_indices([damped.order].into_iter())?;
        let diagonal = self.send(&damped.diagonal, 1)?;
        let arguments: &[&dyn Argument] =
            &[damped.gram, &addend.as_ref(), &order, &diagonal, &matrix, &size, &damped.gain];
        self.elementwise("order_and_damp", &matrix, arguments)?;
        self.add_outer(&matrix, &damped.outer)?;

        let (groups, descends) = match damped.purpose {
            Purpose::Regression => (0, false),
            Purpose::Rounding { group, descends } => (size / group, descends),
        };
        let coupling = |matrix| self.buffer(groups, FEEDBACK).map(|feedback| Coupling { matrix, feedback });
        let gram = descends.then(|| coupling(self.copy(&matrix)?)).transpose()?;
        Ok(CardFactor { lower: coupling(matrix)?, inverses: self.buffer(size, SPAN)?, gram })
    }

    fn add_outer(&self, matrix: &Buffer, outer: &[f32]) -> Result<()> {
        let size = matrix.rows;
        let count = outer.len() / size;
        if count == 0 {
            return Ok(());
        }
        let depth = count.next_multiple_of(MULTIPLE);
        let mut padded = vec![0.0; size * depth];
        padded
            .chunks_mut(depth)
            .zip(outer.chunks(count))
            .for_each(|(padded, row)| padded[..count].copy_from_slice(row));
        let outer = self.send(&padded, depth)?;
        let side = Matrices::stacked(self, &outer, 1)?;
        let product = Product {
            left: side.at(0, 0),
            right: Right::Turned(side.at(0, 0)),
            rows: size,
            columns: size,
            depth,
        };
        self.multiply_each(Matrices::stacked(self, matrix, 1)?.at(0, 0), Update::Add, product)
    }

    fn cholesky(&self, factors: &[CardFactor]) -> Result<()> {
        let size = factors[0].lower.matrix.rows;
        let lower = Matrices::apart(self, factors.iter().map(|factor| &factor.lower.matrix))?;
        let inverses = Matrices::apart(self, factors.iter().map(|factor| &factor.inverses))?;
        for span in runs(0..size, SPAN) {
            let depth = span.len();
            self.for_each_of_each(
                "factor_corner",
                [1, factors.len()],
                &[&lower.at(0, 0), &inverses.at(0, 0), &span.start, &depth],
            )?;
            let rows = size - span.end;
            let below = lower.at(span.end, span.start);
            let inverse = Right::Turned(inverses.at(span.start, 0));
            self.multiply_each(
                below,
                Update::Replace,
                Product { left: below, right: inverse, rows, columns: depth, depth },
            )?;
            let outer = Product { left: below, right: Right::Turned(below), rows, columns: rows, depth };
            self.multiply_each(lower.at(span.end, span.end), Update::SubtractFromLower, outer)?;
        }
        Ok(())
    }

    fn fill_feedback<'a>(
        &self,
        couplings: impl Iterator<Item = &'a Coupling>,
        are_factors: bool,
    ) -> Result<()> {
        let couplings: Vec<_> = couplings.filter(|coupling| coupling.feedback.rows > 0).collect();
        for alike in couplings.chunk_by(|a, b| a.feedback.rows == b.feedback.rows) {
            let groups = alike[0].feedback.rows;
            let group = alike[0].matrix.rows / groups;
            let matrices = Matrices::apart(self, alike.iter().map(|coupling| &coupling.matrix))?;
            let out = Matrices::apart(self, alike.iter().map(|coupling| &coupling.feedback))?;
            let arguments: &[&dyn Argument] = &[&matrices.at(0, 0), &out.at(0, 0), &group, &are_factors];
            self.for_each_of_each("group_feedback", [groups, alike.len()], arguments)?;
        }
        Ok(())
    }
}
