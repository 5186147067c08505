//! adapter_config.json, as PEFT writes it.

use std::fmt::Debug;
use std::path::Path;

use denforge_formats::{Context, Result, bail, ensure, file, invalid};
use regex::Regex;
use serde_json::{Value, json};

use crate::config::{Config, whole_number};

pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";

/// Options of these shapes switch on variants of LoRA, and new ones appear with each release of PEFT.
fn names_a_variant(key: &str) -> bool {
    key.starts_with("use_") || key.ends_with("_config")
}

/// Those among them that are implemented, or that only bear on training.
#[rustfmt::skip]
const HARMLESS: [&str; 10] = [
    "use_dora", "use_rslora", "astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config",
    "megatron_config", "runtime_config", "velora_config",
];
/// The others also change the base's weights, which the adapter does not record.
const PLAIN_STARTS: [&str; 4] = ["gaussian", "eva", "orthogonal", "mica"];

/// A value, and the modules that have another.
#[derive(Debug)]
struct ByModule {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl ByModule {
    fn read(config: Config, key: &str, patterns_key: &str) -> Result<Self> {
        let section = config.section_or_empty(patterns_key)?;
        let entry = |pattern: &str| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = regex.map_err(|error| invalid!("{pattern} cannot be read ({error}); simplify it"))?;
            Ok((regex, section.required_positive(pattern)?.into()))
        };
        let patterns = section.keys().map(entry).collect::<Result<_>>().within(patterns_key)?;
        Ok(Self { usual: config.number(key)?.unwrap_or(8.0), patterns })
    }

    fn of(&self, module: &str) -> f64 {
        self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |found| found.1)
    }
}

pub struct AdapterConfig {
    /// A Hugging Face id or a folder.
    pub base: Option<String>,
    pub revision: Option<String>,
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilized: bool,
    pub(super) is_dora: bool,
    /// Whether a copy of a tied embedding stays tied.
    pub(super) keeps_ties: bool,
    /// Before version 0.19, PEFT took the rows of an expert's matrix for its inputs.
    pub(super) turns_experts: bool,
    parameters: Vec<String>,
    tokens: Value,
}

impl AdapterConfig {
    pub fn is_in(folder: &Path) -> bool {
        file::is_present(&folder.join(ADAPTER_CONFIG_FILE))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(ADAPTER_CONFIG_FILE);
        Self::parse(&file::read_json(&path)?).within(path.display())
    }

    fn parse(json: &Value) -> Result<Self> {
        refuse_variants(json)?;
        let config = Config::new(json);
        let text = |key: &str| Ok(config.text(key)?.filter(|text| !text.is_empty()).map(str::to_owned));
        let version: Option<String> = text("peft_version")?;
        let numbers = version.iter().flat_map(|version| version.split('.'));
        let version: Vec<u32> = numbers.map_while(|number| number.parse().ok()).collect();
        let parameters = config.list("target_parameters")?.unwrap_or_default();
        Ok(Self {
            base: text("base_model_name_or_path")?,
            revision: text("revision")?,
            ranks: ByModule::read(config, "r", "rank_pattern")?,
            alphas: ByModule::read(config, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: config.is_set("use_rslora")?,
            is_dora: config.is_set("use_dora")?,
            keeps_ties: config.is_set("ensure_weight_tying")?,
            turns_experts: version < vec![0, 19],
            parameters: parameters.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            tokens: json["trainable_token_indices"].clone(),
        })
    }

    pub(super) fn merging(&self) -> impl Debug {
        (&self.alphas, self.is_rank_stabilized, self.keeps_ties, self.turns_experts, self.tokens.to_string())
    }

    /// What patterns are matched against: the parameter if it was named, or else its module.
    pub(super) fn key_of<'a>(&self, module: &'a str, parameter: &'a str) -> &'a str {
        let is_named = self.parameters.iter().any(|end| ends_with_names(parameter, end));
        if is_named { parameter } else { module }
    }

    pub(super) fn rank(&self, key: &str) -> usize {
        self.ranks.of(key) as usize
    }

    pub(super) fn scale(&self, key: &str) -> f32 {
        let rank = self.ranks.of(key);
        (self.alphas.of(key) / if self.is_rank_stabilized { rank.sqrt() } else { rank }) as f32
    }

    /// The rows of a table that were trained. `None` if no list names it.
    pub(super) fn tokens(&self, module: &str, is_embedding: bool) -> Option<Vec<usize>> {
        let list = match self.tokens.as_object() {
            Some(lists) => lists.iter().find(|(end, _)| ends_with_names(module, end))?.1,
            None => Some(&self.tokens).filter(|_| is_embedding)?,
        };
        list.as_array()?.iter().map(whole_number).collect()
    }
}

fn ends_with_names(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

fn refuse_variants(json: &Value) -> Result<()> {
    const REMEDY: &str = "merge it with PEFT's merge_and_unload, and name the saved folder";
    let config = Config::new(json);
    let kind = &json["peft_type"];
    ensure!(kind == "LORA", "peft_type is {kind}, and only LORA is implemented; {REMEDY}");
    let task = &json["task_type"];
    ensure!(task.is_null() || task == "CAUSAL_LM", "task_type is {task}; use an adapter for CAUSAL_LM");
    let variants = config.keys().filter(|key| names_a_variant(key) && !HARMLESS.contains(key));
    for key in variants.chain(["layer_replication", "alora_invocation_tokens"]) {
        let is_off = [Value::Null, json!(false), json!([]), json!({})].contains(&json[key]);
        ensure!(is_off, "{key} is not implemented; {REMEDY}");
    }
    match json["init_lora_weights"].as_str() {
        Some(start) if !PLAIN_STARTS.contains(&&*start.to_lowercase()) => bail!(
            "init_lora_weights is {start}, which changes more than the adapter records; {REMEDY}, or save it \
             with path_initial_model_for_weight_conversion"
        ),
        _ => Ok(()),
    }
}
