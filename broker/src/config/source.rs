//! The file and the environment, merged into one table that remembers where each key came from.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::error::{ConfigError, Mistakes, Origin};

const VARIABLE_PREFIX: &str = "KEELMQ_";
const VARIABLE_SEPARATOR: &str = "__";

#[derive(Default)]
pub(super) struct Source {
    pub table: Table,
    file: Option<PathBuf>,
    origins: HashMap<String, Origin>,
}

impl Source {
    pub fn from_file(file: &Path) -> Result<Self, ConfigError> {
        let text = std::fs::read_to_string(file).map_err(|error| {
            let message = match error.kind() {
                ErrorKind::InvalidData => "this is not UTF-8 text; save it as UTF-8".into(),
                _ => format!("cannot read it: {error}"),
            };
            ConfigError::new(Origin::File(file.into()), "", message)
        })?;
        Self::parse(&text, Some(file))
    }

    pub fn parse(text: &str, file: Option<&Path>) -> Result<Self, ConfigError> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut source = Self { file: file.map(Into::into), ..Self::default() };
        source.table = text.parse().map_err(|error| source.syntax_error(text, &error))?;
        let spans = DeTable::parse(text).map_err(|error| source.syntax_error(text, &error))?;
        source.record_lines(text, "", &DeValue::Table(spans.into_inner()));
        Ok(source)
    }

    /// Where relative paths start.
    pub fn folder(&self) -> &Path {
        self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }

    /// Applies the variables that are ours. Those without the separator are not: Kubernetes sets
    /// `KEELMQ_PORT` and others for any service of that name.
    pub fn overlay(
        &mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<(), ConfigError> {
        let mut ours = Vec::new();
        for (name, value) in variables {
            let name = name.to_string_lossy().into_owned();
            if let Some(rest) = name.strip_prefix(VARIABLE_PREFIX)
                && rest.contains(VARIABLE_SEPARATOR)
            {
                let steps: Vec<_> = rest.split(VARIABLE_SEPARATOR).map(Step::parse).collect();
                ours.push((steps, name, value));
            }
        }
        // A list grows at its end, so entry 2 has to come before entry 10.
        ours.sort();
        for (steps, name, value) in ours {
            let origin = Origin::Variable(name);
            let value = value.into_string().map_err(|_| "its value is not UTF-8".to_owned());
            value
                .and_then(|value| self.set(&steps, value, &origin))
                .map_err(|message| ConfigError::new(origin, "", message))?;
        }
        Ok(())
    }

    /// Turns mistakes, if there are any, into an error that says where each was made.
    pub fn locate(&self, mistakes: Mistakes) -> Result<(), ConfigError> {
        let mut located: Vec<_> =
            mistakes.0.into_iter().map(|mistake| (self.origin(&mistake.key), mistake)).collect();
        located.sort();
        if located.is_empty() { Ok(()) } else { Err(ConfigError(located)) }
    }

    /// A key that was left out is placed at the section that should have held it.
    fn origin(&self, key: &str) -> Origin {
        match (self.origins.get(key), key.rfind(['.', '['])) {
            (Some(origin), _) => origin.clone(),
            (None, Some(end)) => self.origin(&key[..end]),
            (None, None) => self.file.clone().map_or(Origin::Program, Origin::File),
        }
    }

    fn set(&mut self, steps: &[Step], text: String, origin: &Origin) -> Result<(), String> {
        let mut root = Value::Table(std::mem::take(&mut self.table));
        let (mut place, mut path) = (&mut root, String::new());
        for (depth, step) in steps.iter().enumerate() {
            let blank = match steps.get(depth + 1) {
                Some(Step::Index(_)) => Value::Array(Vec::new()),
                _ => Value::Table(Table::new()),
            };
            (place, path) = step.enter(place, &path, blank)?;
            self.origins.entry(path.clone()).or_insert_with(|| origin.clone());
        }
        *place = Value::String(text);
        self.origins.insert(path, origin.clone());
        if let Value::Table(table) = root {
            self.table = table;
        }
        Ok(())
    }

    fn record_lines(&mut self, text: &str, path: &str, value: &DeValue) {
        let keys = value.as_table().into_iter().flatten();
        let keys = keys.map(|(key, value)| (key_path(path, key.get_ref()), key.span(), value));
        let entries = value.as_array().into_iter().flatten().enumerate();
        let entries = entries.map(|(index, value)| (entry_path(path, index), value.span(), value));
        for (path, span, value) in keys.chain(entries) {
            self.record_lines(text, &path, value.get_ref());
            self.origins.insert(path, Origin::Line(self.file.clone(), line_at(text, span.start)));
        }
    }

    /// Names the line's key but does not quote its value, which could be a secret.
    fn syntax_error(&self, text: &str, error: &toml::de::Error) -> ConfigError {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let assignment = text.lines().nth(line - 1).and_then(|line| line.split_once('='));
        let key = assignment.map(|(key, _)| key.trim());
        let key = key.filter(|key| key.split('.').all(is_bare)).unwrap_or_default();
        let message = format!("not valid TOML: {}", error.message());
        ConfigError::new(Origin::Line(self.file.clone(), line), key, message)
    }
}

/// One part of a variable's name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Key(String),
    Index(usize),
}

impl Step {
    fn parse(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::Key(text.to_lowercase()), Self::Index)
    }

    /// Goes one level down from `path`, putting `blank` there if there is nothing yet.
    fn enter<'a>(
        &self,
        place: &'a mut Value,
        path: &str,
        blank: Value,
    ) -> Result<(&'a mut Value, String), String> {
        match (self, place) {
            (Self::Key(key), Value::Table(table)) => {
                Ok((table.entry(key).or_insert(blank), key_path(path, key)))
            }
            (&Self::Index(index), Value::Array(list)) => {
                let next = list.len();
                if index > next {
                    return Err(format!("{path} counts from 0, and has no entry {next} yet"));
                }
                list.extend((index == next).then_some(blank));
                Ok((&mut list[index], entry_path(path, index)))
            }
            (Self::Key(_), Value::Array(_)) => {
                Err(format!("{path} is a list: put an entry's number after it, such as __0"))
            }
            (Self::Key(key), _) => Err(format!("{path} is not a section, so it has no {key}")),
            (Self::Index(index), _) => Err(format!("{index} does not follow the name of a list")),
        }
    }
}

pub(super) fn key_path(section: &str, key: &str) -> String {
    // Quoted, so that a key with a dot in it cannot pass for the path of another.
    let key = if is_bare(key) { key.into() } else { format!("{key:?}") };
    if section.is_empty() { key } else { format!("{section}.{key}") }
}

pub(super) fn entry_path(list: &str, index: usize) -> String {
    format!("{list}[{index}]")
}

fn is_bare(key: &str) -> bool {
    !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
