//! The parameters of the operations in [`Backend`](crate::Backend), and what each one computes.
//!
//! `Buf` is the device's buffer. A *ring* is a buffer in which position `p` has the row `p % rows`. It
//! holds a sequence's last rows before a batch; an operation reads it, then stores the batch's last rows.

/// The most tokens that decoding feeds on a guess. A cache with a window can go back this far with no copy.
pub const MAX_GUESSES: usize = 7;

/// Normalises each run of `width` values of a row by its root mean square.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub width: usize,
    pub epsilon: f32,
    /// Whether the mean is subtracted first, as in LayerNorm.
    pub centred: bool,
}

/// Which values of a head turn together, where `n` pairs do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Neighbours, among the last `2n`.
    Adjacent,
    /// `i` and `i + n`, among the first `2n`.
    Halves,
}

/// Rotates pairs of each head's values by `position * frequency`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub head_dim: usize,
    pub pairing: Pairing,
    /// One for each rotated pair.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub magnitude: f32,
    pub growth: Growth,
}

/// Multiplies a rotation's magnitude by `1 + weight ln(1 + ⌊position / period⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    pub weight: f32,
    pub period: usize,
}

impl Growth {
    pub const NONE: Self = Self { weight: 0.0, period: 1 };
}

impl Rope {
    /// Turns nothing in heads of this size.
    pub fn none(head_dim: usize) -> Self {
        Self {
            head_dim,
            pairing: Pairing::Adjacent,
            frequencies: Vec::new(),
            magnitude: 1.0,
            growth: Growth::NONE,
        }
    }

    /// The places in a head that turn together.
    pub fn pairs(&self) -> Vec<[usize; 2]> {
        let count = self.frequencies.len();
        let first = self.head_dim - 2 * count;
        let pair = |index: usize| match self.pairing {
            Pairing::Adjacent => [first + 2 * index, first + 2 * index + 1],
            Pairing::Halves => [index, index + count],
        };
        (0..count).map(pair).collect()
    }

    /// The rotation by the opposite angles.
    pub fn reversed(&self) -> Self {
        Self { frequencies: self.frequencies.iter().map(|frequency| -frequency).collect(), ..self.clone() }
    }
}

/// How attention turns the products of queries and keys into weights.
pub struct Softmax<'a, Buf> {
    /// Multiplies the products.
    pub scale: f32,
    /// One row with a score for each head. `exp(sink)` joins that head's denominator.
    pub sinks: Option<&'a Buf>,
    /// For each token, the only positions that it sees, in rising order and filled up with -1. A token sees
    /// all of them for as long as they fit in its row. The cache must have no window.
    pub selected: Option<&'a Buf>,
}

impl<Buf> Softmax<'_, Buf> {
    pub fn plain(scale: f32) -> Self {
        Self { scale, sinks: None, selected: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// `g sigmoid(sharpness g) (clamp(up, ±limit) + offset)`, where `g = min(gate, limit)`. NaN stays NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Swiglu {
    /// It may be infinite.
    pub limit: f32,
    pub sharpness: f32,
    pub offset: f32,
}

impl Swiglu {
    pub const PLAIN: Self = Self::clamped(f32::INFINITY);

    pub const fn clamped(limit: f32) -> Self {
        Self { limit, sharpness: 1.0, offset: 0.0 }
    }
}

/// What turns a gate into a factor. `Gate` in rows.cu has the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Sigmoid,
    /// In its approximation by tanh.
    Gelu,
    Relu,
    /// The gate itself.
    Linear,
    /// The sigmoid of the gate's signed square root, which is at least a thousandth from zero.
    RootSigmoid,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    /// Over all experts.
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Chooses `top_k` experts for each token: by score plus `bias` if there is one, else by logit, and the
/// lower number on a tie. Their weights are their scores, over their sum if `normalised`, times `scale`.
pub struct Router<Buf> {
    pub gating: Gating,
    pub top_k: usize,
    pub normalised: bool,
    pub scale: f32,
    pub bias: Option<Buf>,
    /// Only with a bias.
    pub groups: Option<ExpertGroups>,
}

/// The experts form `count` equal runs. A token may choose only within the `used` runs whose best two
/// scores, with their biases, have the largest sums.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// A row of `top_k` values for each token. Token `t`'s `j`th choice is the *slot* `t * top_k + j`.
pub struct Routes<Buf> {
    /// Expert numbers, which F32 holds exactly.
    pub experts: Buf,
    pub weights: Buf,
}

/// A causal convolution of each channel on its own, then SiLU. Inputs before position 0 are zero.
pub struct Convolution<Buf> {
    /// Where the channels start in the input's rows.
    pub first_column: usize,
    /// A row of channels for each tap, oldest first.
    pub taps: Buf,
    pub bias: Buf,
}

/// Mamba-2's recurrence. For head `h`, in group `g = h / (heads / groups)`:
///
/// ```text
/// Δ = softplus(δ + step_bias);  S = exp(Δ decay) S + Δ B_g vᵀ;  y = (Sᵀ C_g + skip v) ⊙ silu(z)
/// ```
///
/// A sequence's state has a row for each head, which holds `S` as `[state_size][head_dim]`.
pub struct Scan<Buf> {
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_size: usize,
    /// `Δ` is clamped to these.
    pub step_limits: [f32; 2],
    /// These three have one value for each head.
    pub step_bias: Buf,
    pub decay: Buf,
    pub skip: Buf,
}

/// The gated delta rule. Value head `h` takes `q` and `k` from the key head `h / key_run % key_heads`:
///
/// ```text
/// k = k / √(|k|² + ε);  q = q / √((|q|² + ε) key_dim);  S = exp(softplus(α + step_bias) decay) S
/// S += sigmoid(β) k (v − Sᵀ k)ᵀ;  y = Sᵀ q
/// ```
///
/// A sequence's state has a row for each value head, which holds `S` as `[key_dim][value_dim]`.
pub struct DeltaRule<Buf> {
    pub shape: DeltaShape,
    /// So many value heads in a row share a key head.
    pub key_run: usize,
    pub epsilon: f32,
    /// As wide as `α`: one value for each value head, or for each row of its `S`, which then decay apart.
    pub step_bias: Buf,
    /// One value for each value head.
    pub decay: Buf,
    /// With this, the exponent is `lower_bound sigmoid(−(α + step_bias) decay)`.
    pub lower_bound: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaShape {
    /// The width of `q`, and of `k`.
    pub fn keys(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The width of `[q | k | v]`.
    pub fn channels(self) -> usize {
        2 * self.keys() + self.values()
    }
}

/// The streams of a residual with hyper-connections.
pub const STREAMS: usize = 4;
/// Weights for reading the streams, for writing to them, and a row-major matrix for mixing them.
pub const STREAM_WEIGHTS: usize = 2 * STREAMS + STREAMS * STREAMS;

/// Turns logits `m`, [`STREAM_WEIGHTS`] or just the first [`STREAMS`] of them, into weights:
///
/// ```text
/// read = sigmoid(s₀ m + base) + ε;  write = 2 sigmoid(s₁ m + base);  C = softmax_rows(s₂ m + base) + ε
/// ```
///
/// Then Sinkhorn: `C`'s columns, and `iterations - 1` times its rows and columns, are divided by their sum plus `ε`.
pub struct HyperConnection<Buf> {
    pub scales: [f32; 3],
    pub base: Buf,
    pub iterations: usize,
    pub epsilon: f32,
}

/// The columns of a buffer that caches rows of `width` values for the fused kernels. The padding is zero.
pub const fn padded(width: usize) -> usize {
    width.next_multiple_of(64)
}

/// Pools each finished group of `ratio` tokens into one entry of `rope.head_dim` values.
///
/// Each channel is the tokens' values under a softmax of their gates plus `position_bias`, or with no bias
/// their mean. With a `norm`, the entry is RMS-normalised and multiplied by it. It is rotated as the group's
/// first position.
pub struct Compressor<Buf> {
    pub ratio: usize,
    /// Rows are then twice as wide. An entry pools the first half of the previous group's rows, if
    /// there is one, with the second half of its own.
    pub overlaps: bool,
    /// A row for each place in a group.
    pub position_bias: Option<Buf>,
    pub norm: Option<Buf>,
    pub epsilon: f32,
    pub rope: Rope,
}

impl<Buf> Compressor<Buf> {
    /// The rows and columns of its ring, in which a row is a token's values and then its gates.
    pub fn ring_shape(&self) -> (usize, usize) {
        let groups = 1 + usize::from(self.overlaps);
        (groups * self.ratio, 2 * groups * self.rope.head_dim)
    }
}

/// The lightning indexer. Position `p` sees the entries below `(p + 1) / ratio`, scores entry `k` as
/// `Σ_h weight_h relu(query_h · k)`, and keeps the `top_k` best, the lower number on a tie.
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    pub ratio: usize,
    pub top_k: usize,
    /// With this it keeps runs of so many entries instead, each scored by its best, and always the newest.
    pub run: Option<usize>,
}

impl Indexer {
    /// How many entries or runs it chooses from, where so many entries are seen.
    pub fn choices(self, visible: usize) -> usize {
        visible.div_ceil(self.run.unwrap_or(1))
    }
}

/// The runs of entries that an earlier indexer has kept. Each token's must hold all that a later one keeps.
pub struct Candidates<'a, Buf> {
    pub runs: &'a Buf,
    pub length: usize,
}

/// Attention of every head over one cache whose rows are both key and value.
///
/// Position `p` sees the last `window` positions and, under the same softmax, the selected entries, or
/// with no selection those below `(p + 1) / ratio`. `exp(sink)` joins each head's denominator.
pub struct SharedAttention<Buf> {
    pub window: usize,
    /// Zero where there are no entries.
    pub ratio: usize,
    pub scale: f32,
    /// One for each head.
    pub sinks: Buf,
}

/// What [`SharedAttention`] reads of one sequence. Rows are [`padded`].
pub struct SharedCache<'a, Buf> {
    /// A ring of `window` keys, unless that is zero.
    pub recent: Option<&'a mut Buf>,
    pub entries: Option<&'a Buf>,
}
