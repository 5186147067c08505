//! How vLLM finds the modules of an export.

use serde_json::Value;

/// What vLLM needs of an export, beyond what transformers does.
#[derive(Clone, Copy)]
pub struct VllmNeeds {
    /// What transformers implies, and vLLM takes to be otherwise unless the config says it.
    pub settings: fn() -> Value,
    /// A part of a module's name, and what vLLM has in its place when it looks for the module's scheme.
    pub alias: Option<[&'static str; 2]>,
    /// Whether it can load the scales of FP4 activations for experts.
    pub loads_expert_input_scales: bool,
}

impl VllmNeeds {
    pub const NONE: Self = Self { settings: || Value::Null, alias: None, loads_expert_input_scales: true };
    /// The head's module.
    pub const HEAD: &str = "lm_head";

    /// The names and patterns under which runtimes look for a matrix's scheme.
    /// `name` is the weight's in the export, or its first expert's.
    pub fn targets(self, name: &str) -> Vec<String> {
        let Some(module) = name.strip_suffix(".weight") else { return Vec::new() };
        let target = match module.split_once(".experts.0.") {
            Some((block, projection)) => {
                format!(r"re:^{}\.experts\.\d+\.{projection}$", block.replace('.', r"\."))
            }
            None => module.to_owned(),
        };
        // Where Gemma 4's keys are its values too, vLLM still looks for a scheme for those.
        let values = module.strip_suffix(".k_proj").map(|attention| format!("{attention}.v_proj"));
        let alias = self.alias.map(|[own, alias]| target.replace(own, alias));
        [target].into_iter().chain(values).chain(alias).collect()
    }
}
