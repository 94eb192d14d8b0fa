//! Config files as people write them, and what they are told about their mistakes.

use std::path::Path;
use std::time::Duration;

use keelmq::Config;
use keelmq::config::{Durability, Listener, QueueOverflow};

fn error(text: &str) -> String {
    Config::from_toml(text).expect_err(text).to_string()
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let text = "[node]\nname = 'a' # comment\n\n[limits]\nmax_inflight = 5\n";
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(Config::from_toml(&windows(text)).unwrap(), Config::from_toml(text).unwrap());
    assert!(error(&windows(&text.replace('5', "0"))).starts_with("line 5: limits.max_inflight"));
}

#[test]
fn a_syntax_error_quotes_nothing_but_a_key() {
    for text in ["# hunter2\rnode.name = 'a'", "node.name = 'hunter2", "user hunter2 = 1"] {
        let error = error(text);
        assert!(error.starts_with("line 1: ") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn sizes_are_read_as_people_write_them() {
    for (written, bytes) in [
        ("'10 mb'", 10_000_000),
        ("'10MB'", 10_000_000),
        ("'1GiB'", 1 << 30),
        ("' 1.5 kib '", 1536),
        ("'4096'", 4096),
        ("4_096", 4096),
    ] {
        let config = Config::from_toml(&format!("limits.max_queue_size = {written}")).unwrap();
        assert_eq!(config.limits.max_queue_size, bytes, "{written}");
    }
}

#[test]
fn durations_are_read_as_people_write_them() {
    for (written, seconds) in
        [("'90s'", 90), ("'7d'", 604_800), ("'1h 30m'", 5400), ("'2 days'", 172_800), ("45", 45)]
    {
        let config = Config::from_toml(&format!("limits.max_session_expiry = {written}")).unwrap();
        assert_eq!(config.limits.max_session_expiry, Some(Duration::from_secs(seconds)));
    }
}

#[test]
fn choices_are_read_in_any_case() {
    let config = Config::from_toml("storage.durability = 'OS'\nlimits.queue_overflow = 'Reject'");
    let config = config.unwrap();
    assert_eq!(config.storage.durability, Durability::Os);
    assert_eq!(config.limits.queue_overflow, QueueOverflow::Reject);
}

#[test]
fn relative_paths_start_at_the_files_folder() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("keelmq.toml");
    std::fs::write(&file, "admin.token_file = 'secrets/token'").unwrap();
    let config = Config::load(Some(&file)).unwrap();
    assert_eq!(config.node.data_dir, folder.path().join("data"));
    assert_eq!(config.admin.token_file, Some(folder.path().join("secrets/token")));

    std::fs::write(&file, "node.data_dir = '/var/lib/keelmq'").unwrap();
    assert_eq!(Config::load(Some(&file)).unwrap().node.data_dir.as_os_str(), "/var/lib/keelmq");
}

#[test]
fn an_error_starts_with_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("keelmq.toml");
    let assert_error = |expected: &str| {
        let error = Config::load(Some(&file)).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{}{expected}", file.display())), "{error}");
    };
    assert_error(": cannot read it");
    std::fs::write(&file, b"\xff\xfe[\0").unwrap();
    assert_error(": this is not UTF-8");
    std::fs::write(&file, "\n[storage]\nshards = 65").unwrap();
    assert_error(":3: storage.shards");
}

#[test]
fn an_unknown_key_gets_the_nearest_valid_one() {
    for (text, place, advice) in [
        (
            "[limits]\n\nmax_paket_size = 1",
            "line 3: limits.max_paket_size",
            "limits.max_packet_size",
        ),
        ("[limits]\nmax-inflight = 1", "line 2: limits.max-inflight", "limits.max_inflight"),
        ("[Node]\nname = 'a'", "line 1: Node", "node"),
        ("[[listener]]\nbind = 'a'", "line 1: listener", "listeners"),
        (
            "allow_anonymous = true",
            "line 1: allow_anonymous",
            "auth.allow_anonymous or listeners[0].auth.allow_anonymous",
        ),
        ("[storage]\ndata_dir = 'a'", "line 2: storage.data_dir", "node.data_dir"),
        ("bind = 'a'", "line 1: bind", "admin.bind or cluster.bind or listeners[0].bind"),
        ("'node.name' = 'a'", "line 1: \"node.name\"", "node"),
    ] {
        assert_eq!(error(text), format!("{place}: unknown key; did you mean {advice}?"));
    }
    assert_eq!(
        error("log.xyz = 1"),
        "line 1: log.xyz: unknown key; the keys here are format, level"
    );
}

#[test]
fn a_bad_value_gets_the_valid_ones() {
    for (text, expected) in [
        ("storage.shards = 300", "must be a whole number from 1 to 64, not 300"),
        ("limits.max_connections = -1", "from 1 to 100000000, not -1"),
        ("node.workers = 1.5", "from 1 to 256, not 1.5"),
        ("limits.max_packet_size = '5 GB'", r#"from "32 B" to "256 MiB", not "5 GB""#),
        ("limits.max_packet_size = '1,5 MB'", r#"must be a size from "32 B""#),
        ("limits.connect_timeout = 'soon'", r#"a duration from "1ms" to "1h", not "soon""#),
        ("limits.queue_overflow = 'drop_newest'", r#"did you mean "drop-newest"?"#),
        ("log.level = 'warning'", r#"did you mean "warn"?"#),
        ("storage.durability = true", r#"must be one of "fsync", "os", not true"#),
        ("admin.enabled = 'no'", r#"must be true or false, not "no""#),
        ("admin.bind = 9883", "must be an IP address and a port"),
        ("admin.bind = 'localhost:65536'", "must be an IP address and a port"),
        ("node.name = 7", "must be text in quotes, not 7"),
        ("node.name = 'a/b'", "ASCII letters, digits"),
        ("node.data_dir = ''", "must not be empty"),
        ("node.data_dir = '~/data'", "~ is not expanded"),
        ("node = 1", "must be a section, written [node]"),
        ("node.name = 2020-01-01", "must be text in quotes"),
        ("listeners = '127.0.0.1:1'", "each written [[listeners]]"),
        ("listeners = []", "must have at least one entry"),
        ("limits.max_packet_size = 10 MB", "not valid TOML"),
    ] {
        let (error, (key, _)) = (error(text), text.split_once(" =").unwrap());
        assert!(error.starts_with(&format!("line 1: {key}: ")), "{error}");
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn all_mistakes_are_listed_in_the_order_of_the_file() {
    let text = "[[listeners]]\nbind = 'localhost:1'\n[[listeners]]\nbnd = 1\n[log]\nformat = 1";
    let expected = "line 3: listeners[1].bind: must be set\n\
        line 4: listeners[1].bnd: unknown key; did you mean listeners[1].bind?\n\
        line 6: log.format: must be one of \"text\", \"json\", not 1";
    assert_eq!(error(text), expected);
}

#[test]
fn each_limit_is_accepted_exactly_within_its_range() {
    for (key, min, max) in [
        ("node.workers", 1, 256),
        ("storage.shards", 1, 64),
        ("storage.min_free_space", 0, 1 << 50),
        ("limits.max_packet_size", 32, 256 << 20),
        ("limits.max_queue_size", 1, 1 << 50),
        ("limits.max_queue_messages", 1, 1_000_000_000_000),
        ("limits.max_inflight", 1, 65_535),
        ("limits.receive_maximum", 1, 65_535),
        ("limits.max_send_buffer", 1024, 2 << 30),
        ("limits.max_connections", 1, 100_000_000),
        ("limits.max_subscriptions", 1, 100_000_000),
        ("limits.max_total_subscriptions", 1, 1_000_000_000_000),
        ("limits.max_sessions", 1, 1_000_000_000_000),
        ("limits.max_retained_topics", 1, 1_000_000_000_000),
        ("limits.max_delayed_messages", 1, 1_000_000_000_000),
        ("limits.max_topic_depth", 1, 65_535),
        ("limits.max_topic_aliases", 0, 65_535),
        ("limits.connect_timeout", 1, 3600),
        ("limits.max_keep_alive", 1, 65_535),
        ("limits.max_session_expiry", 1, 3_155_760_000),
    ] {
        for value in [0, 1, min - 1, min, max, max + 1, i64::MAX] {
            let accepted = Config::from_toml(&format!("{key} = {value}")).is_ok();
            assert_eq!(accepted, (min..=max).contains(&value), "{key} = {value}");
        }
    }
}

#[test]
fn a_listener_on_the_network_needs_a_decision_about_anonymous_clients() {
    let text = "[[listeners]]\nbind = '0.0.0.0:1883'\n";
    let error = error(text);
    assert!(error.starts_with("line 2: listeners[0].bind: "), "{error}");
    assert!(error.contains("auth.allow_anonymous"), "{error}");
    Config::from_toml(&format!("{text}[auth]\nallow_anonymous = true")).unwrap();
}

#[test]
fn addresses_that_cannot_both_be_bound_are_refused() {
    for (first, second, owner) in [
        ("127.0.0.1:1", "localhost:1", Some("listeners[0].bind")),
        ("0.0.0.0:1", "127.0.0.1:1", Some("listeners[0].bind")),
        ("127.0.0.1:1", "0.0.0.0:9883", Some("admin.bind")),
        ("127.0.0.1:0", "127.0.0.1:0", None),
        ("127.0.0.1:1", "127.0.0.2:1", None),
        ("0.0.0.0:1", "[::]:1", None),
        ("*:1", "[::1]:1", Some("listeners[0].bind")),
        ("localhost:1", "[::1]:1", None),
        ("a.test:1", "A.test:1", Some("listeners[0].bind")),
        ("unix:a", "unix:a", Some("listeners[0].bind")),
        ("unix:a", "unix:b", None),
    ] {
        let listeners = format!("[{{ bind = '{first}' }},\n{{ bind = '{second}' }}]");
        let text = format!("listeners = {listeners}\nauth.allow_anonymous = true");
        match owner {
            None => assert_eq!(Config::from_toml(&text).unwrap().listeners.len(), 2),
            Some(owner) => {
                let error = error(&text);
                assert!(error.starts_with("line 2: listeners[1].bind: "), "{error}");
                assert!(error.contains(&format!("already taken by {owner}")), "{error}");
            }
        }
    }
}

#[test]
fn a_listener_that_cannot_work_names_its_key() {
    let binds = [
        "1883",
        ":1883",
        "::1:1883",
        "10.1:1883",
        "a b:1",
        "a..b:1",
        "a:65536",
        "unix:",
        "unix:~/a",
    ];
    let binds =
        binds.map(|it| (format!("bind = '{it}'"), "bind: must be an IP address, a host name"));
    let others = [
        ("bind = 'unix:a'\ninterface = 'lo'", "interface: a Unix socket is on no interface"),
        ("bind = 'unix:a'\nproxies = ['10.0.0.1']", "proxies: must have \"127.0.0.1\""),
        ("bind = 'unix:a'\nstrict_origins = true", "strict_origins: needs transport"),
        ("bind = 'unix:a'\nmax_connections = 0", "max_connections: must be a whole number from 1"),
        (
            "bind = 'unix:a'\ntls = { cert = 'a', key = 'a', min_version = '1.1' }",
            "tls.min_version: must",
        ),
    ];
    for (keys, expected) in binds.into_iter().chain(others.map(|(keys, it)| (keys.into(), it))) {
        let error = error(&format!("[[listeners]]\n{keys}"));
        assert!(error.contains(&format!("listeners[0].{expected}")), "{error}");
    }
}

#[test]
fn settings_made_by_a_program_follow_the_same_rules() {
    let mut config = Config::default();
    assert_eq!(config.validate(), Ok(()));

    config.listeners.push(Listener::new("0.0.0.0:1".parse().unwrap()));
    config.limits.max_inflight = 0;
    config.limits.max_session_expiry = Some(Duration::MAX);
    config.storage.shards = 65;
    let error = config.validate().unwrap_err().to_string();
    let keys: Vec<_> = error.lines().filter_map(|line| line.split(':').next()).collect();
    assert_eq!(
        keys,
        ["limits.max_inflight", "limits.max_session_expiry", "listeners[1].bind", "storage.shards"]
    );
}

const BRIDGE: &str = "[[bridges]]\nname = 'hub'\nurl = 'mqtt://hub'\ntopics = [{ filter = 'a' }]\n";

#[test]
fn a_bridges_minimum_retry_delay_cannot_exceed_its_maximum() {
    assert_eq!(
        error(&format!("{BRIDGE}min_retry_delay = '10s'\nmax_retry_delay = '5s'")),
        "line 6: bridges[0].max_retry_delay: must be at least min_retry_delay, which is 10s, not 5s"
    );

    let mut config = Config::from_toml(&format!("{BRIDGE}min_retry_delay = '1m'")).unwrap();
    assert_eq!(config.bridges[0].max_retry_delay, Duration::from_secs(60));
    config.bridges[0].min_retry_delay = Duration::from_secs(61);
    let error = config.validate().unwrap_err().to_string();
    assert!(error.starts_with("bridges[0].max_retry_delay: "), "{error}");
}

#[test]
fn a_password_is_neither_quoted_nor_serialized() {
    let error = error(&format!("{BRIDGE}password = 314159"));
    assert_eq!(error, "line 5: bridges[0].password: must be text in quotes");

    let config = Config::from_toml(&format!("{BRIDGE}username = 'u'\npassword = 'hunter2'"));
    assert!(!serde_json::to_string(&config.unwrap()).unwrap().contains("hunter2"));
}

#[test]
fn the_published_schema_is_current() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../keelmq.schema.json");
    if std::env::var_os("UPDATE_SCHEMA").is_some() {
        std::fs::write(&file, Config::json_schema()).unwrap();
    }
    assert!(
        std::fs::read_to_string(file).unwrap() == Config::json_schema(),
        "regenerate keelmq.schema.json: UPDATE_SCHEMA=1 cargo test --workspace --test config"
    );
}
