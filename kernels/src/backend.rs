//! The operations that a forward pass is written in.

use std::borrow::Cow;
use std::ops::Range;

use denforge_formats::{Result, Tensor};

use crate::cuda::CardFactor;
use crate::rounding::RowSolver;
use crate::{
    Activations, Batch, Candidates, Compressor, Convolution, Counts, CrossSum, DeltaRule, Gate, HeadShape,
    HyperConnection, Indexer, InputRules, Norm, Parking, Pick, Placement, Rope, Router, Routes, Scan,
    SharedAttention, SharedCache, Softmax, Swiglu, Usage,
};

/// How two rows of logits differ.
#[derive(Clone, Copy, Debug)]
pub struct Divergence {
    /// KL(reference ‖ candidate), in nats.
    pub kld: f64,
    pub same_top_token: bool,
    /// Negative log-likelihoods of the token that follows.
    pub reference_loss: f64,
    pub candidate_loss: f64,
}

/// A device. Mismatched shapes are a bug in the caller and panic; errors come from the device.
///
/// An operation with a memory takes one cache or state for each sequence of the batch. Caches keep no
/// length: the batch's positions say what is valid, so going back to an earlier position overwrites.
pub trait Backend: Send + Sync + Sized + 'static {
    /// F32 rows on the device, one for each token.
    type Buf: Send + Sync;
    /// A weight matrix, `[outputs, inputs]`, in its stored type.
    type Matrix: Send + Sync;
    /// Matrices of one shape and type, such as a layer's experts.
    type Stack: Send + Sync;
    /// The keys and values of one sequence in one layer.
    type KvCache: Send;
    /// What [`step`](Self::step) keeps of one sequence's last step.
    type Recording: Default + Send;

    /// Whether operations return before they are done, which leaves the caller time to load weights.
    const QUEUES_WORK: bool = false;
    /// Whether weights are copied to memory of its own, from which experts can be offloaded.
    const HAS_OWN_MEMORY: bool = false;

    fn name(&self) -> String;
    fn input_rules(&self) -> InputRules;
    fn with_input_rules(&self, rules: InputRules) -> Self;
    fn activations(&self) -> Activations {
        self.input_rules().activations
    }
    /// The same device with other activations, whatever the weights' marks say.
    fn with_activations(&self, activations: Activations) -> Self {
        self.with_input_rules(InputRules::fixed(activations))
    }
    fn placement(&self) -> Placement;
    /// The same device, for caches and experts that are yet to be made. A budget binds the whole device.
    fn with_placement(&self, placement: Placement) -> Self;
    fn usage(&self) -> Result<Usage>;
    /// `None` for the CPU.
    fn counts(&self) -> Option<Counts> {
        None
    }
    /// `None` unless it has memory of its own.
    fn parking(&self) -> Option<&dyn Parking<Self::Buf>> {
        None
    }
    /// What rounds weights on this device. With `None`, the host does.
    fn solver(&self) -> Option<&dyn RowSolver<Sums = Self::Buf, Factor = CardFactor>> {
        None
    }

    /// Runs `step`, a whole forward pass of one sequence, or repeats its work for this batch without calling
    /// it. So `step` must do the same at every position, except that a state may grow once it is full;
    /// and whoever replaces the sequence's states must reset the recording.
    fn step(
        &self,
        _recording: &mut Self::Recording,
        _batch: &Batch,
        step: impl FnOnce() -> Result<Self::Buf>,
    ) -> Result<Self::Buf> {
        step()
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Self::Buf>;
    fn upload(&self, values: &[f32], columns: usize) -> Result<Self::Buf>;
    fn download<'a>(&self, x: &'a Self::Buf) -> Result<Cow<'a, [f32]>>;
    fn copy(&self, x: &Self::Buf) -> Result<Self::Buf>;
    /// Rows and columns.
    fn shape(&self, x: &Self::Buf) -> (usize, usize);
    /// A buffer with no rows yet, which takes memory only as it grows. Up to `planned` rows it need not move.
    fn reserved(&self, planned: usize, columns: usize) -> Result<Self::Buf>;
    /// Lengthens `x` with zeros, to at least `rows`.
    fn grow(&self, x: &mut Self::Buf, rows: usize) -> Result<()>;
    fn select_rows(&self, x: &Self::Buf, rows: &[usize]) -> Result<Self::Buf>;
    /// A row for each pick. The parts have rows of one length.
    fn pick_rows(&self, parts: &[&Self::Buf], picks: &[Pick]) -> Result<Self::Buf>;
    /// Cuts each row into runs of `period` values, and keeps the `columns` of each.
    fn select_columns(&self, x: &Self::Buf, columns: Range<usize>, period: usize) -> Result<Self::Buf>;
    /// The parts side by side.
    fn join_columns(&self, parts: &[&Self::Buf]) -> Result<Self::Buf>;
    /// The same values in rows of another length.
    fn reshape(&self, x: Self::Buf, columns: usize) -> Self::Buf;
    fn matrix(&self, tensor: Tensor) -> Result<Self::Matrix>;
    fn stack(&self, matrices: Vec<Tensor>) -> Result<Self::Stack>;
    /// A block's routed experts, as a stack that is only for [`expert_matmul`](Self::expert_matmul).
    fn experts(&self, matrices: Vec<Tensor>, _block: usize) -> Result<Self::Stack> {
        self.stack(matrices)
    }
    /// Reserves room for `planned` positions and grows past them. With a window, a position sees only that
    /// many, its own included, and older ones are forgotten. It keeps the format of this placement.
    fn kv_cache(&self, shape: HeadShape, window: Option<usize>, planned: usize) -> Result<Self::KvCache>;
    fn copy_kv_cache(&self, cache: &Self::KvCache) -> Result<Self::KvCache>;
    /// Has the cache take the memory that its next positions would. What they hold is unspecified.
    fn fill_kv_cache(&self, cache: &mut Self::KvCache, positions: Range<usize>) -> Result<()>;
    /// The memory that these take now, as opposed to the addresses that they have reserved.
    fn resident_bytes(&self, x: &Self::Buf) -> usize;
    fn resident_cache_bytes(&self, cache: &Self::KvCache) -> usize;

    /// The rows of `table` that the batch's tokens name, each `copies` times side by side.
    fn embed(&self, table: &Self::Matrix, batch: &Batch, copies: usize) -> Result<Self::Buf>;
    /// `x · Wᵀ` for each weight. Taking them together lets them share work on `x`.
    fn matmul<const N: usize>(&self, x: &Self::Buf, weights: [&Self::Matrix; N]) -> Result<[Self::Buf; N]>;
    /// Cuts each row into as many slices as there are matrices, multiplies each by its own, and joins them.
    fn grouped_matmul(&self, x: &Self::Buf, weights: &Self::Stack) -> Result<Self::Buf>;
    /// `weight` is as long as a whole row.
    fn norm(&self, x: &Self::Buf, weight: Option<&Self::Buf>, norm: Norm) -> Result<Self::Buf>;
    /// `x += factor * y`, where a single row of `y` serves every row of `x`.
    fn add(&self, x: &mut Self::Buf, y: &Self::Buf, factor: f32) -> Result<()>;
    fn scale(&self, x: &mut Self::Buf, factor: f32) -> Result<()>;
    /// One column, with the largest magnitude in each row. NaN is the largest of all.
    fn row_peaks(&self, x: &Self::Buf) -> Result<Self::Buf>;
    /// Shortens the rows whose norm is over so many `times` the geometric mean of those that are not zero.
    fn limit_rows(&self, x: &mut Self::Buf, times: f32) -> Result<()>;
    fn transpose(&self, x: &Self::Buf) -> Result<Self::Buf>;
    /// Sums over the rows of `x`: `gram += xᵀ x`, whose part below the diagonal is left unspecified, and
    /// `sum += xᵀ errors`. Unless the activations are F32, each term may be a few percent off.
    fn add_sums(
        &self,
        x: &Self::Buf,
        gram: Option<&mut Self::Buf>,
        cross: Option<CrossSum<Self::Buf>>,
    ) -> Result<()>;
    /// The result takes the place of `gate`.
    fn swiglu(&self, gate: &mut Self::Buf, up: &Self::Buf, swiglu: Swiglu) -> Result<()>;
    /// `x ⊙= gate(gates)`, where a single column of `gates` serves every column of `x`.
    fn gate(&self, x: &mut Self::Buf, gates: &Self::Buf, gate: Gate) -> Result<()>;
    /// `x = cap tanh(x / cap)`.
    fn soft_cap(&self, x: &mut Self::Buf, cap: f32) -> Result<()>;
    fn rope(&self, x: &mut Self::Buf, rope: &Rope, batch: &Batch) -> Result<()>;
    /// Causal attention. Each sequence's keys and values are stored in its cache.
    fn attention(
        &self,
        qkv: [&Self::Buf; 3],
        softmax: &Softmax<Self::Buf>,
        batch: &Batch,
        caches: &mut [&mut Self::KvCache],
    ) -> Result<Self::Buf>;

    /// `fixed` gives each token's experts, which leaves the router only their weights.
    fn route(
        &self,
        logits: &Self::Buf,
        router: &Router<Self::Buf>,
        fixed: Option<Self::Buf>,
    ) -> Result<Routes<Self::Buf>>;
    /// A row for each slot: its input times its expert. `x` has a row for each token or for each slot.
    fn expert_matmul<const N: usize>(
        &self,
        x: &Self::Buf,
        routes: &Routes<Self::Buf>,
        experts: [&Self::Stack; N],
    ) -> Result<[Self::Buf; N]>;
    /// Adds its expert's row of `biases` to each slot.
    fn add_expert_biases(
        &self,
        slots: &mut Self::Buf,
        biases: &Self::Buf,
        routes: &Routes<Self::Buf>,
    ) -> Result<()>;
    /// A row for each token: the weighted sum of its slots.
    fn join_slots(&self, slots: &Self::Buf, routes: &Routes<Self::Buf>) -> Result<Self::Buf>;

    /// Each ring has a row of channels for each tap.
    fn convolve(
        &self,
        x: &Self::Buf,
        convolution: &Convolution<Self::Buf>,
        batch: &Batch,
        rings: &mut [&mut Self::Buf],
    ) -> Result<Self::Buf>;
    /// Rows of `projected` start with `z` and end with `δ`; rows of `convolved` are `[v | B | C]`.
    fn scan(
        &self,
        inputs: [&Self::Buf; 2],
        scan: &Scan<Self::Buf>,
        batch: &Batch,
        states: &mut [&mut Self::Buf],
    ) -> Result<Self::Buf>;
    /// Takes rows of `[q | k | v]`, of `α` and of `β`.
    fn delta_rule(
        &self,
        inputs: [&Self::Buf; 3],
        rule: &DeltaRule<Self::Buf>,
        batch: &Batch,
        states: &mut [&mut Self::Buf],
    ) -> Result<Self::Buf>;

    /// Turns logits into weights in place.
    fn stream_weights(&self, logits: &mut Self::Buf, connection: &HyperConnection<Self::Buf>) -> Result<()>;
    /// `Σ_i read_i X_i`.
    fn read_streams(&self, streams: &Self::Buf, weights: &Self::Buf) -> Result<Self::Buf>;
    /// `X'_j = write_j y + Σ_i C[i][j] X_i`.
    fn write_streams(&self, streams: &Self::Buf, y: &Self::Buf, weights: &Self::Buf) -> Result<Self::Buf>;
    /// The mean of `count` streams, each value times the sigmoid of its gate if there are gates.
    fn average_streams(
        &self,
        streams: &Self::Buf,
        gates: Option<&Self::Buf>,
        count: usize,
    ) -> Result<Self::Buf>;
    /// `X_j += 2 sigmoid(logits_j / count) y`, where `logits` has a column for each of the `count` streams.
    fn inject(&self, streams: &mut Self::Buf, y: &Self::Buf, logits: &Self::Buf) -> Result<()>;
    /// Takes values and gates. Each sequence has a ring, then its [`padded`](crate::padded) entries,
    /// which have room for every group that the batch finishes.
    fn compress(
        &self,
        inputs: [&Self::Buf; 2],
        compressor: &Compressor<Self::Buf>,
        batch: &Batch,
        states: &mut [[&mut Self::Buf; 2]],
    ) -> Result<()>;
    /// The row of each position `p` that ends a group of `ratio` becomes the sequence's entry `p / ratio`.
    /// The entries are [`padded`](crate::padded), and have room for it.
    fn store_entries(
        &self,
        rows: &Self::Buf,
        ratio: usize,
        batch: &Batch,
        entries: &mut [&mut Self::Buf],
    ) -> Result<()>;
    /// For each row that of the position before, or zeros at the first. Each ring has one row.
    fn previous_rows(&self, x: &Self::Buf, batch: &Batch, rings: &mut [&mut Self::Buf]) -> Result<Self::Buf>;
    /// Takes queries and a weight for each head. A row of the result has `top_k` entry numbers in
    /// rising order, filled up with -1.
    fn select_entries(
        &self,
        inputs: [&Self::Buf; 2],
        indexer: Indexer,
        among: Option<Candidates<Self::Buf>>,
        batch: &Batch,
        entries: &[&Self::Buf],
    ) -> Result<Self::Buf>;
    /// Turns selected entries, each a block of `length` positions, into those positions, followed by the ones
    /// of the token's unfinished block. A row has `length - 1` places for the latter.
    fn positions_in_blocks(&self, selected: &Self::Buf, length: usize, batch: &Batch) -> Result<Self::Buf>;
    /// Takes queries and one key for each token.
    fn shared_attention(
        &self,
        inputs: [&Self::Buf; 2],
        attention: &SharedAttention<Self::Buf>,
        selected: Option<&Self::Buf>,
        batch: &Batch,
        caches: &mut [SharedCache<Self::Buf>],
    ) -> Result<Self::Buf>;

    /// For each row of logits and its seed, one of the likeliest tokens that together reach `top_p`.
    fn draw_tokens(&self, logits: &Self::Buf, top_p: f32, seeds: &[u64]) -> Result<Vec<u32>>;
    /// Compares logits row by row; `next` holds the token that follows each.
    fn divergence(
        &self,
        reference: &Self::Buf,
        candidate: &Self::Buf,
        next: &[u32],
    ) -> Result<Vec<Divergence>>;
}
