//! Multi-token prediction: one more block, which takes a position's final stream and the token that
//! follows it, and predicts the token after that.

use denforge_formats::{Context, Result, Tensor};
use denforge_kernels::{Backend, Norm};

use crate::blocks::{Embedding, Head, Linear, Normalization};
use crate::loader::Loader;
use crate::table::check_shape;
use crate::{Flow, Pass, Stage, State};

pub struct DraftHead<B: Backend> {
    /// The first takes [seeds](Seeds).
    pub stages: Vec<Box<dyn Stage<B>>>,
    /// Gives logits, and treats rows one by one.
    pub output: Box<dyn Stage<B>>,
    pub seeds: Seeds<B>,
}

/// Turns a final stream, the model's or the head's own, into the head's input. `None` leaves it as it is.
pub struct Seeds<B: Backend>(pub(crate) Option<[Normalization<B>; 2]>);

impl<B: Backend> Seeds<B> {
    fn of(&self, which: usize, backend: &B, stream: B::Buf) -> Result<B::Buf> {
        match &self.0 {
            Some(norms) => norms[which].apply(backend, &stream),
            None => Ok(stream),
        }
    }

    pub fn of_model(&self, backend: &B, stream: B::Buf) -> Result<B::Buf> {
        self.of(0, backend, stream)
    }

    pub fn of_head(&self, backend: &B, stream: B::Buf) -> Result<B::Buf> {
        self.of(1, backend, stream)
    }
}

/// Loads the layers around a draft block, which llama.cpp names alike in every architecture.
pub(crate) struct Surround<'a, B> {
    /// For the block's layer.
    pub load: Loader<'a, B>,
    pub norm: Norm,
    /// The stem of the model's head.
    pub output: &'static str,
}

impl<B: Backend> Surround<'_, B> {
    /// The block's own tensor if it has one, else the model's. A file's own may be outside the table, and so
    /// unchecked.
    fn stem(&self, own: &str, shared: &str) -> Result<String> {
        let name = self.load.name(&format!("nextn.{own}"));
        let Ok(tensor) = self.load.source.tensor(&name) else { return Ok(shared.to_owned()) };
        check_shape(&name, tensor.shape(), self.load.source.tensor(&self.global().name(shared))?.shape())?;
        Ok(name.trim_end_matches(".weight").to_owned())
    }

    fn global(&self) -> Loader<'_, B> {
        Loader::new(self.load.backend, self.load.source, None)
    }

    fn linear(&self, own: &str, shared: &str) -> Result<Linear<B>> {
        self.global().linear(&self.stem(own, shared)?)
    }

    fn normalization(&self, name: &str, streams: usize) -> Result<Normalization<B>> {
        let weight = self.global().values(name)?.repeat(streams);
        Ok(Normalization { weight: self.load.backend.upload(&weight, weight.len())?, norm: self.norm })
    }

    fn final_norm(&self) -> Result<Normalization<B>> {
        self.normalization(&format!("{}.weight", self.stem("shared_head_norm", "output_norm")?), 1)
    }

    /// The first stage, for a residual of so many streams.
    pub fn join(&self, streams: usize) -> Result<Box<dyn Stage<B>>> {
        let name = self.load.name("nextn.eh_proj");
        let [left, right] = halves(&self.load.source.tensor(&name)?).within(&name)?;
        let half = |norm: &str, matrix: Tensor| -> Result<_> {
            let norm = self.normalization(&self.load.name(norm), streams)?;
            Ok((norm, self.load.backend.stack(vec![matrix; streams]).within(&name)?))
        };
        Ok(Box::new(Join {
            embedding: Embedding { table: self.linear("embed_tokens", "token_embd")?, copies: streams },
            halves: [half("nextn.enorm", left)?, half("nextn.hnorm", right)?],
        }))
    }

    pub fn head(&self, scale: f32) -> Result<Head<B>> {
        Ok(Head { norm: self.final_norm()?, output: self.linear("shared_head_head", self.output)?, scale })
    }

    /// The whole head, where the residual is one stream and is taken after the final norm.
    pub fn around(&self, block: Vec<Box<dyn Stage<B>>>, logit_scale: f32) -> Result<DraftHead<B>> {
        Ok(DraftHead {
            stages: [self.join(1)?].into_iter().chain(block).collect(),
            output: Box::new(self.head(logit_scale)?),
            seeds: Seeds(Some([self.normalization("output_norm.weight", 1)?, self.final_norm()?])),
        })
    }
}

/// The left and the right columns, in the matrix's own type unless the cut falls inside a block.
fn halves(matrix: &Tensor) -> Result<[Tensor; 2]> {
    let (rows, columns) = (matrix.rows(), matrix.columns() / 2);
    if !matrix.encoding().fills_blocks(columns) {
        return halves(&Tensor::from_f32(matrix.shape().to_vec(), &matrix.to_f32())?);
    }
    let sorted = matrix.reshaped(vec![2 * rows, columns])?.reordered(|row| 2 * (row % rows) + row / rows);
    let sorted = sorted.with_scales(matrix.scales().to_vec())?;
    Ok([sorted.slice(0..rows), sorted.slice(rows..2 * rows)])
}

/// `W [norm(embedding) | norm(seed)]` for each stream, as a sum over the two halves of `W`.
struct Join<B: Backend> {
    embedding: Embedding<B>,
    halves: [(Normalization<B>, B::Stack); 2],
}

impl<B: Backend> Stage<B> for Join<B> {
    fn forward(&self, pass: &mut Pass<B>, seeds: B::Buf, _: &mut [&mut State<B>]) -> Flow<B::Buf> {
        let backend = pass.backend;
        let project = |half: usize, x: &B::Buf| {
            let (norm, matrices) = &self.halves[half];
            backend.grouped_matmul(&norm.apply(backend, x)?, matrices)
        };
        let mut joined = project(1, &seeds)?;
        let embedded = self.embedding.forward(pass, seeds, &mut [])?;
        backend.add(&mut joined, &project(0, &embedded)?, 1.0)?;
        Ok(joined)
    }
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
