//! Two sequences of one model take the same text: one with an F32 cache, and one with the subject's.

use denforge_formats::{Fault, Result};
use denforge_kernels::{Backend, KvFormat, KvType};
use serde::Serialize;

use super::agreement::{self, Agreement};
use super::{Subject, doublings};
use crate::{Progress, sweep};

/// Only positions that can read a packed entry are scored.
#[derive(Clone, Copy, Serialize)]
pub struct Stretch {
    /// Where it ends.
    pub context: usize,
    pub quantized_entries_read: u64,
    #[serde(flatten)]
    pub agreement: Option<Agreement>,
}

#[derive(Clone)]
pub struct Comparison {
    format: KvFormat,
    caches_heads: bool,
    pub whole: Stretch,
    /// Each starts where the last one ends. Attention is causal, so each is what a run of that length gives.
    pub doublings: Vec<Stretch>,
    /// Of the F32 cache, and of the other.
    pub cache_bytes: [usize; 2],
}

/// The mean KLD that a cache may cost.
pub fn default_max_kld(kind: KvType) -> f64 {
    match kind {
        KvType::F32 | KvType::F16 => 1e-4,
        KvType::K8V8 => 1e-3,
        KvType::K8V4 | KvType::Nvfp4 => 1e-2,
    }
}

pub fn compare<B: Backend>(
    subject: &Subject<B>,
    tokens: &[u32],
    progress: &dyn Progress,
) -> Result<Comparison> {
    progress.begin("comparing caches", tokens.len() as u64);
    let backend = &subject.backend;
    let session = subject.load()?;
    let format = subject.kv();
    let mut exact = session.sequence_on(&subject.with_exact_cache().backend, tokens.len())?;
    let mut packed = session.sequence(tokens.len())?;
    let mut compared = Vec::new();
    let mut stretches = Vec::new();
    for context in doublings(tokens.len()) {
        let scored = compared.len();
        let read = backend.usage()?.packed_entries_read;
        for piece in tokens[packed.length()..context].chunks(subject.piece_tokens(tokens.len())) {
            let start = packed.length();
            let expected = session.read(&mut exact, piece)?;
            let found = subject.read(&session, &mut packed, piece)?;
            // The last token has no successor.
            let positions = start.max(format.first_packed())..packed.length().min(tokens.len() - 1);
            let scored = Vec::from_iter(positions.map(|position| position - start));
            for rows in scored.chunks(sweep::rows_per_head_call(subject.model)) {
                let expected = session.head.logits(&expected, rows)?;
                let found = session.head.logits(&found, rows)?;
                let next = &tokens[start + rows[0] + 1..][..rows.len()];
                compared.extend(agreement::compare(backend, &expected, &found, next)?);
            }
            progress.advance(piece.len() as u64);
        }
        let quantized_entries_read = backend.usage()?.packed_entries_read - read;
        let agreement = Agreement::of(&compared[scored..]);
        stretches.push(Stretch { context, quantized_entries_read, agreement });
    }
    let whole = Stretch {
        context: tokens.len(),
        quantized_entries_read: stretches.iter().map(|stretch| stretch.quantized_entries_read).sum(),
        agreement: Agreement::of(&compared),
    };
    let cache_bytes = [&exact, &packed].map(|sequence| sequence.resident_bytes(backend));
    let caches_heads = subject.model.arch.caches_heads();
    Ok(Comparison { format, caches_heads, whole, doublings: stretches, cache_bytes })
}

impl Comparison {
    /// The faults of the text as a whole.
    pub fn faults(&self, max_kld: f64) -> Vec<Fault> {
        self.faults_of(&[self.whole], max_kld)
    }

    pub fn faults_by_length(&self, max_kld: f64) -> Vec<Fault> {
        self.faults_of(&self.doublings, max_kld)
    }

    fn faults_of(&self, stretches: &[Stretch], max_kld: f64) -> Vec<Fault> {
        if self.whole.quantized_entries_read == 0 || self.whole.agreement.is_none() {
            let context = self.whole.context;
            let first = self.format.first_packed();
            let cause = match self.format.kind {
                _ if !self.caches_heads => "this model caches no keys and values by head".to_owned(),
                KvType::F32 => "an f32 cache has none; choose another --kv".to_owned(),
                _ if context <= first + 1 => format!(
                    "the sink and the tail hold {first} tokens and the context has {context}; raise --ctx or lower --kv-tail"
                ),
                _ => "no layer of this model attends past the tail; lower --kv-tail".to_owned(),
            };
            return vec![Fault::new("quantized entries", format!("none was scored, because {cause}"))];
        }
        let fault = |stretch: &Stretch| {
            let mean = stretch.agreement?.kld.mean;
            (mean.is_nan() || mean > max_kld).then(|| {
                let subject = format!("mean KLD at {} tokens", stretch.context);
                Fault::new(subject, format!("{mean:.4e} is over the limit of {max_kld}"))
            })
        };
        stretches.iter().filter_map(fault).collect()
    }
}
