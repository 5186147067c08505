//! KL divergence of a candidate from its reference, by llama-perplexity's protocol and with no logits file.

use denforge_archs::Batch;
use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Divergence};
use serde::Serialize;

use crate::sweep::{self, Head};
use crate::{Model, Progress};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Distribution {
    pub mean: f64,
    /// The standard error of the mean.
    pub stderr: f64,
    pub median: f64,
    pub p99: f64,
    pub max: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Perplexity {
    pub reference: f64,
    pub candidate: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Scores {
    pub tokens: usize,
    pub kld: Distribution,
    pub same_top_token: f64,
    pub perplexity: Perplexity,
}

/// One candidate's scored tokens.
#[derive(Clone, Default)]
pub struct Scored {
    pub model: Vec<Divergence>,
    /// Empty unless both it and the reference have a draft head.
    pub draft_head: Vec<Divergence>,
}

/// The second half of each window, less the last token, which has no successor.
fn scored_rows(batch: &Batch) -> Vec<usize> {
    let mut start = 0;
    let second_half = |&length: &usize| {
        start += length;
        start - length + length / 2..start - 1
    };
    batch.lengths.iter().flat_map(second_half).collect()
}

/// A last stage, and its input for each batch.
type Ending<'a, 'b, B> = (Head<'a, B>, &'b [<B as Backend>::Buf]);

/// Adds each candidate's scored tokens to its list. `done` hears of each run of rows.
fn score<B: Backend>(
    backend: &B,
    (batches, rows_per_call): (&[Batch], usize),
    (head, expected): Ending<B>,
    mut candidates: Vec<(Ending<B>, &mut Vec<Divergence>)>,
    done: impl Fn(usize),
) -> Result<()> {
    for (index, batch) in batches.iter().enumerate() {
        for rows in scored_rows(batch).chunks(rows_per_call) {
            let next: Vec<u32> = rows.iter().map(|row| batch.tokens[row + 1]).collect();
            let logits = head.logits(&expected[index], rows)?;
            for ((head, found), tokens) in &mut candidates {
                tokens.extend(backend.divergence(&logits, &head.logits(&found[index], rows)?, &next)?);
            }
            done(rows.len());
        }
    }
    Ok(())
}

/// Each candidate's scored tokens. The reference runs once for all of them.
pub fn measure<B: Backend>(
    (exact, reference): (&B, &Model),
    (backend, candidates): (&B, &[&Model]),
    (windows, held_tokens): (&[Vec<u32>], usize),
    progress: &dyn Progress,
) -> Result<Vec<Scored>> {
    let (dimensions, steps) = (reference.arch.dimensions(), sweep::steps_per_token(reference));
    // A head's share of the work, in the same steps as the sweeps.
    let head_steps = (steps as usize * dimensions.vocabulary * dimensions.stream_width
        / reference.parameters()) as u64
        + 1;
    let work =
        |batch: &Batch| steps * batch.tokens.len() as u64 + head_steps * scored_rows(batch).len() as u64;
    let models = 1 + candidates.len();
    progress.begin("measuring KLD", models as u64 * sweep::batches(windows).iter().map(work).sum::<u64>());

    let mut scored = vec![Scored::default(); candidates.len()];
    let rows_per_call = sweep::rows_per_head_call(reference);
    let per_sweep = held_tokens / models / windows.first().map_or(1, Vec::len);
    for windows in windows.chunks(per_sweep.max(1)) {
        let batches = sweep::batches(windows);
        let mut expected = sweep::hidden_states(exact, reference, &batches, progress)?;
        let mut found = candidates
            .iter()
            .map(|model| sweep::hidden_states(backend, model, &batches, progress))
            .collect::<Result<Vec<_>>>()?;
        let mut endings = Vec::new();
        for ((model, found), scored) in candidates.iter().zip(&found).zip(&mut scored) {
            endings.push(((Head::load(backend, model)?, &found[..]), &mut scored.model));
        }
        let done = |rows| progress.advance(head_steps * (models * rows) as u64);
        score(backend, (&batches, rows_per_call), (Head::load(exact, reference)?, &expected), endings, done)?;

        let mut endings = Vec::new();
        for ((model, found), scored) in candidates.iter().zip(&mut found).zip(&mut scored) {
            if reference.has_draft_head() && model.has_draft_head() {
                let head = sweep::through_draft_head(backend, model, &batches, found)?;
                endings.push(((head, &found[..]), &mut scored.draft_head));
            }
        }
        if !endings.is_empty() {
            let head = sweep::through_draft_head(exact, reference, &batches, &mut expected)?;
            let batches: Vec<Batch> = batches.iter().map(sweep::shifted).collect();
            score(backend, (&batches, rows_per_call), (head, &expected), endings, drop)?;
        }
        // A tied head belongs to the first stage.
        for model in candidates.iter().chain([&reference]) {
            [0, steps as usize].into_iter().for_each(|stage| model.release_stage(stage));
        }
    }
    ensure!(
        scored.iter().all(|scored| !scored.model.is_empty()),
        "no token could be scored; give a longer --text or a larger --ctx"
    );
    Ok(scored)
}

pub fn summarise(tokens: &[Divergence]) -> Scores {
    let count = tokens.len() as f64;
    let mean_of = |value: &dyn Fn(&Divergence) -> f64| tokens.iter().map(value).sum::<f64>() / count;
    let mean = mean_of(&|token| token.kld);
    let mut sorted: Vec<f64> = tokens.iter().map(|token| token.kld).collect();
    sorted.sort_by(f64::total_cmp);
    let quantile = |fraction: f64| {
        let position = fraction * (count - 1.0);
        let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
        below + (above - below) * position.fract()
    };
    Scores {
        tokens: tokens.len(),
        kld: Distribution {
            mean,
            stderr: (mean_of(&|token| (token.kld - mean).powi(2)) / (count - 1.0).max(1.0)).sqrt(),
            median: quantile(0.5),
            p99: quantile(0.99),
            max: quantile(1.0),
        },
        same_top_token: mean_of(&|token| f64::from(u8::from(token.same_top_token))),
        perplexity: Perplexity {
            reference: mean_of(&|token| token.reference_loss).exp(),
            candidate: mean_of(&|token| token.candidate_loss).exp(),
        },
    }
}
