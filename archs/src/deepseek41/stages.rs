//! DeepSeek V4.1's stages.

use denforge_formats::Result;
use denforge_kernels::{Backend, STREAMS};

use super::DeepSeek41;
use super::engram::Engram;
use super::past::Shared;
use super::stream::{Field, Layout, Stream};
use crate::deepseek4::attention::Attention;
use crate::deepseek4::experts::AllExperts;
use crate::family::Part;
use crate::layers::{Builder, Embedding, Head, LoadedLayer, Normalization, Reader};
use crate::pass::{BoxedStage, Flow, Pass, Stage, State};
use crate::stages::Stages;

impl<B: Backend> Stages<B> for DeepSeek41 {
    fn embedding(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        let first_stream = build.upload(&[1.0, 0.0, 0.0, 0.0], STREAMS)?;
        Ok(Box::new(Input { embedding: Embedding::new(build)?, first_stream, layout: self.layout }))
    }

    fn block(&self, build: &mut Builder<B>, layer: usize, part: Part) -> Result<BoxedStage<B>> {
        let layout = self.layout;
        if part == Part::FeedForward {
            let reader = Reader::of_layer(build, self.base.connections, "hc_ffn")?;
            let norm = build.norm("ffn_norm", "ffn_norm")?;
            let experts = Box::new(AllExperts::new(build.within("ffn"), &self.base, layer)?);
            build.table.declare_channels(&norm.name, &[&*experts]);
            return Ok(Box::new(Lagged {
                engram: None,
                reader,
                norm,
                layer: Layer::Experts(experts),
                layout,
            }));
        }
        let hashing = self.hashing.as_ref().filter(|hashing| hashing.layers.contains(&layer));
        let engram = hashing.map(|hashing| Engram::new(build, hashing, layer)).transpose()?;
        let reader = Reader::of_layer(build, self.base.connections, "hc_attn")?;
        let norm = build.norm("attn_norm", "attn_norm")?;
        let attention = Attention::new(build.within("attn"), &self.base, layer, |build, inputs| {
            Shared::new(build, inputs, &self.sharing, layer)
        })?;
        let channels = build.table.channels_of_norm(&norm.name);
        build.table.channels.push(channels.unsmoothed());
        Ok(Box::new(Lagged { engram, reader, norm, layer: Layer::Attention(Box::new(attention)), layout }))
    }

    fn head(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(Output { head: Head::new(build)?, layout: self.layout }))
    }
}

struct Input<B: Backend> {
    embedding: Embedding<B>,
    /// The weights by which the first layer reads.
    first_stream: B::Buf,
    layout: Layout,
}

impl<B: Backend> Stage<B> for Input<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let tokens = pass.batch.tokens.len();
        // New zeros also keep a device from replaying the step, in which the host looks up n-grams.
        let mut stream = Stream::new(backend, self.layout, backend.zeros(tokens, self.layout.width())?);
        let mut reading = stream.get(Field::Reading)?;
        backend.add(&mut reading, &self.first_stream, 1.0)?;
        stream.set(Field::Reading, reading)?;
        stream.set(Field::Streams, self.embedding.apply(pass)?)?;
        Ok(stream.finish()?)
    }
}

enum Layer<B: Backend> {
    Attention(Box<Attention<B, Shared<B>>>),
    Experts(Box<AllExperts<B>>),
}

struct Lagged<B: Backend> {
    engram: Option<Engram<B>>,
    reader: Reader<B>,
    norm: Normalization<B>,
    layer: Layer<B>,
    layout: Layout,
}

impl<B: Backend> Stage<B> for Lagged<B> {
    fn forward(&self, pass: &mut Pass<B>, rows: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let mut stream = Stream::new(backend, self.layout, rows);
        let mut streams = stream.get(Field::Streams)?;
        if let Some(engram) = &self.engram {
            engram.add_to(pass, &mut streams, states)?;
        }
        let weights = self.reader.weights(pass, &streams)?;
        let x = self.norm.apply(backend, &backend.read_streams(&streams, &stream.get(Field::Reading)?)?)?;
        let update = match &self.layer {
            Layer::Experts(experts) => experts.forward(pass, &x, states)?,
            Layer::Attention(attention) => {
                let asked = attention.ask(pass, &x)?;
                let selected = attention.past.recall(pass, [&x, &asked.latent], &mut stream, states)?;
                attention.answer(pass, &asked, selected.as_ref(), states)?
            }
        };
        stream.set(Field::Streams, backend.write_streams(&streams, &update.values(pass)?, &weights)?)?;
        stream
            .set(Field::Reading, backend.select_columns(&weights, 0..STREAMS, backend.shape(&weights).1)?)?;
        Ok(stream.finish()?)
    }
}

struct Output<B: Backend> {
    head: Head<B>,
    layout: Layout,
}

impl<B: Backend> Stage<B> for Output<B> {
    fn forward(&self, pass: &mut Pass<B>, rows: B::Buf, states: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let stream = Stream::new(pass.backend, self.layout, rows);
        let x = pass.backend.read_streams(&stream.get(Field::Streams)?, &stream.get(Field::Reading)?)?;
        self.head.forward(pass, x, states)
    }
}
