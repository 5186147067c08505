//! Does the file's tokenizer give the source's ids?

use denforge_formats::{Context, Fault, Result, bail, ensure, file};

use crate::Model;
use crate::tokenizer::keys::{self, kind};
use crate::tokenizer::{LibraryTokenizer, Specials, Tokenizer};

const SUBJECT: &str = "tokenizer";
const MAX_PROBE_CHARS: usize = 100_000;
/// The places where splitters differ: digits, runs of spaces, contractions, case and other scripts.
const STRESS: &str = "It's 3.14159 or 1234567, a  1 b   22\tx\n\n\n  def f(x):\r\n    return x**2  # WE'LL see\n\
                      naïve Ærø straße Привет, 世界! こんにちは مرحبا 🦀🚀 camelCaseWord ...!!! end ";

/// Without a source, all that can be asked is that the lists agree with each other and with the model.
pub fn check_alone(candidate: &Model) -> Option<Fault> {
    let check = || -> Result<()> {
        let (metadata, rows) = (candidate.vocabulary()?, candidate.arch.dimensions().vocabulary);
        let tokens = metadata.require::<Vec<&str>>(keys::TOKENS)?.len();
        ensure!(tokens == rows, "{} has {tokens} tokens, but the embedding has {rows} rows", keys::TOKENS);
        let stops = metadata.get::<Vec<u32>>(keys::STOP_IDS)?.unwrap_or_default();
        ensure!(
            stops.iter().all(|&id| (id as usize) < rows),
            "{} has an id past the last token",
            keys::STOP_IDS
        );
        for key in [keys::BOS].into_iter().chain(keys::STOPS) {
            // Some converters write -1, signed or not, for none.
            let id = metadata.get::<u32>(key).ok().flatten().filter(|&id| id != u32::MAX).unwrap_or(0);
            ensure!((id as usize) < rows, "{key} is {id}, past the last of {rows} tokens");
        }
        Ok(())
    };
    check().err().map(|error| Fault::new(SUBJECT, error.to_string()))
}

/// Refuses, before any long work, a checkpoint whose tokenizer would not survive conversion.
pub fn check_import(model: &Model, tokenizer: &Tokenizer, text: &str) -> Result<()> {
    if let Some(problem) = differing_ids(model, tokenizer, tokenizer, text)? {
        bail!(
            "{}: GGUF cannot describe this tokenizer exactly: {problem}; use --no-verify to convert it anyway",
            model.path.display()
        );
    }
    Ok(())
}

pub fn compare(reference: &Model, candidate: &Model, text: &str) -> Result<Option<Fault>> {
    let (source, built) = rayon::join(
        || reference.tokenizer(),
        || Tokenizer::new(candidate.vocabulary()?, candidate.arch.dimensions().vocabulary),
    );
    let (source, merges) =
        (source?, |model| Model::vocabulary(model).map(|metadata| metadata.value(keys::MERGES)));
    let problem = match built {
        Err(error) => Some(error.to_string()),
        Ok(built) => match differing_entries(&source, &built) {
            Some(problem) => Some(problem),
            None if merges(reference)?
                .zip(merges(candidate)?)
                .is_some_and(|(ours, theirs)| ours != theirs) =>
            {
                Some(format!("{} differs from the source's", keys::MERGES))
            }
            // The source's own splitter was overridden on purpose.
            None if reference.splitter.is_some()
                && reference.splitter.as_deref() == candidate.vocabulary()?.get(keys::SPLITTER)? =>
            {
                None
            }
            None => differing_ids(reference, &source, &built, text)?,
        },
    };
    Ok(problem.map(|problem| Fault::new(SUBJECT, problem)))
}

fn differing_entries(source: &Tokenizer, built: &Tokenizer) -> Option<String> {
    // Converters name padding and respell user-defined tokens as they like.
    let is_changed = |((expected, kind), (found, _)): &((&str, u32), (&str, u32))| {
        expected != found && !matches!(*kind, kind::UNUSED | kind::USER_DEFINED)
    };
    if let Some((id, ((expected, _), (found, _)))) =
        source.entries().zip(built.entries()).enumerate().find(|(_, pair)| is_changed(pair))
    {
        return Some(format!("token {id} is {found:?} here and {expected:?} in the source"));
    }
    if source.vocabulary_size() != built.vocabulary_size() {
        return Some(format!(
            "it has {} tokens and the source {}",
            built.vocabulary_size(),
            source.vocabulary_size()
        ));
    }
    if source.leading_token() != built.leading_token() {
        return Some(format!("{} or {} differs from the source's", keys::BOS, keys::ADD_BOS));
    }
    let stops_elsewhere = source.eos().is_some() && !built.eos().is_some_and(|eos| source.is_stop(eos));
    stops_elsewhere.then(|| format!("{} is not one of the source's stop tokens", keys::EOS))
}

/// Where the source has a tokenizer.json, the `tokenizers` library running it is the judge.
fn differing_ids(
    reference: &Model,
    source: &Tokenizer,
    built: &Tokenizer,
    text: &str,
) -> Result<Option<String>> {
    let json = reference.tokenizer_path.join("tokenizer.json");
    let mut library = file::is_present(&json).then(|| LibraryTokenizer::from_file(&json)).transpose()?;
    let opening: String = text.trim_start().chars().take(MAX_PROBE_CHARS).collect();
    let controls = source
        .entries()
        .filter(|&(_, kind)| kind == kind::CONTROL)
        .map(|(token, _)| (token, Specials::Parse));
    for (probe, specials) in
        [(STRESS, Specials::AsText), (&opening, Specials::AsText)].into_iter().chain(controls)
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
