//! LoRA adapters, as PEFT saves them. A checkpoint that has one reads as the merged model.

mod config;
mod experts;
mod low_rank;
mod options;
mod update;

use std::collections::BTreeMap;
use std::path::Path;

use denforge_formats::safetensors::Shards;
use denforge_formats::{Context, Result, Tensor, bail, check_values, ensure, invalid};
use serde_json::Value;

use crate::tensors::{Checkpoint, check_shape, weight_of};
pub use config::{ADAPTER_CONFIG_FILE, AdapterConfig};
pub(crate) use update::{Merge, Update};

pub struct Adapter {
    config: AdapterConfig,
    pub shards: Shards,
}

/// What an adapter holds for one module.
#[derive(Default)]
struct Module<'a> {
    a: Option<&'a Tensor>,
    b: Option<&'a Tensor>,
    is_embedding: bool,
    bias: Option<&'a Tensor>,
    lengths: Option<&'a Tensor>,
    tokens: Option<&'a Tensor>,
}

struct Contents<'a> {
    /// Those that have parameters of PEFT's own.
    modules: BTreeMap<&'a str, Module<'a>>,
    /// The tensors that are saved whole.
    wholes: Vec<(&'a str, &'a Tensor)>,
}

/// The names that PEFT puts between a module and its own parameters.
const WRAPPERS: [&str; 3] = [".base_layer", ".token_adapter", ".modules_to_save"];

fn unwrapped(name: &str) -> String {
    WRAPPERS.iter().fold(name.to_owned(), |name, wrapper| name.replace(wrapper, ""))
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { config: AdapterConfig::read(folder)?, shards: Shards::of_adapter(folder)? })
    }

    /// All that its config says of how it is merged.
    pub fn settings(&self) -> String {
        format!("{:?}", self.config.merging())
    }

    /// Changes the base, and the size of the vocabulary in its config. No weight is merged yet.
    pub fn apply(self, base: &mut Checkpoint, config: &mut Value) -> Result<()> {
        let path = self.shards.files[0].clone();
        let tables = base.tables();
        let is_tied = base.is_tied_by(config)?;
        let was_tied = !base.has(&tables[1]) || (is_tied && base.repeats(&tables[1], &tables[0]));
        self.change(base, &tables, was_tied).within(path.display())?;
        let is_nested = config["text_config"].is_object();
        let text = if is_nested { &mut config["text_config"] } else { config };
        if base.is_replaced(&tables[0]) {
            text["vocab_size"] = base.info(&tables[0])?.shape[0].into();
        }
        base.adapter = Some(Box::new(self));
        Ok(())
    }

    fn change(&self, base: &mut Checkpoint, tables: &[String; 2], was_tied: bool) -> Result<()> {
        let [embedding, head] = tables;
        if was_tied {
            base.share(head, embedding);
        }
        let Contents { modules, wholes } = self.contents()?;
        let mut is_copied = false;
        for (key, tensor) in wholes {
            let name = base.usual_name(&unwrapped(key));
            is_copied |= tables.contains(&name) && !key.contains(".base_layer.");
            base.replace(&unwrapped(key), tensor, tables).within(key)?;
        }
        // A saved copy of one table leaves the other as it was.
        let is_tied = was_tied && (self.config.keeps_ties || !is_copied || base.repeats(head, embedding));
        if is_tied {
            let is_head_alone = base.is_replaced(head) && !base.is_replaced(embedding);
            if is_head_alone { base.share(embedding, head) } else { base.share(head, embedding) }
        }

        let [rows, head_rows] = [base.info(embedding)?.shape[0], base.info(head)?.shape[0]];
        ensure!(
            rows == head_rows,
            "its embedding has {rows} tokens and its head {head_rows}; train with both in modules_to_save"
        );

        // In training, LoRA on one of two tied tables left the other alone, so they must now differ.
        let is_table = |name: &str| tables.contains(&base.usual_name(&weight_of(&unwrapped(name))));
        let has_lora = modules.iter().any(|(name, module)| module.a.is_some() && is_table(name));
        let stays_tied = is_tied && (!has_lora || (self.config.keeps_ties && !self.config.is_dora));
        for (wrapped, module) in modules {
            let updates = self.updates(base, wrapped, &module, embedding).within(wrapped)?;
            for (name, update) in updates {
                if is_tied && name == *embedding && matches!(update, Update::Rows(..)) {
                    base.update(head.clone(), update.clone());
                }
                base.update(name, update);
            }
        }
        if stays_tied {
            base.remove(head);
        }
        Ok(())
    }

    fn contents(&self) -> Result<Contents<'_>> {
        let mut modules: BTreeMap<&str, Module> = BTreeMap::new();
        let mut wholes = Vec::new();
        for stored in self.shards.names() {
            let Some(tensor) = self.shards.get(stored)? else { continue };
            ensure!(
                tensor.encoding().is_float(),
                "{stored} is {}; save the adapter in floating point",
                tensor.encoding()
            );
            // It is small, and a bad factor would spoil a whole matrix.
            if let Some(fault) = check_values(stored, tensor) {
                bail!("{fault}; use an earlier checkpoint of the training");
            }
            let key = stored.strip_prefix("base_model.model.").unwrap_or(stored);
            if key.contains(".original_module.") || key.ends_with(".trainable_tokens_original") {
                continue;
            }
            let Some(cut) = key.find(".lora_").or(key.find(".trainable_tokens_")) else {
                wholes.push((key, tensor));
                continue;
            };
            let module = modules.entry(&key[..cut]).or_default();
            // A state dictionary that was saved as it is has the adapter's name in it.
            let leaf = key[cut + 1..].replace(".default", "");
            module.is_embedding |= leaf.starts_with("lora_embedding_");
            let place = match leaf.trim_end_matches(".weight") {
                "lora_A" | "lora_embedding_A" => &mut module.a,
                "lora_B" | "lora_embedding_B" => &mut module.b,
                "lora_B.bias" => &mut module.bias,
                "lora_magnitude_vector" => &mut module.lengths,
                "trainable_tokens_delta" => &mut module.tokens,
                _ => bail!("{stored} belongs to a kind of LoRA that is not implemented; merge it with PEFT"),
            };
            *place = Some(tensor);
        }
        ensure!(!modules.is_empty() || !wholes.is_empty(), "has no tensors; save the adapter again");
        Ok(Contents { modules, wholes })
    }

    /// Each with the usual name of the tensor that it changes.
    fn updates(
        &self,
        base: &Checkpoint,
        wrapped: &str,
        module: &Module,
        embedding: &str,
    ) -> Result<Vec<(String, Update)>> {
        let name = &unwrapped(wrapped);
        let weight = base.usual_name(&weight_of(name));
        let mut updates = Vec::new();
        if let Some(rows) = module.tokens {
            let shape = base.info(&weight)?.shape;
            // A head that is tied repeats the embedding's rows.
            let tokens = self.config.tokens(name, weight == embedding);
            if let Some(tokens) = tokens {
                let past = tokens.iter().find(|&&token| token >= shape[0]);
                ensure!(
                    past.is_none(),
                    "it trains a token past the base's {} rows; save it with save_embedding_layers",
                    shape[0]
                );
                check_shape("trainable_tokens_delta", rows.shape(), &[tokens.len(), shape[shape.len() - 1]])?;
                updates.push((weight.clone(), Update::Rows(tokens, rows.clone())));
            } else {
                ensure!(weight != embedding, "trainable_token_indices does not list its tokens; correct it");
            }
            return Ok(updates);
        }
        let halves = module
            .a
            .zip(module.b)
            .ok_or_else(|| invalid!("it lacks lora_A or lora_B; save the adapter again"))?;
        updates = low_rank::find(&self.config, base, wrapped, halves.into(), module.is_embedding)?;
        ensure!(
            module.lengths.is_some() == self.config.is_dora,
            "its tensors and use_dora disagree; correct the config"
        );
        if let Some(lengths) = module.lengths {
            let shape = base.info(&weight)?.shape;
            check_shape(
                "lora_magnitude_vector",
                lengths.shape(),
                &[shape[usize::from(module.is_embedding)]],
            )?;
            let update = match module.is_embedding {
                true => Update::ColumnLengths(lengths.clone(), Default::default()),
                false => Update::RowLengths(lengths.clone()),
            };
            updates.push((weight, update));
        }
        if let Some(change) = module.bias {
            let bias = base.usual_name(&format!("{name}.bias"));
            ensure!(base.has(&bias), "it has a bias, and the base has none there; train without lora_bias");
            check_shape("lora_B.bias", change.shape(), &base.info(&bias)?.shape)?;
            updates.push((bias, Update::Added(change.clone(), self.config.scale(name))));
        }
        Ok(updates)
    }
}
