//! Does the file's tokenizer give the source's ids?

use denforge_formats::{Context, Fault, Metadata, Result, bail, ensure, file};

use super::Verdict;
use super::chat::{self, SUBJECT, Vocabulary};
use crate::Model;
use crate::tokenizer::keys::{self, kind};
use crate::tokenizer::{LibraryTokenizer, SPACE, Specials, Tokenizer};

const MAX_PROBE_CHARS: usize = 100_000;
/// The places where splitters differ: digits, runs of spaces, contractions, case and other scripts.
const STRESS: &str = "It's 3.14159 or 1234567, a  1 b   22\tx\n\n\n  def f(x):\r\n    return x**2  # WE'LL see\n\
                      naïve Ærø straße Привет, 世界! こんにちは مرحبا 🦀🚀 camelCaseWord ...!!! end ";

/// Without a source, all that can be asked is that the lists agree with each other and with the model.
pub fn check_alone(candidate: &Model) -> Option<Fault> {
    let check = || -> Result<()> {
        let metadata = candidate.vocabulary()?;
        let rows = candidate.arch.dimensions().vocabulary;
        let tokens = metadata.require::<Vec<&str>>(keys::TOKENS)?.len();
        ensure!(tokens == rows, "{} has {tokens} tokens, but the embedding has {rows} rows", keys::TOKENS);
        let stops = metadata.get::<Vec<u32>>(keys::STOP_IDS)?.unwrap_or_default();
        ensure!(
            stops.iter().all(|&id| (id as usize) < rows),
            "{} has an id past the last token",
            keys::STOP_IDS
        );
        for key in [keys::BOS].into_iter().chain(keys::STOPS) {
            let id = keys::token_id(metadata, key).unwrap_or(0);
            ensure!((id as usize) < rows, "{key} is {id}, past the last of {rows} tokens");
        }
        Ok(())
    };
    check().err().map(|error| Fault::new(SUBJECT, error.to_string()))
}

/// How a file with sound lists starts, formats and ends a conversation.
pub fn check_chat_alone(candidate: &Model, verdict: &mut Verdict) -> Result<()> {
    let keys = candidate.vocabulary()?;
    match Tokenizer::new(keys, candidate.arch.dimensions().vocabulary) {
        Ok(tokenizer) => chat::check_alone(&Vocabulary { tokenizer: &tokenizer, keys }, verdict)?,
        Err(error) => {
            verdict.warnings.push(format!("its stop tokens and its chat template were not checked: {error}"))
        }
    }
    Ok(())
}

/// Refuses, before any long work, a checkpoint whose tokenizer would not survive conversion.
pub fn check_import(model: &Model, tokenizer: &Tokenizer, text: &str) -> Result<()> {
    if let Some(problem) = differing_ids(Some(model), tokenizer, tokenizer, text)? {
        bail!(
            "{}: GGUF cannot describe this tokenizer exactly: {problem}; use --no-verify to convert it anyway",
            model.path.display()
        );
    }
    Ok(())
}

pub fn compare(reference: &Model, candidate: &Model, text: &str, verdict: &mut Verdict) -> Result<()> {
    let (source, built) = rayon::join(|| reference.tokenizer(), || tokenizer_of(candidate));
    let source = Vocabulary { tokenizer: &source?, keys: reference.vocabulary()? };
    Comparison { source, reference: Some(reference), text }.run(candidate, built, verdict)
}

/// As [`compare`], where only the source's keys are at hand.
pub fn compare_with_keys(
    tokenizer: &Tokenizer,
    keys: &Metadata,
    candidate: &Model,
    text: &str,
    verdict: &mut Verdict,
) -> Result<()> {
    let comparison = Comparison { source: Vocabulary { tokenizer, keys }, reference: None, text };
    comparison.run(candidate, tokenizer_of(candidate), verdict)
}

/// Its errors do not name the file.
fn tokenizer_of(candidate: &Model) -> Result<Tokenizer> {
    Tokenizer::new(candidate.vocabulary()?, candidate.arch.dimensions().vocabulary)
}

struct Comparison<'a> {
    source: Vocabulary<'a>,
    reference: Option<&'a Model>,
    text: &'a str,
}

impl Comparison<'_> {
    fn run(self, candidate: &Model, built: Result<Tokenizer>, verdict: &mut Verdict) -> Result<()> {
        let Self { source, reference, text } = self;
        let file = match &built {
            Ok(tokenizer) => Vocabulary { tokenizer, keys: candidate.vocabulary()? },
            Err(error) => {
                verdict.faults.push(Fault::new(SUBJECT, error.to_string()));
                return Ok(());
            }
        };
        let merges = source.keys.value(keys::MERGES).zip(file.keys.value(keys::MERGES));
        // The source's own splitter was overridden on purpose.
        let splitter = reference.and_then(|reference| reference.splitter.as_deref());
        let has_chosen_splitter = splitter.is_some() && splitter == file.keys.get(keys::SPLITTER)?;
        let problem = match differing_entries(source.tokenizer, file.tokenizer) {
            Some(problem) => Some(problem),
            None if merges.is_some_and(|(expected, found)| expected != found) => {
                Some(format!("{} differs from the source's", keys::MERGES))
            }
            None if has_chosen_splitter => None,
            None => differing_ids(reference, source.tokenizer, file.tokenizer, text)?,
        };
        verdict.faults.extend(problem.map(|problem| Fault::new(SUBJECT, problem)));
        chat::compare(&source, &file, verdict)
    }
}

fn differing_entries(source: &Tokenizer, built: &Tokenizer) -> Option<String> {
    for (id, ((expected, source_kind), (found, file_kind))) in
        source.entries().zip(built.entries()).enumerate()
    {
        // Converters name padding as they like, and may spell an added token's spaces either way.
        let is_same = expected == found
            || source_kind == kind::UNUSED
            || ([source_kind, file_kind].contains(&kind::USER_DEFINED)
                && expected.replace(SPACE, " ") == found.replace(SPACE, " "));
        if !is_same {
            return Some(format!("token {id} is {found:?} here and {expected:?} in the source"));
        }
        let is_text = [kind::NORMAL, kind::USER_DEFINED, kind::BYTE].contains(&source_kind);
        if is_text && [kind::CONTROL, kind::UNUSED].contains(&file_kind) {
            return Some(format!(
                "token {id}, {found:?}, is text in the source, and here it is never printed"
            ));
        }
    }
    (source.vocabulary_size() != built.vocabulary_size()).then(|| {
        format!("it has {} tokens and the source {}", built.vocabulary_size(), source.vocabulary_size())
    })
}

/// Where the source has a tokenizer.json, the judge is the `tokenizers` library, set up as transformers does it.
fn differing_ids(
    reference: Option<&Model>,
    source: &Tokenizer,
    built: &Tokenizer,
    text: &str,
) -> Result<Option<String>> {
    let folders = reference.map(|reference| &reference.tokenizer_folders);
    let json = folders.map(|folders| folders.vocabulary().join("tokenizer.json")).unwrap_or_default();
    let mut library =
        folders.filter(|_| file::is_present(&json)).map(LibraryTokenizer::from_checkpoint).transpose()?;
    let opening: String = text.trim_start().chars().take(MAX_PROBE_CHARS).collect();
    let known = source.entries().filter(|(_, kind)| [kind::CONTROL, kind::USER_DEFINED].contains(kind));
    // The library's own list shows a token that the import has missed.
    let mut added =
        library.as_ref().map(|library| library.added_tokens(source.vocabulary_size())).unwrap_or_default();
    added.extend(known.map(|(token, _)| token.to_owned()));
    // llama.cpp's converter spells Gemma 3's runs of spaces as a text does.
    for token in added.iter_mut().filter(|token| token.contains(SPACE)) {
        let spaced = token.replace(SPACE, " ");
        if built.entries().any(|entry| entry == (&spaced, kind::USER_DEFINED)) {
            *token = spaced;
        }
    }
    let added = added.iter().map(|token| (token.as_str(), Specials::Parse));
    for (probe, specials) in
        [(STRESS, Specials::AsText), (&opening, Specials::AsText)].into_iter().chain(added)
    {
        let expected = match &mut library {
            Some(library) => {
                library.parse_special(specials == Specials::Parse);
                library.encode(probe).within(json.display())?
            }
            None => source.encode(probe, specials)?,
        };
        let found = built.encode(probe, specials)?;
        if found != expected {
            let at = expected.iter().zip(&found).take_while(|(expected, found)| expected == found).count();
            let near = |ids: &[u32]| ids.iter().skip(at).take(4).copied().collect::<Vec<_>>();
            let bytes: Vec<u8> = near(&expected).into_iter().flat_map(|id| source.bytes_of(id)).collect();
            let shown =
                if specials == Specials::Parse { probe.into() } else { String::from_utf8_lossy(&bytes) };
            return Ok(Some(format!(
                "{shown:?} becomes the ids {:?}, where the source gives {:?}",
                near(&found),
                near(&expected)
            )));
        }
    }
    Ok(None)
}
