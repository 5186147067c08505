//! Which errors in attention's queries and keys change its scores. An error in a query counts as far as
//! it points along the keys that it meets, and the other way round. An error in a value counts
//! as far as it survives attention's average.

use denforge_formats::Result;
use denforge_kernels::{Backend, Batch, HeadShape, Softmax};

use super::{Attention, HeadProjection, OutputGates};
use crate::pass::Probes;

/// Attention falls off about as `1 / (distance + NEAR)`, up to `FAR`.
const NEAR: f32 = 2.0;
const FAR: f32 = 256.0;
/// The heads that average the inputs of one batch.
const AVERAGED_HEADS: usize = 4;

/// Gives each row, for its position, a distance from a query back to a key.
fn at_distances(batch: &Batch) -> Batch {
    let distance = |row: usize| {
        let spread = (row as f32 * 0.618_034).fract();
        (NEAR * (1.0 + FAR / NEAR).powf(spread) - NEAR) as u32
    };
    let rows = batch.tokens.len();
    Batch {
        tokens: batch.tokens.clone(),
        positions: (0..rows).map(distance).collect(),
        lengths: vec![1; rows],
    }
}

/// Only differences of keys matter. Half are taken from the first token's, where attention rests.
fn key_differences<B: Backend>(backend: &B, mut keys: B::Buf) -> Result<B::Buf> {
    let rows = backend.shape(&keys).0;
    let others: Vec<_> =
        (0..rows).map(|row| if row % 2 == 0 { 0 } else { (row + rows / 3) % rows }).collect();
    let others = backend.select_rows(&keys, &others)?;
    backend.add(&mut keys, &others, -1.0)?;
    Ok(keys)
}

impl<B: Backend> Attention<B> {
    /// `queries` and `keys` are normalised, but not yet rotated.
    pub(super) fn directions(
        &self,
        backend: &B,
        batch: &Batch,
        k: &HeadProjection<B>,
        [mut queries, keys]: [B::Buf; 2],
    ) -> Result<Vec<Probes<B::Buf>>> {
        let mut keys = key_differences(backend, keys)?;
        if let Some(rope) = k.rope() {
            let batch = at_distances(batch);
            backend.rope(&mut queries, rope, &batch)?;
            backend.rope(&mut keys, &rope.reversed(), &batch)?;
        }
        let queries = backend.download(&queries)?;
        let keys = backend.download(&keys)?;
        let HeadShape { heads, kv_heads, head_dim: size } = self.heads;
        // A norm's weight scales the errors that pass through it.
        let gains = |projection: &HeadProjection<B>| match &projection.norm {
            Some(norm) => backend.download(&norm.weight).map(|weight| weight.to_vec()),
            None => Ok(vec![1.0; heads * size]),
        };
        let query_gains = gains(&self.q)?;
        let key_gains = gains(k)?;
        let sharing = heads / kv_heads;
        // A query's gates follow it, and do not reach the scores.
        let query_block = if self.gates == OutputGates::InQueries { 2 * size } else { size };
        let of_query = |head: usize| {
            let met = keys.chunks_exact(size).skip(head / sharing).step_by(kv_heads);
            met.flat_map(|key| {
                scaled(key, &query_gains[head * size..][..size])
                    .chain(std::iter::repeat(0.0))
                    .take(query_block)
            })
            .collect()
        };
        let of_key = |head: usize| {
            let met = queries.chunks_exact(sharing * size).skip(head).step_by(kv_heads);
            met.flat_map(|queries| scaled(queries, &key_gains[head * size..][..size])).collect()
        };
        Ok(vec![
            Probes::Directions {
                weight: self.q.linear.name.clone(),
                block: query_block,
                directions: (0..heads).map(of_query).collect(),
            },
            Probes::Directions {
                weight: k.linear.name.clone(),
                block: size,
                directions: (0..kv_heads).map(of_key).collect(),
            },
        ])
    }

    /// The layer's input `x`, averaged as some heads average their values. The rows may be far fewer than
    /// all heads would give, since each batch takes other heads. `queries` and `keys` are not yet rotated.
    pub(super) fn averages(
        &self,
        backend: &B,
        batch: &Batch,
        x: &B::Buf,
        [queries, keys]: [&B::Buf; 2],
    ) -> Result<Option<Vec<B::Buf>>> {
        let HeadShape { heads, kv_heads, head_dim } = self.heads;
        let width = backend.shape(x).1;
        if !width.is_multiple_of(head_dim) {
            return Ok(None);
        }
        // Each slice of `x` poses as the value of a copy of one head.
        let copies = width / head_dim;
        let shape = HeadShape { heads: copies, kv_heads: copies, head_dim };
        let copied = |all: &B::Buf, head: usize| {
            let own =
                backend.select_columns(all, head * head_dim..(head + 1) * head_dim, backend.shape(all).1)?;
            let mut copied = backend.join_columns(&vec![&own; copies])?;
            self.q.rope().iter().try_for_each(|rope| backend.rope(&mut copied, rope, batch)).map(|()| copied)
        };
        let stride = heads.div_ceil(AVERAGED_HEADS);
        let first = batch.tokens.iter().map(|&token| token as usize).sum::<usize>() % stride;
        let mut rows = Vec::new();
        for head in (first..heads).step_by(stride) {
            let query = copied(queries, head)?;
            let key = copied(keys, head / (heads / kv_heads))?;
            let caches = batch.lengths.iter().map(|&length| backend.kv_cache(shape, None, length));
            let mut caches = caches.collect::<Result<Vec<_>>>()?;
            let mut caches: Vec<_> = caches.iter_mut().collect();
            rows.push(backend.attention(
                [&query, &key, x],
                &Softmax::plain(self.scale),
                batch,
                &mut caches,
            )?);
        }
        Ok(Some(rows))
    }
}

fn scaled(heads: &[f32], gains: &[f32]) -> impl Iterator<Item = f32> {
    heads.iter().zip(gains.iter().cycle()).map(|(value, gain)| value * gain)
}

#[cfg(test)]
mod tests {
    use denforge_formats::Tensor;
    use denforge_kernels::{Activations, Cpu, Isa, Rope};

    use super::*;
    use crate::layers::KeySource;
    use crate::layers::attention::Rotation;
    use crate::pass::Linear;

    #[test]
    fn a_direction_gives_the_score_at_its_distance_and_an_average_is_attentions() {
        const ROWS: usize = 6;
        let cpu = Cpu::new(Isa::best(), Activations::F32);
        let mut batch = Batch::default();
        batch.push(&[0; ROWS], 0);
        let linear = |name: &str| {
            let weight = cpu.matrix(Tensor::from_f32(vec![1, 1], &[0.0]).unwrap()).unwrap();
            Linear { name: name.into(), weight, bias: None }
        };
        let rotation = Some(Rotation { rope: Rope { frequencies: vec![0.1], ..Rope::none(2) }, long: None });
        let attention = Attention::<Cpu> {
            q: HeadProjection { linear: linear("q"), norm: None, rotation: rotation.clone() },
            gate: None,
            indexer: None,
            k: None,
            v: None,
            keys: KeySource::Projected,
            output: linear("output"),
            heads: HeadShape { heads: 4, kv_heads: 2, head_dim: 2 },
            scale: 1.0,
            value_norm: None,
            gates: OutputGates::InQueries,
            sinks: None,
        };
        // Each head lies along the first axis, with a length of its own.
        let heads = |count: usize| {
            let values = (0..ROWS * count).flat_map(|at| [(at * at) as f32, 0.0]);
            cpu.upload(&values.collect::<Vec<_>>(), 2 * count).unwrap()
        };
        let k = HeadProjection { linear: linear("k"), norm: None, rotation };
        let probes = attention.directions(&cpu, &batch, &k, [heads(4), heads(2)]).unwrap();
        let probes = [0, 1].map(|at| match &probes[at] {
            Probes::Directions { weight, block, directions } => ((weight.as_str(), *block), directions),
            Probes::Averages { .. } => panic!("not a direction"),
        });
        assert_eq!(probes.map(|probe| probe.0), [("q", 4), ("k", 2)]);

        let row = 4;
        let head = 3;
        let (sin, cos) = (0.1 * at_distances(&batch).positions[row] as f32).sin_cos();
        assert!(sin.abs() > 0.1);
        let near =
            |found: &[f32], wanted: &[f32]| found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-3);
        let query = 19.0 * 19.0;
        let key = 9.0 * 9.0 - 1.0;
        assert!(near(&probes[0].1[head][4 * row..], &[key * cos, -key * sin, 0.0, 0.0]));
        assert!(near(&probes[1].1[head / 2][4 * row + 2..], &[query * cos, query * sin]));

        // With keys of zero, every head takes the plain mean of the rows so far.
        let x = heads(3);
        let keys = cpu.zeros(ROWS, 4).unwrap();
        let rows = attention.averages(&cpu, &batch, &x, [&heads(4), &keys]).unwrap().unwrap();
        assert!(rows.len() == 4 && rows[3].len() == ROWS * 6);
        assert!(near(&rows[3][6..], &[4.5, 0.0, 8.5, 0.0, 14.5, 0.0]));
    }
}
