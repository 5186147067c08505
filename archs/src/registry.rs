//! The list of architectures.

use denforge_formats::Result;
use denforge_kernels::Backend;

use crate::deepseek4::{self, DeepSeek4};
use crate::deepseek41::{self, DeepSeek41};
use crate::family::Family;
use crate::gemma4::{self, Gemma4};
use crate::hybrids::{granite as granite4, nemotron};
use crate::layers::Block;
use crate::llama::{granite, minimax, mistral3, phi3, qwen3vl, smollm3};
use crate::params::Params;
use crate::stages::Stages;
use crate::{cohere2moe, deepseek3, gemma3, glm4, glm5_next, gpt_oss, llama, mamba2, muse, qwen4, qwen35};

pub struct Entry {
    pub family: &'static Family,
    pub read: fn(&mut Params) -> Result<Model>,
}

/// Where two share a GGUF name, the first reads the files, and where two claim a config, the first has it.
pub const ENTRIES: &[Entry] = &[
    Entry { family: &llama::LLAMA, read: |params| llama::llama(params).map(Model::List) },
    Entry { family: &cohere2moe::FAMILY, read: |params| cohere2moe::read(params).map(Model::List) },
    Entry { family: &deepseek4::FAMILY, read: |params| DeepSeek4::read(params).map(Model::DeepSeek4) },
    Entry { family: &mamba2::FAMILY, read: |params| mamba2::read(params).map(Model::List) },
    Entry { family: &llama::MISTRAL, read: |params| llama::mistral(params).map(Model::List) },
    Entry { family: &llama::MIXTRAL, read: |params| llama::mixtral(params).map(Model::List) },
    Entry { family: &granite::DENSE, read: |params| granite::dense(params).map(Model::List) },
    Entry { family: &granite::SPARSE, read: |params| granite::sparse(params).map(Model::List) },
    Entry { family: &llama::QWEN2, read: |params| llama::qwen2(params).map(Model::List) },
    Entry { family: &llama::QWEN3, read: |params| llama::qwen3(params).map(Model::List) },
    Entry { family: &llama::QWEN3MOE, read: |params| llama::qwen3moe(params).map(Model::List) },
    Entry { family: &qwen35::DENSE, read: |params| qwen35::read(params).map(Model::List) },
    Entry { family: &qwen35::SPARSE, read: |params| qwen35::read(params).map(Model::List) },
    Entry { family: &gemma3::FAMILY, read: |params| gemma3::read(params).map(Model::List) },
    Entry { family: &gemma4::FAMILY, read: |params| Gemma4::read(params).map(Model::Gemma4) },
    Entry {
        family: &deepseek3::V3,
        read: |params| deepseek3::read(params, &deepseek3::VERSION_3).map(Model::List),
    },
    Entry {
        family: &deepseek3::V32,
        read: |params| deepseek3::read(params, &deepseek3::VERSION_32).map(Model::List),
    },
    Entry {
        family: &deepseek3::GLM,
        read: |params| deepseek3::read(params, &deepseek3::VERSION_GLM).map(Model::List),
    },
    Entry { family: &deepseek41::FAMILY, read: |params| DeepSeek41::read(params).map(Model::DeepSeek41) },
    Entry { family: &granite4::PLAIN_DENSE, read: |params| granite4::plain_dense(params).map(Model::List) },
    Entry { family: &granite4::PLAIN_SPARSE, read: |params| granite::sparse(params).map(Model::List) },
    Entry { family: &granite4::FAMILY, read: |params| granite4::read(params).map(Model::List) },
    Entry { family: &nemotron::SPARSE, read: |params| nemotron::read(params).map(Model::List) },
    Entry { family: &nemotron::DENSE, read: |params| nemotron::read(params).map(Model::List) },
    Entry { family: &qwen35::NEXT, read: |params| qwen35::read(params).map(Model::List) },
    Entry { family: &qwen4::SPARSE, read: |params| qwen4::read(params).map(Model::List) },
    Entry { family: &qwen4::DENSE, read: |params| qwen4::read(params).map(Model::List) },
    Entry { family: &qwen3vl::DENSE, read: |params| qwen3vl::read(params).map(Model::List) },
    Entry { family: &qwen3vl::SPARSE, read: |params| qwen3vl::read(params).map(Model::List) },
    Entry {
        family: &deepseek3::KIMI,
        read: |params| deepseek3::read(params, &deepseek3::VERSION_3).map(Model::List),
    },
    Entry {
        family: &deepseek3::GLM_FLASH,
        read: |params| deepseek3::read(params, &deepseek3::VERSION_GLM_FLASH).map(Model::List),
    },
    Entry { family: &glm4::FAMILY, read: |params| glm4::read(params).map(Model::List) },
    Entry { family: &glm5_next::FAMILY, read: |params| glm5_next::read(params).map(Model::List) },
    Entry { family: &gpt_oss::FAMILY, read: |params| gpt_oss::read(params).map(Model::List) },
    Entry { family: &mistral3::FAMILY, read: |params| mistral3::read(params).map(Model::List) },
    Entry { family: &mistral3::TEXT, read: |params| mistral3::read(params).map(Model::List) },
    Entry { family: &muse::FAMILY, read: |params| muse::read(params).map(Model::List) },
    Entry { family: &minimax::FAMILY, read: |params| minimax::read(params).map(Model::List) },
    Entry { family: &phi3::FAMILY, read: |params| phi3::read(params).map(Model::List) },
    Entry { family: &smollm3::FAMILY, read: |params| smollm3::read(params).map(Model::List) },
];

/// Most models are a list of shared layers. The others pass more than one residual from stage to stage.
pub enum Model {
    List(Vec<Block>),
    DeepSeek4(DeepSeek4),
    DeepSeek41(DeepSeek41),
    Gemma4(Gemma4),
}

impl Model {
    pub fn stages<B: Backend>(&self) -> &dyn Stages<B> {
        match self {
            Self::List(blocks) => blocks,
            Self::DeepSeek4(model) => model,
            Self::DeepSeek41(model) => model,
            Self::Gemma4(model) => model,
        }
    }
}
