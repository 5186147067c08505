//! The findings of the gates that compare logits or text.

use denforge_runtime::suite::agreement::Agreement;
use denforge_runtime::suite::cache::{Comparison, Stretch};
use denforge_runtime::suite::coherence::{Coherence, Limits};
use denforge_runtime::suite::needle::{self, Probe, Score};
use denforge_runtime::suite::negative::{self, Case};
use serde_json::json;

use super::finding::Finding;
use crate::page::table;
use crate::text::{figure, percent, size};

fn agreement_facts(
    Agreement { scored_tokens, kld, same_top_token, perplexity, .. }: Agreement,
) -> Vec<(&'static str, String)> {
    vec![
        ("scored tokens", scored_tokens.to_string()),
        (
            "mean KLD",
            format!("{} ± {}, 99th percentile {}", figure(kld.mean), figure(kld.stderr), figure(kld.p99)),
        ),
        ("same top token", percent(same_top_token)),
        (
            "perplexity",
            format!("{} (reference {})", figure(perplexity.candidate), figure(perplexity.reference)),
        ),
    ]
}

pub fn kv(comparison: &Comparison, max_kld: f64) -> Finding {
    let whole = comparison.whole;
    let [exact, packed] = comparison.cache_bytes;
    let mut facts = vec![(
        "entries read",
        format!("{} quantized, over {} tokens", whole.quantized_entries_read, whole.context),
    )];
    if let Some(agreement @ Agreement { cosine, .. }) = whole.agreement {
        facts.extend(agreement_facts(agreement));
        facts.push(("cosine", format!("{:.6}, least {:.6}", cosine.mean, cosine.min)));
    }
    facts.push(("cache", format!("{} (F32 {})", size(packed as u64), size(exact as u64))));
    facts.push(("limit on KLD", max_kld.to_string()));
    let mut json = stretch_json(&whole);
    json["max_kld"] = json!(max_kld);
    json["cache_bytes"] = json!({ "reference": exact, "candidate": packed });
    Finding { faults: comparison.faults(max_kld), facts, json, ..Finding::default() }
}

/// What was not scored is null.
fn stretch_json(stretch: &Stretch) -> serde_json::Value {
    let mut json = json!(stretch);
    if stretch.agreement.is_none() {
        ["kld", "cosine", "correlation", "same_top_token", "perplexity"]
            .iter()
            .for_each(|&field| json[field] = json!(null));
        json["scored_tokens"] = json!(0);
    }
    json
}

pub fn context(comparison: &Comparison, max_kld: f64) -> Finding {
    let row = |stretch: &Stretch| {
        let cell = |show: fn(Agreement) -> String| stretch.agreement.map_or("-".to_owned(), show);
        [
            stretch.context.to_string(),
            stretch.quantized_entries_read.to_string(),
            cell(|agreement| agreement.scored_tokens.to_string()),
            cell(|agreement| format!("{:.6}", agreement.cosine.mean)),
            cell(|agreement| percent(agreement.same_top_token)),
            cell(|agreement| figure(agreement.kld.mean)),
        ]
    };
    let headers = ["Context", "Entries read", "Scored", "Cosine", "Same top token", "Mean KLD"]
        .map(|title| (title, true));
    let stretches = &comparison.doublings;
    let mut json = stretch_json(&comparison.whole);
    json["max_kld"] = json!(max_kld);
    json["rows"] = stretches.iter().map(stretch_json).collect();
    Finding {
        faults: comparison.faults_by_length(max_kld),
        facts: vec![("limit on KLD", format!("{max_kld} in each row"))],
        table: Some(table(headers, stretches.iter().map(row))),
        plot: Some(("mean KLD", stretches.iter().map(|stretch| Some(stretch.agreement?.kld.mean)).collect())),
        json,
    }
}

pub fn coherence(coherence: &Coherence, limits: Limits) -> Finding {
    let mut facts = agreement_facts(coherence.agreement);
    let correlation = coherence.agreement.correlation;
    facts.push(("correlation", format!("{:.4}, least {:.4}", correlation.mean, correlation.min)));
    if let Some((found, own)) = coherence.generation.candidate.zip(coherence.generation.reference) {
        facts.push((
            "repeated text",
            format!("{} (reference {})", percent(found.repetition), percent(own.repetition)),
        ));
        facts.push((
            "written text",
            format!(
                "perplexity {} to the reference ({} for its own)",
                figure(found.perplexity),
                figure(own.perplexity)
            ),
        ));
    }
    Finding { faults: coherence.faults(limits), facts, json: json!(coherence), ..Finding::default() }
}

pub fn needle(probes: &[Probe]) -> Finding {
    let sides: [fn(&Probe) -> Score; 2] = [|probe| probe.reference, |probe| probe.candidate];
    let counts @ [expected, found] = sides.map(|side| needle::retrieved(probes.iter().map(side)));
    let show = |score: Score| {
        format!("{}, p = {:.3}", if score.retrieved { "found" } else { "missed" }, score.probability)
    };
    let row = |probe: &Probe| {
        [probe.context.to_string(), percent(probe.depth), show(probe.candidate), show(probe.reference)]
    };
    let headers = [("Context", true), ("Depth", true), ("Candidate", false), ("Reference", false)];
    Finding {
        faults: needle::faults(counts),
        facts: vec![("retrieved", format!("{found} of {} (reference {expected})", probes.len()))],
        table: Some(table(headers, probes.iter().map(row))),
        plot: None,
        json: json!({ "retrieved": { "reference": expected, "candidate": found }, "rows": probes }),
    }
}

pub fn negative(cases: &[Case]) -> Finding {
    let row = |case: &Case| {
        let outcome =
            case.failure.as_ref().map_or("passed".to_owned(), |failure| format!("failed on {failure}"));
        [case.damage.name().to_owned(), case.gate.to_owned(), outcome]
    };
    Finding {
        faults: negative::faults(cases),
        table: Some(table(
            [("Damage to", false), ("Gate", false), ("Outcome", false)],
            cases.iter().map(row),
        )),
        json: json!({ "rows": cases }),
        ..Finding::default()
    }
}
