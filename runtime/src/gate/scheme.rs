//! Does a quantized checkpoint's `quantization_config` describe its tensors? denforge goes by the tensors, but
//! transformers and vLLM go by the config.

use std::collections::BTreeSet;

use denforge_archs::{Role, TensorSpec};
use denforge_formats::safetensors::Shards;
use denforge_formats::{Encoding, Fault, Tensor, file};
use regex::Regex;
use serde_json::{Value, json};

use super::Verdict;
use crate::Model;

const SUBJECT: &str = "quantization_config";
/// Where ModelOpt keeps its settings, if not in the config.
const MODELOPT_FILE: &str = "hf_quant_config.json";

/// How one module's weight is stored.
#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Float,
    Nvfp4,
    /// With what each of its scales covers, in the config's words.
    Fp8(&'static str),
    /// They cannot be read at all unless they fit a scheme.
    Integers,
}

impl Stored {
    fn of(shards: &Shards, module: &str) -> Self {
        let get = |leaf: &str| shards.get(&format!("{module}.{leaf}")).ok().flatten();
        let holds_integers = |codes: &Tensor| [Encoding::I32, Encoding::I8].contains(&codes.encoding());
        if ["weight", "weight_packed"].into_iter().filter_map(get).any(holds_integers)
            && get("weight_scale").is_some()
        {
            return Self::Integers;
        }
        let Some(scales) = get("weight_scale").or_else(|| get("weight_scale_inv")) else {
            return Self::Float;
        };
        let Some(weight) = get("weight").filter(|_| get("weight_scale_2").is_none()) else {
            return Self::Nvfp4;
        };
        Self::Fp8(match scales.rows() * scales.columns() {
            1 => "tensor",
            count if count == weight.rows() => "channel",
            _ => "block",
        })
    }

    /// What a scheme must say of it.
    fn settings(self) -> Value {
        match self {
            Self::Float => json!({}),
            Self::Integers => json!({ "type": "int" }),
            Self::Nvfp4 => {
                json!({ "num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": true })
            }
            Self::Fp8(strategy) => {
                json!({ "num_bits": 8, "type": "float", "strategy": strategy, "symmetric": true })
            }
        }
    }

    fn format(self) -> &'static [&'static str] {
        match self {
            Self::Nvfp4 => &["nvfp4-pack-quantized"],
            Self::Integers => &["pack-quantized", "int-quantized", "naive-quantized"],
            _ => &["float-quantized", "naive-quantized"],
        }
    }
}

/// Names of modules, patterns for them, and classes.
struct Targets {
    names: BTreeSet<String>,
    patterns: Vec<Regex>,
}

impl Targets {
    fn new(list: &Value) -> Result<Self, regex::Error> {
        let all = list.as_array().into_iter().flatten().filter_map(Value::as_str);
        let patterns = all.clone().filter_map(|target| target.strip_prefix("re:"));
        Ok(Self {
            names: all.map(str::to_owned).collect(),
            patterns: patterns
                .map(|pattern| Regex::new(&format!("^(?:{pattern})")))
                .collect::<Result<_, _>>()?,
        })
    }

    fn names(&self, module: &str) -> bool {
        self.names.contains(module) || self.patterns.iter().any(|pattern| pattern.is_match(module))
    }
}

/// The schemes of compressed-tensors.
struct Schemes<'a> {
    config: &'a Value,
    ignored: Targets,
    groups: Vec<(Targets, &'a Value)>,
}

impl<'a> Schemes<'a> {
    fn new(config: &'a Value) -> Result<Self, regex::Error> {
        let groups = config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let groups = groups
            .map(|group| Ok((Targets::new(&group["targets"])?, group)))
            .collect::<Result<_, regex::Error>>()?;
        Ok(Self { config, ignored: Targets::new(&config["ignore"])?, groups })
    }

    /// A name counts before a class.
    fn of(&self, module: &str) -> Option<&'a Value> {
        let by_name = self.groups.iter().find(|(targets, _)| targets.names(module));
        let by_class = || self.groups.iter().find(|(targets, _)| targets.names.contains("Linear"));
        by_name.or_else(by_class).map(|&(_, group)| group).filter(|_| !self.ignored.names(module))
    }

    fn problem(&self, shards: &Shards, module: &str) -> Option<String> {
        let stored = Stored::of(shards, module);
        let Some(scheme) = self.of(module).filter(|scheme| scheme["weights"].is_object()) else {
            return (stored != Stored::Float)
                .then(|| format!("it has no scheme for {module}, which is quantized"));
        };
        if stored == Stored::Float {
            return Some(format!("it has a scheme for {module}, which is not quantized"));
        }
        for (key, expected) in stored.settings().as_object()? {
            let found = &scheme["weights"][key];
            if found != expected && !(found.is_null() && key == "symmetric") {
                return Some(format!("its {key} for {module} is {found}, where the tensors have {expected}"));
            }
        }
        let format = scheme["format"].as_str().or(self.config["format"].as_str()).unwrap_or("dense");
        if !stored.format().contains(&format) {
            return Some(format!(
                "its format for {module} is {format:?}, where the tensors have {:?}",
                stored.format()[0]
            ));
        }
        let inputs = &scheme["input_activations"];
        let scale = if stored == Stored::Nvfp4 { "input_global_scale" } else { "input_scale" };
        let has_scale = shards.get(&format!("{module}.{scale}")).is_ok_and(|scale| scale.is_some());
        if inputs.is_object()
            && (inputs["num_bits"] != scheme["weights"]["num_bits"] || inputs["type"] != "float")
            && stored == Stored::Nvfp4
        {
            return Some(format!(
                "its input_activations for {module} are not the FP4 that goes with NVFP4 weights"
            ));
        }
        (inputs.is_object() && inputs["dynamic"] != true && !has_scale)
            .then(|| format!("it quantizes the inputs of {module}, which has no {scale}"))
    }
}

/// Those of the text model's large matrices, by their names in the files.
fn modules(model: &Model) -> BTreeSet<&str> {
    let Some((checkpoint, _)) = model.checkpoint() else { return BTreeSet::new() };
    let is_large = |spec: &&TensorSpec| {
        (spec.input().is_some() || spec.role == Role::Head) && spec.stage != TensorSpec::DRAFT
    };
    let names: BTreeSet<String> =
        model.specs.iter().filter(is_large).flat_map(|spec| spec.source_names(checkpoint)).collect();
    let stored = checkpoint.names().filter(|(name, _)| names.contains(*name)).map(|(_, stored)| stored);
    stored.filter_map(|name| name.strip_suffix(".weight").or(name.strip_suffix(".weight_packed"))).collect()
}

fn problem(model: &Model, shards: &Shards, config: &Value) -> Result<Option<String>, regex::Error> {
    let config = [config, &config["text_config"]]
        .into_iter()
        .find_map(|config| config.get(SUBJECT))
        .unwrap_or(&Value::Null);
    let modules = modules(model);
    let quantized = modules.iter().find(|module| Stored::of(shards, module) != Stored::Float);
    let is_packed = shards.names().any(|name| name.ends_with(".weight_packed"));
    Ok(match config["quant_method"].as_str() {
        Some("compressed-tensors")
            if quantized.is_some()
                && !["compressed", "frozen"]
                    .iter()
                    .any(|status| config["quantization_status"] == *status) =>
        {
            Some(format!(
                "its quantization_status is {}, but the tensors are compressed",
                config["quantization_status"]
            ))
        }
        Some("compressed-tensors") => {
            let schemes = Schemes::new(config)?;
            modules.iter().find_map(|module| schemes.problem(shards, module))
        }
        Some(method) => is_packed.then(|| {
            format!("its quant_method is {method:?}, but the tensors are those of compressed-tensors")
        }),
        None if !is_packed && file::is_present(&model.path.join(MODELOPT_FILE)) => None,
        None => quantized.map(|module| {
            format!("config.json has none that names a quant_method, but {module} is quantized")
        }),
    })
}

pub fn check(model: &Model, verdict: &mut Verdict) {
    let Some((shards, config)) = model.shards().zip(model.config()) else { return };
    match problem(model, shards, config) {
        Ok(problem) => verdict
            .faults
            .extend(problem.map(|problem| Fault::new(SUBJECT, format!("{problem}; export it again")))),
        Err(_) => verdict
            .warnings
            .push(format!("{SUBJECT} has a pattern that denforge cannot read, so it was not checked")),
    }
}
