//! Prints what the API has answered: as it came with `--json`, and otherwise as tables.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::Error;

const PAYLOAD_CHARS: usize = 60;

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// Print the API's JSON
    #[arg(long, global = true)]
    pub json: bool,
}

/// A heading, the field under it, and how that is shown. In a list, `""` is the whole object.
pub type Column = (&'static str, &'static str, fn(&Value) -> String);

/// Rows whose cells are padded to line up. It ends without a line break.
pub struct Table(Vec<Vec<String>>);

impl Output {
    /// Prints `answer` or `text(answer)`, and warns of the nodes that have not answered.
    pub fn print<T: fmt::Display>(
        self,
        answer: &Value,
        text: impl FnOnce(&Value) -> T,
    ) -> Result<(), Error> {
        for node in list(&answer["unanswered"]) {
            _ = writeln!(io::stderr(), "warning: {} has not answered", plain(node));
        }
        if !self.json && answer["next"].is_string() {
            _ = writeln!(io::stderr(), "There are more than these. Use --limit or --all.");
        }
        let text = if self.json { format!("{answer:#}") } else { text(answer).to_string() };
        writeln!(io::stdout(), "{text}").map_err(Error::Output)
    }
}

impl Table {
    pub fn new<const N: usize>(
        headings: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        Self([headings.map(String::from)].into_iter().chain(rows).map(Vec::from).collect())
    }

    /// One row for each object in the array `objects`.
    pub fn of<const N: usize>(objects: &Value, columns: [Column; N]) -> Self {
        let row = |object: &Value| {
            columns.map(|(_, field, show)| {
                show(if field.is_empty() { object } else { &object[field] })
            })
        };
        Self::new(columns.map(|(heading, ..)| heading), list(objects).iter().map(row))
    }

    /// One row for each field of `object` that is not null.
    pub fn fields(object: &Value, fields: &[Column]) -> Self {
        let fields = fields.iter().filter(|(_, field, _)| !object[field].is_null());
        Self(fields.map(|(name, field, show)| vec![(*name).into(), show(&object[field])]).collect())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.0.iter().map(|row| row[column].width()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..self.0.first().map_or(0, Vec::len)).map(width));
        for (index, row) in self.0.iter().enumerate() {
            let pad = |(cell, width): (&String, &usize)| {
                format!("{cell}{}", " ".repeat(width - cell.width() + 2))
            };
            let line = String::from_iter(row.iter().zip(&widths).map(pad));
            write!(f, "{}{}", if index > 0 { "\n" } else { "" }, line.trim_end())?;
        }
        Ok(())
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Control characters are escaped, so that a client id or a payload cannot command the terminal.
pub fn plain(value: &Value) -> String {
    let joined = |parts: Vec<String>| if parts.is_empty() { "-".into() } else { parts.join(", ") };
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    match value {
        Value::Null => "-".into(),
        Value::Bool(is_so) => if *is_so { "yes" } else { "no" }.into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.chars().map(escape).collect(),
        Value::Array(items) => joined(items.iter().map(plain).collect()),
        Value::Object(fields) => {
            let field =
                |(name, it): (&String, _)| format!("{} {}", plain(&name[..].into()), plain(it));
            joined(fields.iter().map(field).collect())
        }
    }
}

pub fn bytes(value: &Value) -> String {
    value.as_u64().map_or_else(|| plain(value), |bytes| ByteSize(bytes).to_string())
}

/// The start of a message's payload, if that is text.
pub fn payload(message: &Value) -> String {
    let text = message["payload"].as_str().filter(|_| message["encoding"] == "utf8");
    match text.map(|text| (text, text.char_indices().nth(PAYLOAD_CHARS))) {
        Some((text, Some((end, _)))) => plain(&text[..end].into()) + "...",
        Some((text, None)) => plain(&text.into()),
        None => "(binary)".into(),
    }
}

/// In its two largest units.
pub fn seconds(value: &Value) -> String {
    let Some(seconds) = value.as_f64() else { return plain(value) };
    let text = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    Vec::from_iter(text.split(' ').take(2)).join(" ")
}
