//! What a container's header says of a tensor that is being written.

use std::collections::BTreeMap;

use crate::{Checksum, TensorInfo};

/// A tensor's place in its file. Offsets count from the start of the data.
pub struct Entry {
    pub info: TensorInfo,
    pub offset: u64,
    pub length: u64,
    pub scales_offset: u64,
    pub checksum: Checksum,
    /// With its scales and padding.
    pub room: u64,
    pub shard: usize,
    /// What has arrived so far: how many rows, and each piece's CRC by its first row.
    pub rows: usize,
    pub crcs: BTreeMap<usize, crc32fast::Hasher>,
    pub scales: Vec<f32>,
}

impl Entry {
    pub fn all_rows(&self) -> usize {
        self.info.elements() / self.info.columns()
    }

    pub fn is_whole(&self) -> bool {
        self.rows == self.all_rows()
    }
}
