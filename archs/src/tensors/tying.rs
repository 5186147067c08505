//! An embedding and a head that are one tensor, which a checkpoint may store under either name or both.

use denforge_formats::{Result, Tensor};
use serde_json::Value;

use super::checkpoint::Checkpoint;
use super::weight_of;
use crate::config::Config;

impl Checkpoint {
    /// The usual names of the embedding and the head.
    pub(crate) fn tables(&self) -> [String; 2] {
        [self.family.names.embedding, self.family.names.head].map(weight_of)
    }

    pub(crate) fn is_tied_by(&self, config: &Value) -> Result<bool> {
        (self.family.ties_head)(Config::new(config))
    }

    /// As in transformers, a tied head that is stored alone serves as the embedding.
    pub fn complete_tie(&mut self, config: &Value) -> Result<()> {
        let [embedding, head] = self.tables();
        if !self.has(&embedding) && self.is_tied_by(config)? {
            self.share(&embedding, &head);
        }
        Ok(())
    }

    /// Whether a head that the config ties is really the embedding. As in transformers, a stored head
    /// that differs outranks the config.
    pub(crate) fn repeats(&self, head: &str, embedding: &str) -> bool {
        match (self.raw(head), self.raw(embedding)) {
            (Ok(_), Ok(_)) if self.is_merged(head) || self.is_merged(embedding) => false,
            (Ok(head), Ok(embedding)) => are_equal(&head, &embedding),
            _ => !self.has(head),
        }
    }
}

/// Compares a run of rows at a time, so that neither tensor stays in memory.
fn are_equal(left: &Tensor, right: &Tensor) -> bool {
    let mut runs = left.runs().zip(right.runs()).map(|((_, left), (_, right))| {
        let is_equal = left.data() == right.data();
        left.release();
        right.release();
        is_equal
    });
    std::ptr::eq(left.data(), right.data())
        || (left.shape() == right.shape() && runs.all(|is_equal| is_equal))
}
