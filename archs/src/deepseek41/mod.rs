//! DeepSeek V4.1, as llama.cpp defines it. It is V4 with entries that runs of layers share, with tables of
//! n-grams, and with hyper-connections that read the streams by the weights of the stage before.

mod engram;
mod hashing;
mod multipliers;
mod past;
mod sharing;
mod stages;
mod stream;

use denforge_formats::{Result, ensure};
use denforge_kernels::STREAMS;

use crate::deepseek4::{self, DeepSeek4, Version};
use crate::family::Family;
use crate::multimodal::text_config;
use crate::params::Params;
use hashing::Hashing;
use sharing::Sharing;
use stream::Layout;

pub const FAMILY: Family = Family {
    gguf_name: "deepseek41",
    config_names: &["DeepseekV41ForCausalLM", "deepseek_v41"],
    needs_token_map: |config| {
        text_config(config)
            .and_then(|text| text.numbers(hashing::LAYERS_IN_CONFIG))
            .is_ok_and(|ids| !ids.is_empty())
    },
    draft_names: None,
    chat_template: None,
    ..deepseek4::FAMILY
};

const VERSION: Version =
    Version { ratios: [1, 2], hash_layers: 0, normalises_queries: false, has_drafts: false };

pub struct DeepSeek41 {
    base: DeepSeek4,
    sharing: Sharing,
    hashing: Option<Hashing>,
    layout: Layout,
}

impl DeepSeek41 {
    pub fn read(params: &mut Params) -> Result<Self> {
        params.config.only("tie_word_embeddings", [false])?;
        params.config = text_config(params.config)?;
        params.config.only("gate_temp", [1])?;
        params.extras.leave_out("mtp.*", "llama.cpp takes this drafter as a file of its own");
        let mut base = DeepSeek4::read_as(params, VERSION)?;
        ensure!(
            base.hash_layers == 0,
            "layers with hashed routing are not implemented; use a model without them"
        );
        // A single expert keeps its score as its weight.
        base.experts.normalised &= base.experts.used > 1;

        let sharing = Sharing::read(params, &base)?;
        let hashing = Hashing::read(params)?;
        let streams = STREAMS * params.outline.width;
        let layout = Layout::new(streams, base.attention, &sharing);
        params.outline.carried = layout.width() - streams;
        Ok(Self { base, sharing, hashing, layout })
    }
}
