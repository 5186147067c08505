//! KL divergence of a candidate from its reference, by llama-perplexity's protocol and with no logits file.

use denforge_archs::Batch;
use denforge_formats::{Result, ensure};
use denforge_kernels::{Backend, Divergence};
use serde::Serialize;

use super::control::Control;
use crate::sweep::{self, Head, Network};
use crate::{Model, Progress};

/// Controls run on one window in so many. The limit needs their KLD only roughly.
pub const CONTROL_ONE_IN: usize = 4;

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

/// The source plainly rounded to the file's types, and the file, on the same windows.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ControlScores {
    pub scored_tokens: usize,
    pub kld: f64,
    pub stderr: f64,
    pub file_kld: f64,
}

/// One file's scored tokens, in the order of the text.
#[derive(Default)]
pub struct Scored {
    pub model: Vec<Divergence>,
    /// Empty unless both it and the reference have a draft head.
    pub draft_head: Vec<Divergence>,
    pub control: Option<ControlScores>,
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

/// A file or a control, and what runs it.
struct Subject<'a, B> {
    network: &'a dyn Network,
    backend: B,
}

/// A last stage, and its input for each batch.
struct Ending<'a, B: Backend> {
    head: Head<'a, B>,
    hidden: &'a [B::Buf],
}

/// What one pass over some windows gave for each network.
struct Pass {
    models: Vec<Vec<Divergence>>,
    draft_heads: Vec<Vec<Divergence>>,
}

/// Scores files and their controls. The reference runs once for all of them.
pub struct Measurement<'a, B> {
    /// Runs the reference.
    pub exact: &'a B,
    pub backend: &'a B,
    pub reference: &'a Model,
    /// One for each file, which it names.
    pub controls: Vec<Control<'a>>,
    pub held_tokens: usize,
    pub progress: &'a dyn Progress,
}

impl<B: Backend> Measurement<'_, B> {
    pub fn run(&self, windows: &[Vec<u32>]) -> Result<Vec<Scored>> {
        let rules = self.backend.input_rules();
        let mut all = Vec::new();
        for control in &self.controls {
            all.push(Subject { network: control.candidate(), backend: control.backend(self.backend)? });
        }
        for control in self.controls.iter().filter(|control| !control.is_exact(rules)) {
            all.push(Subject { network: control, backend: control.backend(self.backend)? });
        }
        let files = &all[..self.controls.len()];
        let has_control = |index: usize| {
            let is_chosen = index % CONTROL_ONE_IN == (windows.len() - 1).min(CONTROL_ONE_IN / 2);
            is_chosen && all.len() > files.len()
        };
        let select = |wanted: bool| -> Vec<Vec<u32>> {
            let chosen = windows.iter().enumerate().filter(|&(index, _)| has_control(index) == wanted);
            chosen.map(|(_, window)| window.clone()).collect()
        };
        let [shared, others] = [true, false].map(select);
        let steps =
            (1 + all.len()) as u64 * self.steps(&shared) + (1 + files.len()) as u64 * self.steps(&others);
        self.progress.begin("measuring KLD", steps);
        let with_controls = self.pass(&all, &shared)?;
        let without = self.pass(files, &others)?;

        // Windows are of one length, so each gave as many tokens.
        let in_order = |shared_tokens: &[Divergence], other_tokens: &[Divergence]| -> Vec<Divergence> {
            let each = ((shared_tokens.len() + other_tokens.len()) / windows.len()).max(1);
            let mut by_kind = [other_tokens.chunks(each), shared_tokens.chunks(each)];
            let chunks =
                (0..windows.len()).filter_map(|index| by_kind[usize::from(has_control(index))].next());
            chunks.flatten().copied().collect()
        };
        let mut control_tokens = with_controls.models[files.len()..].iter();
        let mut scored = Vec::new();
        for (file, control) in self.controls.iter().enumerate() {
            let own = &with_controls.models[file];
            let model = in_order(own, &without.models[file]);
            ensure!(!model.is_empty(), "no token could be scored; give a longer --text or a larger --ctx");
            let tokens = if control.is_exact(rules) { None } else { control_tokens.next() };
            let control = tokens.map(|tokens| {
                let Distribution { mean, stderr, .. } = summarise(tokens).kld;
                ControlScores {
                    scored_tokens: tokens.len(),
                    kld: mean,
                    stderr,
                    file_kld: summarise(own).kld.mean,
                }
            });
            let draft_head = in_order(&with_controls.draft_heads[file], &without.draft_heads[file]);
            scored.push(Scored { model, draft_head, control });
        }
        Ok(scored)
    }

    /// A head's work for one token, in the steps of the sweeps.
    fn head_steps(&self) -> u64 {
        let dimensions = self.reference.arch.dimensions();
        let weights = (dimensions.vocabulary * dimensions.stream_width) as u64;
        sweep::steps_per_token(self.reference) * weights / self.reference.parameters() as u64 + 1
    }

    /// One model's work on these windows.
    fn steps(&self, windows: &[Vec<u32>]) -> u64 {
        let work = |batch: &Batch| {
            sweep::steps_per_token(self.reference) * batch.tokens.len() as u64
                + self.head_steps() * scored_rows(batch).len() as u64
        };
        sweep::batches(windows).iter().map(work).sum()
    }

    /// `subjects` starts with the files.
    fn pass(&self, subjects: &[Subject<B>], windows: &[Vec<u32>]) -> Result<Pass> {
        let Self { exact, backend, reference, progress, .. } = *self;
        let mut pass =
            Pass { models: vec![Vec::new(); subjects.len()], draft_heads: vec![Vec::new(); subjects.len()] };
        // On a card, the streams may take half of what is free.
        let stream_bytes = size_of::<f32>() * reference.arch.dimensions().stream_width;
        let on_card = backend.usage()?.free_bytes.map_or(usize::MAX, |free| free as usize / 2 / stream_bytes);
        let per_sweep =
            self.held_tokens.min(on_card) / (1 + subjects.len()) / windows.first().map_or(1, Vec::len);
        for windows in windows.chunks(per_sweep.max(1)) {
            let batches = sweep::batches(windows);
            let mut expected = sweep::hidden_states(exact, reference, &batches, progress)?;
            let found = subjects.iter().map(|Subject { network, backend }| {
                sweep::hidden_states(backend, *network, &batches, progress)
            });
            let mut found = found.collect::<Result<Vec<_>>>()?;
            let mut endings = Vec::new();
            for ((subject, hidden), tokens) in subjects.iter().zip(&found).zip(&mut pass.models) {
                endings
                    .push((Ending { head: Head::load(&subject.backend, subject.network)?, hidden }, tokens));
            }
            let source = Ending { head: Head::load(exact, reference)?, hidden: &expected };
            self.score(&batches, source, endings, self.head_steps() * (1 + subjects.len()) as u64)?;

            let mut endings = Vec::new();
            let files = &subjects[..self.controls.len()];
            for ((file, hidden), tokens) in files.iter().zip(&mut found).zip(&mut pass.draft_heads) {
                let model = file.network.model();
                if reference.has_draft_head() && model.has_draft_head() {
                    let head = sweep::through_draft_head(&file.backend, model, &batches, hidden)?;
                    endings.push((Ending { head, hidden }, tokens));
                }
            }
            if !endings.is_empty() {
                let head = sweep::through_draft_head(exact, reference, &batches, &mut expected)?;
                let batches: Vec<Batch> = batches.iter().map(sweep::shifted).collect();
                self.score(&batches, Ending { head, hidden: &expected }, endings, 0)?;
            }
            // A tied head belongs to the first stage.
            for stage in [0, sweep::steps_per_token(reference) as usize] {
                reference.release_stage(stage);
                subjects.iter().for_each(|subject| subject.network.release(stage));
            }
        }
        Ok(pass)
    }

    /// Adds each ending's scored tokens to its list.
    fn score(
        &self,
        batches: &[Batch],
        source: Ending<B>,
        mut others: Vec<(Ending<B>, &mut Vec<Divergence>)>,
        steps_per_row: u64,
    ) -> Result<()> {
        for (index, batch) in batches.iter().enumerate() {
            for rows in scored_rows(batch).chunks(sweep::rows_per_head_call(self.reference)) {
                let next: Vec<u32> = rows.iter().map(|row| batch.tokens[row + 1]).collect();
                let expected = source.head.logits(&source.hidden[index], rows)?;
                for (ending, tokens) in &mut others {
                    let found = ending.head.logits(&ending.hidden[index], rows)?;
                    tokens.extend(self.backend.divergence(&expected, &found, &next)?);
                }
                self.progress.step(steps_per_row * rows.len() as u64)?;
            }
        }
        Ok(())
    }
}

pub fn summarise(tokens: &[Divergence]) -> Scores {
    let count = tokens.len() as f64;
    let mean_of = |value: &dyn Fn(&Divergence) -> f64| tokens.iter().map(value).sum::<f64>() / count;
    let mean = mean_of(&|token| token.kld);
    let mut sorted: Vec<f64> = tokens.iter().map(|token| token.kld).collect();
    sorted.sort_by(f64::total_cmp);
    let quantile = |fraction: f64| {
        let position = fraction * (count - 1.0);
        let below = sorted[position.floor() as usize];
        let above = sorted[position.ceil() as usize];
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
