//! A copy of an event, with each value cut to a bounded length.

use std::fmt::{self, Write};

use tracing::field::{Field, Visit};
use tracing::{Event, Level};

#[derive(Clone)]
pub struct Record {
    pub level: Level,
    /// Names the place in the code that has logged it.
    pub site: &'static str,
    pub message: String,
    pub fields: Vec<(&'static str, Value)>,
}

#[derive(Clone, Hash)]
pub enum Value {
    Text(String),
    /// What a type's `Display` or `Debug` has written, such as an address.
    Formatted(String),
    /// A number or a boolean.
    Literal(String),
}

struct Recorder {
    record: Record,
    max_bytes: usize,
}

/// Fails once `text` is full, which ends the formatting.
struct Bounded {
    text: String,
    max_bytes: usize,
}

impl Record {
    pub fn of(event: &Event<'_>, max_bytes: usize) -> Self {
        let (level, site) = (*event.metadata().level(), event.metadata().name());
        let record = Self { level, site, message: String::new(), fields: Vec::new() };
        let mut recorder = Recorder { record, max_bytes };
        event.record(&mut recorder);
        recorder.record
    }

    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }
}

impl Recorder {
    fn add(&mut self, field: &Field, kind: fn(String) -> Value, value: fmt::Arguments<'_>) {
        let mut bounded = Bounded { text: String::new(), max_bytes: self.max_bytes };
        if bounded.write_fmt(value).is_err() {
            bounded.text.push('…');
        }
        match field.name() {
            "message" => self.record.message = bounded.text,
            // Where in a library an event of the `log` crate comes from.
            name if name.starts_with("log.") => {}
            name => self.record.fields.push((name, kind(bounded.text))),
        }
    }
}

impl Visit for Recorder {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, Value::Formatted, format_args!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, Value::Text, format_args!("{value}"));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, Value::Literal, format_args!("{value}"));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, Value::Literal, format_args!("{value}"));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, Value::Literal, format_args!("{}", serde_json::Value::from(value)));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, Value::Literal, format_args!("{value}"));
    }
}

impl Write for Bounded {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        let fits = more.floor_char_boundary(self.max_bytes - self.text.len());
        self.text.push_str(&more[..fits]);
        if fits == more.len() { Ok(()) } else { Err(fmt::Error) }
    }
}
