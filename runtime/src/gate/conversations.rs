//! Conversations as passages, in which only the assistant's tokens are scored.

use denforge_formats::Result;

use super::Passage;
use crate::tokenizer::{Chat, Tokenizer};

fn shared_start(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The conversation up to the end of one turn of the assistant, of which the first `context` tokens are kept.
fn turn(chat: &Chat, index: usize, tokenizer: &Tokenizer, context: usize) -> Result<Passage> {
    let prompt = tokenizer.encode_messages(&chat.first(index), true)?;
    let mut tokens = tokenizer.encode_messages(&chat.first(index + 1), false)?;
    let start = shared_start(&prompt, &tokens).max(1);
    // What the template puts after the end of the turn is not the model's to write.
    let stop = (start..tokens.len()).rfind(|&at| tokenizer.ends_answer(tokens[at]));
    tokens.truncate(stop.map_or(context, |at| context.min(at + 1)));
    let scored = (start - 1..tokens.len().saturating_sub(1)).collect();
    Ok(Passage { tokens, scored, probed: Vec::new() })
}

/// One, unless the template rewrites earlier turns, as those do that drop old reasoning.
pub fn passages(chat: &Chat, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Passage>> {
    let mut passages: Vec<Passage> = Vec::new();
    for index in chat.answers() {
        let turn = turn(chat, index, tokenizer, context)?;
        let Some(&first) = turn.scored.first() else { continue };
        match passages.last_mut() {
            Some(last) if turn.tokens[..=first].starts_with(&last.tokens) => {
                last.tokens = turn.tokens;
                last.scored.extend(turn.scored);
            }
            _ => passages.push(turn),
        }
    }
    Ok(passages)
}
