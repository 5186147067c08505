//! The first and the last stage: the embedding and the head.

use denforge_formats::Result;
use denforge_kernels::Backend;

use super::{Builder, Channels, Normalization};
use crate::pass::{Flow, Linear, Pass, Stage, State};
use crate::tensors::{Place, Role};

pub struct Embedding<B: Backend> {
    table: Linear<B>,
    streams: usize,
    pub scale: f32,
}

impl<B: Backend> Embedding<B> {
    pub fn new(build: &mut Builder<B>) -> Result<Self> {
        Self::named(build, "token_embd")
    }

    pub(super) fn named(build: &mut Builder<B>, stem: &str) -> Result<Self> {
        let outline = build.outline;
        let table = build.linear(
            stem,
            build.names.embedding,
            [outline.vocabulary, outline.width],
            Role::Embedding,
        )?;
        build.table.stream.readers.insert(table.name.clone());
        Ok(Self { table, streams: outline.streams, scale: outline.embedding_scale })
    }

    pub fn apply(&self, pass: &Pass<B>) -> Result<B::Buf> {
        scaled(pass.backend, pass.backend.embed(&self.table.weight, pass.batch, self.streams)?, self.scale)
    }
}

impl<B: Backend> Stage<B> for Embedding<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        Ok(self.apply(pass)?)
    }
}

/// Treats rows one by one, so callers may pass just those that they want logits for.
pub struct Head<B: Backend> {
    pub norm: Normalization<B>,
    output: Linear<B>,
    scale: f32,
}

impl<B: Backend> Head<B> {
    pub fn new(build: &mut Builder<B>) -> Result<Self> {
        let norm = build.norm("output_norm", build.names.final_norm)?;
        if build.outline.tied {
            Self::named(&mut build.borrowing(), norm, "token_embd")
        } else {
            let head = Self::named(build, norm, "output")?;
            build.table.last().takes_scale = build.outline.head_takes_scale;
            // A draft head reads the norm's output too, through a norm of its own.
            if build.outline.drafts == 0 {
                build.table.channels.push(Channels::new(&head.norm.name, &[&head.output.name]).unsmoothed());
            }
            Ok(head)
        }
    }

    pub(super) fn named(build: &mut Builder<B>, norm: Normalization<B>, stem: &str) -> Result<Self> {
        let outline = build.outline;
        let reads = Role::Head.at(Place::ReadsStream);
        let output = build.linear(stem, build.names.head, [outline.vocabulary, outline.width], reads)?;
        build.table.stream.norms.insert(norm.name.clone());
        build.table.stream.readers.insert(output.name.clone());
        Ok(Self { norm, output, scale: outline.logit_scale })
    }
}

impl<B: Backend> Stage<B> for Head<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let [logits] = pass.project(&self.norm.apply(pass.backend, &x)?, [&self.output])?;
        Ok(scaled(pass.backend, logits, self.scale)?)
    }
}

fn scaled<B: Backend>(backend: &B, mut x: B::Buf, scale: f32) -> Result<B::Buf> {
    if scale != 1.0 {
        backend.scale(&mut x, scale)?;
    }
    Ok(x)
}
