//! What a layer does once its weights are loaded.

use denforge_kernels::Backend;

use crate::pass::{Flow, Joins, Linear, Pass, State};

pub trait LoadedLayer<B: Backend>: Sync {
    /// `states` has one entry for each sequence of the batch, with the memories that the layer declared.
    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>>;
}

/// What a layer adds to the stream.
pub enum Update<'a, B: Backend> {
    Values(B::Buf),
    /// The layer's last product is still to come, so that calibration can see the stream that it joins.
    Projection {
        input: B::Buf,
        output: &'a Linear<B>,
    },
}

impl<B: Backend> Update<'_, B> {
    pub fn values(self, pass: &mut Pass<B>) -> Flow<B::Buf> {
        match self {
            Self::Values(values) => Ok(values),
            Self::Projection { input, output } => pass.project(&input, [output]).map(|[values]| values),
        }
    }

    /// Adds `scale` times itself.
    pub fn add_to(self, pass: &mut Pass<B>, mut stream: B::Buf, scale: f32) -> Flow<B::Buf> {
        let values = match self {
            Self::Values(values) => values,
            Self::Projection { input, output } => {
                pass.project_beside(&input, output, Joins { stream: &stream, scale })?
            }
        };
        pass.backend.add(&mut stream, &values, scale)?;
        Ok(stream)
    }
}
