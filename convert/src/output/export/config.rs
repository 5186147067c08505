//! An export's `config.json`: the source's, with a scheme for each quantized module.

use std::collections::{BTreeMap, BTreeSet};

use denforge_archs::{Role, TensorSpec, VllmNeeds};
use denforge_formats::{Encoding, fp4, json};
use denforge_quantize::{Choice, FP8};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scheme {
    Nvfp4WithFp4Inputs,
    Nvfp4,
    Fp8,
}

impl Scheme {
    fn of(choice: &Choice) -> Option<Self> {
        match choice.target.encoding {
            Encoding::NVFP4 if choice.fp4_inputs => Some(Self::Nvfp4WithFp4Inputs),
            Encoding::NVFP4 => Some(Self::Nvfp4),
            FP8 => Some(Self::Fp8),
            _ => None,
        }
    }

    fn format(self) -> &'static str {
        if self == Self::Fp8 { "float-quantized" } else { "nvfp4-pack-quantized" }
    }

    fn group(self, targets: &BTreeSet<String>) -> Value {
        let in_fp4 = |dynamic: Value| {
            json!({
                "num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": fp4::GROUP,
                "symmetric": true, "dynamic": dynamic, "scale_dtype": "torch.float8_e4m3fn",
            })
        };
        let weights = match self {
            Self::Fp8 => json!({
                "num_bits": 8, "type": "float", "strategy": "channel", "symmetric": true, "dynamic": false,
            }),
            _ => in_fp4(json!(false)),
        };
        let inputs = (self == Self::Nvfp4WithFp4Inputs).then(|| in_fp4(json!("local")));
        json!({ "targets": targets, "format": self.format(), "weights": weights, "input_activations": inputs })
    }
}

/// Names every module, since the runtimes differ in which of them they count as `Linear`.
pub struct Modules {
    needs: VllmNeeds,
    /// transformers looks for the experts' scheme in a group of their own.
    targets: BTreeMap<(Scheme, bool), BTreeSet<String>>,
    ignored: BTreeSet<String>,
    has_head: bool,
}

impl Modules {
    pub fn new(needs: VllmNeeds) -> Self {
        Self { needs, targets: BTreeMap::new(), ignored: BTreeSet::new(), has_head: false }
    }

    /// `name` is the weight's in the export, or its first expert's.
    pub fn add(&mut self, spec: &TensorSpec, choice: &Choice, name: &str) {
        self.has_head |= spec.role == Role::Head;
        let is_matrix = spec.shape.len() > 1 && spec.role != Role::Embedding;
        let targets = if is_matrix { self.needs.targets(name) } else { Vec::new() };
        if targets.is_empty() {
            return;
        }
        let list = match Scheme::of(choice) {
            Some(scheme) => self.targets.entry((scheme, spec.is_routed())).or_default(),
            None => &mut self.ignored,
        };
        list.extend(targets);
    }

    pub fn config(mut self, source: &Value) -> String {
        self.ignored.extend((!self.has_head).then(|| VllmNeeds::HEAD.to_owned()));
        let formats: BTreeSet<_> = self.targets.keys().map(|(scheme, _)| scheme.format()).collect();
        let format =
            if formats.len() > 1 { "mixed-precision" } else { formats.first().copied().unwrap_or("dense") };
        let groups = self.targets.iter().enumerate();
        let groups: BTreeMap<_, _> = groups
            .map(|(index, ((scheme, _), targets))| (format!("group_{index}"), scheme.group(targets)))
            .collect();
        let mut config = source.clone();
        super::settings::publish(&mut config);
        let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
        for (key, value) in (self.needs.settings)(text).as_object().into_iter().flatten() {
            text[key] = value.clone();
        }
        config["tie_word_embeddings"] = json!(!self.has_head);
        if let Some(text) = config.get_mut("text_config").and_then(Value::as_object_mut) {
            text.insert("tie_word_embeddings".into(), json!(!self.has_head));
            text.remove("quantization_config");
        }
        config["quantization_config"] = json!({
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": self.ignored,
        });
        json::for_python(&config)
    }
}
