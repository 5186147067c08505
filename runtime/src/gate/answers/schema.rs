//! The part of JSON Schema that the definitions of tools use. Other keywords allow anything.

use serde_json::Value;

/// A schema may refer to itself.
const MOST_DEPTH: usize = 12;

fn has_type(value: &Value, name: &str) -> bool {
    match name {
        "null" => value.is_null(),
        "boolean" => value.is_boolean(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "number" => value.is_number(),
        "string" => value.is_string(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        _ => true,
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn fits(value: &Value, schema: &Value) -> bool {
    fits_within(value, schema, schema, MOST_DEPTH)
}

fn fits_within(value: &Value, schema: &Value, root: &Value, depth: usize) -> bool {
    let Some(keywords) = schema.as_object().filter(|_| depth > 0) else { return *schema != false };
    let fits = |value: &Value, schema: &Value| fits_within(value, schema, root, depth - 1);
    let fields = || value.as_object().into_iter().flatten();
    let numbers = |bound: &Value| value.as_f64().zip(bound.as_f64());
    keywords.iter().all(|(keyword, rule)| match keyword.as_str() {
        "type" => list(rule).iter().any(|name| has_type(value, name.as_str().unwrap_or_default())),
        "enum" => list(rule).contains(value),
        "const" => rule == value,
        "minimum" => numbers(rule).is_none_or(|(number, least)| number >= least),
        "maximum" => numbers(rule).is_none_or(|(number, most)| number <= most),
        "items" => value.as_array().into_iter().flatten().all(|item| fits(item, rule)),
        "required" => {
            !value.is_object()
                || list(rule).iter().filter_map(Value::as_str).all(|name| value.get(name).is_some())
        }
        // A function takes no argument that it does not list, unless its schema says so.
        "properties" => fields().all(|(name, field)| {
            rule.get(name).or(keywords.get("additionalProperties")).is_some_and(|schema| fits(field, schema))
        }),
        "anyOf" | "oneOf" => list(rule).iter().any(|schema| fits(value, schema)),
        "allOf" => list(rule).iter().all(|schema| fits(value, schema)),
        "$ref" => {
            let target = rule.as_str().and_then(|address| root.pointer(address.strip_prefix('#')?));
            target.is_none_or(|schema| fits(value, schema))
        }
        _ => true,
    })
}
