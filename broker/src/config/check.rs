//! Checks each written key against the schema before serde reads the whole config. Serde stops at
//! the first mistake, but the operator should see all of them in one attempt.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::error::Mistakes;
use super::schema::{all_paths, entry_path, is_list, is_section, key_path, keys, strings};
use super::value::{describe, numeral};

/// Finds the unknown keys, missing keys and bad values in `written`, whose type is `T`.
///
/// A variable holds only text, so this also converts values to the form that serde expects: `"7"`
/// to a number, `"False"` to a boolean, `"a,b"` to a list, and a choice to lower case.
pub(super) fn check<T: DeserializeOwned>(written: &mut Value, schema: &Value) -> Mistakes {
    let mut checker = Checker { root: schema, mistakes: Mistakes::default() };
    let read = |config: Value| T::deserialize(config).map(drop).map_err(|error| error.to_string());
    checker.check(written, schema, "", &read);
    checker.mistakes
}

/// Has serde read a config that holds nothing but the given value, at the path being checked.
type ReadAlone<'a> = &'a dyn Fn(Value) -> Result<(), String>;

struct Checker<'a> {
    root: &'a Value,
    mistakes: Mistakes,
}

impl Checker<'_> {
    fn check(&mut self, value: &mut Value, schema: &Value, path: &str, read: ReadAlone) {
        let items = &schema["items"];
        match value {
            Value::Object(section) if is_section(schema) => {
                self.check_section(section, schema, path, read);
            }
            _ if is_section(schema) => {
                self.mistakes.add(path, format!("must be a section, written {}", header(path)));
            }
            Value::Array(list) if is_section(items) => {
                for (index, entry) in list.iter_mut().enumerate() {
                    self.check(entry, items, &entry_path(path, index), &|it| read(json!([it])));
                }
            }
            _ if is_section(items) => {
                let rule = format!("must be a list of sections, each written [{}]", header(path));
                self.mistakes.add(path, rule);
            }
            _ => {
                let converted = convert(value, schema).map(|converted| *value = converted);
                self.mistakes.check(path, converted.and_then(|()| read(value.clone())));
            }
        }
    }

    fn check_section(
        &mut self,
        section: &mut Map<String, Value>,
        schema: &Value,
        path: &str,
        read: ReadAlone,
    ) {
        for key in strings(&schema["required"]).filter(|key| !section.contains_key(*key)) {
            let is_list = is_list(&schema["properties"][key]);
            let rule = if is_list { "must list one entry at least" } else { "must be set" };
            self.mistakes.add(key_path(path, key), rule);
        }
        for (key, value) in section {
            let at = key_path(path, key);
            match schema["properties"].get(key) {
                Some(schema) => self.check(value, schema, &at, &|it| read(json!({ key: it }))),
                None => self.mistakes.add(at, unknown_key(self.root, schema, path, key)),
            }
        }
    }
}

/// How the section at `path` begins in a file. TOML's headers hold no index: `listeners[0].tls` is
/// `[listeners.tls]`, and `listeners[0]` is `[[listeners]]`.
fn header(path: &str) -> String {
    let keys = path.split('.').map(|step| step.split_once('[').map_or(step, |(key, _)| key));
    let keys = Vec::from_iter(keys).join(".");
    if path.ends_with(']') { format!("[[{keys}]]") } else { format!("[{keys}]") }
}

/// Suggests the same key in other sections, or else the most similar key in the section at `path`.
pub(super) fn unknown_key(root: &Value, section: &Value, path: &str, key: &str) -> String {
    let mut elsewhere = all_paths(root, "");
    elsewhere.retain(|path| path.rsplit_once('.').is_some_and(|(_, name)| name == key));
    let here: Vec<_> = keys(section).map(|(key, _)| key).collect();
    let advice = match nearest(key, &here) {
        _ if !elsewhere.is_empty() => format!("did you mean {}?", elsewhere.join(" or ")),
        Some(nearest) => format!("did you mean {}?", key_path(path, nearest)),
        None => format!("the keys here are {}", here.join(", ")),
    };
    format!("unknown key; {advice}")
}

fn convert(value: &Value, schema: &Value) -> Result<Value, String> {
    let refuse = |rule: &str| match schema["writeOnly"].as_bool() {
        Some(true) => format!("must be {rule}"),
        _ => format!("must be {rule}, not {}", describe(value)),
    };
    match schema["type"].as_str() {
        _ if is_list(schema) => convert_list(value, &schema["items"]),
        _ if schema.get("enum").is_some() => convert_choice(value, &schema["enum"]),
        // Sizes, durations and addresses have their own parsers, which give better messages.
        _ if schema.get("pattern").is_some() => Ok(value.clone()),
        Some("integer") => {
            let min = schema["minimum"].as_u64().unwrap_or(0);
            let max = schema["maximum"].as_u64().unwrap_or(u64::MAX);
            let number = numeral(value).and_then(|text| text.parse().ok());
            let allowed = number.filter(|number| (min..=max).contains(number)).map(Value::from);
            allowed.ok_or_else(|| refuse(&format!("a whole number from {min} to {max}")))
        }
        Some("boolean") => {
            let from_text = || value.as_str()?.trim().to_lowercase().parse().ok();
            let flag = value.as_bool().or_else(from_text);
            flag.map(Value::from).ok_or_else(|| refuse("true or false"))
        }
        _ => value.as_str().map(Value::from).ok_or_else(|| refuse("text in quotes")),
    }
}

fn convert_list(value: &Value, items: &Value) -> Result<Value, String> {
    let trimmed = |text: &str| convert(&text.trim().into(), items);
    let entry = |value: &Value| value.as_str().map_or_else(|| convert(value, items), trimmed);
    match value {
        Value::Array(list) => list.iter().map(entry).collect(),
        // Empty text is an empty list of choices, but must not empty a list such as `proxies`.
        Value::String(text) if items.get("enum").is_some() => {
            text.split_terminator(',').map(trimmed).collect()
        }
        Value::String(text) => text.split(',').map(trimmed).collect(),
        other => Err(format!("must be a list, or text with commas, not {}", describe(other))),
    }
}

fn convert_choice(value: &Value, choices: &Value) -> Result<Value, String> {
    let (text, names) = (numeral(value).unwrap_or_default(), Vec::from_iter(strings(choices)));
    if let Some(name) = names.iter().find(|name| name.eq_ignore_ascii_case(&text)) {
        return Ok(Value::from(*name));
    }
    let advice = nearest(&text, &names).map(|name| format!("; did you mean {name:?}?"));
    let (names, found) = (names.join("\", \""), describe(value));
    Err(format!("must be one of \"{names}\", not {found}{}", advice.unwrap_or_default()))
}

/// The candidate most like `word`, unless all of them are far from it.
fn nearest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word = word.to_lowercase();
    // Jaro similarity finds a shortened or extended word. Edit distance finds typos in a short one.
    let score = |candidate| {
        strsim::jaro(&word, candidate) + strsim::normalized_damerau_levenshtein(&word, candidate)
    };
    let scored = candidates.iter().map(|&candidate| (score(candidate), candidate));
    let (score, best) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 1.1).then_some(best)
}
