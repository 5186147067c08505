//! Finds the matrices that a pair of LoRA factors belongs to.

use denforge_formats::{Result, Tensor, bail};

use super::config::AdapterConfig;
use super::update::{Factor, Update};
use crate::tensors::{Checkpoint, matrix_names};

/// The parameters that a module may have. Factors do not say which one they are for.
const PARAMETERS: [&str; 3] = ["weight", "gate_up_proj", "down_proj"];

/// A parameter, as transformers holds it.
struct Target {
    /// For each expert, the usual names of its matrices, from the first rows to the last.
    experts: Vec<Vec<String>>,
    /// Of each of those.
    rows: usize,
    columns: usize,
}

impl Target {
    fn find(base: &Checkpoint, parameter: &str) -> Option<Self> {
        let mut experts: Vec<Vec<String>> = Vec::new();
        loop {
            let names = matrix_names(parameter, experts.len());
            let names: Vec<String> = names.iter().map(|name| base.usual_name(name)).collect();
            if !names.iter().all(|name| base.has(name)) || experts.contains(&names) {
                break;
            }
            experts.push(names);
        }
        let shape_of = |name: &String| base.info(name).ok().map(|info| info.shape);
        let shape = shape_of(&experts.first()?[0])?;
        let &[rows, columns] = &shape[..] else { return None };
        let are_alike = experts.iter().flatten().all(|name| shape_of(name).as_ref() == Some(&shape));
        are_alike.then_some(Self { experts, rows, columns })
    }

    /// The shapes of A and B. A is for the columns, unless they are `turned`.
    fn factor_shapes(&self, rank: usize, turned: bool) -> [[usize; 2]; 2] {
        let ranks = rank * self.experts.len();
        let rows = self.rows * self.experts[0].len();
        if turned { [[ranks, rows], [self.columns, ranks]] } else { [[ranks, self.columns], [rows, ranks]] }
    }

    /// A has the experts' ranks one after another, and B has them interleaved.
    fn updates(&self, [a, b]: [&Tensor; 2], scale: f32, turned: bool) -> Vec<(String, Update)> {
        let experts = self.experts.len();
        let rank = a.rows() / experts;
        let mut updates = Vec::new();
        for (expert, names) in self.experts.iter().enumerate() {
            for (place, name) in names.iter().enumerate() {
                let in_a = Factor {
                    tensor: a.clone(),
                    first: expert * rank * a.columns(),
                    stride: 1,
                    rank_stride: a.columns(),
                };
                let in_b =
                    Factor { tensor: b.clone(), first: expert, stride: b.columns(), rank_stride: experts };
                let [mut of_rows, of_columns] = if turned { [in_a, in_b] } else { [in_b, in_a] };
                of_rows.first += place * self.rows * of_rows.stride;
                updates.push((name.clone(), Update::LowRank { of_rows, of_columns, rank, scale }));
            }
        }
        updates
    }
}

/// `factors` are A and B.
pub fn find(
    config: &AdapterConfig,
    base: &Checkpoint,
    module: &str,
    factors: [&Tensor; 2],
    is_embedding: bool,
) -> Result<Vec<(String, Update)>> {
    let shapes = factors.map(Tensor::shape);
    let mut expected = Vec::new();
    for parameter in PARAMETERS.map(|parameter| format!("{module}.{parameter}")) {
        let Some(target) = Target::find(base, &parameter) else { continue };
        let key = config.key_of(module, &parameter);
        let turned = is_embedding || (target.experts.len() > 1 && config.turns_experts);
        let fitting = target.factor_shapes(config.rank(key), turned);
        if shapes == fitting {
            return Ok(target.updates(factors, config.scale(key), turned));
        }
        expected.push(format!("{fitting:?}"));
    }
    if expected.is_empty() {
        bail!("the base has no such matrix; name the model that the adapter was trained on with --base");
    }
    bail!(
        "its factors have the shapes {shapes:?}, where the base and the rank give {}; name the model that the \
         adapter was trained on with --base",
        expected.join(" or ")
    )
}
