//! The first and the last stage: the embedding and the head.

use denforge_formats::Result;
use denforge_kernels::{Backend, Norm};

use super::{Builder, Channels, Mixer, Normalization};
use crate::pass::{Flow, Linear, Pass, Stage, State};
use crate::tensors::{Origin, Place, Role};

pub struct Embedding<B: Backend> {
    table: Linear<B>,
    streams: usize,
    pub scale: f32,
    norm: Option<Norm>,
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
        let norm = outline.normed_embedding.then(|| build.norm_over(outline.width));
        Ok(Self { table, streams: outline.streams, scale: outline.embedding_scale, norm })
    }

    pub fn apply(&self, pass: &Pass<B>) -> Result<B::Buf> {
        let rows = scaled(
            pass.backend,
            pass.backend.embed(&self.table.weight, pass.batch, self.streams)?,
            self.scale,
        )?;
        let Some(norm) = self.norm else { return Ok(rows) };
        pass.backend.norm(&rows, None, norm)
    }
}

impl<B: Backend> Stage<B> for Embedding<B> {
    fn forward(&self, pass: &mut Pass<B>, _: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        Ok(self.apply(pass)?)
    }
}

/// What makes a head's input of the final streams.
pub(super) enum Ending<B: Backend> {
    Norm(Normalization<B>),
    Mixer(Mixer<B>),
}

impl<B: Backend> Ending<B> {
    fn new(build: &mut Builder<B>) -> Result<Self> {
        let source = build.names.final_norm;
        if let Some(rank) = build.outline.mixer_rank {
            let module = source.trim_end_matches(".hc_norm");
            return Mixer::of_head(build.within(module), "output_hc", rank).map(Self::Mixer);
        }
        let norm = build.norm("output_norm", source)?;
        if build.outline.plain_final_norm {
            build.table.last().origin = Origin::Copied;
        }
        Ok(Self::Norm(norm))
    }
}

/// Treats rows one by one, so callers may pass just those that they want logits for.
pub struct Head<B: Backend> {
    ending: Ending<B>,
    output: Linear<B>,
    scale: f32,
    cap: f32,
}

impl<B: Backend> Head<B> {
    pub fn new(build: &mut Builder<B>) -> Result<Self> {
        let ending = Ending::new(build)?;
        if build.outline.tied {
            return Self::named(&mut build.borrowing(), ending, "token_embd");
        }
        let head = Self::named(build, ending, "output")?;
        build.table.last().takes_scale = build.outline.head_takes_scale;
        // A draft head reads the norm's output too, through a norm of its own.
        if let (Ending::Norm(norm), 0) = (&head.ending, build.outline.drafts) {
            build.table.channels.push(Channels::new(&norm.name, &[&head.output.name]).unsmoothed());
        }
        Ok(head)
    }

    pub(super) fn named(build: &mut Builder<B>, ending: Ending<B>, stem: &str) -> Result<Self> {
        let outline = build.outline;
        let reads = Role::Head.at(Place::ReadsStream);
        let output = build.linear(stem, build.names.head, [outline.vocabulary, outline.width], reads)?;
        if let Ending::Norm(norm) = &ending {
            build.table.stream.norms.insert(norm.name.clone());
        }
        build.table.stream.readers.insert(output.name.clone());
        Ok(Self { ending, output, scale: outline.logit_scale, cap: outline.logit_cap })
    }
}

impl<B: Backend> Stage<B> for Head<B> {
    fn forward(&self, pass: &mut Pass<B>, x: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let input = match &self.ending {
            Ending::Norm(norm) => norm.apply_to_mean(backend, &x)?,
            Ending::Mixer(mixer) => mixer.mix(pass, &mixer.normalised(backend, &x)?)?,
        };
        let [logits] = pass.project(&input, [&self.output])?;
        let mut logits = scaled(backend, logits, self.scale)?;
        if self.cap > 0.0 {
            backend.soft_cap(&mut logits, self.cap)?;
        }
        Ok(logits)
    }
}

pub(super) fn scaled<B: Backend>(backend: &B, mut x: B::Buf, scale: f32) -> Result<B::Buf> {
    if scale != 1.0 {
        backend.scale(&mut x, scale)?;
    }
    Ok(x)
}
