//! The JSON Schema of the settings, and the keys that it lists.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

/// Every section is written out in place, so a key's schema is found without following a `$ref`.
pub(super) fn generate<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(forbid_null))
        .with_transform(RecursiveTransform(adapt_for_editors));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    remove_nulls(&mut schema);
    schema.sort_all_objects();
    schema
}

/// TOML has no null: a key without a value is left out.
pub(super) fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(section) => {
            section.retain(|_, value| !value.is_null());
            section.values_mut().for_each(remove_nulls);
        }
        Value::Array(list) => {
            list.retain(|value| !value.is_null());
            list.iter_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}

/// Turns the schema of an `Option<T>` into that of `T`.
fn forbid_null(schema: &mut Schema) {
    if let Some(Value::Array(options)) = schema.remove("anyOf") {
        for (keyword, value) in options[0].as_object().into_iter().flatten() {
            schema.ensure_object().entry(keyword).or_insert_with(|| value.clone());
        }
    }
    if let Some(types) = schema.get_mut("type")
        && types[1] == "null"
    {
        *types = types[0].take();
    }
}

fn adapt_for_editors(schema: &mut Schema) {
    let Some(keywords) = schema.as_object().cloned().map(Value::Object) else { return };
    let mut set = |keyword: &str, value| schema.insert(keyword.into(), value);
    // The formats name Rust's integer types, which editors do not know.
    set("format", Value::Null);
    if let Some(text) = keywords["description"].as_str() {
        set("description", text.replace('\n', " ").into());
    }
    if let Some(variants) = keywords["oneOf"].as_array() {
        set("enum", variants.iter().map(|variant| variant["const"].clone()).collect());
    }
    if is_list(&keywords) && !is_section(&keywords["items"]) {
        set("type", json!(["array", "string"]));
    }
    // Each key of a section shows its own default, and a required key has none.
    if is_section(&keywords) {
        set("default", Value::Null);
    }
    for key in strings(&keywords["required"]) {
        schema.ensure_object()["properties"][key]["default"] = Value::Null;
    }
}

pub(super) fn is_section(schema: &Value) -> bool {
    schema.get("properties").is_some()
}

pub(super) fn is_list(schema: &Value) -> bool {
    schema.get("items").is_some()
}

/// The members of a keyword such as `required` or `enum`.
pub(super) fn strings(keyword: &Value) -> impl Iterator<Item = &str> {
    keyword.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The name and the schema of each key of a section.
pub(super) fn keys(section: &Value) -> impl Iterator<Item = (&str, &Value)> {
    section["properties"].as_object().into_iter().flatten().map(|(key, it)| (key.as_str(), it))
}

/// The path of every key below `path`. Entry 0 stands for all entries of a list.
pub(super) fn all_paths(schema: &Value, path: &str) -> Vec<String> {
    if is_list(schema) {
        return all_paths(&schema["items"], &entry_path(path, 0));
    }
    let with_children = |(key, schema)| {
        let path = key_path(path, key);
        let children = all_paths(schema, &path);
        [path].into_iter().chain(children)
    };
    keys(schema).flat_map(with_children).collect()
}

pub(super) fn key_path(section: &str, key: &str) -> String {
    // Quoted, so that a key with a dot in it cannot pass for the path of another.
    let key = if is_bare(key) { key.into() } else { format!("{key:?}") };
    if section.is_empty() { key } else { format!("{section}.{key}") }
}

pub(super) fn entry_path(list: &str, index: usize) -> String {
    format!("{list}[{index}]")
}

/// Whether TOML lets the key be written without quotes.
pub(super) fn is_bare(key: &str) -> bool {
    !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}
