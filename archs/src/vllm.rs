//! How vLLM finds the modules of an export.

use serde_json::Value;

/// What vLLM needs of an export, beyond what transformers does.
#[derive(Clone, Copy)]
pub struct VllmNeeds {
    /// What transformers implies, and vLLM takes to be otherwise unless the config says it. It takes the text
    /// model's config.
    pub settings: fn(&Value) -> Value,
    /// Turns the name that transformers would save a tensor under into one that vLLM loads too.
    pub spelling: fn(String) -> String,
    /// A part of a module's name, and what vLLM has in its place when it looks for the module's scheme.
    pub alias: Option<[&'static str; 2]>,
    /// Whether it can load the scales of FP4 activations for experts.
    pub loads_expert_input_scales: bool,
    /// Parts of the GGUF names of matrices that it loads only in floating point.
    pub unquantized: &'static [&'static str],
    /// The endings of a checkpoint's tensors that it needs, and that GGUF holds as keys.
    pub carried: &'static [&'static str],
    /// The family's name, if there is nothing to export.
    pub runs_only_the_release: Option<&'static str>,
}

impl VllmNeeds {
    pub const NONE: Self = Self {
        settings: |_| Value::Null,
        spelling: |name| name,
        alias: None,
        loads_expert_input_scales: true,
        unquantized: &[],
        carried: &[],
        runs_only_the_release: None,
    };
    /// The head's module.
    pub const HEAD: &str = "lm_head";

    /// Takes a matrix's GGUF name.
    pub fn quantizes(self, name: &str) -> bool {
        !self.unquantized.iter().any(|part| name.contains(part))
    }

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
