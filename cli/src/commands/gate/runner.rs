//! Gets each gate its model, its text and its limits.

use std::path::Path;

use denforge_formats::{Result, ensure, invalid};
use denforge_kernels::{Activations, Backend, KvFormat, KvType, Placement};
use denforge_runtime::gate::Text;
use denforge_runtime::placement::{Needs, place};
use denforge_runtime::suite::cache::{self, Comparison};
use denforge_runtime::suite::coherence::{self, Limits};
use denforge_runtime::suite::speed::{self, Speed};
use denforge_runtime::suite::{Subject, memory, needle, negative, prediction};
use denforge_runtime::tokenizer::keys::TOKENS;
use denforge_runtime::{Model, Progress};

use super::baseline::{Baseline, Conditions};
use super::finding::Finding;
use super::{accuracy, cost, repro};
use crate::arguments::{GateName, Gates};
use crate::commands::placement::kv_text;
use crate::terminal::Terminal;

const DEFAULT_BASELINE: &str = "denforge-baseline.json";
const NEEDLE_HALVINGS: usize = 2;
const SPEED_REPETITIONS: usize = 3;

pub struct Runner<'a, B> {
    /// With the activations for accuracy, and for speed.
    devices: [&'a B; 2],
    /// What a baseline calls the model.
    name: &'a str,
    model: &'a Model,
    reference: Option<&'a Model>,
    options: &'a Gates,
    terminal: &'a Terminal,
    placement: Placement,
    /// As many as the longest gate takes.
    tokens: Vec<u32>,
    /// These serve two gates each.
    comparison: Option<Comparison>,
    speed: Option<Speed>,
}

fn context_of(name: GateName, model: &Model, options: &Gates) -> usize {
    let default =
        if matches!(name, GateName::Context | GateName::Memory | GateName::All) { 8192 } else { 2048 };
    options.ctx.unwrap_or(default.min(model.arch.dimensions().context).max(3))
}

impl<'a, B: Backend> Runner<'a, B> {
    pub fn new(
        devices: [&'a B; 2],
        name: &'a str,
        model: &'a Model,
        reference: Option<&'a Model>,
        options: &'a Gates,
        terminal: &'a Terminal,
    ) -> Result<Self> {
        if let Some(reference) = reference {
            ensure!(
                reference.arch.dimensions().vocabulary == model.arch.dimensions().vocabulary
                    && reference.vocabulary()?.value(TOKENS) == model.vocabulary()?.value(TOKENS),
                "{}: has other tokens than {}; name the model's own source as --reference",
                reference.path.display(),
                model.path.display()
            );
        }
        let context = context_of(options.name, model, options);
        let trained = model.arch.dimensions().context;
        if context > trained {
            terminal.warn(&format!("{context} tokens are past the model's context of {trained}"));
        }
        let mut placement = options.placement.placement::<B>(model, KvType::K8V8, terminal)?;
        // Only the gates of the cache itself insist on one that this model could never read.
        let insists =
            matches!(options.name, GateName::Kv | GateName::Context) || options.placement.kv.is_some();
        if !insists && context.max(trained) <= placement.kv.first_packed() {
            placement.kv = KvFormat::default();
        }
        let tokens =
            Text::evaluation(options.text.as_deref())?.repeated(&model.tokenizer()?, context, terminal)?;
        Ok(Self {
            devices,
            name,
            model,
            reference,
            options,
            terminal,
            placement,
            tokens,
            comparison: None,
            speed: None,
        })
    }

    pub fn kv(&self) -> KvFormat {
        self.placement.kv
    }

    fn tokens(&self, name: GateName) -> &[u32] {
        &self.tokens[..context_of(name, self.model, self.options).min(self.tokens.len())]
    }

    fn subject(
        &self,
        backend: &B,
        model: &'a Model,
        tokens: usize,
        exact_cache: bool,
    ) -> Result<Subject<'a, B>> {
        let needs = Needs { models: &[model], tokens, draft_head: false, exact_cache };
        Ok(Subject::new(place(backend, self.placement, &needs)?, model))
    }

    /// `None` where `all` was given no file.
    fn baseline(&self) -> Option<Baseline> {
        let default = (self.options.name != GateName::All).then_some(Path::new(DEFAULT_BASELINE));
        let tokens = self.tokens(GateName::Baseline);
        let conditions = Conditions {
            model: self.name.to_owned(),
            device: self.devices[0].name(),
            context: tokens.len(),
            text_checksum: crc32fast::hash(
                &tokens.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<u8>>(),
            ),
            kv: kv_text(self.kv()),
        };
        self.options.baseline.as_deref().or(default).map(|path| Baseline::at(path, conditions))
    }

    /// A given floor replaces the default file's, but not that of a file that was named too.
    fn speed_floor(&self) -> Result<Option<f64>> {
        let Gates { min_speed, baseline, update, .. } = self.options;
        let baseline = self.baseline().filter(|_| !update && (min_speed.is_none() || baseline.is_some()));
        let record = baseline.map(|baseline| baseline.record()).transpose()?.flatten();
        Ok(cost::floor(*min_speed, record.map(|record| record.speed)))
    }

    /// Why a gate does not apply. What would stop it later is an error now.
    pub fn obstacle(&self, name: GateName) -> Result<Option<String>> {
        let packs = self.kv().kind != KvType::F32;
        let is_all = self.options.name == GateName::All;
        let obstacle = match (name, self.baseline()) {
            (GateName::Kv | GateName::Context, _) if is_all && !packs => "the cache is all in F32",
            (GateName::Coherence, _) if self.reference.is_none() => {
                "it needs --reference SRC, the source or a Q8_0 file"
            }
            (GateName::Needle, _) if self.reference.is_none() && !packs => {
                "with an F32 cache it needs --reference SRC, or it would compare the model with itself"
            }
            (GateName::Speed, _) if self.speed_floor()?.is_none() => {
                "it needs --min-speed X, or a --baseline with a record of this model and device"
            }
            (GateName::Baseline, None) => "it needs --baseline FILE",
            (GateName::Baseline, Some(baseline)) => {
                return baseline.prepare(self.options.update).map(|_| None);
            }
            _ => return Ok(None),
        };
        Ok(Some(obstacle.to_owned()))
    }

    fn speed(&mut self) -> Result<Speed> {
        if let Some(speed) = self.speed {
            return Ok(speed);
        }
        let subject = self.subject(self.devices[1], self.model, speed::PREFILL_TOKENS, false)?;
        Ok(*self.speed.insert(speed::measure(&subject, 0, SPEED_REPETITIONS, self.terminal)?.0))
    }

    pub fn run(&mut self, name: GateName) -> Result<Finding> {
        let options = self.options;
        let terminal = self.terminal;
        let tokens = &self.tokens(name).to_vec();
        let has_exact_cache = matches!(name, GateName::Kv | GateName::Context | GateName::Negative);
        let subject = self.subject(self.devices[0], self.model, tokens.len(), has_exact_cache)?;
        let reference = || -> Result<_> {
            let device = self.devices[0].with_activations(Activations::F32);
            Ok(self
                .subject(&device, self.reference.unwrap_or(self.model), tokens.len(), true)?
                .with_exact_cache())
        };
        let max_kld = options.max_kld.unwrap_or(cache::default_max_kld(self.kv().kind));
        let limits = Limits {
            min_correlation: options.min_correlation,
            max_perplexity_ratio: options.max_perplexity_ratio.unwrap_or(1.5),
        };
        Ok(match name {
            GateName::Kv | GateName::Context => {
                let earlier = self.comparison.take().filter(|earlier| earlier.whole.context == tokens.len());
                let comparison = earlier.map_or_else(|| cache::compare(&subject, tokens, terminal), Ok)?;
                let describe = if name == GateName::Kv { accuracy::kv } else { accuracy::context };
                describe(self.comparison.insert(comparison), max_kld)
            }
            GateName::Coherence => {
                accuracy::coherence(&coherence::measure(&subject, &reference()?, tokens, terminal)?, limits)
            }
            GateName::Needle => {
                let haystacks = needle::haystacks(&self.model.tokenizer()?, tokens, NEEDLE_HALVINGS)?;
                accuracy::needle(&needle::measure(&subject, &reference()?, &haystacks, terminal)?)
            }
            GateName::Negative => {
                accuracy::negative(&negative::run(&subject, tokens, max_kld, limits, terminal)?)
            }
            GateName::Repro => repro::repro(&subject, tokens, options, terminal)?,
            GateName::Memory => {
                cost::memory(&memory::measure(&subject, tokens, terminal)?, options.max_memory)
            }
            GateName::Speed => cost::speed(self.speed()?, self.speed_floor()?.unwrap_or(0.0)),
            GateName::Baseline => {
                let baseline =
                    self.baseline().ok_or_else(|| invalid!("gate baseline needs --baseline FILE"))?;
                let recorded = baseline.prepare(options.update)?.map(|record| record.predictions);
                let found = prediction::second_half(&subject, tokens, terminal)?;
                baseline
                    .judge(found, recorded, options.max_perplexity_ratio.unwrap_or(1.01), || self.speed())?
            }
            GateName::All => unreachable!("it stands for the others"),
        })
    }
}
