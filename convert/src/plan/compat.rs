//! `--den-compat`: the models, keys and types that Den's own loader takes.

use denforge_archs::{Role, loses_scale_in_den};
use denforge_formats::{CompatWriter, Encoding, Metadata, Result, bail, ensure};
use denforge_quantize::{Choice, TypeRules};
use denforge_runtime::Model;

/// Refuses a model that Den would not run, and leaves out what it has no slot for.
pub fn admit(model: Model) -> Result<Model> {
    let keys = model.arch.metadata();
    let architecture: &str = keys.require("general.architecture")?;
    let obstacle = if !["qwen35", "qwen35moe"].contains(&architecture) {
        format!("it is {architecture}, and Den's loader takes only Qwen3.5, dense or with experts")
    } else if keys.value(&format!("{architecture}.attention.recurrent_layers")).is_some() {
        "its attention layers do not come at one interval, which Den assumes".to_owned()
    } else if let Some(obstacle) = model.arch.gguf_obstacle() {
        format!("{obstacle}, as would Den")
    } else {
        return Ok(model.without_extras("Den's loader has no slot for it"));
    };
    bail!("{}: {obstacle}; leave out --den-compat for a .den that denforge runs", model.path.display())
}

/// Makes the keys those of the model without its draft block.
pub fn restate(metadata: &mut Metadata, model: &Model) -> Result<()> {
    let keys = model.arch.metadata();
    metadata.remove_prefixed(&format!("{}.", keys.require::<&str>("general.architecture")?));
    metadata.extend(keys);
    Ok(())
}

/// What Den cannot read becomes BF16, unless the user asked for it.
pub fn restrict(model: &Model, rules: &TypeRules, choices: &mut [Choice]) -> Result<()> {
    widen_vectors(model, choices);
    for (spec, choice) in model.specs.iter().zip(choices) {
        if let Some(asked) = rules.named(&spec.name).or(rules.default).filter(|_| spec.role != Role::Float) {
            ensure!(
                asked.is_float() || asked == Encoding::NVFP4,
                "Den's loader cannot read {} as {asked}; with --den-compat use nvfp4, bf16, f16 or f32",
                spec.name
            );
        }
        if choice.target.encoding == Encoding::NVFP4 && loses_scale_in_den(spec) {
            ensure!(
                rules.named(&spec.name).is_none(),
                "Den's prefill would lose the scale of {} in NVFP4; with --den-compat leave it in bf16",
                spec.name
            );
            choice.target.encoding = Encoding::Bf16;
            choice.target.scaled = false;
        }
        if choice.instead_of.is_some() || !CompatWriter::can_hold(&choice.target) {
            let is_too_short = choice.target.encoding == Encoding::NVFP4;
            choice.instead_of = choice.instead_of.or(is_too_short.then_some(Encoding::NVFP4));
            choice.target.encoding = Encoding::Bf16;
            choice.target.scaled = false;
        }
    }
    Ok(())
}

/// Norms, routers and convolutions become F32, which is all that llama.cpp computes with.
pub fn widen_vectors(model: &Model, choices: &mut [Choice]) {
    for (_, choice) in model.specs.iter().zip(choices).filter(|(spec, _)| spec.role == Role::Float) {
        choice.target.encoding = Encoding::F32;
        choice.target.scaled = false;
    }
}
