//! Inputs of a stack of matrices, each of which sees its own tokens.
//!
//! A Gram matrix for every expert would not fit in memory, so the inputs are kept on disk instead, and
//! the experts are solved one at a time.

use denforge_archs::Tapped;
use denforge_formats::{Encoding, Result, Tensor};
use denforge_kernels::Backend;

use super::statistics::Statistics;
use crate::WorkFiles;

const ROWS_PER_PRODUCT: usize = 1024;

/// One token's visit to one matrix.
struct Visit {
    batch: usize,
    found: usize,
    /// The source's input, unless the source sent the token elsewhere.
    expected: Option<usize>,
    /// The share of the output, and so of its error, that the token keeps.
    weight: f32,
}

pub struct RoutedInputs {
    width: usize,
    /// For each batch, the source's rows and the quantized model's.
    rows: Vec<[Tensor; 2]>,
    visits: Vec<Vec<Visit>>,
}

impl RoutedInputs {
    pub fn new(matrices: usize, width: usize) -> Self {
        Self { width, rows: Vec::new(), visits: (0..matrices).map(|_| Vec::new()).collect() }
    }

    pub fn add<B: Backend>(
        &mut self,
        backend: &B,
        work_files: &WorkFiles,
        expected: Tapped<B>,
        found: &Tapped<B>,
    ) -> Result<()> {
        let spill = |input: &B::Buf| {
            let values = backend.download(input)?;
            let shape = vec![values.len() / self.width, self.width];
            work_files.spill_bytes(Encoding::F32, shape, bytemuck::cast_slice(&values))
        };
        let rows = [spill(&expected.input)?, spill(&found.input)?];
        let batch = self.rows.len();
        let count = rows[1].rows();
        let matrices = self.visits.len();
        self.rows.push(rows);
        let Some((source, routes)) = expected.routes.zip(found.routes.as_ref()) else {
            // With no router, the slices of each row go to the matrices in turn.
            for row in 0..count {
                let visit = Visit { batch, found: row, expected: Some(row), weight: 1.0 };
                self.visits[row % matrices].push(visit);
            }
            return Ok(());
        };
        let (tokens, top_k) = backend.shape(&routes.experts);
        let source = backend.download(&source.experts)?;
        let experts = backend.download(&routes.experts)?;
        for (slot, (&expert, &weight)) in experts.iter().zip(&*backend.download(&routes.weights)?).enumerate()
        {
            let token = slot / top_k;
            let (found, expected) = if count == tokens && top_k > 1 {
                (token, Some(token))
            } else {
                (slot, (token * top_k..(token + 1) * top_k).find(|&other| source[other] == expert))
            };
            self.visits[expert as usize].push(Visit { batch, found, expected, weight });
        }
        Ok(())
    }

    /// How many tokens each matrix saw.
    pub fn tokens(&self) -> Vec<usize> {
        self.visits.iter().map(Vec::len).collect()
    }

    pub fn statistics<'a, B: Backend>(
        &self,
        backend: &'a B,
        matrix: usize,
        weights: &[Tensor],
    ) -> Result<Statistics<'a, B>> {
        let mut statistics = Statistics::new(backend, weights)?;
        for visits in self.visits[matrix].chunks(ROWS_PER_PRODUCT) {
            let gather = |source: bool| {
                let weighted = |visit: &Visit| {
                    let (side, row) =
                        visit.expected.filter(|_| source).map_or((1, visit.found), |row| (0, row));
                    let weight = visit.weight;
                    let values = self.rows[visit.batch][side].row(row).as_chunks().0;
                    values.iter().map(move |&bytes| f32::from_le_bytes(bytes) * weight)
                };
                let input =
                    backend.upload(&visits.iter().flat_map(weighted).collect::<Vec<_>>(), self.width)?;
                Ok::<_, denforge_formats::Error>(Tapped { input, joins: None, routes: None })
            };
            statistics.add(gather(true)?, &gather(false)?, &[])?;
            self.rows.iter().flatten().for_each(Tensor::release);
        }
        Ok(statistics)
    }
}
