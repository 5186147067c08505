//! Rope settings that a config states and that count for nothing, because others outrank them.

use serde_json::Value;

use super::SHARE;

const SECTIONS: [&str; 2] = ["rope_scaling", "rope_parameters"];
/// They may stand in a section, or beside it.
const SHARED_KEYS: [&str; 2] = ["rope_theta", SHARE];

/// A warning for each. transformers drops them too, but whoever wrote them did not mean that.
pub fn overridden_settings(config: &Value) -> Vec<String> {
    let text = config.get("text_config").filter(|text| text.is_object()).unwrap_or(config);
    let mut warnings = Vec::new();
    for key in SECTIONS.into_iter().chain(SHARED_KEYS) {
        if is_lost(&config[key], &text[key]) {
            warnings
                .push(format!("{key} is not used outside text_config, as in transformers; move it there"));
        }
    }

    let [scaling, parameters] = SECTIONS.map(|key| &text[key]);
    let has_scaling = scaling.as_object().is_some_and(|section| !section.is_empty());
    let section = if has_scaling { scaling } else { parameters };
    let lost: Vec<String> = (parameters.as_object().into_iter().flatten())
        .filter(|(key, _)| !["rope_type", "type"].contains(&key.as_str()))
        .filter(|(key, value)| is_lost(value, section.get(key).unwrap_or(&text[key])))
        .map(|(key, value)| format!("{key} = {value}"))
        .collect();
    if !lost.is_empty() {
        warnings.push(format!(
            "rope_scaling replaces all of rope_parameters, as in transformers, so the model loses {}; move the \
             scaling into rope_parameters",
            lost.join(" and ")
        ));
    }

    for key in SHARED_KEYS {
        if !section[key].is_null() && is_lost(&text[key], &section[key]) {
            warnings.push(format!(
                "{key} is both {} and, in the rope's section, {}, which wins as in transformers; remove one",
                text[key], section[key]
            ));
        }
    }
    warnings
}

fn is_lost(stated: &Value, used: &Value) -> bool {
    !stated.is_null() && !crate::config::same(stated, used)
}
