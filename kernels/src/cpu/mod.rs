//! The CPU back end: threaded through rayon, with the instruction set chosen at run time.
//!
//! Work is split so that no sum depends on the split: results are the same for any thread count.

mod attention;
mod cache;
mod compressor;
mod delta;
mod divergence;
mod drawing;
mod extents;
mod heads;
pub mod indexer;
mod matmul;
mod packing;
mod pages;
mod primitives;
mod rope;
mod routing;
mod rowwise;
mod sequences;
mod shared_attention;
mod simd;
mod ssm;
mod streams;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use denforge_formats::{Fp4Scale, Result, Tensor, ensure};

use crate::{
    Activations, Backend, Batch, Candidates, Compressor, Convolution, CrossSum, DeltaRule, Divergence, Gate,
    HeadShape, HyperConnection, Indexer, InputRules, Multiplication, Norm, Pick, Placement, Rope, Router,
    Routes, Scan, SharedAttention, SharedCache, Softmax, Swiglu, Usage,
};
pub use cache::KvCache;
use matmul::experts::Slots;
use matmul::fp4_rounding;
pub use matmul::fp4_rounding::nearest_scale_code;
pub use matmul::rounding::{meets_long_blocks, round_to_long_blocks};
pub use primitives::buffer::{Buffer, limit_idle_bytes};
pub use primitives::lanes;
pub use routing::router_scores;
pub use simd::Isa;

#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    rules: InputRules,
    placement: Placement,
    rotations: Arc<rope::Tables>,
    packed_entries_read: Arc<AtomicU64>,
}

impl Cpu {
    pub fn new(isa: Isa, activations: Activations) -> Self {
        Self {
            isa,
            rules: InputRules::fixed(activations),
            placement: Placement::default(),
            rotations: Arc::default(),
            packed_entries_read: Arc::default(),
        }
    }

    fn fp4(&self, weight: &Tensor, is_routed: bool, tokens: usize) -> Option<Fp4Scale> {
        self.rules.fp4(Multiplication { encoding: weight.encoding(), mark: weight.mark(), is_routed, tokens })
    }

    fn rounded<'a>(&self, x: &'a Buffer, width: usize, fp4: Option<Fp4Scale>) -> Cow<'a, Buffer> {
        fp4.map_or(Cow::Borrowed(x), |scale| Cow::Owned(fp4_rounding::round_trip(self.isa, x, width, scale)))
    }

    pub(crate) fn multiply_routed<const N: usize>(
        &self,
        x: &Buffer,
        routes: &Routes<Buffer>,
        experts: [&Vec<Tensor>; N],
        fp4: Option<Fp4Scale>,
    ) -> [Buffer; N] {
        let x = self.rounded(x, x.columns(), fp4);
        let slots = routes.experts.len();
        let input = |slot| x.row(slot / (slots / x.rows()));
        let expert = |slot: usize| routes.experts[slot] as usize;
        let slots =
            Slots { tokens: routes.experts.rows(), per_token: routes.experts.columns(), input, expert };
        matmul::experts::multiply(self.isa, self.input_rules(), slots, experts.map(Vec::as_slice))
    }
}

impl Backend for Cpu {
    type Buf = Buffer;
    type Matrix = Tensor;
    type Stack = Vec<Tensor>;
    type KvCache = KvCache;
    type Recording = ();

    fn name(&self) -> String {
        "cpu".to_owned()
    }

    fn input_rules(&self) -> InputRules {
        self.rules
    }

    fn with_input_rules(&self, rules: InputRules) -> Self {
        Self { rules, ..self.clone() }
    }

    fn placement(&self) -> Placement {
        self.placement
    }

    fn with_placement(&self, placement: Placement) -> Self {
        Self { placement, ..self.clone() }
    }

    fn usage(&self) -> Result<Usage> {
        let packed_entries_read = self.packed_entries_read.load(Ordering::Relaxed);
        Ok(Usage { bytes: denforge_platform::memory::resident(), packed_entries_read, ..Usage::default() })
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Buffer> {
        Ok(Buffer::zeros(rows, columns))
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Buffer> {
        let mut x = Buffer::new(values.len() / columns, columns);
        x.copy_from_slice(values);
        Ok(x)
    }

    fn download<'a>(&self, x: &'a Buffer) -> Result<Cow<'a, [f32]>> {
        Ok(Cow::Borrowed(x))
    }

    fn copy(&self, x: &Buffer) -> Result<Buffer> {
        Ok(x.clone())
    }

    fn shape(&self, x: &Buffer) -> (usize, usize) {
        (x.rows(), x.columns())
    }

    fn reserved(&self, planned: usize, columns: usize) -> Result<Buffer> {
        Ok(Buffer::reserved(planned, columns))
    }

    fn grow(&self, x: &mut Buffer, rows: usize) -> Result<()> {
        x.grow(rows)
    }

    fn select_rows(&self, x: &Buffer, rows: &[usize]) -> Result<Buffer> {
        let mut out = Buffer::new(rows.len(), x.columns());
        out.for_each_row(self.isa, |index, row| row.copy_from_slice(x.row(rows[index])));
        Ok(out)
    }

    fn pick_rows(&self, parts: &[&Buffer], picks: &[Pick]) -> Result<Buffer> {
        let mut out = Buffer::new(picks.len(), parts[0].columns());
        out.for_each_row(
            self.isa,
            #[inline(always)]
            |index, out| {
                let Pick { part, row, weight } = picks[index];
                for (out, value) in out.iter_mut().zip(parts[part].row(row)) {
                    *out = weight * value;
                }
            },
        );
        Ok(out)
    }

    fn row_peaks(&self, x: &Buffer) -> Result<Buffer> {
        Ok(extents::row_peaks(self.isa, x))
    }

    fn limit_rows(&self, x: &mut Buffer, times: f32) -> Result<()> {
        extents::limit_rows(self.isa, x, times);
        Ok(())
    }

    fn select_columns(&self, x: &Buffer, columns: Range<usize>, period: usize) -> Result<Buffer> {
        Ok(rowwise::select_columns(self.isa, x, columns, period))
    }

    fn join_columns(&self, parts: &[&Buffer]) -> Result<Buffer> {
        Ok(rowwise::join_columns(self.isa, parts))
    }

    fn reshape(&self, x: Buffer, columns: usize) -> Buffer {
        x.reshaped(columns)
    }

    fn matrix(&self, tensor: Tensor) -> Result<Tensor> {
        let encoding = tensor.encoding();
        ensure!(encoding.is_decodable(), "denforge cannot compute with {encoding}");
        ensure!(tensor.shape().len() == 2, "its shape {:?} is not that of a matrix", tensor.shape());
        Ok(tensor)
    }

    fn stack(&self, matrices: Vec<Tensor>) -> Result<Vec<Tensor>> {
        matrices.into_iter().map(|matrix| self.matrix(matrix)).collect()
    }

    fn kv_cache(&self, shape: HeadShape, window: Option<usize>, planned: usize) -> Result<KvCache> {
        Ok(KvCache::new(shape, window, self.placement.kv, planned))
    }

    fn copy_kv_cache(&self, cache: &KvCache) -> Result<KvCache> {
        Ok(cache.clone())
    }

    fn fill_kv_cache(&self, cache: &mut KvCache, positions: Range<usize>) -> Result<()> {
        // A page of memory counts only once it has been written to.
        let rows = vec![1.0; positions.len() * cache.shape.kv_heads * cache.shape.head_dim];
        cache.store(self.isa, positions.clone(), [&rows, &rows])?;
        cache.forget(positions.end);
        Ok(())
    }

    fn resident_bytes(&self, x: &Buffer) -> usize {
        x.resident_bytes()
    }

    fn resident_cache_bytes(&self, cache: &KvCache) -> usize {
        cache.resident_bytes()
    }

    fn embed(&self, table: &Tensor, batch: &Batch, copies: usize) -> Result<Buffer> {
        let width = table.columns();
        let mut out = Buffer::new(batch.tokens.len(), copies * width);
        out.for_each_row(self.isa, |index, row| {
            table.decode_rows(batch.tokens[index] as usize, &mut row[..width]);
            (1..copies).for_each(|copy| row.copy_within(..width, copy * width));
        });
        Ok(out)
    }

    fn matmul<const N: usize>(&self, x: &Buffer, weights: [&Tensor; N]) -> Result<[Buffer; N]> {
        let multiply_alone = |weight, fp4| {
            let [out] =
                matmul::multiply(self.isa, self.input_rules(), &self.rounded(x, x.columns(), fp4), [weight]);
            out
        };
        let fp4 = weights.map(|weight| self.fp4(weight, false, x.rows()));
        if fp4.iter().any(|other| *other != fp4[0]) {
            return Ok(std::array::from_fn(|index| multiply_alone(weights[index], fp4[index])));
        }
        Ok(matmul::multiply(self.isa, self.input_rules(), &self.rounded(x, x.columns(), fp4[0]), weights))
    }

    fn grouped_matmul(&self, x: &Buffer, weights: &Vec<Tensor>) -> Result<Buffer> {
        let groups = weights.len();
        let width = weights[0].columns();
        assert_eq!(x.columns(), groups * width);
        let x = self.rounded(x, width, self.fp4(&weights[0], false, x.rows()));
        let input = |slot: usize| &x[slot * width..][..width];
        let slots = Slots { tokens: x.rows(), per_token: groups, input, expert: |slot| slot % groups };
        let [out] = matmul::experts::multiply(self.isa, self.input_rules(), slots, [weights]);
        Ok(out.reshaped(groups * weights[0].rows()))
    }

    fn norm(&self, x: &Buffer, weight: Option<&Buffer>, norm: Norm) -> Result<Buffer> {
        Ok(rowwise::norm(self.isa, x, weight, norm))
    }

    fn add(&self, x: &mut Buffer, y: &Buffer, factor: f32) -> Result<()> {
        rowwise::add(self.isa, x, y, factor);
        Ok(())
    }

    fn scale(&self, x: &mut Buffer, factor: f32) -> Result<()> {
        rowwise::scale(self.isa, x, factor);
        Ok(())
    }

    fn transpose(&self, x: &Buffer) -> Result<Buffer> {
        Ok(matmul::dense::transpose(x))
    }

    fn add_sums(&self, x: &Buffer, gram: Option<&mut Buffer>, cross: Option<CrossSum<Buffer>>) -> Result<()> {
        matmul::dense::add_sums(self.isa, self.activations(), x, gram, cross);
        Ok(())
    }

    fn swiglu(&self, gate: &mut Buffer, up: &Buffer, swiglu: Swiglu) -> Result<()> {
        rowwise::swiglu(self.isa, gate, up, swiglu);
        Ok(())
    }

    fn gate(&self, x: &mut Buffer, gates: &Buffer, gate: Gate) -> Result<()> {
        rowwise::gate(self.isa, x, gates, gate);
        Ok(())
    }

    fn soft_cap(&self, x: &mut Buffer, cap: f32) -> Result<()> {
        rowwise::soft_cap(self.isa, x, cap);
        Ok(())
    }

    fn rope(&self, x: &mut Buffer, rope: &Rope, batch: &Batch) -> Result<()> {
        self.rotations.rotate(self.isa, x, rope, &batch.positions);
        Ok(())
    }

    fn attention(
        &self,
        qkv: [&Buffer; 3],
        softmax: &Softmax<Buffer>,
        batch: &Batch,
        caches: &mut [&mut KvCache],
    ) -> Result<Buffer> {
        attention::attend(self.isa, &self.packed_entries_read, qkv, softmax, batch, caches)
    }

    fn route(
        &self,
        logits: &Buffer,
        router: &Router<Buffer>,
        fixed: Option<Buffer>,
    ) -> Result<Routes<Buffer>> {
        Ok(routing::route(self.isa, logits, router, fixed))
    }

    fn expert_matmul<const N: usize>(
        &self,
        x: &Buffer,
        routes: &Routes<Buffer>,
        experts: [&Vec<Tensor>; N],
    ) -> Result<[Buffer; N]> {
        let fp4 = experts.map(|stack| self.fp4(&stack[0], true, routes.experts.rows()));
        if fp4.iter().any(|other| *other != fp4[0]) {
            return Ok(std::array::from_fn(|index| {
                let [out] = self.multiply_routed(x, routes, [experts[index]], fp4[index]);
                out
            }));
        }
        Ok(self.multiply_routed(x, routes, experts, fp4[0]))
    }

    fn add_expert_biases(&self, slots: &mut Buffer, biases: &Buffer, routes: &Routes<Buffer>) -> Result<()> {
        routing::add_biases(self.isa, slots, biases, routes);
        Ok(())
    }

    fn join_slots(&self, slots: &Buffer, routes: &Routes<Buffer>) -> Result<Buffer> {
        Ok(routing::join_slots(self.isa, slots, routes))
    }

    fn convolve(
        &self,
        x: &Buffer,
        convolution: &Convolution<Buffer>,
        batch: &Batch,
        rings: &mut [&mut Buffer],
    ) -> Result<Buffer> {
        Ok(ssm::convolve(self.isa, x, convolution, batch, rings))
    }

    fn scan(
        &self,
        inputs: [&Buffer; 2],
        scan: &Scan<Buffer>,
        batch: &Batch,
        states: &mut [&mut Buffer],
    ) -> Result<Buffer> {
        Ok(ssm::scan(self.isa, inputs, scan, batch, states))
    }

    fn delta_rule(
        &self,
        inputs: [&Buffer; 3],
        rule: &DeltaRule<Buffer>,
        batch: &Batch,
        states: &mut [&mut Buffer],
    ) -> Result<Buffer> {
        Ok(delta::advance(self.isa, inputs, rule, batch, states))
    }

    fn stream_weights(&self, logits: &mut Buffer, connection: &HyperConnection<Buffer>) -> Result<()> {
        streams::weights(self.isa, logits, connection);
        Ok(())
    }

    fn read_streams(&self, streams: &Buffer, weights: &Buffer) -> Result<Buffer> {
        Ok(streams::read(self.isa, streams, weights))
    }

    fn write_streams(&self, streams: &Buffer, y: &Buffer, weights: &Buffer) -> Result<Buffer> {
        Ok(streams::write(self.isa, streams, y, weights))
    }

    fn average_streams(&self, streams: &Buffer, gates: Option<&Buffer>, count: usize) -> Result<Buffer> {
        Ok(streams::average(self.isa, streams, gates, count))
    }

    fn inject(&self, streams: &mut Buffer, y: &Buffer, logits: &Buffer) -> Result<()> {
        streams::inject(self.isa, streams, y, logits);
        Ok(())
    }

    fn compress(
        &self,
        inputs: [&Buffer; 2],
        compressor: &Compressor<Buffer>,
        batch: &Batch,
        states: &mut [[&mut Buffer; 2]],
    ) -> Result<()> {
        compressor::compress(self.isa, inputs, compressor, batch, states);
        Ok(())
    }

    fn store_entries(
        &self,
        rows: &Buffer,
        ratio: usize,
        batch: &Batch,
        entries: &mut [&mut Buffer],
    ) -> Result<()> {
        sequences::store_entries(rows, ratio, batch, entries);
        Ok(())
    }

    fn previous_rows(&self, x: &Buffer, batch: &Batch, rings: &mut [&mut Buffer]) -> Result<Buffer> {
        Ok(sequences::previous_rows(x, batch, rings))
    }

    fn select_entries(
        &self,
        inputs: [&Buffer; 2],
        indexer: Indexer,
        among: Option<Candidates<Buffer>>,
        batch: &Batch,
        entries: &[&Buffer],
    ) -> Result<Buffer> {
        indexer::select(self.isa, inputs, indexer, among, batch, entries)
    }

    fn positions_in_blocks(&self, selected: &Buffer, length: usize, batch: &Batch) -> Result<Buffer> {
        Ok(indexer::positions_in_blocks(self.isa, selected, length, batch))
    }

    fn shared_attention(
        &self,
        inputs: [&Buffer; 2],
        attention: &SharedAttention<Buffer>,
        selected: Option<&Buffer>,
        batch: &Batch,
        caches: &mut [SharedCache<Buffer>],
    ) -> Result<Buffer> {
        Ok(shared_attention::attend(self.isa, inputs, attention, selected, batch, caches))
    }

    fn draw_tokens(&self, logits: &Buffer, top_p: f32, seeds: &[u64]) -> Result<Vec<u32>> {
        drawing::draw_tokens(self.isa, logits, top_p, seeds)
    }

    fn divergence(&self, reference: &Buffer, candidate: &Buffer, next: &[u32]) -> Result<Vec<Divergence>> {
        Ok(divergence::compare(self.isa, reference, candidate, next))
    }
}
