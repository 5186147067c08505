//! The gated delta net. A sequence's state has the same size at every length.

use denforge_formats::Result;
use denforge_kernels::{Backend, Convolution, DeltaRule};

use super::Qwen35;
use crate::blocks::{Linear, Normalization, Normed};
use crate::loader::Loader;
use crate::{Few, Flow, Pass, Stage, State};

/// For the lengths of queries and keys. transformers has no setting for it.
const LENGTH_EPSILON: f32 = 1e-6;

pub struct DeltaNet<B: Backend> {
    qkv: Linear<B>,
    gate: Linear<B>,
    alpha: Linear<B>,
    beta: Linear<B>,
    convolution: Convolution<B::Buf>,
    rule: DeltaRule<B::Buf>,
    norm: Normalization<B>,
    output: Linear<B>,
}

impl<B: Backend> DeltaNet<B> {
    pub fn load(model: &Qwen35, load: &Loader<B>) -> Result<Self> {
        let (backend, shape) = (load.backend, model.delta);
        let taps = load.taps(model.taps)?;
        let (step_bias, decay) = (load.vector("ssm_dt.bias")?, load.vector("ssm_a")?);
        Ok(Self {
            qkv: load.linear("attn_qkv")?,
            gate: load.linear("attn_gate")?,
            alpha: load.linear("ssm_alpha")?,
            beta: load.linear("ssm_beta")?,
            convolution: Convolution { first_column: 0, taps, bias: backend.zeros(1, shape.channels())? },
            rule: DeltaRule { shape, epsilon: LENGTH_EPSILON, step_bias, decay },
            norm: load.repeated_norm("ssm_norm", shape.value_heads, model.epsilon)?,
            output: load.linear("ssm_out")?,
        })
    }
}

impl<B: Backend> Stage<B> for Normed<B, DeltaNet<B>> {
    fn state(&self, backend: &B, _: usize) -> Result<State<B>> {
        let ((taps, channels), shape) = (backend.shape(&self.layer.convolution.taps), self.layer.rule.shape);
        let memory = backend.zeros(shape.value_heads, shape.key_dim * shape.value_dim)?;
        Ok(State { recent: vec![backend.zeros(taps, channels)?, memory], ..State::default() })
    }

    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (backend, batch, net) = (pass.backend, pass.batch, &self.layer);
        let normed = self.norm.apply(backend, &x)?;
        let [qkv, mut gate] = pass.project(&normed, [&net.qkv, &net.gate])?;
        let [alpha, beta] = pass.project(&normed, [&net.alpha, &net.beta])?;
        let mut rings: Few<_> = states.iter_mut().map(|state| &mut state.recent[0]).collect();
        let qkv = backend.convolve(&qkv, &net.convolution, batch, &mut rings)?;
        drop(rings);
        let mut memories: Few<_> = states.iter_mut().map(|state| &mut state.recent[1]).collect();
        let y = backend.delta_rule([&qkv, &alpha, &beta], &net.rule, batch, &mut memories)?;
        backend.swiglu(&mut gate, &net.norm.apply(backend, &y)?, f32::INFINITY)?;
        pass.project_into(x, &gate, &net.output)
    }
}
