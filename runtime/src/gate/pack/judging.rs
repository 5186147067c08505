//! Judges files against a reference pack.

use std::collections::HashMap;
use std::path::Path;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Fault, Result};
use denforge_kernels::Backend;

use super::sketch::{self, Sketch};
use super::{Pack, PackedTensor, Prediction, Reader};
use crate::gate::scores::Measured;
use crate::gate::verdict::Standard;
use crate::gate::{
    Details, Passage, Reference, Text, Verdict, WritingRoom, keys, opening, show_warnings, tokens,
};
use crate::precision::Precision;
use crate::tokenizer::Tokenizer;
use crate::transform::ChannelSteps;
use crate::{Model, Phase, Progress};

/// A transform changes tensors in every block, and damage few. It is taken for one from this share of them on.
const TRANSFORMED_ONE_IN: usize = 4;
/// The KLD for each unit of a type's noise is about 40 to 100 on the most delicate models.
const MOST_KLD_FOR_NOISE: f64 = 1000.0;
const LEAST_LIMIT: f64 = 1e-3;

/// A pack, and how to judge against it.
pub struct PackTrial<'a> {
    pub pack: &'a Pack,
    pub most_passages: usize,
    pub has_answers: bool,
    pub max_kld: Option<f64>,
    pub detailed: bool,
    pub held_tokens: usize,
    pub room: WritingRoom,
}

fn precision_of(model: &Model, spec: &TensorSpec) -> Result<Precision> {
    let info = model.info(spec)?;
    let transposed_type = model.container().and_then(|file| spec.transposed_type_in(file));
    Ok(model.precision(spec, transposed_type.unwrap_or(info.encoding), info.scaled))
}

impl Pack {
    /// Tensors that one side lacks, or that have another shape. A file runs without its draft blocks.
    fn mismatches(&self, model: &Model) -> Vec<Fault> {
        let mismatch = |tensor: &PackedTensor| {
            let state = match model.spec(&tensor.name) {
                Some(spec) if spec.has_shape(&tensor.shape) && spec.parts() == tensor.parts => return None,
                Some(spec) => format!("{:?}", spec.shape),
                None if tensor.is_draft && !model.has_draft_head() => return None,
                None => "missing".to_owned(),
            };
            Some(Fault::new(&tensor.name, format!("is {state} here and {:?} in the source", tensor.shape)))
        };
        let mut faults: Vec<Fault> = self.index.tensors.iter().filter_map(mismatch).collect();
        if faults.is_empty() && model.arch.dimensions().vocabulary != self.index.vocabulary {
            faults.push(Fault::new("structure", "its vocabulary is not the source's"));
        }
        faults
    }

    /// One for each tensor that its sketch does not bear out.
    fn differences(&self, model: &Model, progress: &dyn Progress) -> Result<Vec<Fault>> {
        let mut by_name: HashMap<&str, &[Sketch]> = HashMap::new();
        let mut of_embedding = None;
        let mut rest = &self.sketches[..];
        for tensor in &self.index.tensors {
            let own;
            (own, rest) = rest.split_at(tensor.parts);
            by_name.insert(&tensor.name, own);
            of_embedding = of_embedding.or(tensor.is_embedding.then_some(own));
        }
        progress.begin("comparing sketches", model.specs.len() as u64);
        let mut faults = Vec::new();
        for spec in &model.specs {
            progress.step(1)?;
            let tied = of_embedding.filter(|_| spec.role == Role::Head);
            let Some(expected) = by_name.get(spec.name.as_str()).copied().or(tied) else {
                let is_harmless =
                    spec.stage == TensorSpec::DRAFT || sketch::of(model, spec, 0)? == [0.0; sketch::SUMS];
                faults.extend((!is_harmless).then(|| Fault::new(&spec.name, "is not in the source")));
                continue;
            };
            let precision = precision_of(model, spec)?;
            let weights = spec.shape.iter().product::<usize>() / spec.parts();
            for (part, expected) in expected.iter().enumerate().take(spec.parts()) {
                if let Some(problem) =
                    sketch::problem(expected, &sketch::of(model, spec, part)?, precision, weights)
                {
                    let place = if spec.parts() > 1 { format!("expert {part} ") } else { String::new() };
                    faults.push(Fault::new(&spec.name, place + &problem));
                    break;
                }
            }
        }
        Ok(faults)
    }
}

impl PackTrial<'_> {
    /// As [`crate::gate::verify`].
    pub fn verify<B: Backend>(
        &self,
        backend: &B,
        paths: &[&Path],
        progress: &dyn Progress,
    ) -> Result<Vec<Verdict>> {
        let mut verdicts = Vec::new();
        for path in paths {
            progress.enter(Phase::Comparing);
            let (mut verdict, model) = opening::open(path, None)?;
            if let Some(model) = model {
                self.judge(backend, &model, &mut verdict, progress)?;
            }
            verdicts.push(verdict);
        }
        show_warnings(paths, &verdicts, progress);
        Ok(verdicts)
    }

    fn judge<B: Backend>(
        &self,
        backend: &B,
        model: &Model,
        verdict: &mut Verdict,
        progress: &dyn Progress,
    ) -> Result<()> {
        let pack = self.pack;
        verdict.reference = Reference { quantized: pack.index.quantized.clone(), is_pack: true };
        verdict.text = pack.index.text.clone();
        keys::compare(&pack.keys, model, verdict)?;
        let tokenizer = Tokenizer::new(&pack.vocabulary, pack.index.vocabulary)?;
        tokens::compare_with_keys(
            &tokenizer,
            &pack.vocabulary,
            model,
            &Text::evaluation(None)?.content,
            verdict,
        )?;
        let mut mismatches = pack.mismatches(model);
        if !mismatches.is_empty() {
            verdict.faults.append(&mut mismatches);
            return Ok(());
        }
        self.compare_tensors(model, verdict, progress)?;

        let reader = Reader { backend, model, held_tokens: self.held_tokens, progress };
        let measure = |label: &str, passages: &[Passage], first: usize| {
            let compare = |row: Prediction| pack.likeliest[first + row.index].compare(row.logits, row.next);
            reader.map(label, passages, compare).map(|tokens| Measured::split(passages, tokens))
        };
        let passages = &pack.passages()[..self.most_passages.min(pack.passages().len())];
        let measured = measure("measuring KLD", passages, 0)?;
        verdict.fp4_share = model.fp4_share(backend.input_rules())?;
        verdict.judge(&measured, &self.standard(model)?)?;
        if self.detailed {
            verdict.details = Details::of_tokens(&tokenizer, passages, &measured);
        }
        if let Some(answers) = pack.answers().filter(|_| self.has_answers && model.tokenizer().is_ok()) {
            let first = pack.passages().iter().flat_map(Passage::positions).count();
            let measured = measure("scoring the answers", &answers.passages(), first)?;
            answers.report(measured, answers.conduct_of(backend, model, self.room, progress)?, verdict);
        }
        Ok(())
    }

    fn compare_tensors(&self, model: &Model, verdict: &mut Verdict, progress: &dyn Progress) -> Result<()> {
        let mut differences = self.pack.differences(model, progress)?;
        let count = differences.len();
        let has_scales = !ChannelSteps::of(model).is_empty();
        let is_transformed = count * TRANSFORMED_ONE_IN > model.specs.len();
        verdict
            .unchecked
            .push("single rows and columns, since a pack has only a sketch of each tensor".to_owned());
        if count > 0 && (has_scales || is_transformed) {
            // Scales keep a matrix related to its source, and no transform empties one.
            differences.retain(|fault| {
                fault.problem.contains("zeros") || (has_scales && fault.problem.contains("unrelated"))
            });
            let doubt = format!(
                "{} tensors that differ from the source's, as they do after channel scales or a rotation",
                count - differences.len()
            );
            verdict
                .warnings
                .extend((!has_scales).then(|| format!("a pack cannot judge {doubt}; give the source")));
            verdict.unchecked.push(doubt);
        }
        verdict.faults.append(&mut differences);
        if self.max_kld.is_none() {
            verdict
                .unchecked
                .push("the KLD against that of plain rounding, so the limit is a loose one".to_owned());
        }
        verdict.unchecked.extend(model.has_draft_head().then(|| "the draft head's KLD".to_owned()));
        Ok(())
    }

    fn standard(&self, model: &Model) -> Result<Standard> {
        let precisions =
            model.specs.iter().map(|spec| precision_of(model, spec)).collect::<Result<Vec<_>>>()?;
        let noise = precisions.iter().map(|precision| precision.usual_noise()).fold(0.0, f32::max);
        let encodings = precisions.iter().map(|precision| precision.encoding);
        Ok(Standard {
            max_kld: self.max_kld,
            least_limit: LEAST_LIMIT + MOST_KLD_FOR_NOISE * f64::from(noise),
            coarsest: Standard::coarsest_of(encodings),
        })
    }
}
