//! Writes a record as one line. No value can begin another line, or send a terminal a command.

use std::fmt::Write;
use std::io::{self, IsTerminal};

use keelmq::config::LogFormat;
use tracing::Level;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

use super::record::{Record, Value};

#[derive(Clone, Copy)]
pub enum Format {
    Text { has_colour: bool },
    Json,
}

impl Format {
    pub fn new(format: LogFormat) -> Self {
        let allows_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        match format {
            LogFormat::Text => {
                Self::Text { has_colour: allows_colour && io::stderr().is_terminal() }
            }
            LogFormat::Json => Self::Json,
        }
    }

    pub fn line(self, record: &Record) -> String {
        let mut time = String::new();
        _ = SystemTime.format_time(&mut Writer::new(&mut time));
        match self {
            Self::Text { has_colour } => text(record, &time, has_colour),
            Self::Json => json(record, &time),
        }
    }
}

fn text(Record { level, message, fields, .. }: &Record, time: &str, has_colour: bool) -> String {
    let mut line = match has_colour {
        true => format!("\x1b[2m{time}\x1b[0m \x1b[{}m{level:>5}\x1b[0m ", colour(*level)),
        false => format!("{time} {level:>5} "),
    };
    push_escaped(&mut line, message);
    for (name, value) in fields {
        _ = write!(line, " {name}=");
        match value {
            Value::Text(text) => _ = write!(line, "{text:?}"),
            Value::Formatted(text) | Value::Literal(text) => push_escaped(&mut line, text),
        }
    }
    line + "\n"
}

fn json(Record { level, message, fields, .. }: &Record, time: &str) -> String {
    let mut line = format!(r#"{{"timestamp":"{time}","level":"{level}","message":"#);
    push_json_string(&mut line, message);
    for (name, value) in fields {
        _ = write!(line, r#","{name}":"#);
        match value {
            Value::Text(text) | Value::Formatted(text) => push_json_string(&mut line, text),
            Value::Literal(text) => line.push_str(text),
        }
    }
    line + "}\n"
}

fn push_escaped(line: &mut String, text: &str) {
    for character in text.chars() {
        match is_command(character) {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
}

/// JSON itself escapes only the first 32 control characters.
fn push_json_string(line: &mut String, text: &str) {
    for character in serde_json::Value::from(text).to_string().chars() {
        match is_command(character) {
            true => _ = write!(line, "\\u{:04x}", u32::from(character)),
            false => line.push(character),
        }
    }
}

/// Control characters, and those of Unicode that break a line or turn its direction.
fn is_command(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn colour(level: Level) -> u8 {
    match level {
        Level::ERROR => 31,
        Level::WARN => 33,
        Level::INFO => 32,
        Level::DEBUG => 34,
        Level::TRACE => 35,
    }
}
