//! Fits models to a card: estimates what a run takes there, and leaves the rest of a budget to experts.

use denforge_archs::{Role, TensorSpec};
use denforge_formats::{Context, Result};
use denforge_kernels::{Backend, KvFormat, KvType, MAX_GUESSES, Placement};

use crate::session::PREFILL_TOKENS;
use crate::{Model, sweep};

/// Scales and padding weigh most on heads this small.
const SMALL_HEAD: usize = 32;

/// What is to be held at once.
pub struct Needs<'a> {
    pub models: &'a [&'a Model],
    /// The longest sequence.
    pub tokens: usize,
    pub draft_head: bool,
    /// Whether an F32 cache runs beside the placed one.
    pub exact_cache: bool,
}

/// About what a sequence's states take.
pub fn cache_bytes(model: &Model, format: KvFormat, tokens: usize) -> usize {
    let exact = |tokens| size_of::<f32>() * model.arch.state_floats(tokens);
    if format.kind == KvType::F32 {
        return exact(tokens);
    }
    let packed = exact(tokens) as f64 * format.kind.bits(SMALL_HEAD) / 32.0;
    exact(tokens.min(format.first_packed() + MAX_GUESSES)) + packed as usize
}

fn working_bytes(model: &Model, format: KvFormat, needs: &Needs) -> usize {
    let dimensions = model.arch.dimensions();
    let batch = needs.tokens.min(PREFILL_TOKENS);
    let widest = model.specs.iter().map(TensorSpec::widest_row).max().unwrap_or(0);
    let logits = 2 * batch.min(sweep::rows_per_head_call(model)) * dimensions.vocabulary;
    let beside = if needs.exact_cache { cache_bytes(model, KvFormat::default(), needs.tokens) } else { 0 };
    // A cache is committed in steps, ahead of its use.
    let caches = (cache_bytes(model, format, needs.tokens) + beside) * 5 / 4;
    size_of::<f32>() * (6 * batch * (widest + dimensions.stream_width) + logits) + caches
}

/// Other programs may hold some of the card, and the driver takes more as it loads kernels.
fn available_bytes(backend: &impl Backend) -> Result<u64> {
    const MOST_FOR_DRIVER: u64 = 256 << 20;
    let usage = backend.usage()?;
    Ok(usage.free_bytes.map_or(u64::MAX, |free| usage.held_bytes + free - MOST_FOR_DRIVER.min(free / 16)))
}

/// The device under this placement, with the share of resident experts that its budget leaves room for.
pub fn place<B: Backend>(backend: &B, mut placement: Placement, needs: &Needs) -> Result<B> {
    if let Some(budget) = placement.offload.budget.filter(|_| B::HAS_OWN_MEMORY) {
        let budget = budget.min(available_bytes(backend)?);
        let mut tensors = Vec::new();
        let mut working = 0;
        for model in needs.models {
            working += working_bytes(model, placement.kv, needs);
            let is_tied = model.specs.iter().all(|spec| spec.role != Role::Head);
            for spec in model.specs.iter().filter(|spec| needs.draft_head || spec.stage != TensorSpec::DRAFT)
            {
                // Each stage that uses a tensor has a copy of its own.
                let copies = match spec.role {
                    Role::Embedding => (1 + usize::from(is_tied)) * (1 + usize::from(needs.draft_head)),
                    Role::Head => 1 + usize::from(needs.draft_head),
                    Role::Table => 0,
                    _ => 1,
                };
                let block = matches!(spec.role, Role::Experts { .. }).then(|| spec.block().unwrap_or(0));
                tensors.extend(std::iter::repeat_n((model.info(spec)?, block), copies));
            }
        }
        let name = needs.models[0].path.display();
        placement.offload = placement.offload.within(budget, &tensors, working).within(name)?;
    }
    Ok(backend.with_placement(placement))
}
