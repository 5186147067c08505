//! Where a linear layer stands between the residual stream and itself, and how its errors are felt.

/// Tensors that are no linear layer are `Inner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Its input is a norm of the stream.
    ReadsStream,
    Inner,
    /// It ends a layer or an expert, but a norm, a projection or a mixer lies between it and the stream.
    Last,
    /// It ends a layer or an expert, and only a factor for each token lies between it and the stream.
    /// A tap on it also gives the stream that it joins.
    WritesStream,
}

impl Place {
    /// Whether it ends a layer or an expert, whatever follows.
    pub fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::WritesStream)
    }
}

/// The kind of [`Probes`](crate::Probes) that a stage gives for a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    /// Attention's queries and keys.
    Directions,
    /// Attention's values.
    Averages,
}
