//! What the source makes of the training text. It runs once, whatever the number of files.

use denforge_archs::Batch;
use denforge_formats::{Encoding, Result, Tensor};
use denforge_kernels::Backend;
use denforge_runtime::{Model, Progress, sweep};

use crate::WorkFiles;

/// The tokens of one step.
pub struct Lesson {
    pub batch: Batch,
    /// The input of the source's head, on disk.
    hidden: Tensor,
}

impl Lesson {
    pub fn hidden<B: Backend>(&self, backend: &B) -> Result<B::Buf> {
        let hidden = backend.upload(&self.hidden.to_f32(), self.hidden.columns());
        self.hidden.release();
        hidden
    }
}

/// One for each window.
pub fn lessons<B: Backend>(
    backend: &B,
    model: &Model,
    windows: &[Vec<u32>],
    work_files: &WorkFiles,
    progress: &dyn Progress,
) -> Result<Vec<Lesson>> {
    let mut batches = vec![Batch::default(); windows.len()];
    batches.iter_mut().zip(windows).for_each(|(batch, window)| batch.push(window, 0));
    let mut spool = work_files.spool()?;
    for batches in batches.chunks(super::WINDOWS_PER_SWEEP) {
        for hidden in sweep::hidden_states(backend, model, batches, progress)? {
            let (rows, columns) = backend.shape(&hidden);
            let bytes = bytemuck::cast_slice(&backend.download(&hidden)?).to_vec();
            spool.push(&Tensor::new(Encoding::F32, vec![rows, columns], bytes)?)?;
        }
    }
    Ok(batches.into_iter().zip(spool.finish()?).map(|(batch, hidden)| Lesson { batch, hidden }).collect())
}
