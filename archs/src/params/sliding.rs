//! Models in which most layers have a window: which layers those are, and how each kind rotates.

use denforge_formats::{Context, Result, Value, ValueType, ensure};

use super::*;
use crate::config::{Config, SLIDING_KINDS};

/// Each layer's window. Unless the model says otherwise, the last of each `period` layers has none.
pub fn periodic_windows(
    params: &mut Params,
    window: Param<usize>,
    period: usize,
) -> Result<Vec<Option<usize>>> {
    let layers = params.outline.layers;
    let pattern = |period: usize| Vec::from_iter((1..=layers).map(|number| !number.is_multiple_of(period)));
    let slides = if let Some(Value::Array(..)) = params.keys.value(WINDOW_PATTERN_KEY) {
        params.keys.required_per_layer(WINDOW_PATTERN_KEY, layers)?
    } else if params.is_file() {
        pattern(params.keys.get::<u32>(WINDOW_PATTERN_KEY)?.map_or(period, |period| period as usize))
    } else {
        let period = params.config.size("sliding_window_pattern")?.unwrap_or(period);
        params.config.per_layer("layer_types", layers, &SLIDING_KINDS)?.unwrap_or_else(|| pattern(period))
    };
    // In a file with no window, no layer slides.
    let Some(size) = params.find(window)?.filter(|_| slides.contains(&true)) else {
        return Ok(vec![None; layers]);
    };
    params.set(window, size);
    if slides != pattern(period) {
        params.write_list(WINDOW_PATTERN_KEY, ValueType::Bool, &slides, &[]);
    }
    Ok(slides.into_iter().map(|slides| slides.then_some(size)).collect())
}

/// The same, for an architecture whose files llama.cpp does not load without a window.
pub fn required_windows(
    params: &mut Params,
    window: Param<usize>,
    period: usize,
) -> Result<Vec<Option<usize>>> {
    let windows = periodic_windows(params, window, period)?;
    params.not_for_gguf(
        windows.iter().all(Option::is_none),
        "no layer has a window, and llama.cpp would refuse to load it",
    );
    Ok(windows)
}

/// Both rotate whole heads in halves. Only full layers may be scaled, and only linearly.
pub struct RopesByKind {
    pub full: RopeConfig,
    pub sliding: RopeConfig,
}

struct Rotation {
    base: f32,
    factor: f32,
}

impl Rotation {
    /// What a config's section says takes the place of the values so far.
    fn update(&mut self, section: Config) -> Result<()> {
        section.only("rope_type", ["default", "linear"])?;
        let kind = section.text("rope_type")?.unwrap_or("default");
        // transformers does not read the older spelling here.
        section.only("type", [kind])?;
        section.only_keys(&["rope_type", "type", "rope_theta", "factor"])?;
        self.base = section.positive("rope_theta")?.unwrap_or(self.base);
        if kind == "linear" {
            self.factor = section.required_positive("factor")?;
            return Ok(());
        }
        section.only("factor", [1])
    }
}

impl RopesByKind {
    pub fn read(
        params: &mut Params,
        head_dim: usize,
        full_base: Param<f32>,
        sliding_base: Param<f32>,
    ) -> Result<Self> {
        let config = params.config;
        let mut full = Rotation { base: params.require(full_base)?, factor: factor_in_file(params)? };
        let mut sliding = Rotation { base: params.require(sliding_base)?, factor: 1.0 };
        config.only(SHARE, [1])?;
        if let Some(kinds) = config.section("rope_parameters")? {
            config.refuse("rope_scaling").within("beside rope_parameters")?;
            kinds.only_keys(&SLIDING_KINDS.map(|(kind, _)| kind)).within("rope_parameters")?;
            for (kind, slides) in SLIDING_KINDS {
                let rotation = if slides { &mut sliding } else { &mut full };
                rotation.update(kinds.section_or_empty(kind)?).within(format!("rope_parameters.{kind}"))?;
            }
        }
        full.update(config.section_or_empty("rope_scaling")?).within("rope_scaling")?;
        ensure!(
            sliding.factor == 1.0,
            "scaling sliding_attention is not implemented; use a model without it"
        );

        params.fixed(ROPE_DIM, head_dim)?;
        params.set(full_base, full.base);
        params.set(sliding_base, sliding.base);
        let full = RopeConfig::plain(head_dim, full.base).scaled_linearly(full.factor);
        full.write_scaling(params);
        let sliding = RopeConfig::plain(head_dim, sliding.base);
        Ok(Self { full: full.in_halves(head_dim)?, sliding: sliding.in_halves(head_dim)? })
    }
}

/// One for a checkpoint, which has no keys.
fn factor_in_file(params: &Params) -> Result<f32> {
    let factor = params.keys.positive(SCALING_FACTOR.key)?.unwrap_or(1.0);
    match params.keys.get(SCALING_TYPE_KEY)?.unwrap_or("linear") {
        "none" => Ok(1.0),
        "linear" => Ok(factor),
        other => Err(params.keys.not_implemented(SCALING_TYPE_KEY, other)),
    }
}
