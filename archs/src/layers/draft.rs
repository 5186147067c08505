//! Multi-token prediction: one more block, which takes a position's final stream and the token that
//! follows it, and predicts the token after that.

use denforge_formats::{Context, Result, Tensor};
use denforge_kernels::Backend;

use super::ends::Ending;
use super::{Builder, Embedding, Head, Mixer, Normalization, Weights};
use crate::params::Outline;
use crate::pass::{Flow, Pass, Stage, State};
use crate::tensors::{DraftEnds, DraftNames, Origin, Role, check_shape, weight_of};

pub struct DraftHead<B: Backend> {
    /// The first takes [seeds](Seeds).
    pub stages: Vec<Box<dyn Stage<B>>>,
    /// Gives logits, and treats rows one by one.
    pub output: Box<dyn Stage<B>>,
    pub seeds: Seeds<B>,
}

/// Turns a final stream, the model's or the head's own, into the head's input. `None` leaves it as it is.
pub struct Seeds<B: Backend> {
    model_norm: Option<Normalization<B>>,
    head_norm: Option<Normalization<B>>,
}

impl<B: Backend> Seeds<B> {
    /// A single stream is taken after the final norm, and several as they are.
    pub(crate) fn new(build: &mut Builder<B>) -> Result<Self> {
        if build.outline.streams > 1 {
            return Ok(Self { model_norm: None, head_norm: None });
        }
        let model_norm = Some(build.borrowing().norm("output_norm", "")?);
        Ok(Self { model_norm, head_norm: Some(final_norm(build)?) })
    }

    pub fn of_model(&self, backend: &B, stream: B::Buf) -> Result<B::Buf> {
        let Some(norm) = &self.model_norm else { return Ok(stream) };
        norm.apply_to_mean(backend, &stream)
    }

    pub fn of_head(&self, backend: &B, stream: B::Buf) -> Result<B::Buf> {
        let Some(norm) = &self.head_norm else { return Ok(stream) };
        norm.apply(backend, &stream)
    }
}

const OWN_EMBEDDING: &str = "nextn.embed_tokens";
const OWN_HEAD: &str = "nextn.shared_head_head";
const OWN_NORM: &str = "nextn.shared_head_norm";

/// The whole stem of the block's own tensor if it has one, else `shared`. A file's own may be undeclared, and
/// so unchecked.
fn own_or<B: Backend>(build: &Builder<B>, own: &str, shared: &str, shape: &[usize]) -> Result<String> {
    let stem = build.scope.name(own);
    let Weights::Loaded(source) = build.weights else { return Ok(shared.to_owned()) };
    let Ok(tensor) = source.tensor(&weight_of(&stem)) else { return Ok(shared.to_owned()) };
    check_shape(&weight_of(&stem), tensor.shape(), shape)?;
    Ok(stem)
}

fn final_norm<B: Backend>(build: &mut Builder<B>) -> Result<Normalization<B>> {
    let stem = own_or(build, OWN_NORM, "output_norm", &[build.outline.width])?;
    build.borrowing().norm(&stem, "")
}

pub fn draft_head<B: Backend>(build: &mut Builder<B>, ends: &DraftEnds) -> Result<Head<B>> {
    let shape = [build.outline.vocabulary, build.outline.width];
    // These are only declared here, and loaded through `own_or`.
    let mut mixer = None;
    match *ends {
        DraftEnds::Mixer(module) => {
            let rank = build.outline.mixer_rank;
            let load = |rank| Mixer::of_head(build.within(module), "nextn.hc_head", rank);
            mixer = rank.map(load).transpose()?;
        }
        DraftEnds::Norm(norm) => {
            let origin = build.norm_origin();
            build.declare(&weight_of(OWN_NORM), &weight_of(norm), &shape[1..], Role::Float, origin);
        }
        DraftEnds::AnyOf { embedding, head, norm } => {
            build.declare_if_stored(OWN_EMBEDDING, embedding, &shape, Role::Embedding);
            build.declare_if_stored(OWN_HEAD, head, &shape, Role::Embedding);
            build.declare_if_stored(OWN_NORM, norm, &shape[1..], Role::Float);
        }
    }
    let [embedding, head, norm] =
        [OWN_EMBEDDING, OWN_HEAD, OWN_NORM].map(|own| build.scope.name(&weight_of(own)));
    build.table.stream.readers.extend([embedding, head]);
    build.table.stream.norms.insert(norm);
    let ending = match mixer {
        Some(mixer) => Ending::Mixer(mixer),
        None => Ending::Norm(final_norm(build)?),
    };
    let stem = own_or(build, OWN_HEAD, if build.outline.tied { "token_embd" } else { "output" }, &shape)?;
    Head::named(&mut build.borrowing(), ending, &stem)
}

/// `W [norm(embedding) | norm(seed)]` for each stream, as a sum over the two halves of `W`.
pub struct Join<B: Backend> {
    embedding: Embedding<B>,
    embedding_norm: Normalization<B>,
    seed_norm: Normalization<B>,
    left: B::Stack,
    right: B::Stack,
}

impl<B: Backend> Join<B> {
    pub fn new(build: &mut Builder<B>, names: &DraftNames) -> Result<Self> {
        let Outline { width, vocabulary, streams, .. } = *build.outline;
        let origin = match names.projection {
            [_, right] => Origin::SideBySide(build.scope.source(&weight_of(right))),
            _ => Origin::Copied,
        };
        let role = build.table.new_input();
        let source = weight_of(names.projection[0]);
        let name = build.declare("nextn.eh_proj.weight", &source, &[width, 2 * width], role, origin);
        let [left, right] = halves(&build.tensor(&name)?).within(&name)?;
        let embedding = own_or(build, OWN_EMBEDDING, "token_embd", &[vocabulary, width])?;
        let join = Self {
            embedding: Embedding::named(&mut build.borrowing(), &embedding)?,
            embedding_norm: build.norm_of_runs("nextn.enorm", names.embedding_norm, streams, width)?,
            seed_norm: match build.outline.mixer_rank {
                Some(_) => build.norm_of_streams("nextn.hnorm", names.seed_norm)?,
                None => build.norm_of_runs("nextn.hnorm", names.seed_norm, streams, width)?,
            },
            left: build.backend.stack(vec![left; streams]).within(&name)?,
            right: build.backend.stack(vec![right; streams]).within(&name)?,
        };
        build
            .table
            .stream
            .norms
            .extend([&join.embedding_norm, &join.seed_norm].map(|norm| norm.name.clone()));
        build.table.stream.readers.insert(name.clone());
        build.table.stream.writers.insert(name);
        Ok(join)
    }
}

impl<B: Backend> Stage<B> for Join<B> {
    fn forward(&self, pass: &mut Pass<B>, seeds: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let mut joined = backend.grouped_matmul(&self.seed_norm.apply(backend, &seeds)?, &self.right)?;
        let embedded = self.embedding_norm.apply(backend, &self.embedding.apply(pass)?)?;
        backend.add(&mut joined, &backend.grouped_matmul(&embedded, &self.left)?, 1.0)?;
        Ok(joined)
    }
}

/// The left and the right columns, in the matrix's own type unless the cut falls inside a block.
fn halves(matrix: &Tensor) -> Result<[Tensor; 2]> {
    let rows = matrix.rows();
    let columns = matrix.columns() / 2;
    if !matrix.encoding().fills_blocks(columns) {
        return halves(&Tensor::from_f32(matrix.shape().to_vec(), &matrix.to_f32())?);
    }
    let sorted = matrix.reshaped(vec![2 * rows, columns])?.reordered(|row| 2 * (row % rows) + row / rows);
    let sorted = sorted.with_scales(matrix.scales().to_vec())?;
    Ok([sorted.slice(0..rows), sorted.slice(rows..2 * rows)])
}

#[cfg(test)]
mod tests {
    use denforge_formats::{Encoding, Layout, Tensor};

    #[test]
    fn halves_hold_the_same_values_wherever_the_cut_falls() {
        let tiles = Encoding::Nvfp4(Layout::TilesS);
        for encoding in [Encoding::Bf16, Encoding::Q8_0, Encoding::NVFP4, tiles] {
            for columns in [32, 96, 128, 192, 256] {
                let bytes = 3 * encoding.row_bytes(2 * columns).unwrap();
                let data: Vec<u8> = (0..bytes).map(|index| (index * 37 % 101) as u8).collect();
                let matrix = Tensor::new(encoding, vec![3, 2 * columns], data).unwrap();
                let matrix = matrix.with_scales(vec![0.5]).unwrap();
                let [left, right] = super::halves(&matrix).unwrap().map(|half| half.to_f32());
                let joined = left.chunks(columns).zip(right.chunks(columns)).flat_map(<[_; 2]>::from);
                assert_eq!(joined.collect::<Vec<_>>().concat(), matrix.to_f32(), "{encoding:?} {columns}");
            }
        }
    }
}
