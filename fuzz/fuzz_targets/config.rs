//! No config file makes its reader panic. What is accepted is valid, and a refusal says something.

#![no_main]
#![allow(dead_code, unused_imports)]

#[path = "../../broker/src/auth/authenticator.rs"]
mod authenticator;
#[path = "../../broker/src/config/mod.rs"]
mod config;

use authenticator::Authenticator;
use config::Config;

const EXAMPLE: &str = include_str!("../../keelmq.example.toml");

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, Ok(text))) = data.split_first().map(|(a, b)| (a, str::from_utf8(b))) else {
        return;
    };
    check(text);
    // Most mutations are not TOML, so the input is also tried as the value of a real key.
    let (section, key) = keys().cycle().nth(choice.into()).expect("the example has keys");
    check(&format!("{section}\n{key} = '''{text}'''"));
    check(&format!("{section}\n{key} = {text}"));
});

/// Each key of the example with its section's header, those that are commented out included.
fn keys() -> impl Iterator<Item = &'static (&'static str, &'static str)> + Clone {
    static KEYS: std::sync::LazyLock<Vec<(&str, &str)>> = std::sync::LazyLock::new(|| {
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

fn check(text: &str) {
    match Config::from_toml(text) {
        Ok(config) => assert_eq!(config.validate(), Ok(())),
        Err(error) => assert!(!error.to_string().trim().is_empty()),
    }
}
