//! adapter_config.json, as PEFT writes it.

use std::fmt::Debug;
use std::path::Path;

use denforge_formats::{Context, Result, file, invalid};
use regex::Regex;
use serde_json::Value;

use super::experts::Packing;
use super::options;
use crate::config::{Config, whole_number};

pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";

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
    /// Each is switched off.
    pub unknown_keys: Vec<String>,
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilized: bool,
    pub(super) is_dora: bool,
    /// Whether a copy of a tied embedding stays tied.
    pub(super) keeps_ties: bool,
    pub(super) packing: Packing,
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
        let unknown_keys = options::check(json)?;
        let config = Config::new(json);
        let text = |key: &str| Ok(config.text(key)?.filter(|text| !text.is_empty()).map(str::to_owned));
        let parameters = config.list("target_parameters")?.unwrap_or_default();
        Ok(Self {
            base: text("base_model_name_or_path")?,
            revision: text("revision")?,
            unknown_keys,
            ranks: ByModule::read(config, "r", "rank_pattern")?,
            alphas: ByModule::read(config, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilized: config.is_set("use_rslora")?,
            is_dora: config.is_set("use_dora")?,
            keeps_ties: config.is_set("ensure_weight_tying")?,
            packing: Packing::read(config)?,
            parameters: parameters.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            tokens: json["trainable_token_indices"].clone(),
        })
    }

    pub(super) fn merging(&self) -> impl Debug {
        (
            &self.alphas,
            self.is_rank_stabilized,
            self.keeps_ties,
            &self.packing,
            &self.parameters,
            self.tokens.to_string(),
        )
    }

    /// Whether `target_parameters` names it.
    pub(super) fn targets(&self, parameter: &str) -> bool {
        self.parameters.iter().any(|end| ends_with_names(parameter, end))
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
