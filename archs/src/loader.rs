//! Loads a stage's layers by the stems of their GGUF names.

use denforge_formats::{Context, Result, Source};
use denforge_kernels::{Backend, HeadShape, Norm};

use crate::blocks::{Activation, Attention, FeedForward, Linear, Mixture, Normalization, Stack};

pub const ATTENTION_STEMS: [&str; 4] = ["attn_q", "attn_k", "attn_v", "attn_output"];

/// The stem of the matrix that gives the logits.
pub fn output_stem(tied: bool) -> &'static str {
    if tied { "token_embd" } else { "output" }
}

pub struct Loader<'a, B> {
    pub backend: &'a B,
    pub source: &'a dyn Source,
    block: usize,
    /// Such as `blk.3.`.
    prefix: String,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: &'a B, source: &'a dyn Source, layer: Option<usize>) -> Self {
        let prefix = layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        Self { backend, source, block: layer.unwrap_or(0), prefix }
    }

    pub fn name(&self, stem: &str) -> String {
        format!("{}{stem}.weight", self.prefix)
    }

    /// Takes a whole name, less the prefix.
    pub fn values(&self, name: &str) -> Result<Vec<f32>> {
        Ok(self.source.tensor(&format!("{}{name}", self.prefix))?.to_f32())
    }

    pub fn vector(&self, name: &str) -> Result<B::Buf> {
        let values = self.values(name)?;
        self.backend.upload(&values, values.len())
    }

    pub fn linear(&self, stem: &str) -> Result<Linear<B>> {
        self.biased_linear(stem, false)
    }

    pub fn biased_linear(&self, stem: &str, biased: bool) -> Result<Linear<B>> {
        let (name, tensor) = (self.name(stem), self.source.tensor(&self.name(stem))?);
        // ggml does not record leading dimensions of one, so a single row may come as a vector.
        let weight = self.backend.matrix(tensor.slice(0..tensor.rows())).within(&name)?;
        Ok(Linear { name, weight, bias: biased.then(|| self.vector(&format!("{stem}.bias"))).transpose()? })
    }

    /// One matrix, cut into `parts` runs of rows.
    pub fn grouped(&self, stem: &str, parts: usize) -> Result<Stack<B>> {
        let (name, tensor) = (self.name(stem), self.source.tensor(&self.name(stem))?);
        let rows = tensor.rows() / parts;
        let matrices = (0..parts).map(|part| tensor.slice(part * rows..(part + 1) * rows)).collect();
        Ok(Stack { weights: self.backend.stack(matrices).within(&name)?, name })
    }

    pub fn rms_norm(&self, stem: &str, epsilon: f32) -> Result<Normalization<B>> {
        let weight = self.vector(&format!("{stem}.weight"))?;
        Ok(Normalization {
            norm: Norm { width: self.backend.shape(&weight).1, epsilon, centred: false },
            weight,
        })
    }

    /// Normalises `runs` runs of a row one by one, all with the same weight.
    pub fn repeated_norm(&self, stem: &str, runs: usize, epsilon: f32) -> Result<Normalization<B>> {
        let values = self.values(&format!("{stem}.weight"))?;
        Ok(Normalization {
            norm: Norm { width: values.len(), epsilon, centred: false },
            weight: self.backend.upload(&values.repeat(runs), runs * values.len())?,
        })
    }

    /// A convolution's weights, with a row for each of its `count` taps.
    pub fn taps(&self, count: usize) -> Result<B::Buf> {
        self.backend.transpose(&self.backend.upload(&self.values("ssm_conv1d.weight")?, count)?)
    }

    /// With none of the options. `biased` has the stems of the layers with a bias.
    pub fn attention(&self, heads: HeadShape, biased: &[&str]) -> Result<Attention<B>> {
        let [q, k, v, output] = ATTENTION_STEMS.map(|stem| self.biased_linear(stem, biased.contains(&stem)));
        Ok(Attention {
            q: q?,
            k: k?,
            v: v?,
            output: output?,
            heads,
            rope: None,
            window: None,
            norms: None,
            gated: false,
        })
    }

    pub fn head_norms(&self, heads: HeadShape, epsilon: f32) -> Result<[Normalization<B>; 2]> {
        Ok([
            self.repeated_norm("attn_q_norm", heads.heads, epsilon)?,
            self.repeated_norm("attn_k_norm", heads.kv_heads, epsilon)?,
        ])
    }

    /// `ffn_{gate,up,down}{suffix}`.
    pub fn feed_forward(&self, suffix: &str, limit: f32) -> Result<FeedForward<B>> {
        let [gate, up, down] = ["gate", "up", "down"].map(|part| self.linear(&format!("ffn_{part}{suffix}")));
        Ok(FeedForward { gate: gate?, up: up?, down: down?, activation: Activation::Swiglu { limit } })
    }

    pub fn mixture(&self, router: denforge_kernels::Router<B::Buf>, limit: f32) -> Result<Mixture<B>> {
        let stack = |part: &str| -> Result<Stack<B>> {
            let name = self.name(&format!("ffn_{part}_exps"));
            Ok(Stack {
                weights: self.backend.experts(self.source.matrices(&name)?, self.block).within(&name)?,
                name,
            })
        };
        let scorer = self.linear("ffn_gate_inp")?;
        Ok(Mixture {
            scorer,
            router,
            lookup: None,
            gate: stack("gate")?,
            up: stack("up")?,
            down: stack("down")?,
            activation: Activation::Swiglu { limit },
        })
    }
}
