//! Chooses the types that give the least KLD within a size.

use std::collections::HashMap;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{ContainerKind, Encoding, Result, TensorInfo, ensure};
use denforge_kernels::{Backend, cpu};
use denforge_runtime::{Model, Progress};
use serde::{Deserialize, Serialize};

use crate::sensitivity::{self, Change, Cost, PROBED_LATTICE, Piloting, Subject};
use crate::tuning::Tuning;
use crate::{Recipe, TypeRules, WorkFiles};

/// Older runtimes cannot load NVFP4, and Q4_0 and MXFP4 always lose to others of their size.
const TYPES: [Encoding; 14] = [
    Encoding::IQ2_XXS,
    Encoding::IQ2_XS,
    Encoding::IQ2_S,
    Encoding::Q2_K,
    Encoding::IQ3_XXS,
    Encoding::IQ3_S,
    Encoding::Q3_K,
    Encoding::IQ4_XS,
    Encoding::IQ4_NL,
    Encoding::Q4_K,
    Encoding::Q5_0,
    Encoding::Q5_K,
    Encoding::Q6_K,
    Encoding::Q8_0,
];
/// Padding, a tensor scale, and their lines in the header.
const SLACK_BYTES: usize = 192;

#[derive(Clone, Copy)]
struct Candidate {
    encoding: Encoding,
    bytes: u64,
    kld: f64,
}

/// For each matrix, the KLD that each type adds, by the type's number in GGUF.
#[derive(Serialize, Deserialize)]
pub struct Sensitivity(HashMap<String, HashMap<u32, f64>>);

/// The bytes that a mix may take beyond the smallest one.
#[derive(Clone, Copy)]
pub struct Spare<'a> {
    pub in_all: u64,
    /// The part of them that may go to the matrices which need a card.
    pub on_card: u64,
    pub needs_card: &'a dyn Fn(&TensorSpec) -> bool,
}

/// Whether a mix chooses this tensor's type, unless a rule names it.
pub fn is_mixed(spec: &TensorSpec) -> bool {
    let is_matrix = !matches!(spec.role, Role::Float | Role::Precise | Role::Lookup { .. });
    is_matrix && spec.stage != TensorSpec::DRAFT
}

/// The matrices whose type is free, each with the types that it can take.
pub struct Mix<'a> {
    model: &'a Model,
    free: Vec<(&'a TensorSpec, Vec<Candidate>)>,
}

impl<'a> Mix<'a> {
    /// A type in `rules` is the coarsest that may be used, and of its size the only one.
    pub fn new(model: &'a Model, rules: &TypeRules, container: ContainerKind) -> Result<Self> {
        let mut free = Vec::new();
        for spec in &model.specs {
            if !is_mixed(spec) || rules.named(&spec.name).is_some() {
                continue;
            }
            let stored = model.info(spec)?;
            let allowed = |encoding: &Encoding| {
                rules.default.is_none_or(|floor| *encoding == floor || encoding.bits() > floor.bits())
                    && encoding.row_bytes(stored.columns()).is_some()
                    && (*encoding != Encoding::NVFP4 || (spec.takes_scale && spec.role != Role::Table))
            };
            // A source that is already small can stay as it is.
            let kept = Some(stored.encoding.canonical()).filter(|encoding| encoding.bits() < 8.0);
            let others = rules.default.into_iter().chain(kept).filter(|encoding| !TYPES.contains(encoding));
            let candidate = |encoding: Encoding| {
                let bytes =
                    TensorInfo { encoding: container.stores_as(encoding), ..stored.clone() }.byte_len()?;
                Ok(Candidate { encoding, bytes: (bytes + 4 * spec.parts() + SLACK_BYTES) as u64, kld: 0.0 })
            };
            let candidates =
                TYPES.into_iter().chain(others).filter(allowed).map(candidate).collect::<Result<Vec<_>>>()?;
            if !candidates.is_empty() {
                free.push((spec, candidates));
            }
        }
        Ok(Self { model, free })
    }

    fn types(&self, chosen: impl IntoIterator<Item = Candidate>) -> HashMap<String, Encoding> {
        let names = self.free.iter().map(|(spec, _)| spec.name.clone());
        names.zip(chosen.into_iter().map(|candidate| candidate.encoding)).collect()
    }

    pub fn smallest(&self) -> HashMap<String, Encoding> {
        self.types(self.free.iter().map(|(_, candidates)| smallest(candidates)))
    }

    /// The bytes that these matrices take in llama.cpp's file, beyond those of [`Self::smallest`].
    pub fn excess_in(&self, recipe: Recipe) -> i64 {
        let excess = |(spec, candidates): &(&TensorSpec, Vec<Candidate>)| {
            let bits = recipe.bits(self.model, spec) - smallest(candidates).encoding.bits();
            (bits * spec.shape.iter().product::<usize>() as f64 / 8.0) as i64
        };
        self.free.iter().map(excess).sum()
    }

    /// It holds for every size. Without `piloting`, it is for files that are not calibrated.
    pub fn measure<B: Backend>(
        &self,
        backend: &B,
        piloting: Option<Piloting>,
        work_files: &WorkFiles,
        progress: &dyn Progress,
    ) -> Result<Sensitivity> {
        let model = self.model;
        let units: Vec<_> = self.free.iter().map(|(spec, _)| vec![*spec]).collect();
        let subject = Subject {
            model,
            change: Change::Restored,
            units: &units,
            piloting,
            work_files: Some(work_files),
        };
        let costs = sensitivity::measure(backend, &subject, progress)?;
        let mut measured = HashMap::new();
        for (spec, candidates) in &self.free {
            let Cost { of_change, of_lattice, of_long_blocks } =
                costs.get(&spec.name).copied().unwrap_or_default();
            let mut types: Vec<_> = candidates.iter().map(|candidate| candidate.encoding).collect();
            types.push(sensitivity::probe_type(spec));
            types.extend(of_lattice.map(|_| PROBED_LATTICE));
            let noises = sensitivity::noises(model, spec, &types)?;
            model.release(spec);
            let path = model.path.display();
            ensure!(
                (of_change + of_lattice.unwrap_or(0.0) + of_long_blocks).is_finite(),
                "{path}: the logits are not finite; check it with `denforge verify`"
            );
            let is_calibrated = piloting.is_some() && spec.input().is_some();
            let kld = |(&encoding, noise): (&Encoding, &f64)| {
                let (cost, probed) = match of_lattice.filter(|_| sensitivity::is_lattice(encoding)) {
                    Some(cost) => (cost, noises[candidates.len() + 1]),
                    None => (of_change, noises[candidates.len()]),
                };
                let mut kld = cost.max(1e-12) * (noise / probed.max(f64::MIN_POSITIVE)).min(1e6);
                if is_calibrated && encoding == Encoding::Q8_0 {
                    kld /= Tuning::CALIBRATED_SHARE;
                }
                if cpu::meets_long_blocks(encoding) {
                    kld += Tuning::LONG_BLOCKS_EXCESS * of_long_blocks;
                }
                (encoding.ggml_id(), kld)
            };
            measured.insert(spec.name.clone(), types.iter().zip(&noises).map(kld).collect());
            progress.step(0)?;
        }
        Ok(Sensitivity(measured))
    }

    /// From shapes alone: every matrix matters alike, and each bit quarters its error.
    pub fn guess(&self) -> Sensitivity {
        let klds = |(spec, candidates): &(&TensorSpec, Vec<Candidate>)| {
            let types = candidates.iter().map(|candidate| candidate.encoding);
            let klds = types.map(|encoding| (encoding.ggml_id(), 0.25_f64.powf(encoding.bits())));
            (spec.name.clone(), klds.collect())
        };
        Sensitivity(self.free.iter().map(klds).collect())
    }

    pub fn best(mut self, sensitivity: &Sensitivity, spare: Spare) -> HashMap<String, Encoding> {
        for (spec, candidates) in &mut self.free {
            for Candidate { encoding, kld, .. } in candidates {
                let measured = sensitivity.0.get(&spec.name).and_then(|klds| klds.get(&encoding.ggml_id()));
                *kld = measured.copied().unwrap_or(0.0);
            }
        }
        let menus: Vec<&[Candidate]> = self.free.iter().map(|(_, candidates)| &candidates[..]).collect();
        let on_card = Vec::from_iter(self.free.iter().map(|(spec, _)| (spare.needs_card)(spec)));
        self.types(spend(&menus, &on_card, spare))
    }
}

fn smallest(candidates: &[Candidate]) -> Candidate {
    let is_smaller = |a: Candidate, b: Candidate| (a.bytes, a.kld) < (b.bytes, b.kld);
    candidates.iter().fold(candidates[0], |best, &next| if is_smaller(next, best) { next } else { best })
}

/// Again and again takes the change that fits and saves the most KLD for each byte.
fn spend(menus: &[&[Candidate]], on_card: &[bool], mut spare: Spare) -> Vec<Candidate> {
    let mut chosen: Vec<Candidate> = menus.iter().map(|menu| smallest(menu)).collect();
    loop {
        let changes = menus.iter().zip(&chosen).enumerate().flat_map(|(index, (menu, now))| {
            let room = if on_card[index] { spare.in_all.min(spare.on_card) } else { spare.in_all };
            let better = menu.iter().filter(move |next| next.kld < now.kld && next.bytes <= now.bytes + room);
            better.map(move |&next| {
                ((now.kld - next.kld) / next.bytes.saturating_sub(now.bytes).max(1) as f64, index, next)
            })
        });
        let Some((_, index, next)) = changes.max_by(|a, b| a.0.total_cmp(&b.0)) else { return chosen };
        spare.in_all = spare.in_all + chosen[index].bytes - next.bytes;
        if on_card[index] {
            spare.on_card = spare.on_card.saturating_add(chosen[index].bytes) - next.bytes;
        }
        chosen[index] = next;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_save_the_most_and_never_past_the_limit() {
        let menu = |size: u64, weight: f64| {
            [(9, 1.0), (9, 0.8), (11, 0.25), (17, 0.01)].map(|(bytes, kld)| Candidate {
                encoding: Encoding::F32,
                bytes: size * bytes,
                kld: weight * kld,
            })
        };
        let menus = [menu(10, 1.0), menu(10, 100.0), menu(1, 1.0)];
        let spare = |in_all| Spare { in_all, on_card: 20, needs_card: &|_| true };
        let bytes = |in_all| {
            let chosen = spend(&menus.each_ref().map(|menu| &menu[..]), &[false; 3], spare(in_all));
            chosen.iter().map(|chosen| chosen.bytes).collect::<Vec<_>>()
        };
        assert_eq!(
            [0, 19, 22, 88, 1000].map(bytes),
            [[90, 90, 9], [90, 90, 17], [90, 110, 11], [90, 170, 17], [170, 170, 17]]
        );
        assert_eq!(spend(&[&menus[0]], &[false], spare(0))[0].kld, 0.8);
        assert_eq!(spend(&[&menus[0]], &[true], spare(1000))[0].bytes, 110);
    }
}
