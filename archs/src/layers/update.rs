//! What a layer does once its weights are loaded.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch, Routes};

use super::Channels;
use crate::pass::{Flow, Joins, Linear, Pass, Probes, Stack, State};

pub trait LoadedLayer<B: Backend>: Sync {
    /// `states` has one entry for each sequence of the batch, with the memories that the layer declared.
    /// It makes no use of `x` but to multiply it with the weights that read the stream.
    fn forward(&self, pass: &mut Pass<B>, x: &B::Buf, states: &mut [&mut State<B>]) -> Flow<Update<'_, B>>;

    /// Those that its weights declare, for whole sequences.
    fn probes(&self, _backend: &B, _batch: &Batch, _x: &B::Buf) -> Result<Vec<Probes<B::Buf>>> {
        Ok(Vec::new())
    }

    /// As in [`Channels`], for those of `x`.
    fn is_smoothed(&self) -> bool {
        true
    }

    /// Those of its last weight's input.
    fn inner_channels(&self) -> Option<Channels> {
        None
    }
}

/// What a layer adds to the stream.
pub enum Update<'a, B: Backend> {
    Values(B::Buf),
    /// The layer's last product is still to come, so that calibration can see the stream that it joins.
    Projection {
        input: B::Buf,
        output: &'a Linear<B>,
    },
    /// The same, times the sigmoid of one gate for each token.
    Gated {
        input: B::Buf,
        gates: B::Buf,
        output: &'a Linear<B>,
    },
    /// The same for experts, with a row of `hidden` for each slot.
    Routed {
        hidden: B::Buf,
        routes: Routes<B::Buf>,
        down: &'a Stack<B>,
    },
}

impl<B: Backend> Update<'_, B> {
    pub fn values(self, pass: &mut Pass<B>) -> Flow<B::Buf> {
        self.finish(pass, None)
    }

    /// Adds `scale` times itself.
    pub fn add_to(self, pass: &mut Pass<B>, mut stream: B::Buf, scale: f32) -> Flow<B::Buf> {
        let values = self.finish(pass, Some(Joins { stream: &stream, scale }))?;
        pass.backend.add(&mut stream, &values, scale)?;
        Ok(stream)
    }

    fn finish(self, pass: &mut Pass<B>, joins: Option<Joins<&B::Buf>>) -> Flow<B::Buf> {
        match self {
            Self::Values(values) => Ok(values),
            Self::Projection { input, output } => pass.project_last(&input, output, joins),
            Self::Gated { input, gates, output } => pass.project_gated(&input, &gates, output, joins),
            Self::Routed { hidden, routes, down } => {
                let [slots] = pass.project_routed(&hidden, &routes, [down], joins)?;
                Ok(pass.backend.join_slots(&slots, &routes)?)
            }
        }
    }
}
