//! The metadata keys that describe a tokenizer.

use denforge_formats::{Metadata, Value, ValueType};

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
/// The keys that llama.cpp has for stop tokens.
pub const STOPS: [&str; 3] = [EOS, END_OF_TURN, END_OF_MESSAGE];
/// llama.cpp stops at these too.
pub const INFILL_STOPS: [&str; 3] =
    ["tokenizer.ggml.fim_pad_token_id", "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"];
/// Every id that ends generation; llama.cpp has keys for three.
pub const STOP_IDS: &str = "tokenizer.denforge.stop_token_ids";
/// `first` or `always`, for a Metaspace tokenizer; llama.cpp has no key for it.
pub const PREPEND_SCHEME: &str = "tokenizer.denforge.prepend_scheme";

/// llama.cpp stops at a token with one of these texts, whatever the keys say.
#[rustfmt::skip]
pub const STOPS_BY_NAME: [&str; 23] = [
    "<|eot_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>",
    "<end_of_turn>", "<|endoftext|>", "</s>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]",
    "<|end_of_text|>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>",
    "<|ifm|im_end|>",
];

/// Some converters write -1, signed or not, for none.
pub fn token_id(metadata: &Metadata, key: &str) -> Option<u32> {
    metadata.get::<u32>(key).ok().flatten().filter(|&id| id != u32::MAX)
}

/// The stop tokens that the keys name.
pub fn stops(metadata: &Metadata) -> Vec<u32> {
    let mut ids: Vec<u32> = metadata.get(STOP_IDS).ok().flatten().unwrap_or_default();
    for id in STOPS.into_iter().filter_map(|key| token_id(metadata, key)) {
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    ids
}

/// Makes these the stop tokens. The first is the EOS.
pub fn set_stops(metadata: &mut Metadata, ids: &[u32]) {
    for (index, key) in STOPS.into_iter().enumerate() {
        match ids.get(index) {
            Some(&id) => metadata.set(key, id),
            None => drop(metadata.remove(key)),
        }
    }
    if ids.len() > STOPS.len() {
        metadata.set(STOP_IDS, Value::array(ValueType::U32, ids.iter().copied()));
    } else {
        metadata.remove(STOP_IDS);
    }
}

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
