//! Groups like stages into bands, each of which is one trial of a measurement.

use std::collections::BTreeMap;

use denforge_archs::{Role, TensorSpec};
use denforge_runtime::{Model, sweep};

/// The first stages of a kind, and its last, differ most from their neighbours and so are bands of their own.
const SINGLE_AT_START: usize = 2;
/// For the stages between them. It is fixed, so the measurement grows only in step with the depth.
const INNER_BANDS: usize = 6;

/// The band of each of so many stages of one kind.
fn cut(count: usize) -> impl Iterator<Item = usize> {
    let inner = count.saturating_sub(SINGLE_AT_START + 1);
    let bands = inner.min(INNER_BANDS);
    (0..count).map(move |rank| match rank.checked_sub(SINGLE_AT_START) {
        None => rank,
        Some(within) if within < inner => SINGLE_AT_START + within * bands / inner,
        Some(_) => SINGLE_AT_START + bands,
    })
}

/// The band of each stage before the head. Stages are of a kind if their matrices differ only in their block.
pub fn bands(model: &Model) -> Vec<usize> {
    let mut kinds = vec![Vec::new(); sweep::steps_per_token(model) as usize];
    let is_matrix =
        |spec: &&TensorSpec| !matches!(spec.role, Role::Float | Role::Lookup { .. } | Role::Table);
    for spec in model.specs.iter().filter(is_matrix) {
        if let Some(kind) = kinds.get_mut(spec.stage) {
            let number = spec.block().map_or(String::new(), |block| block.to_string());
            kind.push(spec.name.replacen(&number, "", 1));
        }
    }
    let mut stages_of: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    kinds.iter().enumerate().for_each(|(stage, kind)| stages_of.entry(kind).or_default().push(stage));
    let mut bands = vec![0; kinds.len()];
    let mut first = 0;
    for stages in stages_of.values() {
        stages.iter().zip(cut(stages.len())).for_each(|(&stage, band)| bands[stage] = first + band);
        first = bands[stages[stages.len() - 1]] + 1;
    }
    bands
}

#[cfg(test)]
mod tests {
    use super::cut;

    #[test]
    fn a_deeper_model_has_no_more_bands() {
        assert_eq!(Vec::from_iter(cut(2)), [0, 1]);
        assert_eq!(Vec::from_iter(cut(4)), [0, 1, 2, 3]);
        assert_eq!(Vec::from_iter(cut(15)), [0, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8]);
        assert_eq!(cut(1000).max(), Some(8));
    }
}
