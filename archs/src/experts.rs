//! Routed experts of the commonest kind: chosen by a softmax, and the same in every layer.

use denforge_formats::Result;
use denforge_kernels::{Gating, Router};

use crate::Role;
use crate::config::{Config, check_experts};
use crate::keys::{KeyWriter, Keys};
use crate::table::{Table, projections};

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: usize,
    used: usize,
    pub width: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub normalised: bool,
}

impl Experts {
    fn new(count: usize, used: usize, width: usize) -> Result<Self> {
        check_experts(count, used).map(|()| Self { count, used, width, normalised: true })
    }

    /// `used_key` gives how many a token takes.
    pub fn from_config(config: Config, used_key: &str) -> Result<Self> {
        config.only("mlp_only_layers", &[serde_json::json!([])])?;
        config.only("decoder_sparse_step", &[1.into()])?;
        Self::new(
            config.required_first_size(&["num_experts", "num_local_experts"])?,
            config.required_size(used_key)?,
            config.required_size("moe_intermediate_size")?,
        )
    }

    pub fn from_keys(keys: Keys) -> Result<Self> {
        keys.only("expert_weights_scale", 1.0)?;
        Self::new(
            keys.required_size("expert_count")?,
            keys.required_size("expert_used_count")?,
            keys.required_size("expert_feed_forward_length")?,
        )
    }

    pub fn write_keys(self, keys: &mut KeyWriter) {
        keys.set("expert_count", self.count as u32);
        keys.set("expert_used_count", self.used as u32);
        keys.set("expert_feed_forward_length", self.width as u32);
    }

    /// The router and the three stacks, from under these stems. The stacks take `group` and the next.
    pub fn list(self, table: &mut Table, [router, experts]: [&str; 2], inputs: usize, group: usize) {
        table.weight("ffn_gate_inp", router, &[self.count, inputs], Role::Float);
        let shape = [self.count, self.width, inputs];
        table.feed_forward("_exps", projections(&format!("{experts}.*")), &shape, [group, group + 1]);
    }

    pub fn router<Buf>(self) -> Router<Buf> {
        Router {
            gating: Gating::Softmax,
            top_k: self.used,
            normalised: self.normalised,
            scale: 1.0,
            bias: None,
        }
    }
}
