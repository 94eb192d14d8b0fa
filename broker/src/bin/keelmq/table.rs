//! Aligned tables, and the text of their cells. A value that is missing is shown as `-`.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use keelmq::api::{Encoding, StoredMessage};
use unicode_width::UnicodeWidthStr;

const PAYLOAD_CHARS: usize = 60;
const MISSING: &str = "-";

/// Rows whose cells are padded to line up. It ends without a line break.
pub struct Table(Vec<Vec<String>>);

/// A heading, and the function that gives an item's cell below it.
pub type Column<T> = (&'static str, fn(&T) -> String);

/// A value that [`plain`] can show.
pub trait Cell {
    fn text(&self) -> String;
}

impl Table {
    /// A row of headings, and then one row for each item.
    pub fn of<T>(items: &[T], columns: &[Column<T>]) -> Self {
        let headings = columns.iter().map(|&(heading, _)| heading.into()).collect();
        let rows = items.iter().map(|item| columns.iter().map(|(_, cell)| cell(item)).collect());
        Self([headings].into_iter().chain(rows).collect())
    }

    /// One row for each field that has a value.
    pub fn fields<const N: usize>(fields: [(&str, Option<String>); N]) -> Self {
        let rows = fields.into_iter().filter_map(|(name, value)| Some(vec![name.into(), value?]));
        Self(rows.collect())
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

pub fn plain(value: &(impl Cell + ?Sized)) -> String {
    value.text()
}

pub fn bytes(count: impl Into<Option<u64>>) -> String {
    count.into().map_or(MISSING.into(), |count| ByteSize(count).to_string())
}

/// A duration in its two largest units, such as `3m 12s`.
pub fn seconds(seconds: impl Into<Option<f64>>) -> String {
    let Some(seconds) = seconds.into() else { return MISSING.into() };
    let text = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    Vec::from_iter(text.split(' ').take(2)).join(" ")
}

/// Rounded up, so that an hour which has just begun is shown as `1h`.
pub fn time_left(left: impl Into<Option<f64>>) -> String {
    seconds(left.into().map(f64::ceil))
}

/// The start of a message's payload, if that is text.
pub fn payload(message: &StoredMessage) -> String {
    let text = &message.content.payload;
    match (message.content.encoding, text.char_indices().nth(PAYLOAD_CHARS)) {
        (Encoding::Utf8, Some((end, _))) => plain(&text[..end]) + "...",
        (Encoding::Utf8, None) => plain(text),
        (Encoding::Base64, _) => "(binary)".into(),
    }
}

/// Control characters are escaped, so that a client id or a payload cannot control the terminal.
impl Cell for str {
    fn text(&self) -> String {
        let escape =
            |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
        self.chars().map(escape).collect()
    }
}

impl Cell for String {
    fn text(&self) -> String {
        self.as_str().text()
    }
}

impl Cell for bool {
    fn text(&self) -> String {
        if *self { "yes" } else { "no" }.into()
    }
}

impl Cell for u64 {
    fn text(&self) -> String {
        self.to_string()
    }
}

impl<T: Cell> Cell for Option<T> {
    fn text(&self) -> String {
        self.as_ref().map_or(MISSING.into(), Cell::text)
    }
}

impl<T: Cell> Cell for Vec<T> {
    fn text(&self) -> String {
        if self.is_empty() {
            return MISSING.into();
        }
        Vec::from_iter(self.iter().map(Cell::text)).join(", ")
    }
}

impl Cell for BTreeMap<String, u64> {
    fn text(&self) -> String {
        Vec::from_iter(self.iter().map(|(name, count)| format!("{name} {count}"))).text()
    }
}
