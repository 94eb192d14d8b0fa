//! The input is read as a config file, and imported as a `mosquitto.conf`.

#![no_main]
#![allow(dead_code, unused_imports)]

// The importer's modules name the config as `keelmq::Config`.
extern crate self as keelmq;

#[path = "../../broker/src/bin/keelmq/import/bridge.rs"]
mod bridge;
#[path = "../../broker/src/config/mod.rs"]
mod config;
#[path = "../../broker/src/bin/keelmq/import/convert.rs"]
mod convert;
#[path = "../../broker/src/bin/keelmq/import/directive.rs"]
mod directive;
#[path = "../../broker/src/bin/keelmq/import/draft.rs"]
mod draft;
#[path = "../../broker/src/bin/keelmq/import/error.rs"]
mod error;
#[path = "../../broker/src/bin/keelmq/import/layout.rs"]
mod layout;
#[path = "../../broker/src/bin/keelmq/import/limits.rs"]
mod limits;
#[path = "../../broker/src/bin/keelmq/import/listener.rs"]
mod listener;
#[path = "../../broker/src/bin/keelmq/import/login.rs"]
mod login;
#[path = "../../broker/src/bin/keelmq/import/mount.rs"]
mod mount;
#[path = "../../broker/src/bin/keelmq/import/plugin.rs"]
mod plugin;
#[path = "../../broker/src/bin/keelmq/import/restrictions.rs"]
mod restrictions;
#[path = "../../broker/src/bin/keelmq/import/tls.rs"]
mod tls;

use std::fs;
use std::sync::LazyLock;

use config::{Config, ConfigError};

const EXAMPLE: &str = include_str!("../../keelmq.example.toml");

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, Ok(text))) = data.split_first().map(|(a, b)| (a, str::from_utf8(b))) else {
        return;
    };
    check(text);
    check_import(text);
    // Most mutations are not TOML, so the input is also tried as the value of a real key.
    let (section, key) = keys().cycle().nth(choice.into()).expect("the example has keys");
    check(&format!("{section}\n{key} = '''{text}'''"));
    check(&format!("{section}\n{key} = {text}"));
});

/// Each key of the example with its section's header, those that are commented out included.
fn keys() -> impl Iterator<Item = &'static (&'static str, &'static str)> + Clone {
    static KEYS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
        let (mut section, mut keys) = ("", Vec::new());
        for line in EXAMPLE.lines().map(|line| line.trim_start_matches('#')) {
            match line.split_once(" = ") {
                _ if line.starts_with('[') => section = line,
                Some((key, _)) if !key.contains(' ') => keys.push((section, key)),
                _ => {}
            }
        }
        keys
    });
    KEYS.iter()
}

/// What is accepted is valid, and a refusal says something.
fn check(text: &str) {
    match Config::from_toml(text) {
        Ok(config) => assert_eq!(config.validate(), Ok(())),
        Err(error) => assert!(!error.to_string().trim().is_empty()),
    }
}

/// No text of the input escapes from a string or a comment of the result.
fn check_import(text: &str) {
    // It would read whatever folder the input names.
    if text.contains("include_dir") {
        return;
    }
    let file = std::env::temp_dir().join(format!("keelmq-fuzz-{}.conf", std::process::id()));
    fs::write(&file, text).unwrap();
    let draft = directive::read(&file).and_then(|directives| convert::convert(&directives));
    fs::remove_file(&file).unwrap();
    let Ok(draft) = draft else { return };
    let result = draft.file();
    let table: toml::Table = result.parse().unwrap_or_else(|error| panic!("{error}\n{result}"));
    let listeners = table.get("listeners").and_then(toml::Value::as_array).map_or(0, Vec::len);
    assert_eq!(listeners, draft.listeners.iter().filter(|it| it.disabled_by.is_empty()).count());
    check(&result);
}
