//! The metadata keys that describe a tokenizer.

pub const MODEL: &str = "tokenizer.ggml.model";
pub const SPLITTER: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TYPES: &str = "tokenizer.ggml.token_type";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub const CLEAN_SPACES: &str = "tokenizer.ggml.clean_spaces";
pub const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
pub const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
pub const BOS: &str = "tokenizer.ggml.bos_token_id";
pub const EOS: &str = "tokenizer.ggml.eos_token_id";
pub const END_OF_TURN: &str = "tokenizer.ggml.eot_token_id";
pub const END_OF_MESSAGE: &str = "tokenizer.ggml.eom_token_id";
pub const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
pub const PADDING: &str = "tokenizer.ggml.padding_token_id";
pub const CHAT_TEMPLATE: &str = "tokenizer.chat_template";
pub const CHAT_TEMPLATE_NAMES: &str = "tokenizer.chat_templates";
/// Every id that ends generation; llama.cpp has keys for three.
pub const STOP_IDS: &str = "tokenizer.denforge.stop_token_ids";
/// `first` or `always`, for a Metaspace tokenizer; llama.cpp has no key for it.
pub const PREPEND_SCHEME: &str = "tokenizer.denforge.prepend_scheme";

/// The values of [`MODEL`].
pub const BYTE_LEVEL: &str = "gpt2";
pub const SENTENCEPIECE: &str = "llama";
/// BPE by a list of merges over characters, with SentencePiece's space and byte fallback.
pub const GEMMA4: &str = "gemma4";

/// The values of [`TYPES`], which are SentencePiece's.
pub mod kind {
    pub const NORMAL: u32 = 1;
    pub const UNKNOWN: u32 = 2;
    pub const CONTROL: u32 = 3;
    pub const USER_DEFINED: u32 = 4;
    pub const UNUSED: u32 = 5;
    pub const BYTE: u32 = 6;
}
