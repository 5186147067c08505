//! What goes wrong when a model writes on its own: loops, answers with no end, and broken tool calls.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::calls::{self, Calls};
use crate::tokenizer::{Chat, Tokenizer};

/// An answer loops if, of the runs of so many tokens in its last quarter, three in four have come before.
const RUN: usize = 6;

/// How many answers did each thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Conduct {
    /// They repeat themselves until they are cut off.
    pub loops: usize,
    /// They are cut off too, with no loop.
    pub unfinished: usize,
    /// They call a tool, or try to.
    pub calls: usize,
    /// Of those, the ones that do not parse or do not fit the tool's schema.
    pub broken_calls: usize,
}

fn repeats_itself(answer: &[u32]) -> bool {
    let mut seen = HashSet::new();
    let is_repeat: Vec<bool> = answer.windows(RUN).map(|run| !seen.insert(run)).collect();
    let last = &is_repeat[is_repeat.len() / 4 * 3..];
    !last.is_empty() && 4 * last.iter().filter(|&&is_repeat| is_repeat).count() >= 3 * last.len()
}

impl Conduct {
    pub(super) fn of(answer: &[u32], chat: &Chat, tokenizer: &Tokenizer) -> Self {
        let has_ended = answer.last().is_some_and(|&token| tokenizer.ends_answer(token));
        let loops = !has_ended && repeats_itself(answer);
        let tools: Vec<_> = chat.tools.iter().filter_map(|tool| serde_json::to_value(tool).ok()).collect();
        let calls =
            calls::judge(&tokenizer.spell_out(&answer[..answer.len() - usize::from(has_ended)]), &tools);
        Self {
            loops: usize::from(loops),
            unfinished: usize::from(!has_ended && !loops),
            calls: usize::from(calls != Calls::None),
            broken_calls: usize::from(calls == Calls::Broken),
        }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            loops: self.loops + other.loops,
            unfinished: self.unfinished + other.unfinished,
            calls: self.calls + other.calls,
            broken_calls: self.broken_calls + other.broken_calls,
        }
    }

    fn cut_off(self) -> usize {
        self.loops + self.unfinished
    }

    /// What a file does more often than chance explains. Each pair has the reference's answer and the file's.
    pub(super) fn complaints(pairs: &[[Self; 2]]) -> Vec<String> {
        let counts = |fault: fn(Self) -> usize| {
            let [source, file] = [0, 1].map(|side| pairs.iter().map(|pair| fault(pair[side])).sum::<usize>());
            // McNemar's test: only the prompts on which the two differ tell anything.
            let differing = pairs.iter().filter(|[source, file]| fault(*source) != fault(*file)).count();
            let is_worse = file > source && (file - source).pow(2) >= 4 * differing;
            is_worse.then(|| format!("{file} of {} answers, against {source} of the source's", pairs.len()))
        };
        let loops = counts(|conduct| conduct.loops).map(|counts| format!("it loops in {counts}"));
        let runs_on = counts(Self::cut_off).map(|counts| format!("it does not stop in {counts}"));
        let broken =
            counts(|conduct| conduct.broken_calls).map(|counts| format!("tool calls are broken in {counts}"));
        let no_call =
            counts(|conduct| 1 - conduct.calls.min(1)).map(|counts| format!("it calls no tool in {counts}"));
        [loops.or(runs_on), broken, no_call].into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::repeats_itself;

    #[test]
    fn only_an_answer_that_ends_in_repeats_is_a_loop() {
        let fresh: Vec<u32> = (0..300).collect();
        for period in [1, 7, 60] {
            let cycle: Vec<u32> = (0..200).map(|index| index % period).collect();
            assert!(repeats_itself(&[&fresh[..], &cycle].concat()), "{period}");
            assert!(!repeats_itself(&[&cycle[..], &fresh[100..]].concat()), "{period}");
        }
        assert!(!repeats_itself(&fresh) && !repeats_itself(&[1, 1]));
    }
}
