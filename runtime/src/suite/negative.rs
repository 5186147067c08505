//! Shows that the other gates can fail: each must pass on the model as it is, and fail on a damaged copy.

use denforge_formats::{Fault, Result};
use denforge_kernels::{Backend, KvType};
use serde::Serialize;

use super::coherence::{self, Limits};
use super::subject::Damage;
use super::{Subject, cache, needle};
use crate::Progress;

#[derive(Serialize)]
pub struct Case {
    pub gate: &'static str,
    pub damage: Damage,
    /// The gate's first fault. `None` means that it passed.
    pub failure: Option<String>,
}

pub fn run<B: Backend>(
    subject: &Subject<B>,
    tokens: &[u32],
    max_kld: f64,
    limits: Limits,
    progress: &dyn Progress,
) -> Result<Vec<Case>> {
    let exact = subject.with_exact_cache();
    let mut cases = Vec::new();
    let mut note = |gate, damage, faults: Vec<Fault>| {
        cases.push(Case { gate, damage, failure: faults.first().map(Fault::to_string) });
    };
    let haystacks = needle::haystacks(&subject.model.tokenizer()?, tokens, 0)?;
    let expected = needle::retrieved(needle::search(&exact, &haystacks, progress)?);
    let packs = subject.kv().kind != KvType::F32;
    for damage in [Damage::None, Damage::Weights].into_iter().chain(packs.then_some(Damage::Cache)) {
        let copy = &subject.with_damage(damage);
        // Both sides of a comparison of caches share the weights.
        if packs && damage != Damage::Weights {
            let comparison = cache::compare(copy, tokens, progress)?;
            note("kv", damage, comparison.faults(max_kld));
            note("context", damage, comparison.faults_by_length(max_kld));
        }
        // Its prompts are too short to leave the tail.
        if damage != Damage::Cache {
            note("coherence", damage, coherence::measure(copy, &exact, tokens, progress)?.faults(limits));
        }
        if expected > 0 {
            let found = needle::retrieved(needle::search(copy, &haystacks, progress)?);
            note("needle", damage, needle::faults([expected, found]));
        }
    }
    Ok(cases)
}

impl Damage {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "nothing",
            Self::Weights => "the weights",
            Self::Cache => "the cache",
        }
    }
}

pub fn faults(cases: &[Case]) -> Vec<Fault> {
    let fault = |case: &Case| match (case.damage, &case.failure) {
        (Damage::None, Some(failure)) => {
            Some(format!("fails with no damage, so failing shows nothing ({failure})"))
        }
        (Damage::Weights | Damage::Cache, None) => {
            Some(format!("passed with damage to {}", case.damage.name()))
        }
        _ => None,
    };
    cases.iter().filter_map(|case| Some(Fault::new(format!("gate {}", case.gate), fault(case)?))).collect()
}
