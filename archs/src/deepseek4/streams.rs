//! DeepSeek V4's stages, each behind a hyper-connection.

use denforge_kernels::Backend;

use crate::layers::{Head, LoadedLayer, Normalization, Reader};
use crate::pass::{Flow, Pass, Stage, State};

pub struct Connected<B: Backend> {
    pub reader: Reader<B>,
    pub norm: Normalization<B>,
    pub layer: Box<dyn LoadedLayer<B>>,
}

impl<B: Backend> Stage<B> for Connected<B> {
    fn forward(&self, pass: &mut Pass<B>, streams: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (x, weights) = self.reader.read(pass, &streams)?;
        let normed = self.norm.apply(pass.backend, &x)?;
        let y = self.layer.forward(pass, &normed, states)?.values(pass)?;
        Ok(pass.backend.write_streams(&streams, &y, &weights)?)
    }
}

pub struct Output<B: Backend> {
    pub reader: Reader<B>,
    pub head: Head<B>,
}

impl<B: Backend> Stage<B> for Output<B> {
    fn forward(&self, pass: &mut Pass<B>, streams: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (x, _) = self.reader.read(pass, &streams)?;
        self.head.forward(pass, x, states)
    }
}
