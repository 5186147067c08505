//! KL divergence of candidates from their reference, by llama-perplexity's protocol and with no logits file.

use denforge_formats::Result;
use denforge_kernels::{Backend, Divergence};
use serde::Serialize;

use super::control::Control;
use super::passage::{Passage, Sweep, runs_within};
use super::scores::{Measured, summarise};
use crate::sweep::{self, Head, Network};
use crate::{Model, Progress};

/// Controls run on one window in so many. The limit needs their KLD only roughly.
pub const CONTROL_ONE_IN: usize = 4;

/// The source plainly rounded to the file's types, and the file, on the same windows.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ControlScores {
    pub scored_tokens: usize,
    pub kld: f64,
    /// As if tokens were independent, which is how the limit takes it.
    pub stderr: f64,
    pub file_kld: f64,
}

/// One file's passages, in the order of the text.
#[derive(Default)]
pub struct Scored {
    pub model: Vec<Measured>,
    /// They are empty unless both it and the reference have a draft head.
    pub draft_head: Vec<Measured>,
    pub control: Option<ControlScores>,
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

/// What one pass over some passages gave for each network.
struct Pass {
    models: Vec<Vec<Measured>>,
    draft_heads: Vec<Vec<Measured>>,
}

/// One model's work on these passages, in the steps of [`sweep::hidden_states`].
pub(super) fn steps(model: &Model, passages: &[Passage]) -> u64 {
    let work = |passage: &Passage| {
        sweep::steps_per_token(model) * passage.tokens.len() as u64
            + head_steps(model) * passage.positions().count() as u64
    };
    passages.iter().map(work).sum()
}

/// A head's work for one token, likewise.
pub(super) fn head_steps(model: &Model) -> u64 {
    let dimensions = model.arch.dimensions();
    let weights = (dimensions.vocabulary * dimensions.stream_width) as u64;
    sweep::steps_per_token(model) * weights / model.parameters() as u64 + 1
}

/// On a card, the streams may take half of what is free.
pub(super) fn tokens_on(backend: &impl Backend, model: &Model, held_tokens: usize) -> Result<usize> {
    let stream_bytes = size_of::<f32>() * model.arch.dimensions().stream_width;
    let on_card = backend.usage()?.free_bytes.map_or(usize::MAX, |free| free as usize / 2 / stream_bytes);
    Ok(held_tokens.min(on_card))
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
    fn files(&self) -> Result<Vec<Subject<'_, B>>> {
        let mut files = Vec::new();
        for control in &self.controls {
            files.push(Subject { network: control.candidate(), backend: control.backend(self.backend)? });
        }
        Ok(files)
    }

    /// With no controls and no draft heads.
    pub fn run_files(&self, passages: &[Passage]) -> Result<Vec<Vec<Measured>>> {
        let files = self.files()?;
        self.progress
            .begin("scoring the answers", (1 + files.len()) as u64 * steps(self.reference, passages));
        Ok(self.pass(&files, passages, false)?.models)
    }

    pub fn run(&self, passages: &[Passage]) -> Result<Vec<Scored>> {
        let rules = self.backend.input_rules();
        let mut all = self.files()?;
        for control in self.controls.iter().filter(|control| !control.is_exact(rules)) {
            all.push(Subject { network: control, backend: control.backend(self.backend)? });
        }
        let files = &all[..self.controls.len()];
        let has_control = |index: usize| {
            let is_chosen = index % CONTROL_ONE_IN == (passages.len() - 1).min(CONTROL_ONE_IN / 2);
            is_chosen && all.len() > files.len()
        };
        let select = |wanted: bool| -> Vec<Passage> {
            let chosen = passages.iter().enumerate().filter(|&(index, _)| has_control(index) == wanted);
            chosen.map(|(_, passage)| passage.clone()).collect()
        };
        let [shared, others] = [true, false].map(select);
        let total = (1 + all.len()) as u64 * steps(self.reference, &shared)
            + (1 + files.len()) as u64 * steps(self.reference, &others);
        self.progress.begin("measuring KLD", total);
        let with_controls = self.pass(&all, &shared, true)?;
        let without = self.pass(files, &others, true)?;

        let in_order = |shared: &[Measured], others: &[Measured]| -> Vec<Measured> {
            let mut by_kind = [others.iter(), shared.iter()];
            let next = |index| by_kind[usize::from(has_control(index))].next();
            (0..passages.len()).filter_map(next).cloned().collect()
        };
        let mut of_controls = with_controls.models[files.len()..].iter();
        let mut scored = Vec::new();
        for (file, control) in self.controls.iter().enumerate() {
            let own = &with_controls.models[file];
            let of_control = if control.is_exact(rules) { None } else { of_controls.next() };
            let both = of_control.and_then(|measured| summarise(measured).zip(summarise(own)));
            scored.push(Scored {
                model: in_order(own, &without.models[file]),
                draft_head: in_order(&with_controls.draft_heads[file], &without.draft_heads[file]),
                control: both.map(|(control, file)| ControlScores {
                    scored_tokens: control.tokens,
                    kld: control.kld.mean,
                    stderr: control.token_stderr,
                    file_kld: file.kld.mean,
                }),
            });
        }
        Ok(scored)
    }

    /// `subjects` starts with the files.
    fn pass(&self, subjects: &[Subject<B>], passages: &[Passage], drafts: bool) -> Result<Pass> {
        let Self { exact, backend, reference, progress, .. } = *self;
        let mut models = vec![Vec::new(); subjects.len()];
        let mut draft_heads = vec![Vec::new(); subjects.len()];
        let shifted =
            |passages: &[Passage]| -> Vec<Passage> { passages.iter().map(Passage::shifted).collect() };
        let most = tokens_on(backend, reference, self.held_tokens)? / (1 + subjects.len());
        for passages in runs_within(passages, most, |passage| passage.tokens.len()) {
            let sweep = Sweep::of(passages);
            let batches = &sweep.batches;
            let mut expected = sweep::hidden_states(exact, reference, batches, progress)?;
            let found = subjects.iter().map(|Subject { network, backend }| {
                sweep::hidden_states(backend, *network, batches, progress)
            });
            let mut found = found.collect::<Result<Vec<_>>>()?;
            let mut endings = Vec::new();
            for ((subject, hidden), tokens) in subjects.iter().zip(&found).zip(&mut models) {
                endings
                    .push((Ending { head: Head::load(&subject.backend, subject.network)?, hidden }, tokens));
            }
            let source = Ending { head: Head::load(exact, reference)?, hidden: &expected };
            self.score(&sweep, source, endings, head_steps(reference) * (1 + subjects.len()) as u64)?;

            let mut endings = Vec::new();
            let files = &subjects[..self.controls.len()];
            for ((file, hidden), tokens) in files.iter().zip(&mut found).zip(&mut draft_heads) {
                let model = file.network.model();
                if drafts && reference.has_draft_head() && model.has_draft_head() {
                    let head = sweep::through_draft_head(&file.backend, model, batches, hidden)?;
                    endings.push((Ending { head, hidden }, tokens));
                }
            }
            if !endings.is_empty() {
                let head = sweep::through_draft_head(exact, reference, batches, &mut expected)?;
                let sweep =
                    Sweep::in_batches(batches.iter().map(sweep::shifted).collect(), &shifted(passages));
                self.score(&sweep, Ending { head, hidden: &expected }, endings, 0)?;
            }
            // A tied head belongs to the first stage.
            for stage in [0, sweep::steps_per_token(reference) as usize] {
                reference.release_stage(stage);
                subjects.iter().for_each(|subject| subject.network.release(stage));
            }
        }
        let drafted = shifted(passages);
        Ok(Pass {
            models: models.into_iter().map(|tokens| Measured::split(passages, tokens)).collect(),
            draft_heads: draft_heads.into_iter().map(|tokens| Measured::split(&drafted, tokens)).collect(),
        })
    }

    /// Adds each ending's scored tokens to its list.
    fn score(
        &self,
        sweep: &Sweep,
        source: Ending<B>,
        mut others: Vec<(Ending<B>, &mut Vec<Divergence>)>,
        steps_per_row: u64,
    ) -> Result<()> {
        for (index, (batch, rows)) in sweep.batches.iter().zip(&sweep.rows).enumerate() {
            for rows in rows.chunks(sweep::rows_per_head_call(self.reference)) {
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
