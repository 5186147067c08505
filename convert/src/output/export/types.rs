//! Narrows the types to what the format has and vLLM accepts: NVFP4, FP8 and floating point.

use std::collections::HashMap;

use denforge_archs::{InputId, Role, TensorSpec};
use denforge_formats::{Encoding, Result, bail, ensure};
use denforge_quantize::{Choice, FP8, TypeRules};
use denforge_runtime::Model;

/// Layers that vLLM runs as one, so that they need one type and one kind of activations.
#[derive(PartialEq, Eq, Hash)]
enum Fused {
    Readers(InputId),
    Experts(Option<usize>),
    /// Latent attention's stacks, which a checkpoint has as one matrix.
    Heads(Option<usize>),
}

impl Fused {
    fn of(spec: &TensorSpec) -> Option<Self> {
        match spec.role {
            Role::Experts { .. } => Some(Self::Experts(spec.block())),
            Role::Grouped { .. } => Some(Self::Heads(spec.block())),
            _ => spec.input().map(Self::Readers),
        }
    }
}

/// The type of a tensor that is not quantized. A matrix may be F32 only because it was merged or rearranged.
fn float_for(model: &Model, spec: &TensorSpec, choice: &Choice) -> Encoding {
    let mut stored = choice.source;
    if let Some((checkpoint, _)) = model.checkpoint().filter(|_| spec.role != Role::Float) {
        let sources = spec.source_names(checkpoint);
        let encodings = sources.iter().filter_map(|name| Some(checkpoint.raw(name).ok()?.encoding()));
        stored = encodings.min_by(|a, b| a.bits().total_cmp(&b.bits())).unwrap_or(stored);
    }
    if stored.is_float() { stored } else { Encoding::Bf16 }
}

fn encoding_of(model: &Model, spec: &TensorSpec, choice: &Choice, rules: &TypeRules) -> Result<Encoding> {
    let name = &spec.name;
    let float = float_for(model, spec, choice);
    let can_be = |encoding: Encoding| {
        let fits = encoding.row_bytes(choice.target.columns()).is_some();
        spec.input().is_some()
            && fits
            && spec.can_be_saved_as(encoding)
            && model.arch.vllm_needs().quantizes(name)
    };
    Ok(match rules.named(name).filter(|_| spec.role != Role::Float) {
        // Whether llama.cpp could apply its tensor scale is of no account here.
        None if can_be(Encoding::NVFP4) && spec.stage != TensorSpec::DRAFT => Encoding::NVFP4,
        None => float,
        Some(named) if named.is_float() => named,
        Some(FP8) if spec.is_routed() => {
            bail!("vLLM has no FP8 experts with 16-bit activations; use nvfp4 or bf16 for {name}")
        }
        Some(named @ (FP8 | Encoding::NVFP4)) if can_be(named) => named,
        Some(named @ (FP8 | Encoding::NVFP4)) => bail!("vLLM cannot load {name} as {named}; use bf16 for it"),
        Some(named) => bail!("compressed-tensors cannot hold {name} as {named}; use nvfp4, fp8 or bf16"),
    })
}

/// Where fused layers differ, all take the widest of their types.
pub fn restrict(model: &Model, rules: &TypeRules, choices: &mut [Choice]) -> Result<()> {
    let path = model.path.display();
    ensure!(
        model.container().is_none(),
        "{path}: an export needs the config and names of a checkpoint; give its folder or id"
    );
    if let Some(name) = model.arch.vllm_needs().runs_only_the_release {
        bail!(
            "{path}: vLLM runs {name} from its release, whose experts have four bits already; write a GGUF or a .den"
        );
    }
    ensure!(
        rules.default == Some(Encoding::NVFP4),
        "compressed-tensors is written as NVFP4; use quantize, with no other --type"
    );
    let mut widest = HashMap::new();
    for (spec, choice) in model.specs.iter().zip(&mut *choices) {
        let encoding = encoding_of(model, spec, choice, rules)?;
        // Some models are released only as FP8, or as integers.
        let has_integers = [Encoding::Q4_0, Encoding::Q8_0].contains(&choice.source);
        ensure!(
            choice.source.is_float()
                || has_integers
                || (choice.source.name() == FP8.name() && choice.source != encoding),
            "{path}: {} is already {}; export from the unquantized checkpoint",
            spec.name,
            choice.source
        );
        choice.target.encoding = encoding;
        choice.instead_of = choice.instead_of.filter(|&wanted| wanted == Encoding::NVFP4);
        let shared = widest.entry(Fused::of(spec)).or_insert(encoding);
        if encoding.bits() > shared.bits() {
            *shared = encoding;
        }
    }
    for (spec, choice) in model.specs.iter().zip(choices) {
        if let fused @ Some(_) = Fused::of(spec) {
            choice.target.encoding = widest[&fused];
        }
        choice.target.scaled = choice.target.encoding == Encoding::NVFP4;
    }
    Ok(())
}

/// Fused layers get FP4 activations only if all of them are to, and vLLM can load that.
pub fn align_fp4_inputs(model: &Model, choices: &mut [Choice]) {
    let mut all_have = HashMap::new();
    for (spec, choice) in model.specs.iter().zip(&*choices) {
        let is_loaded = !spec.is_routed() || model.arch.vllm_needs().loads_expert_input_scales;
        *all_have.entry(Fused::of(spec)).or_insert(true) &= choice.fp4_inputs && is_loaded;
    }
    for (spec, choice) in model.specs.iter().zip(choices) {
        choice.fp4_inputs = all_have[&Fused::of(spec)];
    }
}
