//! The file with the environment laid over it, and the place where each key was written.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::Value;
use toml::de::{DeTable, DeValue};

use super::check::unknown_key;
use super::error::{ConfigError, Mistake, Mistakes, Place};
use super::schema::{entry_path, is_bare, is_list, is_section, key_path};

const VARIABLE_PREFIX: &str = "KEELMQ_";
const VARIABLE_SEPARATOR: &str = "__";

/// All settings are kept under this key. The `config` crate reads a top-level key as a path, so it
/// would take the quoted key `"node.name"` for `node.name`.
const ROOT: &str = "keelmq";

#[derive(Default)]
pub(super) struct Layers {
    settings: config::Config,
    file: Option<PathBuf>,
    places: HashMap<String, Place>,
    /// The variables and the values that were refused before the layers were merged.
    refused: Vec<(Place, Mistake)>,
}

impl Layers {
    pub fn from_file(file: &Path) -> Result<Self, ConfigError> {
        let text = std::fs::read_to_string(file).map_err(|error| {
            let message = match error.kind() {
                ErrorKind::InvalidData => "this is not UTF-8 text; save it as UTF-8".to_owned(),
                _ => format!("cannot read it: {error}"),
            };
            ConfigError::new(Place::File(file.into()), "", message)
        })?;
        Self::parse(&text, Some(file))
    }

    pub fn parse(text: &str, file: Option<&Path>) -> Result<Self, ConfigError> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut layers = Self { file: file.map(Into::into), ..Self::default() };
        let syntax_error = |error| layers.syntax_error(text, &error);
        let spans = DeTable::parse(text).map_err(syntax_error)?;
        let table: toml::Table = text.parse().map_err(syntax_error)?;
        let table: config::Value = table.try_into().map_err(syntax_error)?;
        layers.set(ROOT, table).map_err(ConfigError::unplaced)?;
        layers.record_lines(text, "", &DeValue::Table(spans.into_inner()));
        Ok(layers)
    }

    /// Applies each `KEELMQ_` variable that has the separator in its name. The others are ignored,
    /// because Kubernetes sets `KEELMQ_PORT` and more for any service of that name.
    ///
    /// `config::Environment` cannot address a list's entry, or say which variable set a key.
    pub fn add_variables(
        &mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        schema: &Value,
    ) {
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
            if let Err(mistake) = self.add_variable(&name, &steps, value, schema) {
                self.refused.push((Place::Variable(name), mistake));
            }
        }
    }

    pub fn merged(&self) -> Result<Value, ConfigError> {
        self.settings.get(ROOT).map_err(ConfigError::unplaced)
    }

    /// Where relative paths start.
    pub fn folder(&self) -> &Path {
        self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(""))
    }

    /// Fails if there are mistakes, here or in the layers, and says where each was written.
    pub fn report(&self, mistakes: Mistakes) -> Result<(), ConfigError> {
        let placed = mistakes.0.into_iter().map(|mistake| (self.place(&mistake.key), mistake));
        let mut all: Vec<_> = placed.chain(self.refused.iter().cloned()).collect();
        all.sort();
        if all.is_empty() { Ok(()) } else { Err(ConfigError(all)) }
    }

    /// A key that was left out is placed at the section that should have held it.
    fn place(&self, key: &str) -> Place {
        match (self.places.get(key), key.rfind(['.', '['])) {
            (Some(place), _) => place.clone(),
            (None, Some(end)) => self.place(&key[..end]),
            (None, None) => self.file.clone().map_or(Place::Program, Place::File),
        }
    }

    fn add_variable(
        &mut self,
        name: &str,
        steps: &[Step],
        value: OsString,
        schema: &Value,
    ) -> Result<(), Mistake> {
        let path = self.resolve(name, steps, schema)?;
        let text = value.into_string().map_err(|_| Mistake::new("", "its value is not UTF-8"))?;
        self.set(&format!("{ROOT}.{path}"), text.into()).map_err(|it| Mistake::new("", it))?;

        let place = Place::Variable(name.into());
        for (end, _) in path.match_indices(['.', '[']) {
            self.places.entry(path[..end].into()).or_insert_with(|| place.clone());
        }
        self.places.insert(path, place);
        Ok(())
    }

    /// The path of the key that a variable names. Left to itself, the `config` crate would fill a
    /// gap in a list, and replace anything on the path that is not the section or list it needs.
    fn resolve(&self, name: &str, steps: &[Step], root: &Value) -> Result<String, Mistake> {
        let refuse = |message: String| Err(Mistake::new("", message));
        let merged = self.merged().unwrap_or_default();
        let (mut schema, mut written, mut path) = (root, &merged, String::new());
        for (depth, step) in steps.iter().enumerate() {
            let at_section = is_section(schema) && (written.is_object() || written.is_null());
            let at_list = is_list(schema) && (written.is_array() || written.is_null());
            (schema, written, path) = match step {
                Step::Key(key) if at_section => {
                    let Some(inner) = schema["properties"].get(key) else {
                        let message = unknown_key(root, schema, &path, key);
                        return Err(Mistake::new(key_path(&path, key), message));
                    };
                    (inner, &written[key], key_path(&path, key))
                }
                &Step::Index(index) if at_list => {
                    let next = written.as_array().map_or(0, Vec::len);
                    if index > next {
                        let gap = format!("{path} counts from 0, and has no entry {next} yet");
                        return refuse(gap);
                    }
                    (&schema["items"], &written[index], entry_path(&path, index))
                }
                Step::Key(_) if is_section(&schema["items"]) => {
                    let mut parts: Vec<_> = name.split(VARIABLE_SEPARATOR).collect();
                    parts.insert(depth, "0");
                    let example = parts.join(VARIABLE_SEPARATOR);
                    let advice = format!("put an entry's number after it, as in {example}");
                    return refuse(format!("{path} is a list: {advice}"));
                }
                Step::Key(key) => {
                    return refuse(format!("{path} is not a section, so it has no {key}"));
                }
                Step::Index(index) => {
                    return refuse(format!("{index} does not follow the name of a list"));
                }
            };
        }
        Ok(path)
    }

    fn set(&mut self, path: &str, value: config::Value) -> Result<(), config::ConfigError> {
        let below = config::Config::builder().add_source(self.settings.clone());
        self.settings = below.set_override(path, value)?.build()?;
        Ok(())
    }

    fn record_lines(&mut self, text: &str, path: &str, value: &DeValue) {
        let keys = value.as_table().into_iter().flatten();
        let keys = keys.map(|(key, value)| (key_path(path, key.get_ref()), key.span(), value));
        let entries = value.as_array().into_iter().flatten().enumerate();
        let entries = entries.map(|(index, value)| (entry_path(path, index), value.span(), value));
        for (path, span, value) in keys.chain(entries) {
            self.record_lines(text, &path, value.get_ref());
            let place = Place::Line(self.file.clone(), line_at(text, span.start));
            // The `config` crate would turn it into text, and not always into the text as written.
            if value.get_ref().is_datetime() {
                self.refused.push((place.clone(), Mistake::new(&path, "must be text in quotes")));
            }
            self.places.insert(path, place);
        }
    }

    /// Names the line's key but does not quote its value, which could be a secret.
    fn syntax_error(&self, text: &str, error: &toml::de::Error) -> ConfigError {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let assignment = text.lines().nth(line - 1).and_then(|line| line.split_once('='));
        let key = assignment.map(|(key, _)| key.trim());
        let key = key.filter(|key| key.split('.').all(is_bare)).unwrap_or_default();
        let message = format!("not valid TOML: {}", error.message());
        ConfigError::new(Place::Line(self.file.clone(), line), key, message)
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
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
