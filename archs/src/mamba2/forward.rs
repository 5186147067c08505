//! Mamba-2's forward pass. A sequence's state has the same size at every length.

use denforge_formats::{Result, Source};
use denforge_kernels::{Backend, Convolution, Scan};

use super::Mamba2;
use crate::blocks::{Embedding, Head, Linear, Normalization};
use crate::loader::{Loader, output_stem};
use crate::{Few, Flow, Pass, Stage, State};

pub fn stage<B: Backend>(
    mamba: &Mamba2,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let layer = index.checked_sub(1).filter(|&layer| layer < mamba.layers);
    let load = Loader::new(backend, source, layer);
    Ok(match layer {
        None if index == 0 => Box::new(Embedding { table: load.linear("token_embd")?, copies: 1 }),
        Some(_) => Box::new(Block::load(mamba, &load)?),
        None => Box::new(Head {
            norm: load.rms_norm("output_norm", mamba.epsilon)?,
            output: load.linear(output_stem(mamba.tied))?,
            scale: 1.0,
        }),
    })
}

struct Block<B: Backend> {
    norm: Normalization<B>,
    input: Linear<B>,
    convolution: Convolution<B::Buf>,
    scan: Scan<B::Buf>,
    gated_norm: Normalization<B>,
    output: Linear<B>,
}

impl<B: Backend> Block<B> {
    fn load(mamba: &Mamba2, load: &Loader<B>) -> Result<Self> {
        let Mamba2 { inner, heads, groups, state_size, step_limits, .. } = *mamba;
        let mut gated_norm = load.rms_norm("ssm_norm", mamba.epsilon)?;
        gated_norm.norm.width = inner / groups;
        let taps = load.taps(mamba.taps)?;
        Ok(Self {
            norm: load.rms_norm("attn_norm", mamba.epsilon)?,
            input: load.biased_linear("ssm_in", mamba.biased)?,
            convolution: Convolution { first_column: inner, taps, bias: load.vector("ssm_conv1d.bias")? },
            scan: Scan {
                heads,
                head_dim: inner / heads,
                groups,
                state_size,
                step_limits,
                step_bias: load.vector("ssm_dt.bias")?,
                decay: load.vector("ssm_a")?,
                skip: load.vector("ssm_d")?,
            },
            gated_norm,
            output: load.biased_linear("ssm_out", mamba.biased)?,
        })
    }
}

impl<B: Backend> Stage<B> for Block<B> {
    fn state(&self, backend: &B, _: usize) -> Result<State<B>> {
        let ((taps, channels), scan) = (backend.shape(&self.convolution.taps), &self.scan);
        let recent =
            vec![backend.zeros(taps, channels)?, backend.zeros(scan.heads, scan.state_size * scan.head_dim)?];
        Ok(State { recent, ..State::default() })
    }

    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (backend, batch) = (pass.backend, pass.batch);
        let [projected] = pass.project(&self.norm.apply(backend, &x)?, [&self.input])?;
        let mut rings: Few<_> = states.iter_mut().map(|state| &mut state.recent[0]).collect();
        let convolved = backend.convolve(&projected, &self.convolution, batch, &mut rings)?;
        drop(rings);
        let mut memories: Few<_> = states.iter_mut().map(|state| &mut state.recent[1]).collect();
        let y = backend.scan([&projected, &convolved], &self.scan, batch, &mut memories)?;
        pass.project_into(x, &self.gated_norm.apply(backend, &y)?, &self.output)
    }
}
