//! Finds the matrices that a pair of LoRA factors belongs to.

use denforge_formats::{Result, Tensor, bail};

use super::config::AdapterConfig;
use super::experts::Order;
use super::unwrapped;
use super::update::{Factor, Update};
use crate::tensors::{Checkpoint, matrix_names};

/// The parameters that a module may have, in transformers' order. Factors do not say which one they are for.
const PARAMETERS: [&str; 4] = ["weight", "gate_up_proj", "up_proj", "down_proj"];

/// A parameter, as transformers holds it.
struct Target {
    /// The last part of its name.
    leaf: &'static str,
    /// What patterns are matched against: the parameter if the config names it, or else its module.
    key: String,
    is_named: bool,
    /// For each expert, the usual names of its matrices, from the first rows to the last.
    experts: Vec<Vec<String>>,
    /// Of each of those.
    rows: usize,
    columns: usize,
}

impl Target {
    fn find(config: &AdapterConfig, base: &Checkpoint, module: &str, leaf: &'static str) -> Option<Self> {
        let parameter = format!("{module}.{leaf}");
        if base.has_interleaved_experts() && module.ends_with(".experts") {
            return None;
        }
        let mut experts: Vec<Vec<String>> = Vec::new();
        loop {
            let names = matrix_names(&parameter, experts.len());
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
        let is_named = config.targets(&parameter);
        let key = if is_named { parameter } else { module.to_owned() };
        are_alike.then_some(Self { leaf, key, is_named, experts, rows, columns })
    }

    /// The shapes of A and B. A is for the columns, unless they are `turned`.
    fn factor_shapes(&self, rank: usize, turned: bool) -> [[usize; 2]; 2] {
        let ranks = rank * self.experts.len();
        let rows = self.rows * self.experts[0].len();
        if turned { [[ranks, rows], [self.columns, ranks]] } else { [[ranks, self.columns], [rows, ranks]] }
    }

    /// Whether factors of these shapes are turned. `None` if they are not for this parameter.
    fn fit(&self, config: &AdapterConfig, shapes: [&[usize]; 2], is_embedding: bool) -> Result<Option<bool>> {
        let fits = |turned| shapes == self.factor_shapes(config.rank(&self.key), turned);
        if self.experts.len() == 1 {
            return Ok(fits(is_embedding).then_some(is_embedding));
        }
        let by_version = config.packing.is_turned;
        Ok(match (fits(false), fits(true)) {
            (false, false) => None,
            (true, true) if by_version.is_none() => bail!(
                "its experts are square, and peft_version does not tell which side lora_A is for; set it in \
                 adapter_config.json to 0.19.0 if a PEFT up to that version trained it, or else to 0.19.1"
            ),
            (true, true) => by_version,
            // Turned, an `up_proj` has the shapes of its `down_proj`, so without a name shapes must not decide.
            (_, turned) if !self.is_named => by_version.filter(|&is| is == turned),
            (_, turned) => Some(turned),
        })
    }

    fn updates(
        &self,
        config: &AdapterConfig,
        [a, b]: [&Tensor; 2],
        turned: bool,
    ) -> Result<Vec<(String, Update)>> {
        let experts = self.experts.len();
        let rank = a.rows() / experts;
        let scale = config.scale(&self.key);
        let order = if experts > 1 { config.packing.order(self.leaf)? } else { Order::RankMajor };
        let (expert_stride, rank_stride) = match order {
            Order::RankMajor => (1, experts),
            Order::ByExpert => (rank, 1),
        };
        let mut updates = Vec::new();
        for (expert, names) in self.experts.iter().enumerate() {
            for (place, name) in names.iter().enumerate() {
                let in_a = Factor {
                    tensor: a.clone(),
                    first: expert * rank * a.columns(),
                    stride: 1,
                    rank_stride: a.columns(),
                };
                let in_b = Factor {
                    tensor: b.clone(),
                    first: expert * expert_stride,
                    stride: b.columns(),
                    rank_stride,
                };
                let [mut of_rows, of_columns] = if turned { [in_a, in_b] } else { [in_b, in_a] };
                of_rows.first += place * self.rows * of_rows.stride;
                updates.push((name.clone(), Update::LowRank { of_rows, of_columns, rank, scale }));
            }
        }
        Ok(updates)
    }
}

/// `wrapped` is the module's name in the adapter, and `factors` are A and B.
pub fn find(
    config: &AdapterConfig,
    base: &Checkpoint,
    wrapped: &str,
    factors: [&Tensor; 2],
    is_embedding: bool,
) -> Result<Vec<(String, Update)>> {
    let module = unwrapped(wrapped);
    let mut targets: Vec<Target> =
        PARAMETERS.into_iter().filter_map(|leaf| Target::find(config, base, &module, leaf)).collect();
    // PEFT wraps a module once for each named parameter, so the first one's factors lie innermost.
    if !wrapped.ends_with(".base_layer") && targets.iter().all(|target| target.is_named) {
        targets.reverse();
    }
    targets.sort_by_key(|target| !target.is_named);

    let shapes = factors.map(Tensor::shape);
    let mut expected = Vec::new();
    for target in targets {
        if let Some(turned) = target.fit(config, shapes, is_embedding)? {
            return target.updates(config, factors, turned);
        }
        expected.push(format!("{:?}", target.factor_shapes(config.rank(&target.key), is_embedding)));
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
