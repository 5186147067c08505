//! Puts a model's stages together: the embedding, the parts of each block, and the head.

use denforge_formats::{Result, bail};
use denforge_kernels::Backend;

use crate::family::{Family, Part};
use crate::layers::{Block, Builder, DraftHead, Embedding, Head, Join, Scope, Seeds, draft_head};
use crate::pass::BoxedStage;

/// A list of blocks has this already. An architecture with stages of its own implements it.
pub trait Stages<B: Backend> {
    fn embedding(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(Embedding::new(build)?))
    }

    /// A draft block's number is past the last layer's.
    fn block(&self, build: &mut Builder<B>, layer: usize, part: Part) -> Result<BoxedStage<B>>;

    fn head(&self, build: &mut Builder<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(Head::new(build)?))
    }

    /// The stage that gives a draft block's logits.
    fn draft_output(&self, _build: &mut Builder<B>, head: Head<B>) -> Result<BoxedStage<B>> {
        Ok(Box::new(head))
    }
}

impl<B: Backend> Stages<B> for Vec<Block> {
    fn block(&self, build: &mut Builder<B>, layer: usize, part: Part) -> Result<BoxedStage<B>> {
        self[layer][usize::from(part == Part::FeedForward)].load(build)
    }
}

pub fn build_stage<B: Backend>(
    model: &dyn Stages<B>,
    family: &Family,
    mut build: Builder<B>,
    index: usize,
) -> Result<BoxedStage<B>> {
    let Some(after_embedding) = index.checked_sub(1) else { return model.embedding(&mut build) };
    let layer = after_embedding / family.parts.len();
    if layer >= build.outline.layers {
        return model.head(&mut build);
    }
    build.scope = Scope::of_block(layer, family.names.block);
    model.block(&mut build, layer, family.parts[after_embedding % family.parts.len()])
}

pub fn build_draft<B: Backend>(
    model: &dyn Stages<B>,
    family: &Family,
    mut build: Builder<B>,
    block: usize,
) -> Result<DraftHead<B>> {
    let Some(names) = family.draft_names.as_ref().filter(|_| build.outline.drafts > 0) else {
        bail!("it has no draft block; use --draft-model");
    };
    let mut stages = Vec::new();
    build.scope = Scope::of_block(block, names.block);
    for &part in family.parts {
        let stage = model.block(&mut build, block, part)?;
        stages.push(build.table.finish(stage));
    }
    build.scope = Scope::of_block(block, names.around);
    // It runs first, but files have its tensors after the block's.
    stages.insert(0, Box::new(Join::new(&mut build, names)?));
    let head = draft_head(&mut build, &names.ends)?;
    let output = model.draft_output(&mut build, head)?;
    Ok(DraftHead { stages, output, seeds: Seeds::new(&mut build)? })
}
