//! How a device keeps caches and experts, and what it counts while it runs.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvType {
    #[default]
    F32,
    F16,
    /// Keys and values of eight bits.
    K8V8,
    /// Keys of eight bits, and NVFP4 values.
    K8V4,
    Nvfp4,
}

impl KvType {
    pub const ALL: [Self; 5] = [Self::F32, Self::F16, Self::K8V8, Self::K8V4, Self::Nvfp4];
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::K8V8 => "k8v8",
            Self::K8V4 => "k8v4",
            Self::Nvfp4 => "nvfp4",
        })
    }
}

/// Position `p` sees position `j` in F32 if `j < sink` or `p - j < tail`, and otherwise as `kind` keeps it.
/// That holds however tokens are batched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KvFormat {
    pub kind: KvType,
    pub tail: usize,
    pub sink: usize,
}

impl KvFormat {
    /// Whether a layer with this window ever reads a packed entry.
    pub fn packs(self, window: Option<usize>) -> bool {
        self.kind != KvType::F32 && window.is_none_or(|window| window > self.tail)
    }

    /// The first position that can read a packed entry.
    pub fn first_packed(self) -> usize {
        self.sink + self.tail
    }
}

/// Which routed experts stay in a card's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offload {
    /// The blocks before this one keep none.
    pub host_blocks: usize,
    /// What share of its experts each other block keeps.
    pub share: f64,
    /// The most bytes to allocate on the card, for anything.
    pub budget: Option<u64>,
}

impl Default for Offload {
    fn default() -> Self {
        Self { host_blocks: 0, share: 1.0, budget: None }
    }
}

impl Offload {
    pub(crate) fn resident(self, block: usize, experts: usize) -> usize {
        if block < self.host_blocks { 0 } else { ((self.share * experts as f64) as usize).min(experts) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Placement {
    pub kv: KvFormat,
    pub offload: Offload,
}

/// Products of one token with one expert's matrix, by where that matrix was.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExpertHits {
    pub resident: u64,
    pub staged: u64,
    pub host: u64,
    /// Matrices that were fetched ahead of their next use, in place of a resident one.
    pub promoted: u64,
}

impl ExpertHits {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            resident: self.resident - earlier.resident,
            staged: self.staged - earlier.staged,
            host: self.host - earlier.host,
            promoted: self.promoted - earlier.promoted,
        }
    }
}

/// The counts run from when the device was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The process's resident memory, or all that is in use on a card. `None` where the system does not say.
    pub bytes: Option<u64>,
    /// What a card has left. `None` for the CPU.
    pub free_bytes: Option<u64>,
    /// What denforge itself holds of a card's memory.
    pub held_bytes: u64,
    /// A head's packed key, or its value, counts once for each token that attends to it.
    pub packed_entries_read: u64,
    pub experts: ExpertHits,
}
