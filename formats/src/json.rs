//! JSON as Python writes it, with bare `Infinity`, `-Infinity` and `NaN`.

use serde_json::Value;

const NON_FINITE: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

/// The three words become strings. Standard JSON takes one pass and no copy.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&quote_non_finite(text)))
}

/// Undoes [`parse`], for a config that Python is to read.
pub fn for_python(value: &Value) -> String {
    NON_FINITE
        .iter()
        .fold(format!("{value:#}\n"), |text, word| text.replace(&format!(" \"{word}\""), &format!(" {word}")))
}

fn quote_non_finite(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let mut copied = 0;
    let mut in_string = false;
    let mut escaped = false;
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'I' | b'-' | b'N' if !in_string && at >= copied => {
                let rest = &text[at..];
                // A bare word before a colon would become a key, which Python refuses too.
                let is_value = |after: &str| !after.trim_start().starts_with(':');
                if let Some(word) =
                    NON_FINITE.iter().find(|&word| rest.strip_prefix(word).is_some_and(is_value))
                {
                    quoted.extend([&text[copied..at], "\"", word, "\""]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    quoted + &text[copied..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::parse;

    #[test]
    fn bare_words_become_strings_and_strings_stay() {
        let text = r#"{"é NaN": [0.0, Infinity,-Infinity, -1], "a\"NaN\\":NaN, "b": "-Infinity \" NaN"}"#;
        let expected = json!({
            "é NaN": [0.0, "Infinity", "-Infinity", -1], "a\"NaN\\": "NaN", "b": "-Infinity \" NaN",
        });
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        assert_eq!(crate::file::read_json(file.path()).unwrap(), expected);
    }

    #[test]
    fn other_damage_is_still_refused_on_its_line() {
        for damage in ["NaNa", "-NaN", "1Infinity", "Inf", "infinity", "NaN NaN", "{NaN : 1}", "\"NaN"] {
            assert_eq!(parse(&format!("[NaN,\n{damage}]")).unwrap_err().line(), 2, "{damage}");
        }
    }
}
