//! Does the file start, format and end a conversation as its source does?

use denforge_formats::{Fault, Metadata, Result};

use super::Verdict;
use crate::tokenizer::keys::{self, kind};
use crate::tokenizer::{Tokenizer, closing_token, render_sample};

pub const SUBJECT: &str = "tokenizer";

/// One model's tokenizer, and the keys that it was built from.
pub struct Vocabulary<'a> {
    pub tokenizer: &'a Tokenizer,
    pub keys: &'a Metadata,
}

pub fn compare(source: &Vocabulary, file: &Vocabulary, verdict: &mut Verdict) -> Result<()> {
    let problems =
        [wrong_ends(source, file)?, wrong_stop(source, file, verdict), runs_on(source, file, verdict)];
    verdict.faults.extend(problems.into_iter().flatten().map(|problem| Fault::new(SUBJECT, problem)));
    compare_templates(source.keys, file.keys, verdict)
}

/// What shows without a source.
pub fn check_alone(file: &Vocabulary, verdict: &mut Verdict) -> Result<()> {
    let problems = [appended_eos(file)?, word_as_stop(file, None), runs_on(file, file, verdict)];
    verdict.faults.extend(problems.into_iter().flatten().map(|problem| Fault::new(SUBJECT, problem)));
    let template =
        file.keys.get::<&str>(keys::CHAT_TEMPLATE).ok().flatten().filter(|text| !text.trim().is_empty());
    match template.map(|template| render_sample(template, file.keys)) {
        None => {
            verdict.warnings.push("it has no chat template, which is right only for a base model".to_owned())
        }
        Some(Err(error)) => {
            verdict.warnings.push(format!("its chat template fails on a short chat: {error}"))
        }
        Some(Ok(_)) => {}
    }
    Ok(())
}

/// A piece of ordinary text at which llama.cpp would end an answer, unless the source does too.
fn word_as_stop(file: &Vocabulary, source: Option<&Vocabulary>) -> Option<String> {
    let stops = |model: &Vocabulary| {
        let of_infill = keys::INFILL_STOPS.into_iter().filter_map(|key| keys::token_id(model.keys, key));
        Vec::from_iter(model.tokenizer.stop_ids().iter().copied().chain(of_infill))
    };
    let expected = source.map(stops).unwrap_or_default();
    stops(file).into_iter().filter(|id| !expected.contains(id)).find_map(|id| {
        let (text, kind) = file.tokenizer.entry(id)?;
        // Old converters gave added tokens the type of text.
        let is_marker = text.len() > 2 && text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
        let is_word = kind == kind::BYTE || (kind == kind::NORMAL && !is_marker);
        is_word.then(|| {
            format!("{text:?} (id {id}) is ordinary text and a stop token, so answers break off; `denforge edit` can set another")
        })
    })
}

/// What is put before and after a text.
fn wrong_ends(source: &Vocabulary, file: &Vocabulary) -> Result<Option<String>> {
    let expected = source.tokenizer;
    let found = file.tokenizer;
    let has_other_bos = expected.bos().zip(found.bos()).is_some_and(|(expected, found)| expected != found);
    if has_other_bos || expected.leading_token() != found.leading_token() {
        return Ok(Some(format!("{} or {} differs from the source's", keys::BOS, keys::ADD_BOS)));
    }
    appended_eos(file)
}

fn appended_eos(file: &Vocabulary) -> Result<Option<String>> {
    Ok((file.keys.get(keys::ADD_EOS)? == Some(true)).then(|| {
        let key = keys::ADD_EOS;
        format!("{key} ends every prompt with EOS, so llama.cpp cannot generate; `denforge edit --set {key}=false` mends it")
    }))
}

/// A token that would cut answers short.
fn wrong_stop(source: &Vocabulary, file: &Vocabulary, verdict: &mut Verdict) -> Option<String> {
    let expected = source.tokenizer;
    let found = file.tokenizer;
    if expected.eos().is_some() && !found.eos().is_some_and(|eos| expected.is_stop(eos)) {
        return Some(format!("{} is not one of the source's stop tokens", keys::EOS));
    }
    for &id in found.stop_ids().iter().filter(|&&id| !expected.ends_answer(id)) {
        let (text, kind) = expected.entry(id)?;
        let problem = format!("{text:?} (id {id}) is a stop token here, and not in the source");
        // Publishers add a control token on purpose, where a model runs on into the next turn.
        if kind != kind::CONTROL {
            return Some(problem);
        }
        verdict.warnings.push(problem);
    }
    word_as_stop(file, Some(source))
}

/// A token at which the source stops and the file does not.
fn runs_on(source: &Vocabulary, file: &Vocabulary, verdict: &mut Verdict) -> Option<String> {
    let expected = source.tokenizer;
    let found = file.tokenizer;
    let closers = [source, file].map(|model| closing_token(model.keys).ok().flatten());
    for id in closers.into_iter().flatten() {
        // Converters write the EOS and no more, and leave the others to llama.cpp's list of names.
        let stops = if expected.eos() == Some(id) { found.is_stop(id) } else { found.ends_answer(id) };
        if !stops {
            let (text, _) = found.entry(id)?;
            return Some(format!(
                "the chat template ends a turn with {text:?} (id {id}), which is not a stop token here, so answers \
                 run on; `denforge edit --stop-token` sets them"
            ));
        }
    }
    for &id in expected.stop_ids().iter().filter(|&&id| !found.ends_answer(id)) {
        let (text, _) = expected.entry(id)?;
        verdict.warnings.push(format!("{text:?} (id {id}) is a stop token in the source, and not here"));
    }
    None
}

fn compare_templates(source: &Metadata, file: &Metadata, verdict: &mut Verdict) -> Result<()> {
    let is_template = |key: &&str| {
        key.strip_prefix(keys::CHAT_TEMPLATE).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    for key in source.iter().map(|(key, _)| key).filter(is_template) {
        let expected: &str = source.require(key)?;
        let found = file.get::<&str>(key).ok().flatten().filter(|template| !template.trim().is_empty());
        if found == Some(expected) {
            continue;
        }
        let name = format!("the chat template{}", key[keys::CHAT_TEMPLATE.len()..].replace('.', " "));
        let wanted = render_sample(expected, source);
        let problem = match found.map(|template| render_sample(template, file)) {
            None => "is missing".to_owned(),
            Some(Err(error)) => format!("cannot be used: {error}"),
            // Publishers mend templates on purpose, so one that works is no fault.
            Some(Ok(text)) => {
                let effect = if wanted.is_ok_and(|wanted| wanted == text) { "alike" } else { "otherwise" };
                verdict
                    .warnings
                    .push(format!("{name} differs from the source's, and renders a short chat {effect}"));
                continue;
            }
        };
        // A named template may need tools or documents, which the sample lacks.
        if wanted.is_ok() || (found.is_none() && key != keys::CHAT_TEMPLATE) {
            verdict
                .faults
                .push(Fault::new(key, format!("{name} {problem}; `denforge edit` can set the source's")));
        } else {
            verdict.warnings.push(format!("{name} {problem}, and the source's fails too"));
        }
    }
    if source.value(keys::CHAT_TEMPLATE).is_none() && file.value(keys::CHAT_TEMPLATE).is_some() {
        verdict.warnings.push("the chat template differs from the source's, which has none".to_owned());
    }
    Ok(())
}
