//! SentencePiece's tokenizer.model, with the tokens that transformers adds beside it.

use denforge_formats::{Result, ensure, invalid};
use prost::Message;
use serde_json::{Value, json};

use super::Draft;
use crate::tokenizer::keys::{self, kind};

const BPE: i32 = 2;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(uint32, optional, tag = "3")]
    kind: Option<u32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    algorithm: i32,
    #[prost(bool, tag = "24")]
    space_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(int32, optional, tag = "41")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42")]
    eos_id: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
    #[prost(bool, optional, tag = "3")]
    add_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4")]
    squeeze_spaces: Option<bool>,
}

pub fn read(bytes: &[u8], settings: &Value, added: &Value, draft: &mut Draft) -> Result<()> {
    let model = Model::decode(bytes).ok().filter(|model| !model.pieces.is_empty());
    let Model { pieces, trainer, normalizer } =
        model.ok_or_else(|| invalid!("is not a SentencePiece model; supply tokenizer.json"))?;
    for (unsupported, what) in [
        (trainer.algorithm != BPE, "is not of the BPE kind"),
        (!trainer.byte_fallback, "has no byte fallback"),
        (trainer.space_as_suffix, "puts spaces after words"),
        (!normalizer.character_map.is_empty(), "normalizes characters"),
        (normalizer.squeeze_spaces != Some(false), "removes repeated spaces"),
    ] {
        ensure!(
            !unsupported,
            "it {what}, so llama.cpp would give other ids; use a model with another tokenizer"
        );
    }
    for (id, piece) in (0..).zip(&pieces) {
        draft.put(id, &piece.text, piece.kind.unwrap_or(kind::NORMAL), piece.score);
    }
    for (text, id) in added.as_object().into_iter().flatten() {
        let id = id
            .as_u64()
            .ok_or_else(|| invalid!("added_tokens.json gives {text:?} the id {id}; correct it"))?;
        draft.put_added(id, &json!({ "content": text }))?;
    }
    for (id, entry) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        draft.put_added(
            id.parse().map_err(|_| invalid!("tokenizer_config.json has the token id {id:?}; correct it"))?,
            entry,
        )?;
    }

    draft.metadata.set(keys::MODEL, keys::SENTENCEPIECE);
    draft.metadata.set(keys::SPLITTER, "default");
    draft.metadata.set(
        keys::ADD_SPACE_PREFIX,
        normalizer.add_prefix != Some(false) && settings["add_prefix_space"] != false,
    );
    draft.metadata.set(keys::ADD_BOS, settings["add_bos_token"] != false);
    for (key, setting, id) in [
        (keys::BOS, "bos_token", trainer.bos_id.unwrap_or(1)),
        (keys::EOS, "eos_token", trainer.eos_id.unwrap_or(2)),
    ] {
        if settings[setting].is_null() && (0..pieces.len() as i32).contains(&id) {
            draft.metadata.set(key, id as u32);
        }
    }
    Ok(())
}
