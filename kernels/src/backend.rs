//! The operations that a forward pass is written in.

use std::borrow::Cow;
use std::fmt;

use denforge_formats::{Result, Tensor};

/// What quantized weights are multiplied with. Floating-point weights always see F32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    F32,
    /// Rounded to Q8_0 blocks, as llama.cpp does on a CPU.
    Int8,
}

impl fmt::Display for Activations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::F32 { "f32" } else { "int8" })
    }
}

/// Rotates adjacent pairs of each head by `position * frequency`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// One for each pair of a head.
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub magnitude: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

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
pub trait Backend: Sync + Sized + 'static {
    /// F32 rows on the device, one for each token.
    type Buf: Send + Sync;
    /// A weight matrix, `[outputs, inputs]`, in its stored type.
    type Matrix: Send + Sync;
    /// The keys and values of one sequence in one layer.
    type KvCache: Send;

    fn name(&self) -> String;
    fn activations(&self) -> Activations;
    /// The same device with other activations.
    fn with_activations(&self, activations: Activations) -> Self;

    fn zeros(&self, rows: usize, columns: usize) -> Result<Self::Buf>;
    fn upload(&self, values: &[f32], columns: usize) -> Result<Self::Buf>;
    fn download<'a>(&self, x: &'a Self::Buf) -> Result<Cow<'a, [f32]>>;
    fn copy(&self, x: &Self::Buf) -> Result<Self::Buf>;
    fn select_rows(&self, x: &Self::Buf, rows: &[usize]) -> Result<Self::Buf>;
    fn matrix(&self, tensor: Tensor) -> Result<Self::Matrix>;
    fn kv_cache(&self, shape: HeadShape) -> Self::KvCache;

    /// The rows of `table` that `tokens` name.
    fn embed(&self, table: &Self::Matrix, tokens: &[u32]) -> Result<Self::Buf>;
    /// `x · Wᵀ` for each weight. Taking them together lets them share work on `x`.
    fn matmul<const N: usize>(&self, x: &Self::Buf, weights: [&Self::Matrix; N]) -> Result<[Self::Buf; N]>;
    fn rms_norm(&self, x: &Self::Buf, weight: &Self::Buf, epsilon: f32) -> Result<Self::Buf>;
    /// `x += y`, where a single row of `y` serves every row of `x`.
    fn add(&self, x: &mut Self::Buf, y: &Self::Buf) -> Result<()>;
    /// `x -= y`, in the same way.
    fn subtract(&self, x: &mut Self::Buf, y: &Self::Buf) -> Result<()>;
    fn transpose(&self, x: &Self::Buf) -> Result<Self::Buf>;
    /// `sum += left · right`. With `upper_only`, what lies below the diagonal is left unspecified.
    fn add_product(
        &self,
        sum: &mut Self::Buf,
        left: &Self::Buf,
        right: &Self::Buf,
        upper_only: bool,
    ) -> Result<()>;
    /// `gate = silu(gate) ⊙ up`.
    fn swiglu(&self, gate: &mut Self::Buf, up: &Self::Buf) -> Result<()>;
    fn rope(&self, x: &mut Self::Buf, rope: &Rope, positions: &[u32]) -> Result<()>;
    /// Causal attention. Each sequence takes the next so many rows, which are appended to its cache.
    fn attention(
        &self,
        qkv: [&Self::Buf; 3],
        sequences: &mut [(usize, &mut Self::KvCache)],
        scale: f32,
    ) -> Result<Self::Buf>;
    /// Compares logits row by row; `next` holds the token that follows each.
    fn divergence(
        &self,
        reference: &Self::Buf,
        candidate: &Self::Buf,
        next: &[u32],
    ) -> Result<Vec<Divergence>>;
}
