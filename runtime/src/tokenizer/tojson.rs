//! The `tojson` filter that transformers gives templates: Python's `json.dumps`, with nothing escaped for HTML.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// One line, with these texts between items and after keys.
struct Separators([String; 2]);

impl Formatter for Separators {
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        if is_first { Ok(()) } else { out.write_all(self.0[0].as_bytes()) }
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, is_first: bool) -> io::Result<()> {
        self.begin_array_value(out, is_first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.0[1].as_bytes())
    }
}

fn dump(value: &Value, formatter: impl Formatter) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let written = value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter));
    written.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn filter(value: &Value, options: Kwargs) -> Result<String, Error> {
    if let Some(indent) = options.get::<Option<u8>>("indent")? {
        return dump(value, PrettyFormatter::with_indent(" ".repeat(indent.into()).as_bytes()));
    }
    let given = options.get::<Option<Vec<String>>>("separators")?.and_then(|texts| texts.try_into().ok());
    dump(value, Separators(given.unwrap_or_else(|| [", ", ": "].map(str::to_owned))))
}
