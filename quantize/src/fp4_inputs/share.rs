//! Chooses the layers whose FP4 activations cost the least KLD for each multiplication.

use std::collections::{BTreeMap, HashMap};

use denforge_archs::TensorSpec;
use denforge_formats::Result;
use denforge_kernels::Backend;
use denforge_runtime::{Model, Progress};
use serde::{Deserialize, Serialize};

use crate::sensitivity::{self, Change, Subject};
use crate::{Choice, Fp4Inputs};

/// The KLD that each unit's FP4 activations add, by the name of its first tensor. The default knows of none.
#[derive(Default, Serialize, Deserialize)]
pub struct Fp4Costs(HashMap<String, f64>);

/// What the cheapest layers cost that have this share of the multiplications.
#[derive(Clone, Copy, Debug)]
pub struct ShareCost {
    pub share: f64,
    pub added_kld: f64,
}

/// The matrices that may get FP4 activations, in the sets that get them together.
pub struct Units<'a> {
    model: &'a Model,
    units: Vec<Vec<&'a TensorSpec>>,
}

impl<'a> Units<'a> {
    /// A set is the layers that share an input. With `joins_experts`, it is all of a block's experts.
    pub fn new(model: &'a Model, choices: &[Choice], joins_experts: bool) -> Self {
        let mut units: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (spec, _) in model.specs.iter().zip(choices).filter(|(_, choice)| choice.fp4_inputs) {
            let Some(input) = spec.input() else { continue };
            let is_joined = joins_experts && spec.is_routed();
            units.entry((spec.stage, Some(input).filter(|_| !is_joined))).or_default().push(spec);
        }
        Self { model, units: units.into_values().collect() }
    }

    /// With all of them.
    pub fn largest_share(&self) -> f64 {
        self.model.share_of(self.units.iter().flatten().copied())
    }

    pub fn measure<B: Backend>(&self, backend: &B, progress: &dyn Progress) -> Result<Fp4Costs> {
        let subject = Subject {
            model: self.model,
            change: Change::Fp4Inputs,
            units: &self.units,
            piloting: None,
            work_files: None,
        };
        let costs = sensitivity::measure(backend, &subject, progress)?;
        Ok(Fp4Costs(costs.into_iter().map(|(name, cost)| (name, cost.of_change)).collect()))
    }

    /// The cheapest first, each with its own share and cost.
    fn ranked(&self, costs: &Fp4Costs) -> Vec<(&[&'a TensorSpec], ShareCost)> {
        let cost = |unit: &[&TensorSpec]| ShareCost {
            share: self.model.share_of(unit.iter().copied()),
            added_kld: costs.0.get(&unit[0].name).copied().unwrap_or(0.0),
        };
        let mut ranked: Vec<_> = self.units.iter().map(|unit| (&unit[..], cost(unit))).collect();
        ranked.sort_by(|(_, a), (_, b)| (a.added_kld / a.share).total_cmp(&(b.added_kld / b.share)));
        ranked
    }

    /// One point for each number of units, from one on.
    pub fn curve(&self, costs: &Fp4Costs) -> Vec<ShareCost> {
        let mut sum = ShareCost { share: 0.0, added_kld: 0.0 };
        let add = |(_, own): (_, ShareCost)| {
            sum.share += own.share;
            sum.added_kld += own.added_kld;
            sum
        };
        self.ranked(costs).into_iter().map(add).collect()
    }

    /// The cheapest that have at least this share together.
    pub fn choose(&self, costs: &Fp4Costs, share: f64) -> Fp4Inputs {
        let mut chosen: Vec<&TensorSpec> = Vec::new();
        for (unit, _) in self.ranked(costs) {
            if self.model.share_of(chosen.iter().copied()) >= share {
                break;
            }
            chosen.extend(unit);
        }
        Fp4Inputs::Named(chosen.iter().map(|spec| spec.name.clone()).collect())
    }
}
