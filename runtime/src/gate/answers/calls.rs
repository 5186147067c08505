//! Finds the tool calls in an answer, in the syntaxes of the families that denforge runs, and checks them.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value};

use super::schema;

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:literal;)*) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("it is valid"));
    )*};
}

patterns! {
    /// What shows that a call was meant.
    ATTEMPT = r#"tool[_▁]call|TOOL_CALLS|START_ACTION|python_tag|<function|invoke name|to=functions|\{\s*"(?:tool_)?name""#;
    END_OF_REASONING = r"</think>|\[/THINK\]|<\|END_THINKING\|>|<channel\|>|<\|end\|>";
    /// A name before arguments in JSON: gpt-oss, Kimi, Mistral, DeepSeek V3 and Gemma 4.
    HEADER = r"(?:functions\.|\[TOOL_CALLS\]|call▁begin｜>(?:function<｜tool▁sep｜>)?|<\|tool_call>call:)([\w.-]+)[^{]*";
    /// A name before arguments in tags: Qwen3.5, MiniMax, DeepSeek V4 and GLM.
    TAGGED = r#"(?s)<function=([\w.-]+)>(.*?)</function>|invoke name="([\w.-]+)">(.*?)</[^<>]*invoke>|<tool_call>([\w.-]+)(.*?)</tool_call>"#;
    PARAMETER = r#"(?s)<parameter=([^<>]+)>(.*?)</parameter>|<[^<>/]*parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"#;
    /// Gemma 4 has its own quotes, and none around keys.
    GEMMA = r#"(?s)<\|"\|>(.*?)<\|"\|>|(\w+):"#;
}

struct Call {
    name: String,
    arguments: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Calls {
    None,
    Sound,
    /// At least one does not parse, names no tool, or does not fit its tool's schema.
    Broken,
}

fn schema_of<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    let functions = tools.iter().map(|tool| &tool["function"]);
    functions.into_iter().find(|function| function["name"] == name).map(|function| &function["parameters"])
}

/// The value that the text starts with, and the rest.
fn first_value(text: &str) -> Option<(Value, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, &text[values.byte_offset()..]))
}

/// Objects that hold a name and arguments: Hermes, Qwen, Llama, Granite and Cohere.
fn in_objects(mut text: &str) -> Option<Vec<Call>> {
    let mut calls = Vec::new();
    while let Some(start) = text.find('{') {
        let (object, rest) = first_value(&text[start..])?;
        let name = object.get("name").or(object.get("tool_name"))?.as_str()?.to_owned();
        let arguments = object.get("arguments").or(object.get("parameters"))?;
        let unquoted = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        calls.push(Call { name, arguments: unquoted.unwrap_or_else(|| arguments.clone()) });
        text = rest;
    }
    Some(calls)
}

fn after_headers(text: &str) -> Option<Vec<Call>> {
    let call = |header: regex::Captures| {
        let mut rest = text[header.get(0)?.end()..].to_owned();
        if header[0].starts_with("<|tool_call>") {
            let quote = |found: &regex::Captures| match (found.get(1), found.get(2)) {
                (Some(text), _) => Value::from(text.as_str()).to_string(),
                (_, key) => format!("\"{}\":", key.map_or("", |key| key.as_str())),
            };
            rest = GEMMA.replace_all(&rest, quote).into_owned();
        }
        Some(Call { name: header[1].to_owned(), arguments: first_value(&rest)?.0 })
    };
    HEADER.captures_iter(text).map(call).collect()
}

/// JSON, or one of Python's words, which templates print.
fn literal(text: &str) -> Option<Value> {
    match text {
        "True" | "False" => Some(Value::Bool(text == "True")),
        "None" => Some(Value::Null),
        _ => serde_json::from_str(text).ok(),
    }
}

fn in_tags(text: &str, tools: &[Value]) -> Option<Vec<Call>> {
    let call = |found: regex::Captures| {
        let (_, [name, body]) = found.extract();
        let mut arguments = Map::new();
        for (_, [key, value]) in PARAMETER.captures_iter(body).map(|parameter| parameter.extract()) {
            // Strings have no quotes here, so only the schema tells one from a number.
            let as_text = Value::from(value.trim());
            let wanted = &schema_of(tools, name)?["properties"][key];
            let is_text = schema::fits(&as_text, wanted);
            arguments.insert(key.to_owned(), if is_text { as_text } else { literal(value.trim())? });
        }
        let has_leftovers = !PARAMETER.replace_all(body, "").trim().is_empty();
        (!has_leftovers).then(|| Call { name: name.to_owned(), arguments: arguments.into() })
    };
    TAGGED.captures_iter(text).map(call).collect()
}

/// `answer` spells out its control tokens.
pub fn judge(answer: &str, tools: &[Value]) -> Calls {
    let is_still_reasoning = answer.contains("<think>") && !answer.contains("</think>");
    let text = END_OF_REASONING.splitn(answer, 2).last().unwrap_or_default();
    if tools.is_empty() || is_still_reasoning || !ATTEMPT.is_match(text) {
        return Calls::None;
    }
    let calls = if TAGGED.is_match(text) {
        in_tags(text, tools)
    } else if HEADER.is_match(text) {
        after_headers(text)
    } else {
        in_objects(text)
    };
    let is_closed = text.matches("<tool_call>").count() <= text.matches("</tool_call>").count()
        // Granite has a list of calls, and no closing tag.
        || text.replace(char::is_whitespace, "").contains("<tool_call>[");
    let fits = |call: &Call| {
        call.arguments.is_object()
            && schema_of(tools, &call.name).is_some_and(|schema| schema::fits(&call.arguments, schema))
    };
    match calls {
        Some(calls) if is_closed && !calls.is_empty() && calls.iter().all(fits) => Calls::Sound,
        _ => Calls::Broken,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Calls, judge};

    const CALLS: [&str; 14] = [
        "<think>{a} <tool_call></think><tool_call>\n{\"name\": \"tides\", \"arguments\": {\"port\": \"7\", \"days\": 2}}\n</tool_call>",
        r#"<|tool_call|>[{"name": "tides", "arguments": {"port": "7", "days": 2}}]"#,
        r#"{"name": "tides", "parameters": {"port": "7", "days": 2}}"#,
        r#"<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "tides", "parameters": {"port": "7", "days": 2}}]"#,
        r#"[TOOL_CALLS][{"name": "tides", "arguments": {"port": "7", "days": 2}}]"#,
        r#"[TOOL_CALLS]tides[ARGS]{"port": "7", "days": 2}"#,
        r#"<|channel|>analysis<|message|>Use functions.x<|end|><|start|>assistant<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{"port":"7","days":2}"#,
        r#"<|tool_call_begin|>functions.tides:0<|tool_call_argument_begin|>{"port": "7", "days": 2}<|tool_call_end|>"#,
        r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tides<｜tool▁sep｜>{"port": "7", "days": 2}<｜tool▁call▁end｜>"#,
        r#"<|tool_call>call:tides{days:2,port:<|"|>7<|"|>}<tool_call|>"#,
        "<tool_call>\n<function=tides>\n<parameter=port>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>tides\n<arg_key>port</arg_key>\n<arg_value>7</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        r#"<minimax:tool_call><invoke name="tides"><parameter name="port">7</parameter><parameter name="days">2</parameter></invoke>"#,
        r#"<｜DSML｜invoke name="tides"><｜DSML｜parameter name="port" string="true">7</｜DSML｜parameter><｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter></｜DSML｜invoke>"#,
    ];

    fn judged(answer: &str) -> Calls {
        let properties = json!({"port": {"type": "string"}, "days": {"type": "integer", "maximum": 5}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["port"]});
        judge(answer, &[json!({"function": {"name": "tides", "parameters": parameters}})])
    }

    #[test]
    fn each_syntax_is_read_and_each_kind_of_fault_in_it_is_found() {
        for call in CALLS {
            assert_eq!(judged(call), Calls::Sound, "{call}");
            for (right, wrong) in
                [("tides", "tide"), ("port", "part"), ("2", "9"), ("2", "two"), ("2", "2.5")]
            {
                assert_eq!(judged(&call.replace(right, wrong)), Calls::Broken, "{call} with {wrong}");
            }
            assert_eq!(judged(&call[..call.find("days").unwrap()]), Calls::Broken, "{call}");
        }
        assert_eq!(judged("The tides {of} port 7 are high."), Calls::None);
    }

    #[test]
    fn no_cut_or_splice_of_a_call_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut piece = || {
                let letters = CALLS[random.usize(..CALLS.len())].chars();
                letters.skip(random.usize(..30)).take(random.usize(..150)).collect::<String>()
            };
            let answer = piece() + &piece();
            assert!(judged(&answer) != Calls::Sound || answer.contains("port"), "{answer}");
        }
    }
}
