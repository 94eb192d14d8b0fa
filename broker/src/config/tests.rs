//! What needs more than the public interface: a chosen environment, and the set of valid keys.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::layers::Layers;
use super::load::SCHEMA;
use super::*;

const EXAMPLE: &str = include_str!("../../../keelmq.example.toml");

fn load(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let layers = Layers::parse(text, Some(Path::new("etc/k.toml"))).unwrap();
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    Config::from_layers(layers, variables).map_err(|error| error.to_string())
}

/// The setting on a line of the example, where it is commented out as `#key = value`.
fn commented_setting(line: &str) -> Option<&str> {
    line.strip_prefix('#').filter(|rest| rest.starts_with(|c: char| c.is_alphabetic() || c == '['))
}

fn uncommented(text: &str) -> String {
    let lines = text.lines().map(|line| commented_setting(line).unwrap_or(line));
    over_websocket(&Vec::from_iter(lines).join("\n"))
}

fn over_websocket(text: &str) -> String {
    text.replace("transport = \"tcp\"", "transport = \"websocket\"")
}

#[test]
fn the_example_shows_the_defaults() {
    assert_eq!(Config::from_toml(EXAMPLE), Ok(Config::default()));
}

#[test]
fn each_commented_setting_in_the_example_works() {
    let (alone, cluster) = EXAMPLE.split_at(EXAMPLE.find("#[cluster]").unwrap());
    assert!(Config::from_toml(&uncommented(cluster)).unwrap().cluster.is_some());
    let settings: Vec<_> = alone.lines().filter_map(commented_setting).collect();
    assert!(!settings.is_empty());
    for setting in settings {
        // A listener behind a proxy has to say who may connect, and only WebSocket has origins.
        let login = match setting {
            _ if setting.starts_with("proxies") => "auth.allow_anonymous = true",
            _ if setting.contains("stored_users") => "auth.users = true",
            _ => "",
        };
        let with = |line| {
            over_websocket(&EXAMPLE.replace(&format!("#{setting}"), &format!("{line}\n{login}")))
        };
        let [on, off] = [setting, ""].map(|line| Config::from_toml(&with(line)).unwrap());
        assert_ne!(on, off, "{setting}");
    }
}

/// Each key below `path` with its value, those of sections and lists included.
fn flatten<'a>(value: &'a Value, path: &str) -> Vec<(String, &'a Value)> {
    if let Some(entry) = value.get(0) {
        return flatten(entry, &schema::entry_path(path, 0));
    }
    let keys = value.as_object().into_iter().flatten();
    let keys = keys.map(|(key, value)| (schema::key_path(path, key), value));
    keys.flat_map(|(path, value)| [flatten(value, &path), vec![(path, value)]].concat()).collect()
}

fn paths(value: &Value) -> BTreeSet<String> {
    flatten(value, "").into_iter().map(|(path, _)| path).collect()
}

#[test]
fn the_example_and_the_manual_have_every_key() {
    let shown = paths(&toml::from_str(&uncommented(EXAMPLE)).unwrap());
    assert_eq!(shown, BTreeSet::from_iter(schema::all_paths(&SCHEMA, "")));

    let manual = include_str!("../../../docs/configuration.md");
    for (_, key) in shown.iter().filter_map(|path| path.rsplit_once('.')) {
        assert!(manual.contains(&format!("| `{key}` |")), "the manual lacks {key}");
    }
}

#[test]
fn the_schema_has_exactly_the_keys_that_are_read() {
    let mut read = serde_json::to_value(load(&uncommented(EXAMPLE), &[]).unwrap()).unwrap();
    // `Tls` has more fields than `[admin.tls]` has keys.
    schema::remove_nulls(&mut read["admin"]["tls"]);
    assert_eq!(paths(&read), BTreeSet::from_iter(schema::all_paths(&SCHEMA, "")));
}

#[test]
fn every_path_starts_at_the_files_folder() {
    let read = serde_json::to_value(load(&uncommented(EXAMPLE), &[]).unwrap()).unwrap();
    let mut checked = 0;
    for (path, value) in flatten(&read, "") {
        let pointer = format!(".{path}").replace('.', "/properties/").replace("[0]", "/items");
        // Only `FilePath` sets a minimum length.
        if SCHEMA.pointer(&format!("{pointer}/minLength")).is_some() {
            assert!(value.as_str().unwrap().starts_with("etc/"), "paths_mut lacks {path}");
            checked += 1;
        }
    }
    assert_eq!(checked, SCHEMA.to_string().matches("minLength").count());
    assert!(checked > 0);
}

#[test]
fn a_variable_without_its_list_index_is_shown_with_one() {
    for file in ["", "[[listeners]]\nbind = '127.0.0.1:1'"] {
        assert_eq!(
            load(file, &[("KEELMQ_LISTENERS__BIND", "127.0.0.1:2")]).unwrap_err(),
            "environment variable KEELMQ_LISTENERS__BIND: listeners is a list: put an entry's \
             number after it, as in KEELMQ_LISTENERS__0__BIND"
        );
    }
    let error = load("", &[("KEELMQ_BRIDGES__0__TOPICS__QOS", "1")]).unwrap_err();
    assert!(error.ends_with("as in KEELMQ_BRIDGES__0__TOPICS__0__QOS"), "{error}");
}

#[test]
fn a_variable_does_not_hide_a_misshapen_section_of_the_file() {
    let variables = [("KEELMQ_LISTENERS__0__BIND", "127.0.0.1:2")];
    let error = load("[listeners]\ntls.cert = 'c'", &variables).unwrap_err();
    assert!(error.starts_with("etc/k.toml:1: listeners: must be a list of sections"), "{error}");
}

#[test]
fn a_value_in_place_of_a_section_is_shown_a_header_that_toml_accepts() {
    for (file, advice) in [
        ("listeners = ['a']", "1: listeners[0]: must be a section, written [[listeners]]"),
        (
            "[[listeners]]\ntls = true",
            "2: listeners[0].tls: must be a section, written [listeners.tls]",
        ),
        ("[[bridges]]\ntopics = 'a/#'", "each written [[bridges.topics]]"),
    ] {
        let error = load(file, &[]).unwrap_err();
        assert!(error.contains(advice), "{error}");
    }
    let error = load("[[listeners]]", &[("KEELMQ_LISTENERS__0", "a")]).unwrap_err();
    assert!(error.contains("KEELMQ_LISTENERS__0: listeners[0]: "), "{error}");
}

#[test]
fn variables_give_a_list_with_commas_or_by_entry() {
    let seeds = |variables| {
        let file = "[cluster]\nsecret_file = 's'\nseeds = ['a:1']";
        load(file, variables).unwrap().cluster.unwrap().seeds
    };
    assert_eq!(seeds(&[("KEELMQ_CLUSTER__SEEDS", "b:1, c:1")]), ["b:1", "c:1"]);
    assert_eq!(seeds(&[("KEELMQ_CLUSTER__SEEDS__1", "b:1")]), ["a:1", "b:1"]);
}

#[test]
fn any_duration_within_its_range_is_valid() {
    let mut config = Config::default();
    config.limits.max_session_expiry = Some(Duration::new(3_155_759_999, 123_456_789));
    assert_eq!(config.validate(), Ok(()));
}

#[test]
fn variables_override_the_file() {
    let file = "node.name = 'file'\nnode.workers = 3\n[[listeners]]\nbind = '127.0.0.1:1'";
    let variables = [
        ("KEELMQ_NODE__NAME", "007"),
        ("KEELMQ_NODE__DATA_DIR", "state"),
        ("KEELMQ_LISTENERS__0__BIND", "127.0.0.1:2"),
        ("KEELMQ_LIMITS__MAX_PACKET_SIZE", "10 mb"),
        ("KEELMQ_LIMITS__MAX_INFLIGHT", "7"),
        ("KEELMQ_ADMIN__ENABLED", "False"),
    ];
    let config = load(file, &variables).unwrap();
    assert_eq!(config.node.name.as_deref(), Some("007"));
    assert_eq!(config.node.workers, Some(3));
    assert_eq!(config.node.data_dir, Path::new("etc/state"));
    assert_eq!(config.listeners, [Listener::new(([127, 0, 0, 1], 2).into())]);
    assert_eq!((config.limits.max_packet_size, config.limits.max_inflight), (10_000_000, 7));
    assert!(!config.admin.enabled);
}

#[test]
fn variables_add_listeners_in_numeric_order() {
    let variable = |n| (format!("KEELMQ_LISTENERS__{n}__BIND"), format!("127.0.0.1:{}", 2000 + n));
    let variables = (0..12).rev().map(variable).map(|(name, value)| (name.into(), value.into()));
    let config = Config::from_layers(Layers::parse("", None).unwrap(), variables).unwrap();
    assert!(config.listeners.iter().filter_map(|it| it.bind.port()).eq(2000..2012));
}

#[test]
fn variables_of_other_programs_are_ignored() {
    let variables = [("KEELMQ_PORT", "tcp://x"), ("KEELMQ_SERVICE_HOST", "x"), ("A__B", "c")];
    assert_eq!(load("", &variables), load("", &[]));
}

#[test]
fn a_bad_variable_is_named() {
    let file = "node.workers = 2\n[[listeners]]\nbind = '127.0.0.1:1'";
    for (name, value, expected) in [
        ("KEELMQ_NODE__NAEM", "a", "node.naem: unknown key; did you mean node.name?"),
        ("KEELMQ_NDOE__NAME", "a", "ndoe: unknown key; did you mean node?"),
        ("KEELMQ_NODE__WORKERS", "0", "node.workers: must be a whole number from 1 to 256"),
        ("KEELMQ_NODE__WORKERS", "", "node.workers: must be a whole number from 1 to 256"),
        ("KEELMQ_NODE__WORKERS__X", "1", "node.workers is not a section"),
        ("KEELMQ_NODE__", "1", "node.\"\": unknown key"),
        ("KEELMQ_NODE__0", "1", "0 does not follow the name of a list"),
        ("KEELMQ_LISTENERS__BIND", "a", "listeners is a list"),
        ("KEELMQ_LISTENERS__2__BIND", "a", "listeners counts from 0, and has no entry 1 yet"),
        ("KEELMQ_LISTENERS__0__BIND", "0.0.0.0:1", "listeners[0].bind: 0.0.0.0:1 is open"),
    ] {
        let error = load(file, &[(name, value)]).unwrap_err();
        assert!(error.starts_with(&format!("environment variable {name}: {expected}")), "{error}");
    }
}

#[test]
fn anonymous_clients_are_allowed_on_loopback_or_by_choice() {
    for (bind, setting, allowed) in [
        ("127.0.0.2:1", None, true),
        ("[::1]:1", None, true),
        ("[::ffff:127.0.0.1]:1", None, true),
        ("127.0.0.1:1", Some(false), false),
        ("LocalHost:1", None, true),
        ("unix:mqtt.sock", None, true),
        ("*:1", None, false),
        ("localhost.example:1", None, false),
        ("0.0.0.0:1", None, false),
        ("0.0.0.0:1", Some(true), true),
    ] {
        let config = Config {
            auth: Auth { allow_anonymous: setting, ..Auth::default() },
            ..Config::default()
        };
        let listener = Listener { bind: bind.parse().unwrap(), ..config.listeners[0].clone() };
        assert_eq!(config.allows_anonymous(&listener), allowed, "{bind} {setting:?}");
    }
}
