//! SHA-256 of a sequence of fields, to tell one model or job from another.

use std::fmt::Debug;

use ring::digest::{Context, SHA256};

use crate::Metadata;
use crate::wire::Put;

pub struct Digest(Context);

impl Default for Digest {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Digest {
    pub fn bytes(&mut self, field: &[u8]) {
        self.0.update(&(field.len() as u64).to_le_bytes());
        self.0.update(field);
    }

    /// Only for digests that this same program compares, since `Debug` may change.
    pub fn debug(&mut self, field: impl Debug) {
        self.bytes(format!("{field:?}").as_bytes());
    }

    pub fn metadata(&mut self, metadata: &Metadata) {
        let mut out = Vec::new();
        metadata.iter().for_each(|(key, value)| out.entry(key, value));
        self.bytes(&out);
    }

    pub fn hex(self) -> String {
        self.0.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
