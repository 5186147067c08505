//! The CUDA back end. It needs only the driver: the kernels in `kernels/cuda` are embedded as PTX.
//!
//! Every operation is queued on one stream, and only downloads wait for it.

mod attention;
mod buffer;
mod cache;
mod driver;
mod entries;
mod event;
mod graph;
mod launch;
mod matmul;
mod memory;
mod modules;
mod offload;
mod overflow;
mod parking;
mod pinned;
mod recurrent;
mod reservation;
mod rows;
pub mod selftest;
mod sequences;
mod sharing;
mod solver;
mod stream;
mod sums;
mod transfer;
mod uploader;
mod weights;

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use denforge_formats::{Encoding, Error, Result, Tensor};

use crate::rounding::RowSolver;
use crate::{
    Activations, Backend, Batch, Candidates, Compressor, Convolution, Counts, CrossSum, DeltaRule,
    Divergence, ExpertHits, Gate, HeadShape, HyperConnection, Indexer, InputRules, Norm, Pairing, Parking,
    Pick, Placement, Rope, Router, Routes, STREAM_WEIGHTS, STREAMS, Scan, SharedAttention, SharedCache,
    Softmax, Swiglu, Usage,
};
use buffer::Buffer;
use cache::KvCache;
use driver::Card;
pub use driver::Unavailable;
use graph::Recording;
use launch::Argument;
use memory::Pool;
use modules::{Kernel, Kernels, Target};
use offload::Waves;
use parking::Lot;
pub use parking::Parked;
use sharing::Uploads;
pub use solver::CardFactor;
use stream::Stream;
use transfer::SentBatch;
use uploader::Uploader;
use weights::Weights;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Device {
    card: Arc<Card>,
    stream: Stream,
    pool: Arc<Pool>,
    kernels: Kernels,
    /// Whether FP4 products go through `mma_fp4`, and are not simulated in F32.
    multiplies_fp4: bool,
    /// The unit that reserved addresses get memory in.
    granule: Option<usize>,
    uploader: Mutex<Uploader>,
    uploads: Mutex<Uploads>,
    lot: Mutex<Lot>,
    codebooks: Mutex<HashMap<Encoding, Buffer>>,
    waves: Mutex<Waves>,
    hits: Mutex<ExpertHits>,
    /// One 64-bit count, which the kernels add to.
    packed_entries_read: Buffer,
    batch: Mutex<SentBatch>,
    replay_limit: AtomicUsize,
    met_limit: AtomicBool,
}

#[derive(Clone)]
pub struct Cuda {
    device: Arc<Device>,
    rules: InputRules,
    placement: Placement,
}

impl Cuda {
    /// Opens a card, with F32 activations.
    pub fn open(index: usize) -> Result<Self, Unavailable> {
        Ok(Self::on(&Arc::new(Card::open(index)?), false)?)
    }

    /// With `portable`, the card gets the kernels for any card, and FP4 goes through the instruction's twin.
    fn on(card: &Arc<Card>, portable: bool) -> Result<Self> {
        let pool = Arc::new(Pool::new(card));
        let kernels = Kernels::new(card, portable);
        let device = Device {
            card: card.clone(),
            stream: Stream::new(card)?,
            multiplies_fp4: portable || kernels.uses(Target::Blackwell),
            kernels,
            granule: reservation::granule(card),
            uploader: Mutex::new(Uploader::new(card)?),
            uploads: Mutex::default(),
            lot: Mutex::new(Lot::new(card)?),
            codebooks: Mutex::default(),
            waves: Mutex::default(),
            hits: Mutex::default(),
            packed_entries_read: pool.buffer(1, 2)?,
            batch: Mutex::new(SentBatch::new(pool.buffer(2, 1)?)),
            pool,
            replay_limit: AtomicUsize::new(0),
            met_limit: AtomicBool::new(false),
        };
        let cuda = Self {
            device: Arc::new(device),
            rules: InputRules::fixed(Activations::F32),
            placement: Placement::default(),
        };
        cuda.clear(&cuda.device.packed_entries_read, 0)?;
        // A driver that cannot compile the kernels should fail here, before any work.
        cuda.kernel("copy_rows")?;
        if cuda.has_fp4() && !cuda.fp4_instruction_agrees()? {
            return Err(Error::environment(format!(
                "the FP4 instruction of {} does not compute what denforge expects; report this, and use --device cpu",
                card.name
            )));
        }
        Ok(cuda)
    }

    /// Whether the last failure was for lack of the card's memory, or at a limit of the kernels.
    pub fn cannot_take_the_model(&self) -> bool {
        self.device.pool.is_exhausted() || self.device.met_limit.load(Ordering::Relaxed)
    }

    /// Refuses a size that the kernels cannot take.
    fn check_limit(&self, what: &str, size: usize, limit: usize) -> Result<()> {
        if size <= limit {
            return Ok(());
        }
        self.device.met_limit.store(true, Ordering::Relaxed);
        Err(Error::environment(format!(
            "the CUDA kernels take {what} of up to {limit}, not {size}; use --device cpu"
        )))
    }

    fn kernel(&self, name: &str) -> Result<Arc<Kernel>> {
        self.device.kernels.get(name)
    }

    fn buffer(&self, rows: usize, columns: usize) -> Result<Buffer> {
        self.device.pool.buffer(rows, columns)
    }
}

impl Backend for Cuda {
    type Buf = Buffer;
    type Matrix = Weights;
    type Stack = Weights;
    type KvCache = KvCache;
    type Recording = Recording;

    const QUEUES_WORK: bool = true;
    const HAS_OWN_MEMORY: bool = true;

    fn name(&self) -> String {
        format!("cuda:{} ({})", self.device.card.index, self.device.card.name)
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
        let budget = placement.offload.budget.map_or(usize::MAX, |bytes| bytes as usize);
        self.device.pool.budget.store(budget, Ordering::Relaxed);
        Self { placement, ..self.clone() }
    }

    fn usage(&self) -> Result<Usage> {
        let packed_entries_read = self.receive(&self.device.packed_entries_read)?[0];
        let [free, total] = self.device.card.memory()?;
        let bytes = Some((total - free) as u64);
        Ok(Usage {
            bytes,
            free_bytes: Some((free + self.device.pool.idle_bytes()) as u64),
            held_bytes: self.device.card.held_bytes.load(Ordering::Relaxed) as u64,
            packed_entries_read,
            experts: *lock(&self.device.hits),
        })
    }

    fn counts(&self) -> Option<Counts> {
        Some(self.device.card.counters.read())
    }

    fn parking(&self) -> Option<&dyn Parking<Buffer>> {
        Some(self)
    }

    fn solver(&self) -> Option<&dyn RowSolver<Sums = Buffer, Factor = CardFactor>> {
        Some(self)
    }

    fn step(
        &self,
        recording: &mut Recording,
        batch: &Batch,
        step: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        self.step_or_replay(recording, batch, step)
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Buffer> {
        let buffer = self.buffer(rows, columns)?;
        // A new state must not be cleared again by each replay.
        self.replayable_before(0);
        self.clear(&buffer, 0).map(|()| buffer)
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Buffer> {
        self.send(values, columns)
    }

    fn download<'a>(&self, x: &'a Buffer) -> Result<Cow<'a, [f32]>> {
        self.receive(x).map(Cow::Owned)
    }

    fn copy(&self, x: &Buffer) -> Result<Buffer> {
        let mut out = self.buffer(x.rows, x.columns)?;
        out.planned = x.planned;
        self.copy_rows(x, 0, x.rows, &out).map(|()| out)
    }

    fn shape(&self, x: &Buffer) -> (usize, usize) {
        (x.rows, x.columns)
    }

    fn reserved(&self, planned: usize, columns: usize) -> Result<Buffer> {
        let mut x = self.buffer(0, columns)?;
        x.planned = planned;
        Ok(x)
    }

    fn grow(&self, x: &mut Buffer, rows: usize) -> Result<()> {
        self.lengthen(x, rows)
    }

    fn select_rows(&self, x: &Buffer, rows: &[usize]) -> Result<Buffer> {
        self.gather(x, rows)
    }

    fn pick_rows(&self, parts: &[&Buffer], picks: &[Pick]) -> Result<Buffer> {
        self.picked(parts, picks)
    }

    fn select_columns(&self, x: &Buffer, columns: Range<usize>, period: usize) -> Result<Buffer> {
        assert!(x.columns.is_multiple_of(period) && columns.end <= period);
        let runs = x.columns / period;
        let width = columns.len();
        let out = self.buffer(x.rows, runs * width)?;
        let arguments: &[&dyn Argument] = &[&x.at(columns.start), &out, &width, &period, &width];
        self.by_rows("copy_columns", [x.rows * runs, width], arguments)?;
        Ok(out)
    }

    fn join_columns(&self, parts: &[&Buffer]) -> Result<Buffer> {
        let out = self.buffer(parts[0].rows, parts.iter().map(|part| part.columns).sum())?;
        let mut first = 0;
        for part in parts {
            assert_eq!(part.rows, out.rows);
            self.paste(part, &out, first)?;
            first += part.columns;
        }
        Ok(out)
    }

    fn reshape(&self, mut x: Buffer, columns: usize) -> Buffer {
        assert!(x.len().is_multiple_of(columns));
        x.rows = x.len() / columns;
        x.columns = columns;
        x
    }

    fn matrix(&self, tensor: Tensor) -> Result<Weights> {
        self.upload_weights(&[tensor])
    }

    fn stack(&self, matrices: Vec<Tensor>) -> Result<Weights> {
        self.upload_weights(&matrices)
    }

    fn experts(&self, matrices: Vec<Tensor>, block: usize) -> Result<Weights> {
        self.upload_experts(matrices, block)
    }

    fn kv_cache(&self, shape: HeadShape, window: Option<usize>, planned: usize) -> Result<KvCache> {
        self.new_cache(shape, window, planned)
    }

    fn copy_kv_cache(&self, cache: &KvCache) -> Result<KvCache> {
        self.copy_cache(cache)
    }

    fn fill_kv_cache(&self, cache: &mut KvCache, positions: Range<usize>) -> Result<()> {
        self.make_room(cache, positions.end)
    }

    fn resident_bytes(&self, x: &Buffer) -> usize {
        x.resident_bytes()
    }

    fn resident_cache_bytes(&self, cache: &KvCache) -> usize {
        cache.resident_bytes()
    }

    fn embed(&self, table: &Weights, batch: &Batch, copies: usize) -> Result<Buffer> {
        let out = self.buffer(batch.tokens.len(), copies * table.view.columns)?;
        let tokens = self.send_batch(batch)?.tokens;
        self.launch(&*self.kernel("embed")?, [out.rows, copies, 1], &[&table.view, &tokens, &out, &copies])
            .map(|()| out)
    }

    fn matmul<const N: usize>(&self, x: &Buffer, weights: [&Weights; N]) -> Result<[Buffer; N]> {
        all(weights.map(|weights| self.multiply(x, weights, None, self.fp4(weights, false, x.rows))))
    }

    fn grouped_matmul(&self, x: &Buffer, weights: &Weights) -> Result<Buffer> {
        let mut out = self.multiply(x, weights, None, self.fp4(weights, false, x.rows))?;
        out.rows = x.rows;
        out.columns = weights.view.matrices * weights.view.rows;
        Ok(out)
    }

    fn norm(&self, x: &Buffer, weight: Option<&Buffer>, norm: Norm) -> Result<Buffer> {
        assert!(x.columns.is_multiple_of(norm.width));
        assert!(weight.is_none_or(|weight| weight.len() == x.columns));
        let out = self.buffer(x.rows, x.columns)?;
        let runs = x.columns / norm.width;
        let Norm { width, epsilon, centred } = &norm;
        self.for_each("normalise", x.rows * runs, &[x, &weight, &out, width, &runs, epsilon, centred])?;
        Ok(out)
    }

    fn add(&self, x: &mut Buffer, y: &Buffer, factor: f32) -> Result<()> {
        assert!(y.columns == x.columns && (y.rows == 1 || y.rows == x.rows));
        let stride = if y.rows == 1 { 0 } else { y.columns };
        self.elementwise("add", x, &[x, y, &x.columns, &stride, &factor])
    }

    fn scale(&self, x: &mut Buffer, factor: f32) -> Result<()> {
        self.elementwise("scale", x, &[x, &x.columns, &factor])
    }

    fn row_peaks(&self, x: &Buffer) -> Result<Buffer> {
        let out = self.buffer(x.rows, 1)?;
        self.for_each("row_peaks", x.rows, &[x, &out, &x.columns]).map(|()| out)
    }

    fn limit_rows(&self, x: &mut Buffer, times: f32) -> Result<()> {
        let norms = self.buffer(x.rows, 1)?;
        self.for_each("row_norms", x.rows, &[x, &norms, &x.columns])?;
        self.for_each("limit_rows", x.rows, &[x, &norms, &x.columns, &times])
    }

    fn transpose(&self, x: &Buffer) -> Result<Buffer> {
        self.transposed(x, x.rows)
    }

    fn add_sums(&self, x: &Buffer, gram: Option<&mut Buffer>, cross: Option<CrossSum<Buffer>>) -> Result<()> {
        self.sum_over_rows(x, gram.as_deref(), cross)
    }

    fn swiglu(&self, gate: &mut Buffer, up: &Buffer, swiglu: Swiglu) -> Result<()> {
        assert_eq!(gate.len(), up.len());
        self.elementwise(
            "swiglu",
            gate,
            &[gate, up, &gate.columns, &swiglu.limit, &swiglu.sharpness, &swiglu.offset],
        )
    }

    fn gate(&self, x: &mut Buffer, gates: &Buffer, gate: Gate) -> Result<()> {
        assert!(gates.rows == x.rows && (gates.columns == 1 || gates.columns == x.columns));
        self.elementwise("gate", x, &[x, gates, &x.columns, &gates.columns, &(gate as usize)])
    }

    fn soft_cap(&self, x: &mut Buffer, cap: f32) -> Result<()> {
        self.elementwise("soft_cap", x, &[x, &x.columns, &cap])
    }

    fn rope(&self, x: &mut Buffer, rope: &Rope, batch: &Batch) -> Result<()> {
        assert!(x.rows == batch.positions.len() && x.columns.is_multiple_of(rope.head_dim));
        let kernel = self.kernel(if rope.pairing == Pairing::Halves { "rotate_halves" } else { "rotate" })?;
        let heads = x.columns / rope.head_dim;
        let grid = [x.rows, (heads * rope.frequencies.len()).div_ceil(kernel.threads), 1];
        self.launch(&kernel, grid, &[x, &self.send_batch(batch)?.positions, &heads, &self.rotation(rope)?])
    }

    fn attention(
        &self,
        qkv: [&Buffer; 3],
        softmax: &Softmax<Buffer>,
        batch: &Batch,
        caches: &mut [&mut KvCache],
    ) -> Result<Buffer> {
        self.attend_own(qkv, softmax, batch, caches)
    }

    fn route(
        &self,
        logits: &Buffer,
        router: &Router<Buffer>,
        fixed: Option<Buffer>,
    ) -> Result<Routes<Buffer>> {
        self.choose_experts(logits, router, fixed)
    }

    fn expert_matmul<const N: usize>(
        &self,
        x: &Buffer,
        routes: &Routes<Buffer>,
        experts: [&Weights; N],
    ) -> Result<[Buffer; N]> {
        self.multiply_experts(x, &routes.experts, experts)
    }

    fn add_expert_biases(&self, slots: &mut Buffer, biases: &Buffer, routes: &Routes<Buffer>) -> Result<()> {
        assert!(slots.rows == routes.experts.len() && slots.columns == biases.columns);
        self.elementwise("add_expert_biases", slots, &[slots, biases, &routes.experts, &slots.columns])
    }

    fn join_slots(&self, slots: &Buffer, routes: &Routes<Buffer>) -> Result<Buffer> {
        let weights = &routes.weights;
        let out = self.buffer(weights.rows, slots.columns)?;
        assert_eq!(slots.rows, weights.len());
        self.elementwise("join_slots", &out, &[slots, weights, &out, &out.columns, &weights.columns])?;
        Ok(out)
    }

    fn convolve(
        &self,
        x: &Buffer,
        convolution: &Convolution<Buffer>,
        batch: &Batch,
        rings: &mut [&mut Buffer],
    ) -> Result<Buffer> {
        self.convolved(x, convolution, batch, rings)
    }

    fn scan(
        &self,
        inputs: [&Buffer; 2],
        scan: &Scan<Buffer>,
        batch: &Batch,
        states: &mut [&mut Buffer],
    ) -> Result<Buffer> {
        self.scanned(inputs, scan, batch, states)
    }

    fn delta_rule(
        &self,
        inputs: [&Buffer; 3],
        rule: &DeltaRule<Buffer>,
        batch: &Batch,
        states: &mut [&mut Buffer],
    ) -> Result<Buffer> {
        self.follow_delta_rule(inputs, rule, batch, states)
    }

    fn stream_weights(&self, logits: &mut Buffer, connection: &HyperConnection<Buffer>) -> Result<()> {
        let HyperConnection { scales, base, iterations, epsilon } = connection;
        assert!([STREAMS, STREAM_WEIGHTS].contains(&logits.columns) && base.len() == logits.columns);
        let Buffer { rows, columns, .. } = *logits;
        self.for_each("stream_weights", rows, &[logits, base, &columns, scales, iterations, epsilon])
    }

    fn read_streams(&self, streams: &Buffer, weights: &Buffer) -> Result<Buffer> {
        assert_eq!(streams.rows, weights.rows);
        let out = self.buffer(streams.rows, streams.columns / STREAMS)?;
        self.elementwise("read_streams", &out, &[streams, weights, &out, &out.columns, &weights.columns])?;
        Ok(out)
    }

    fn write_streams(&self, streams: &Buffer, y: &Buffer, weights: &Buffer) -> Result<Buffer> {
        assert!(streams.len() == STREAMS * y.len() && self.shape(weights) == (y.rows, STREAM_WEIGHTS));
        let out = self.buffer(streams.rows, streams.columns)?;
        self.elementwise("write_streams", y, &[streams, y, weights, &out, &y.columns]).map(|()| out)
    }

    fn average_streams(&self, streams: &Buffer, gates: Option<&Buffer>, count: usize) -> Result<Buffer> {
        assert!(
            streams.columns.is_multiple_of(count) && gates.is_none_or(|gates| gates.len() == streams.len())
        );
        let out = self.buffer(streams.rows, streams.columns / count)?;
        self.elementwise("average_streams", &out, &[streams, &gates, &out, &out.columns, &count])
            .map(|()| out)
    }

    fn inject(&self, streams: &mut Buffer, y: &Buffer, logits: &Buffer) -> Result<()> {
        assert!(streams.len() == logits.columns * y.len() && logits.rows == y.rows);
        self.elementwise("inject", y, &[streams, y, logits, &y.columns, &logits.columns])
    }

    fn compress(
        &self,
        inputs: [&Buffer; 2],
        compressor: &Compressor<Buffer>,
        batch: &Batch,
        states: &mut [[&mut Buffer; 2]],
    ) -> Result<()> {
        self.pool_groups(inputs, compressor, batch, states)
    }

    fn store_entries(
        &self,
        rows: &Buffer,
        ratio: usize,
        batch: &Batch,
        entries: &mut [&mut Buffer],
    ) -> Result<()> {
        self.append_entries(rows, ratio, batch, entries)
    }

    fn previous_rows(&self, x: &Buffer, batch: &Batch, rings: &mut [&mut Buffer]) -> Result<Buffer> {
        self.rows_before(x, batch, rings)
    }

    fn select_entries(
        &self,
        inputs: [&Buffer; 2],
        indexer: Indexer,
        among: Option<Candidates<Buffer>>,
        batch: &Batch,
        entries: &[&Buffer],
    ) -> Result<Buffer> {
        self.best_entries(inputs, indexer, among, batch, entries)
    }

    fn positions_in_blocks(&self, selected: &Buffer, length: usize, batch: &Batch) -> Result<Buffer> {
        let out = self.buffer(selected.rows, (selected.columns + 1) * length - 1)?;
        let positions = self.send_batch(batch)?.positions;
        self.elementwise(
            "positions_in_blocks",
            &out,
            &[selected, &positions, &out, &selected.columns, &length],
        )?;
        Ok(out)
    }

    fn shared_attention(
        &self,
        inputs: [&Buffer; 2],
        attention: &SharedAttention<Buffer>,
        selected: Option<&Buffer>,
        batch: &Batch,
        caches: &mut [SharedCache<Buffer>],
    ) -> Result<Buffer> {
        self.attend_shared(inputs, attention, selected, batch, caches)
    }

    fn draw_tokens(&self, logits: &Buffer, top_p: f32, seeds: &[u64]) -> Result<Vec<u32>> {
        self.drawn(logits, top_p, seeds)
    }

    fn divergence(&self, reference: &Buffer, candidate: &Buffer, next: &[u32]) -> Result<Vec<Divergence>> {
        assert!(reference.len() == candidate.len() && next.len() == reference.rows);
        assert!(next.iter().all(|&token| (token as usize) < reference.columns));
        let next = self.send(next, 1)?;
        let out = self.buffer(next.len(), size_of::<[f64; 4]>() / size_of::<f32>())?;
        self.for_each("divergence", out.rows, &[reference, candidate, &next, &out, &reference.columns])?;
        let rows =
            self.receive::<[f64; 4]>(&out)?.into_iter().map(|[kld, same, reference_loss, candidate_loss]| {
                Divergence { kld, same_top_token: same == 1.0, reference_loss, candidate_loss }
            });
        Ok(rows.collect())
    }
}

/// Every result, or the first error.
fn all<const N: usize>(results: [Result<Buffer>; N]) -> Result<[Buffer; N]> {
    let mut buffers = results.into_iter().collect::<Result<Vec<_>>>()?.into_iter();
    Ok(std::array::from_fn(|_| buffers.next().expect("there are as many buffers as results")))
}
