//! Launches that make a cache's entries, and for the lightning indexer that picks among them.

use denforge_formats::Result;

use super::launch::Fields;
use super::sequences::RingRows;
use super::{Buffer, Cuda};
use crate::{Batch, Candidates, Compressor, Indexer, Pairing, padded};

impl Cuda {
    pub(super) fn pool_groups(
        &self,
        [values, gates]: [&Buffer; 2],
        compressor: &Compressor<Buffer>,
        batch: &Batch,
        states: &[[&mut Buffer; 2]],
    ) -> Result<()> {
        let Compressor { ratio, overlaps, position_bias, norm, epsilon, rope } = compressor;
        let stride = padded(rope.head_dim);
        for [ring, entries] in states {
            assert!((ring.rows, ring.columns) == compressor.ring_shape() && entries.columns == stride);
            assert!(ring.columns == 2 * values.columns && values.len() == gates.len());
            self.replayable_before(entries.rows * ratio);
        }
        let groups =
            self.sequences(batch, states.iter().map(|[ring, entries]| [Some(&**ring), Some(&**entries)]))?;
        let kernel = self.kernel("compress")?;
        let rotation = self.rotation(rope)?;
        let [position_bias, norm] = [position_bias, norm].map(Option::as_ref);
        let in_halves = rope.pairing == Pairing::Halves;
        let fields =
            Fields(&[values, gates, &position_bias, &norm, ratio, overlaps, &in_halves, &stride, epsilon]);
        for group in &groups {
            let grid = [group.rows.div_ceil(*ratio), 1, group.count];
            self.launch(&kernel, grid, &[&fields, &rotation, group])?;
        }
        self.remember(RingRows::of(values, Some(gates)), 2 * values.columns, &groups)
    }

    pub(super) fn append_entries(
        &self,
        rows: &Buffer,
        ratio: usize,
        batch: &Batch,
        entries: &[&mut Buffer],
    ) -> Result<()> {
        let stride = padded(rows.columns);
        for entries in entries {
            assert_eq!(entries.columns, stride);
            self.replayable_before(entries.rows * ratio);
        }
        let kernel = self.kernel("store_entries")?;
        for group in self.sequences(batch, entries.iter().map(|entries| [None, Some(&**entries)]))? {
            let grid = [group.rows, rows.columns.div_ceil(kernel.rows), group.count];
            self.launch(&kernel, grid, &[rows, &rows.columns, &stride, &ratio, &group])?;
        }
        Ok(())
    }

    pub(super) fn rows_before(&self, x: &Buffer, batch: &Batch, rings: &[&mut Buffer]) -> Result<Buffer> {
        assert!(rings.iter().all(|ring| ring.len() == x.columns));
        let out = self.buffer(x.rows, x.columns)?;
        let kernel = self.kernel("previous_rows")?;
        let groups = self.sequences(batch, rings.iter().map(|ring| [Some(&**ring), None]))?;
        for group in &groups {
            let grid = [group.rows, x.columns.div_ceil(kernel.rows), group.count];
            self.launch(&kernel, grid, &[x, &out, &x.columns, group])?;
        }
        self.remember(RingRows::of(x, None), x.columns, &groups).map(|()| out)
    }

    pub(super) fn best_entries(
        &self,
        [queries, weights]: [&Buffer; 2],
        indexer: Indexer,
        among: Option<Candidates<Buffer>>,
        batch: &Batch,
        entries: &[&Buffer],
    ) -> Result<Buffer> {
        let Indexer { ratio, top_k, run } = indexer;
        let heads = weights.columns;
        let head_dim = queries.columns / heads;
        assert!(entries.iter().all(|entries| entries.columns == padded(head_dim)));
        // A single token's launch may be replayed at any later position.
        let last = batch.positions.iter().max().filter(|_| queries.rows > 1);
        let room = entries.iter().map(|entries| entries.rows).max().unwrap_or(0);
        let visible = last.map_or(room, |&last| room.min((last as usize + 1) / ratio));
        let scored = if indexer.choices(visible) > top_k { visible } else { 0 };

        let scores = self.buffer(queries.rows, scored)?;
        let out = self.buffer(queries.rows, top_k)?;
        let sizes = [heads, head_dim, padded(head_dim), scored, ratio, top_k, run.unwrap_or(0)];
        let candidates = among.as_ref().map(|among| among.runs);
        let candidate_sizes = among.as_ref().map_or([0; 2], |among| [among.runs.columns, among.length]);
        let indexer = Fields(&[queries, weights, &candidates, &scores, &out, &sizes, &candidate_sizes]);
        let scoring = self.kernel("score_entries")?;
        let keeping = self.kernel("keep_entries")?;
        let shares = scored
            .div_ceil(scoring.rows)
            .min((8 * self.device.card.multiprocessors).div_ceil(queries.rows.max(1)));
        for group in self.sequences(batch, entries.iter().map(|&entries| [None, Some(entries)]))? {
            self.launch(&scoring, [group.rows, shares, group.count], &[&indexer, &group])?;
            self.launch(&keeping, [group.rows, 1, group.count], &[&indexer, &group])?;
        }
        Ok(out)
    }
}
