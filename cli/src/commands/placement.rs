//! Applies the options for caches and experts, and reports what came of them.

use denforge_formats::{Result, ensure, invalid};
use denforge_kernels::{Backend, ExpertHits, KvFormat, KvType, Offload, Placement};
use denforge_runtime::placement::{self, Needs};
use denforge_runtime::{Model, Progress};
use serde_json::{Value, json};

use crate::arguments::{MAX_CONTEXT, PlacementOptions};
use crate::terminal::Terminal;

const TAIL_VARIABLE: &str = "DEN_NVFP4_KV_TAIL";
const DEFAULT_TAIL: usize = 1024;

fn tail_from_environment() -> Result<usize> {
    let text = std::env::var_os(TAIL_VARIABLE).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(DEFAULT_TAIL),
        text => text.parse().ok().filter(|&tail| tail as u64 <= MAX_CONTEXT).ok_or_else(|| {
            invalid!(
                "{TAIL_VARIABLE} is {text:?}; set it to a number of tokens up to {MAX_CONTEXT}, or unset it"
            )
        }),
    }
}

impl PlacementOptions {
    /// `default` is the cache's type where none was asked for, if the model can take it.
    pub fn placement<B: Backend>(
        &self,
        model: &Model,
        default: KvType,
        terminal: &Terminal,
    ) -> Result<Placement> {
        let name = model.path.display();
        let caches_heads = model.arch.caches_heads();
        let kind = self.kv.unwrap_or(if caches_heads { default } else { KvType::F32 });
        ensure!(
            kind == KvType::F32 || caches_heads,
            "{name}: caches no keys and values by head, so --kv has nothing to quantize; leave it out"
        );
        if self.offloads() && !B::HAS_OWN_MEMORY {
            terminal.warn("no card is in use, so --cpu-moe and --vram change nothing");
        } else if self.cpu_moe.is_some() && !model.has_experts() {
            terminal.warn(&format!("{name} has no experts, so --cpu-moe changes nothing"));
        }
        let kv = match kind {
            KvType::F32 => KvFormat::default(),
            _ => KvFormat {
                kind,
                tail: self.kv_tail.map_or_else(tail_from_environment, Ok)?,
                sink: self.kv_sink,
            },
        };
        Ok(Placement {
            kv,
            offload: Offload {
                host_blocks: self.cpu_moe.unwrap_or(0),
                budget: self.vram,
                ..Offload::default()
            },
        })
    }

    /// The device for running `models` on sequences of up to `tokens`.
    pub fn place<B: Backend>(
        &self,
        backend: &B,
        models: &[&Model],
        tokens: usize,
        draft_head: bool,
        terminal: &Terminal,
    ) -> Result<B> {
        let needs = Needs { models, tokens, draft_head, exact_cache: false };
        placement::place(backend, self.placement::<B>(models[0], KvType::F32, terminal)?, &needs)
    }

    fn offloads(&self) -> bool {
        self.cpu_moe.is_some() || self.vram.is_some()
    }

    /// `None` unless offloading was asked for and experts ran on a card.
    pub fn hit_rates(&self, hits: ExpertHits) -> Option<HitRates> {
        let total = (hits.resident + hits.staged + hits.host) as f64;
        let shares = [hits.resident, hits.staged, hits.host].map(|count| count as f64 / total);
        (self.offloads() && total > 0.0).then_some(HitRates { shares, promoted: hits.promoted })
    }
}

#[derive(Clone, Copy)]
pub struct HitRates {
    shares: [f64; 3],
    promoted: u64,
}

impl HitRates {
    pub fn text(self) -> String {
        let [resident, staged, host] = self.shares.map(|share| 100.0 * share);
        format!(
            "{resident:.1}% resident, {staged:.1}% staged, {host:.1}% on the host; {} promoted",
            self.promoted
        )
    }

    pub fn json(self) -> Value {
        let [resident, staged, host] = self.shares;
        json!({ "resident": resident, "staged": staged, "host": host, "promoted": self.promoted })
    }
}

pub fn kv_text(KvFormat { kind, tail, sink, .. }: KvFormat) -> String {
    if kind == KvType::F32 {
        kind.to_string()
    } else {
        format!("{kind}, with a tail of {tail} and a sink of {sink}")
    }
}

pub fn kv_json(KvFormat { kind, tail, sink, .. }: KvFormat) -> Value {
    json!({ "type": kind.to_string(), "tail": tail, "sink": sink })
}
