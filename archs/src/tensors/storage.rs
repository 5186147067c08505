//! What a config's `quantization_config` says of how its weights are stored.

use denforge_formats::integers::{Packing, Scheme, Width};
use denforge_formats::{Context, Result, ensure};
use serde_json::json;

use crate::config::{Config, missing};
use crate::multimodal::text_config;

const KEY: &str = "quantization_config";
const METHODS: [&str; 7] = ["fp8", "fbgemm_fp8", "modelopt", "compressed-tensors", "mxfp4", "gptq", "awq"];

/// How the checkpoint stores integers, if it does. It refuses a quantization whose tensors would be read but
/// mean something else.
pub(crate) fn read_storage(config: Config) -> Result<Option<Scheme>> {
    let storage = match config.section(KEY)? {
        Some(storage) => storage,
        None => text_config(config)?.section_or_empty(KEY)?,
    };
    let read = || {
        storage.only("quant_method", METHODS)?;
        storage.only("weight_block_size", [json!([128, 128]), json!([32, 32])])?;
        storage.only("transform_config", [json!({})])?;
        storage.section_or_empty("sparsity_config")?.only("format", ["dense"])?;
        match storage.text("quant_method")? {
            Some("gptq") => gptq(storage).map(Some),
            Some("awq") => awq(storage).map(Some),
            Some("compressed-tensors") => compressed_tensors(storage),
            _ => Ok(None),
        }
    };
    read().within(KEY)
}

fn width(section: Config, bits_key: &str) -> Result<Width> {
    let bits = section.size(bits_key)?.ok_or_else(|| missing(bits_key))?;
    ensure!((2..=8).contains(&bits), "{bits_key} is {bits}; use a model with 2 to 8");
    let is_whole_row = section.only("group_size", [-1]).is_ok();
    Ok(Width { bits, group: if is_whole_row { None } else { section.size("group_size")? } })
}

fn gptq(storage: Config) -> Result<Scheme> {
    const VERSIONS: [(&str, bool); 2] = [("gptq", true), ("gptq_v2", false)];
    storage.only("is_marlin_format", [false])?;
    storage.only("pack_dtype", ["int32"])?;
    // Its only other use is to name the modules that stay in floating point.
    let dynamic = storage.section_or_empty("dynamic")?;
    dynamic
        .keys()
        .filter(|pattern| !pattern.starts_with("-:"))
        .try_for_each(|pattern| dynamic.refuse(pattern))?;
    let is_one_less =
        storage.first(&["checkpoint_format", "format"], |storage, key| storage.choice(key, &VERSIONS))?;
    Ok(Scheme {
        packing: Packing::Gptq { is_one_less: is_one_less.unwrap_or(true) },
        widths: vec![width(storage, "bits")?],
        is_symmetric: storage.flag("sym")?.unwrap_or(true),
        is_reordered: storage.is_set("desc_act")?,
    })
}

fn awq(storage: Config) -> Result<Scheme> {
    storage.only("version", ["gemm", "GEMM"])?;
    storage.only("bits", [4])?;
    Ok(Scheme {
        packing: Packing::Awq,
        widths: vec![width(storage, "bits")?],
        is_symmetric: false,
        is_reordered: false,
    })
}

fn compressed_tensors(storage: Config) -> Result<Option<Scheme>> {
    let groups = storage.section_or_empty("config_groups")?;
    let mut widths = Vec::new();
    for name in groups.keys() {
        let Some(weights) =
            groups.section_or_empty(name).and_then(|group| group.section("weights")).ok().flatten()
        else {
            continue;
        };
        if weights.text("type")?.unwrap_or("int") == "int" {
            weights.only("strategy", ["group", "channel"]).within(name)?;
            widths.push(width(weights, "num_bits").within(name)?);
        }
    }
    // Its tensors show which matrices have zero points, and which are reordered.
    let scheme = Scheme { packing: Packing::Compressed, widths, is_symmetric: false, is_reordered: true };
    Ok((!scheme.widths.is_empty()).then_some(scheme))
}
