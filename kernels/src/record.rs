//! A packed cache's record: one head's key and value at one position. Every device lays it out alike.
//!
//! It has the key's codes, the value's codes, the key's scales and the value's scales. Heads are padded
//! with zeros to a multiple of 32 values, and are [spread](PackedKvLayout::spread) before they are packed.

use denforge_formats::fp4::GROUP;

use crate::KvType;

/// Values that share an 8-bit scale.
pub const INT8_GROUP: usize = 32;

/// `Codec` in record.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// No scales. Values saturate.
    F16,
    /// A BF16 scale for each group.
    Int8,
    /// One BF16 scale, then an E4M3 scale for each group. Elements lie as they do in a GGUF.
    Nvfp4,
}

/// The key or the value, with its offsets in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub codec: Codec,
    pub codes: usize,
    pub scales: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct PackedKvLayout {
    pub entries: [Entry; 2],
    /// The padded size of a head.
    pub width: usize,
    /// The record's length, in four-byte words.
    pub words: usize,
    /// Each run of this many values goes through an orthonormal Hadamard transform, which evens out strong
    /// channels. Queries do too, which leaves their products with keys as they were; it is its own inverse.
    pub spread: usize,
}

impl PackedKvLayout {
    pub fn new(kind: KvType, head_dim: usize) -> Self {
        let width = head_dim.next_multiple_of(INT8_GROUP);
        let [key, value] = match kind {
            KvType::F32 | KvType::F16 => [Codec::F16; 2],
            KvType::K8V8 => [Codec::Int8; 2],
            KvType::K8V4 => [Codec::Int8, Codec::Nvfp4],
            KvType::Nvfp4 => [Codec::Nvfp4; 2],
        };
        let [(key_codes, key_scales), (value_codes, value_scales)] = [key, value].map(|codec| match codec {
            Codec::F16 => (2 * width, 0),
            Codec::Int8 => (width, 2 * width / INT8_GROUP),
            Codec::Nvfp4 => (width / 2, 2 + width / GROUP),
        });
        let scales = key_codes + value_codes;
        Self {
            entries: [
                Entry { codec: key, codes: 0, scales },
                Entry { codec: value, codes: key_codes, scales: scales + key_scales },
            ],
            width,
            words: (scales + key_scales + value_scales).div_ceil(4),
            spread: 1 << head_dim.trailing_zeros(),
        }
    }

    /// What makes the transform orthonormal.
    pub fn spread_gain(&self) -> f32 {
        1.0 / (self.spread as f32).sqrt()
    }
}

impl KvType {
    /// What a cached value takes, scales and padding included.
    pub fn bits(self, head_dim: usize) -> f64 {
        if self == Self::F32 {
            32.0
        } else {
            16.0 * PackedKvLayout::new(self, head_dim).words as f64 / head_dim as f64
        }
    }
}
