//! DeepSeek V4's forward pass. Attention and experts are a stage each, inside a hyper-connection.

use denforge_formats::{Context, Result, Source, bail};
use denforge_kernels::{Backend, HyperConnection, Norm, Router, STREAMS};

use super::attention::Attention;
use super::{DeepSeek4, Draft, Layer};
use crate::blocks::{Embedding, FeedForward, Head, Linear, Mixture, Normalization};
use crate::draft::Surround;
use crate::loader::Loader;
use crate::registry::half_block;
use crate::table::check_expert_numbers;
use crate::{DraftHead, Flow, Pass, Seeds, Stage, State};

pub fn stage<B: Backend>(
    model: &DeepSeek4,
    index: usize,
    backend: &B,
    source: &dyn Source,
) -> Result<Box<dyn Stage<B>>> {
    let place = half_block(index, model.layers.len());
    let load = Loader::new(backend, source, place.map(|(layer, _)| layer));
    match place {
        None if index == 0 => Ok(Box::new(Embedding { table: load.linear("token_embd")?, copies: STREAMS })),
        Some((layer, true)) => attention(model, &load, model.layers[layer]),
        Some((layer, false)) => experts(model, &load, model.layers[layer], layer < model.hash_layers),
        None => {
            let head = Head {
                norm: load.rms_norm("output_norm", model.epsilon)?,
                output: load.linear("output")?,
                scale: 1.0,
            };
            Ok(Box::new(Output { reader: Reader::load(model, &load, "output_hc")?, head }))
        }
    }
}

pub fn draft_head<B: Backend>(model: &DeepSeek4, backend: &B, source: &dyn Source) -> Result<DraftHead<B>> {
    let Some(Draft { layer, mixer }) = &model.draft else {
        bail!("it has no draft block; use --draft-model")
    };
    let norm = Norm { width: model.width, epsilon: model.epsilon, centred: false };
    let surround =
        Surround { load: Loader::new(backend, source, Some(model.layers.len())), norm, output: "output" };
    let (load, mixer) = (&surround.load, mixer.as_ref().map_or(source, |mixer| mixer));
    let reader = Reader::load(model, &Loader::new(backend, mixer, None), "output_hc")?;
    Ok(DraftHead {
        stages: vec![
            surround.join(STREAMS)?,
            attention(model, load, *layer)?,
            experts(model, load, *layer, false)?,
        ],
        output: Box::new(Output { reader, head: surround.head(1.0)? }),
        seeds: Seeds(None),
    })
}

fn connect<B: Backend>(
    model: &DeepSeek4,
    load: &Loader<B>,
    half: &str,
    inner: Box<dyn Stage<B>>,
) -> Result<Box<dyn Stage<B>>> {
    let reader = Reader::load(model, load, &format!("hc_{half}"))?;
    Ok(Box::new(Connected { reader, norm: load.rms_norm(&format!("{half}_norm"), model.epsilon)?, inner }))
}

fn attention<B: Backend>(model: &DeepSeek4, load: &Loader<B>, layer: Layer) -> Result<Box<dyn Stage<B>>> {
    connect(model, load, "attn", Box::new(Attention::load(model, load, layer.ratio)?))
}

fn experts<B: Backend>(
    model: &DeepSeek4,
    load: &Loader<B>,
    layer: Layer,
    hashed: bool,
) -> Result<Box<dyn Stage<B>>> {
    connect(model, load, "ffn", Box::new(Experts::load(model, load, layer, hashed)?))
}

/// Makes one input of the four streams.
struct Reader<B: Backend> {
    norm: Norm,
    mixer: Linear<B>,
    connection: HyperConnection<B::Buf>,
}

impl<B: Backend> Reader<B> {
    fn load(model: &DeepSeek4, load: &Loader<B>, stem: &str) -> Result<Self> {
        let scales = load.values(&format!("{stem}_scale.weight"))?;
        Ok(Self {
            norm: Norm { width: STREAMS * model.width, epsilon: model.epsilon, centred: false },
            mixer: load.linear(&format!("{stem}_fn"))?,
            connection: HyperConnection {
                scales: std::array::from_fn(|part| scales.get(part).copied().unwrap_or(0.0)),
                base: load.vector(&format!("{stem}_base.weight"))?,
                iterations: model.sinkhorn_iterations,
                epsilon: model.sinkhorn_epsilon,
            },
        })
    }

    /// The input, and the weights for writing back.
    fn read(&self, pass: &mut Pass<B>, streams: &B::Buf) -> Flow<(B::Buf, B::Buf)> {
        let [mut weights] = pass.project(&pass.backend.norm(streams, None, self.norm)?, [&self.mixer])?;
        pass.backend.stream_weights(&mut weights, &self.connection)?;
        Ok((pass.backend.read_streams(streams, &weights)?, weights))
    }
}

struct Connected<B: Backend> {
    reader: Reader<B>,
    norm: Normalization<B>,
    inner: Box<dyn Stage<B>>,
}

impl<B: Backend> Stage<B> for Connected<B> {
    fn state(&self, backend: &B, planned: usize) -> Result<State<B>> {
        self.inner.state(backend, planned)
    }

    fn forward(&self, pass: &mut Pass<B>, streams: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (x, weights) = self.reader.read(pass, &streams)?;
        let y = self.inner.forward(pass, self.norm.apply(pass.backend, &x)?, states)?;
        Ok(pass.backend.write_streams(&streams, &y, &weights)?)
    }
}

struct Experts<B: Backend> {
    shared: FeedForward<B>,
    routed: Mixture<B>,
}

impl<B: Backend> Experts<B> {
    fn load(model: &DeepSeek4, load: &Loader<B>, layer: Layer, hashed: bool) -> Result<Self> {
        let DeepSeek4 { gating, experts_used: top_k, normalised, routed_scale: scale, .. } = *model;
        let [routed_limit, shared_limit] = layer.limits;
        let bias = (!hashed).then(|| load.vector("exp_probs_b.bias")).transpose()?;
        let mut routed = load.mixture(Router { gating, top_k, normalised, scale, bias }, routed_limit)?;
        if hashed {
            let name = load.name("ffn_gate_tid2eid");
            let table = load.source.tensor(&name)?;
            check_expert_numbers(&table, model.experts).within(&name)?;
            routed.lookup = Some(load.backend.matrix(table)?);
        }
        Ok(Self { shared: load.feed_forward("_shexp", shared_limit)?, routed })
    }
}

impl<B: Backend> Stage<B> for Experts<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let mut y = self.shared.apply(pass, &x)?;
        pass.backend.add(&mut y, &self.routed.apply(pass, &x)?, 1.0)?;
        Ok(y)
    }
}

struct Output<B: Backend> {
    reader: Reader<B>,
    head: Head<B>,
}

impl<B: Backend> Stage<B> for Output<B> {
    fn forward(&self, pass: &mut Pass<B>, streams: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let (x, _) = self.reader.read(pass, &streams)?;
        self.head.forward(pass, x, states)
    }
}
