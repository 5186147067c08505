//! The operations that a job is made of.

use denforge_formats::Encoding;
use denforge_kernels::{Activations, Counts};

/// The tokens of a narrow product, whose time goes into reading the weights.
pub const NARROW_TOKENS: usize = 16;
pub const FOR_EACH_STATE: usize = 4;

/// Each comment starts with the unit that the operation is counted in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// Multiplications, in a batch of many tokens.
    Product(Encoding, Activations),
    /// Multiplications, in a batch of [`NARROW_TOKENS`].
    NarrowProduct(Encoding, Activations),
    /// Multiplications, for Gram matrices and cross sums.
    Sums,
    /// Multiplications.
    Attention(Activations),
    /// Multiplications, of which a token takes [`FOR_EACH_STATE`] for each value of the state.
    Recurrence,
    /// Values that are copied and added, or go through a norm or the like.
    Rowwise,
    /// Values that go through a gate.
    Gating,
    /// Logits that a token is drawn from.
    Drawing,
    /// Pairs of logits.
    Divergence,
    /// Weights, in rows so short that feedback between their groups costs nothing.
    Solving { encoding: Encoding, passes: usize, corrects: bool },
    /// Weights that the host rounds with no data.
    Encoding(Encoding),
    /// Multiplications on the host, for factors and feedback.
    HostProduct,
    /// Bytes that one thread writes to a file.
    Copying,
    /// Bytes.
    Upload,
    /// Bytes.
    Download,
    /// Kernels.
    Launch,
    /// Waits for the card.
    Wait,
}

impl Operation {
    /// For work on each weight that is too small or too varied to time by itself, in multiples of this.
    pub const TOUCHING: Self = Self::Encoding(Encoding::Q8_0);

    pub fn needs_card(self) -> bool {
        matches!(self, Self::Upload | Self::Download | Self::Launch | Self::Wait)
    }

    /// What a card would count for so much of it.
    pub fn counts(self, amount: f64) -> Counts {
        let mut counts = Counts::default();
        let count = match self {
            Self::Product(_, inputs) | Self::NarrowProduct(_, inputs) | Self::Attention(inputs) => {
                if inputs == Activations::Rough {
                    &mut counts.tensor_core_multiplications
                } else {
                    &mut counts.other_multiplications
                }
            }
            Self::Sums => &mut counts.tensor_core_multiplications,
            Self::Recurrence => &mut counts.other_multiplications,
            Self::Upload => &mut counts.bytes_to_card,
            Self::Download => &mut counts.bytes_from_card,
            Self::Launch => &mut counts.launches,
            Self::Wait => &mut counts.waits,
            _ => return counts,
        };
        *count = amount as u64;
        counts
    }
}
