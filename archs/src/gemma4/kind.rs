//! The heads and the rotation that all full layers have in common, or all sliding ones.

use denforge_formats::{Context, Result, Tensor, bail, ensure};
use denforge_kernels::HeadShape;

use crate::config::{Config, SLIDING_KINDS};
use crate::params::*;

/// Divides a frequency so far that its pair never turns. llama.cpp's files have this value.
const NO_TURNING: f32 = 1e30;

/// Sliding layers have keys of their own for these.
struct KindParams {
    head_dim: Param<usize>,
    value_dim: Param<usize>,
    rope_dim: Param<usize>,
    rope_base: Param<f32>,
}

const FULL: KindParams =
    KindParams { head_dim: HEAD_DIM, value_dim: VALUE_DIM, rope_dim: ROPE_DIM, rope_base: ROPE_BASE };
const SLIDING: KindParams = KindParams {
    head_dim: size("attention.key_length_swa"),
    value_dim: size("attention.value_length_swa"),
    rope_dim: size("rope.dimension_count_swa"),
    rope_base: SLIDING_ROPE_BASE,
};

pub struct Kind {
    own: &'static KindParams,
    pub heads: HeadShape,
    pub rope: RopeConfig,
    /// Whether one projection gives both keys and values.
    pub keys_are_values: bool,
}

impl Kind {
    /// `pattern` says which layers slide.
    pub fn read(params: &Params, heads: usize, pattern: &[bool], slides: bool) -> Result<Self> {
        let own = if slides { &SLIDING } else { &FULL };
        if params.is_file() {
            return Self::from_file(params, own, heads, pattern, slides);
        }
        let keys_are_values = !slides && params.config.is_set("attention_k_eq_v")?;
        let kv_heads = params.require(KV_HEADS)?;
        let head_dim = params.require(HEAD_DIM.default(256))?;
        let mut shape = HeadShape { heads, kv_heads, head_dim };
        if !slides {
            let changes = full_changes(params.config, pattern, keys_are_values)?;
            shape.kv_heads = changes.kv_heads.unwrap_or(kv_heads);
            shape.head_dim = changes.head_dim.unwrap_or(head_dim);
        }
        let heads = check_heads(shape)?;
        Ok(Self { own, heads, rope: rope(params.config, slides, heads.head_dim)?, keys_are_values })
    }

    fn from_file(
        params: &Params,
        own: &'static KindParams,
        heads: usize,
        pattern: &[bool],
        slides: bool,
    ) -> Result<Self> {
        let all_kv_heads = params.keys.sizes(KV_HEADS.key, pattern.len())?;
        let mut layers = (0..pattern.len()).filter(|&layer| pattern[layer] == slides);
        let first = layers.next();
        let kv_heads = all_kv_heads[first.unwrap_or(0)];
        ensure!(
            layers.all(|layer| all_kv_heads[layer] == kv_heads),
            "{} differs between layers of one kind, which is not implemented; use a model in which it does not",
            params.keys.full(KV_HEADS.key)
        );
        let heads = check_heads(HeadShape { heads, kv_heads, head_dim: params.require(own.head_dim)? })?;
        let mut rope =
            RopeConfig::plain(heads.head_dim, params.require(own.rope_base)?).in_halves(heads.head_dim)?;
        // Full layers need the tensor. Its absence is reported with that of any other.
        rope.divisors =
            (!slides).then(|| params.file_tensor(DIVISORS_TENSOR).map_or(Vec::new(), Tensor::to_f32));
        let lacks_values = |layer| params.file_tensor(&format!("blk.{layer}.attn_v.weight")).is_none();
        Ok(Self { own, heads, rope, keys_are_values: first.is_some_and(lacks_values) })
    }

    pub fn write(&self, params: &mut Params) -> Result<()> {
        let head_dim = params.set(self.own.head_dim, self.heads.head_dim);
        params.fixed(self.own.value_dim, head_dim)?;
        params.fixed(self.own.rope_dim, head_dim)?;
        params.set(self.own.rope_base, self.rope.base);
        Ok(())
    }

    /// The width of a layer's keys, and of its values.
    pub fn key_width(&self) -> usize {
        self.heads.kv_heads * self.heads.head_dim
    }
}

/// What a layer has in place of the config's own values.
#[derive(Clone, Copy, Default, PartialEq)]
struct Changes {
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
}

fn full_changes(config: Config, pattern: &[bool], keys_are_values: bool) -> Result<Changes> {
    match config.section("per_layer_config")? {
        Some(per_layer) => listed_changes(per_layer, pattern).within("per_layer_config"),
        None => Ok(Changes {
            kv_heads: config.size("num_global_key_value_heads")?.filter(|_| keys_are_values),
            head_dim: config.size("global_head_dim")?.or(Some(512)),
        }),
    }
}

/// As `save_pretrained` writes them.
fn listed_changes(per_layer: Config, pattern: &[bool]) -> Result<Changes> {
    let mut all = vec![Changes::default(); pattern.len()];
    for key in per_layer.keys() {
        let section = per_layer.section_or_empty(key)?;
        section.only_keys(&["num_key_value_heads", "head_dim"])?;
        let Some(changes) = key.parse().ok().and_then(|layer: usize| all.get_mut(layer)) else {
            bail!("{key} is not the number of a layer; correct it");
        };
        *changes =
            Changes { kv_heads: section.size("num_key_value_heads")?, head_dim: section.size("head_dim")? };
    }
    let full = all[pattern.len() - 1];
    let expected = pattern.iter().map(|&slides| if slides { Changes::default() } else { full });
    ensure!(
        expected.eq(all),
        "only one change for all full-attention layers is implemented; use a model with no other"
    );
    Ok(full)
}

fn rope(config: Config, slides: bool, head_dim: usize) -> Result<RopeConfig> {
    let parameters = config.section_or_empty("rope_parameters")?;
    parameters.only_keys(&SLIDING_KINDS.map(|(kind, _)| kind)).within("rope_parameters")?;
    let kind = if slides { "sliding_attention" } else { "full_attention" };
    let rope = parameters.section(kind).and_then(|section| rope_of_section(section, slides, head_dim));
    rope.within(format!("rope_parameters.{kind}"))
}

fn rope_of_section(section: Option<Config>, slides: bool, head_dim: usize) -> Result<RopeConfig> {
    let default_share = if section.is_some() { 1.0 } else { 0.25 };
    let section = section.unwrap_or(Config::EMPTY);
    if slides || section.text("rope_type")? != Some("proportional") {
        section.only("rope_type", ["default"])?;
        section.only(SHARE, [1])?;
    }
    section.only_keys(&["rope_type", "rope_theta", SHARE])?;
    let base = section.positive("rope_theta")?.unwrap_or(if slides { 1e4 } else { 1e6 });
    let turning = (section.number(SHARE)?.unwrap_or(default_share) * head_dim as f64 / 2.0) as usize;
    let divisor = |pair| if pair < turning { 1.0 } else { NO_TURNING };
    let mut rope = RopeConfig::plain(head_dim, base);
    rope.divisors = (!slides).then(|| (0..head_dim / 2).map(divisor).collect());
    rope.in_halves(head_dim)
}
