//! How a trainer packs the factors of all a layer's experts into one pair of matrices.

use std::collections::BTreeMap;

use denforge_formats::{Context, Result, bail};

use crate::config::Config;

const ORDER_KEY: &str = "lora_B_layout";
const DETAILS_KEY: &str = "unsloth_fused_expert_lora";
const ORDERS: [(&str, Order); 2] = [("rank_major", Order::RankMajor), ("grouped_by_expert", Order::ByExpert)];
/// Before this version, PEFT took the rows of an expert's matrix for its inputs.
const FIRST_UNTURNED: [u32; 3] = [0, 19, 1];

/// Of the columns of B. The rows of A always go by expert.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// PEFT's: every expert's first column, then every expert's second.
    RankMajor,
    /// Older Unsloth's: all of the first expert's columns, then all of the second's.
    ByExpert,
}

#[derive(Debug)]
pub struct Packing {
    /// `None` if the config does not tell.
    order: Option<Order>,
    /// The parameters that state their own, by the last part of their names.
    orders: BTreeMap<String, Order>,
    /// Whether A is for the rows. `None` if the version of PEFT does not tell.
    pub is_turned: Option<bool>,
}

impl Packing {
    pub fn read(config: Config) -> Result<Self> {
        let (detailed, orders) = read_details(config.section_or_empty(DETAILS_KEY)?).within(DETAILS_KEY)?;
        let stated = config.choice(ORDER_KEY, &ORDERS)?;
        // Unsloth has used both orders, and records no version.
        let implied = (!names_unsloth(config)?).then_some(Order::RankMajor);
        let is_turned = config.text("peft_version")?.and_then(turns_experts);
        Ok(Self { order: detailed.or(stated).or(implied), orders, is_turned })
    }

    /// `parameter` is the last part of its name.
    pub fn order(&self, parameter: &str) -> Result<Order> {
        match self.orders.get(parameter).copied().or(self.order) {
            Some(order) => Ok(order),
            None => bail!(
                "adapter_config.json names Unsloth, which has packed LoRA on experts in two ways, and does not \
                 say which; add \"{ORDER_KEY}\": \"grouped_by_expert\" to it if an unsloth-zoo before 2026.9.6 \
                 trained it and its experts have a gate_up_proj, or else \"{ORDER_KEY}\": \"rank_major\""
            ),
        }
    }
}

fn read_details(details: Config) -> Result<(Option<Order>, BTreeMap<String, Order>)> {
    details.only_keys(&["lora_A_layout", ORDER_KEY, "parameters"])?;
    details.only("lora_A_layout", ["grouped_by_expert"])?;
    let parameters = details.section_or_empty("parameters")?;
    let mut orders = BTreeMap::new();
    for name in parameters.keys() {
        let parameter = parameters.section_or_empty(name)?;
        parameter.only_keys(&[ORDER_KEY, "num_experts"]).within(name)?;
        let order = parameter.choice(ORDER_KEY, &ORDERS).within(name)?;
        orders.extend(order.map(|order| (name.to_owned(), order)));
    }
    Ok((details.choice(ORDER_KEY, &ORDERS)?, orders))
}

fn names_unsloth(config: Config) -> Result<bool> {
    let mapping = config.section_or_empty("auto_mapping")?;
    let library = mapping.text("parent_library")?;
    let base = config.text("base_model_name_or_path")?;
    let mut names = config.keys().chain(mapping.keys()).chain(library).chain(base);
    Ok(names.any(|name| name.starts_with("unsloth")))
}

fn turns_experts(version: &str) -> Option<bool> {
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    // The change came between two builds that both call themselves 0.19.1.dev0.
    let is_unclear = numbers.len() < 2 || (numbers == FIRST_UNTURNED && version.contains("dev"));
    (!is_unclear).then(|| numbers[..] < FIRST_UNTURNED[..])
}
