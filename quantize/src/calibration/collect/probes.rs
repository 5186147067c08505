//! Sums up the probes of a stage.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use denforge_archs::Probes;
use denforge_formats::Result;
use denforge_kernels::Backend;
use faer::{Mat, MatRef};

use crate::calibration::batches::Chunk;
use crate::calibration::runner::Runner;
use crate::rounding::Outputs;

/// How the source feels errors in the outputs of a group's layers, by weight.
pub struct ProbeSums {
    pub outputs: BTreeMap<String, Outputs>,
    /// The lower triangle of the Gram matrix of the averaged inputs.
    pub averages: BTreeMap<String, Mat<f32>>,
}

impl ProbeSums {
    pub fn of<B: Backend>(source: &Runner<B>, chunks: &[Chunk]) -> Result<Self> {
        let backend = &source.backend;
        let mut outputs = BTreeMap::new();
        let mut grams = BTreeMap::new();
        for chunk in chunks {
            let x = backend.select_rows(&source.input(chunk.batch)?, &chunk.rows)?;
            for probes in source.stage().probes(backend, &chunk.tokens, &x)? {
                match probes {
                    Probes::Directions { weight, block, directions } => {
                        let sums =
                            outputs.entry(weight).or_insert_with(|| Outputs::new(directions.len(), block));
                        sums.add(&directions);
                    }
                    Probes::Averages { weight, heads } => {
                        let size = backend.shape(&heads[0]).1;
                        let gram = match grams.entry(weight) {
                            Entry::Occupied(gram) => gram.into_mut(),
                            Entry::Vacant(place) => place.insert(backend.zeros(size, size)?),
                        };
                        heads.iter().try_for_each(|rows| backend.add_sums(rows, Some(gram), None))?;
                    }
                }
            }
        }
        let mut averages = BTreeMap::new();
        for (weight, gram) in grams {
            let size = backend.shape(&gram).1;
            averages.insert(
                weight,
                MatRef::from_column_major_slice(&backend.download(&gram)?, size, size).to_owned(),
            );
        }
        Ok(Self { outputs, averages })
    }
}
