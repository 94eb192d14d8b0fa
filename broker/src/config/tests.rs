//! What needs more than the public interface: a chosen environment, and the set of valid keys.

use std::collections::BTreeSet;

use super::*;

const EXAMPLE: &str = include_str!("../../../keelmq.example.toml");

fn load(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let source = Source::parse(text, Some(Path::new("etc/k.toml"))).unwrap();
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    Config::from_source(source, variables).map_err(|error| error.to_string())
}

/// The setting on a line of the example, where it is commented out as `#key = value`.
fn commented_setting(line: &str) -> Option<&str> {
    line.strip_prefix('#').filter(|rest| rest.starts_with(|c: char| c.is_alphabetic() || c == '['))
}

fn uncommented(text: &str) -> String {
    Vec::from_iter(text.lines().map(|line| commented_setting(line).unwrap_or(line))).join("\n")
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
        // A listener behind a proxy has to say who may connect.
        let login = if setting.starts_with("proxies") { "auth.allow_anonymous = true" } else { "" };
        let with = |line| EXAMPLE.replace(&format!("#{setting}"), &format!("{line}\n{login}"));
        let [on, off] = [setting, ""].map(|line| Config::from_toml(&with(line)).unwrap());
        assert_ne!(on, off, "{setting}");
    }
}

#[test]
fn the_example_and_the_manual_have_every_key() {
    let source = Source::parse(&uncommented(EXAMPLE), None).unwrap();
    let reader = Reader::new(&source);
    Config::read(&reader.root());

    let present = reader.present.take();
    let shown: BTreeSet<_> = present.iter().map(|(at, key)| source::key_path(at, key)).collect();
    assert_eq!(shown, reader.valid.take());

    let manual = include_str!("../../../docs/configuration.md");
    for (_, key) in present.iter().filter(|(section, _)| !section.is_empty()) {
        assert!(manual.contains(&format!("| `{key}` |")), "the manual lacks {key}");
    }
}

#[test]
fn variables_override_the_file() {
    let file = "node.name = 'file'\nnode.workers = 3\n[[listeners]]\nbind = '127.0.0.1:1'";
    let variables = [
        ("KEELMQ_NODE__NAME", "007"),
        ("KEELMQ_NODE__DATA_DIR", "state"),
        ("KEELMQ_LISTENERS__0__BIND", "localhost:2"),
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
    let config = Config::from_source(Source::default(), variables).unwrap();
    assert!(config.listeners.iter().map(|listener| listener.bind.port()).eq(2000..2012));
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
        ("0.0.0.0:1", None, false),
        ("0.0.0.0:1", Some(true), true),
    ] {
        let config = Config {
            auth: Auth { allow_anonymous: setting, ..Auth::default() },
            ..Config::default()
        };
        let listener = Listener::new(bind.parse().unwrap());
        assert_eq!(config.allows_anonymous(&listener), allowed, "{bind} {setting:?}");
    }
}
