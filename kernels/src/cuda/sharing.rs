//! Matrices of a mapped file that are on the card already are not uploaded again. In calibration, the source,
//! each partly quantized model, the sums and the solver all ask for the same ones.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use denforge_formats::{Tensor, file_mapped_at};

use super::memory::Allocation;

/// The memory of one or more matrices.
pub struct Held {
    pub memory: Allocation,
    /// What it was filled from, if it may be shared. They keep their addresses from being used for other bytes.
    pub originals: Vec<Tensor>,
}

/// By the address of its bytes on the host, where each matrix is held, and its place there.
#[derive(Default)]
pub struct Uploads(HashMap<usize, (Weak<Held>, usize)>);

fn address(matrix: &Tensor) -> usize {
    matrix.data().as_ptr().addr()
}

/// To keep any other bytes would take the host's memory.
pub fn can_be_shared(matrices: &[Tensor]) -> bool {
    file_mapped_at(matrices[0].data().as_ptr()).is_some()
}

impl Uploads {
    pub fn add(&mut self, held: &Arc<Held>) {
        self.0.retain(|_, (held, _)| held.strong_count() > 0);
        for (place, matrix) in held.originals.iter().enumerate() {
            self.0.insert(address(matrix), (Arc::downgrade(held), place));
        }
    }

    /// The memory that holds these matrices one after another, and the place of the first.
    pub fn find(&self, matrices: &[Tensor]) -> Option<(Arc<Held>, usize)> {
        let (held, first) = self.0.get(&address(&matrices[0]))?;
        let held = held.upgrade()?;
        let is_same = |(a, b): (&Tensor, &Tensor)| {
            address(a) == address(b)
                && (a.encoding(), a.shape(), a.scales()) == (b.encoding(), b.shape(), b.scales())
        };
        let originals = held.originals.get(*first..first + matrices.len())?;
        originals.iter().zip(matrices).all(is_same).then(|| (held.clone(), *first))
    }
}
