//! `keelmq import`.

use std::fs;
use std::time::Duration;

use keelmq::Config;
use keelmq::config::{LogLevel, QueueOverflow};
use keelmq_conformance::client::Client;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};

use crate::harness::{Authority, Mosquitto, Setup, command, reserve_port};

pub struct Imported {
    pub toml: String,
    pub notes: String,
    /// It has no listeners if all are held back.
    pub config: Config,
}

/// Runs in the setup's folder. An error is what the command has said.
pub fn try_import(setup: &Setup, conf: impl AsRef<[u8]>) -> Result<Imported, String> {
    setup.write("m.conf", conf);
    let mut keelmq = command(env!("CARGO_BIN_EXE_keelmq"));
    let output = keelmq.args(["import", "m.conf"]).current_dir(setup.path("")).output().unwrap();
    let [toml, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    if !output.status.success() {
        assert_eq!((output.status.code(), &*toml), (Some(1), ""));
        return Err(notes);
    }
    let rest = toml.replace("\nlisteners = []", "\n");
    let mut config = Config::from_toml(&rest).unwrap();
    if rest != toml {
        config.listeners.clear();
    }
    Ok(Imported { config, toml, notes })
}

pub fn import(conf: &str) -> Imported {
    try_import(&Setup::new(""), conf).unwrap()
}

/// With these files in `conf.d`.
fn import_with(conf: &str, included: &[&str]) -> Result<Imported, String> {
    let setup = Setup::new("");
    fs::create_dir(setup.path("conf.d")).unwrap();
    for (index, text) in included.iter().enumerate() {
        setup.write(&format!("conf.d/{index}.conf"), text);
    }
    try_import(&setup, conf)
}

impl Imported {
    fn urls(&self) -> Vec<String> {
        self.config.listeners.iter().map(|it| format!("{}://{}", it.scheme(), it.bind)).collect()
    }

    /// The directives that the notes name.
    pub fn named(&self) -> Vec<&str> {
        self.notes
            .lines()
            .filter(|note| note.contains(".conf:"))
            .map(|note| note.split(": ").nth(1).unwrap())
            .collect()
    }
}

#[tokio::test]
async fn a_whole_site_moves_in_with_its_files() {
    let (setup, authority) = (Setup::new("[[listeners]]\n[[listeners]]"), Authority::new("site"));
    let mut passwd = command("mosquitto_passwd");
    passwd.args(["-c", "-b"]).arg(setup.path("my passwords")).args(["ada", "secret"]);
    assert!(passwd.status().unwrap().success());
    setup.write("acl", "pattern readwrite of/%u/%c\n");
    setup.write("crl.pem", authority.crl(&[]));
    let (server, ports) = (authority.server(), [0, 1].map(|index| setup.address(index).port()));
    fs::create_dir(setup.path("conf.d")).unwrap();
    setup.write("conf.d/a.conf", format!("listener {} localhost\nprotocol websockets", ports[0]));
    let tls = format!(
        "listener {} 127.0.0.1 # devices\n\
         cafile {}\ncertfile {}\nkeyfile {}\ncrlfile crl.pem\nrequire_certificate true\n\
         use_identity_as_username true\nuse_username_as_clientid true\ntls_version tlsv1.2",
        ports[1],
        authority.cert().display(),
        server.cert.display(),
        server.key.display()
    );
    setup.write("conf.d/B.conf", tls);
    setup.write("conf.d/b.conf.old", "listener 1");
    let conf = "persistence true\npassword_file my passwords\nacl_file acl\ninclude_dir conf.d\n";
    let imported = try_import(&setup, conf).unwrap();
    assert_eq!(imported.notes, "");

    setup.write("keelmq.toml", &imported.toml);
    assert!(setup.keelmq(&["check"]).await.status.success());
    let mut setup = setup;
    setup.configure(&imported.toml);
    let broker = setup.start().await;
    let options = authority.options(Some(&authority.client("pump")));
    let [web, devices] = [0, 1].map(|it| Target::new(&broker.setup.url(it), &options).unwrap());
    let hello = || Connect::new(Version::V5, "id");
    assert!(Client::connect(&web, hello()).await.is_err());
    let ada = Client::connect(&web, hello().login("ada", "secret")).await.unwrap();
    let pump = Client::connect(&devices, hello()).await.unwrap();
    for (mut client, own) in [(ada, "of/ada/id"), (pump, "of/pump/pump")] {
        assert!(client.try_publish(Publish::new(own, "m").qos(1)).await.unwrap() < 0x80);
        assert_eq!(client.try_publish(Publish::new("other", "m").qos(1)).await.unwrap(), 0x87);
    }
}

#[test]
fn the_admin_api_gives_way_to_a_listener() {
    let imported = import("allow_anonymous true\nlistener 9883\nlistener 9884 ::1");
    assert_eq!(imported.config.admin.bind.to_string(), "127.0.0.1:9885");
    assert_eq!(
        imported.notes,
        "A listener has port 9883, so the admin API is at 127.0.0.1:9885.\n"
    );
}

#[tokio::test]
async fn a_bridge_works_as_it_was_written() {
    let (mut setup, authority) = (Setup::new(""), Authority::new("site"));
    let mut passwd = command("mosquitto_passwd");
    passwd.args(["-c", "-b"]).arg(setup.path("passwd")).args(["ada", "s #cret"]);
    assert!(passwd.status().unwrap().success());
    let (server, [(_dead, dead), (_live, live)]) =
        (authority.server(), [reserve_port(), reserve_port()]);
    let [ca, cert, key, passwd] = [authority.cert(), server.cert, server.key, setup.path("passwd")]
        .map(|it| it.display().to_string());
    let port = live.port();
    let conf = format!(
        "password_file {passwd}\nlistener {port} 127.0.0.1\ncertfile {cert}\nkeyfile {key}"
    );
    let hub = Mosquitto::start(&conf).await;
    let mut central = hub.connect(Connect::new(Version::V5, "central")).await;
    central.subscribe("$SYS/broker/connection/box7/state", 1).await.unwrap();
    central.subscribe("site7/#", 1).await.unwrap();

    let conf = format!(
        "listener {} 127.0.0.1\nallow_anonymous true\nconnection my/hub\naddresses {dead} {live}\n\
         bridge_cafile {ca}\nremote_clientid box7\nremote_username ada\nremote_password s #cret\n\
         cleansession false\ntry_private true\nrestart_timeout 1 5\nkeepalive_interval 20\n\
         bridge_protocol_version mqttv311\ntopic # out 1 up/ site7/ # all of it\n\
         topic \"\" in 1 order orders/box7\ntopic plain",
        setup.address(0).port()
    );
    let imported = try_import(&setup, conf).unwrap();
    assert_eq!(imported.named(), ["addresses"]);
    setup.configure(&imported.toml);
    let edge = setup.start().await;
    assert_eq!(central.receive().await.unwrap().text(), "1");
    let mut local = edge.subscriber(Connect::new(Version::V5, "local"), "order", 1).await;
    local.publish(Publish::new("up/meter", "42").qos(1)).await.unwrap();
    assert_eq!(central.receive().await.unwrap().topic, "site7/meter");
    central.publish(Publish::new("orders/box7", "stop").qos(1)).await.unwrap();
    assert_eq!(local.receive().await.unwrap().text(), "stop");
    assert!(hub.log().contains("as box7 (p2, c0, k20, u'ada')"), "{}", hub.log());
}

#[test]
fn a_bridge_names_what_it_leaves_out_and_is_commented_out_without_its_key() {
    let bridge = |name| format!("connection {name}\naddress ::1:1884 hub\ntopic #\n");
    let (first, second) = (bridge("a"), bridge("b"));
    let imported =
        import(&format!("{first}start_type lazy\nnotifications false\n{second}bridge_psk 00"));
    assert_eq!(imported.named(), ["address", "start_type", "address", "bridge_psk"]);
    let [only] = &imported.config.bridges[..] else { panic!("{}", imported.toml) };
    let urls = [&only.url, &only.fallback_urls[0]].map(ToString::to_string);
    assert_eq!(urls, ["mqtt://[::1]:1884", "mqtt://hub:1883"]);
    assert_eq!((only.topics[0].qos, &only.remote_state_topic), (0, &None));
}

#[test]
fn listeners_keep_their_addresses_and_their_defaults() {
    let cases = [
        ("", "mqtt://localhost:1883", true),
        ("allow_anonymous false", "mqtt://localhost:1883", false),
        ("listener 1884", "mqtt://*:1884", false),
        (
            "listener 1884 mqtt.test\nlistener 2 localhost",
            "mqtt://mqtt.test:1884 mqtt://localhost:2",
            false,
        ),
        ("listener 1884\nsocket_domain ipv4", "mqtt://0.0.0.0:1884", false),
        ("listener 1884\nsocket_domain ipv6\nallow_anonymous true", "mqtt://[::]:1884", true),
        (
            "port 1885\nbind_address ::1\nlistener 9 10.0.0.1",
            "mqtt://[::1]:1885 mqtt://10.0.0.1:9",
            false,
        ),
        ("listener 1884 localhost\nsocket_domain ipv6", "mqtt://[::1]:1884", false),
        (
            "listener 0 /run/m.sock\nlistener 80 ::\nprotocol websockets",
            "mqtt://unix:/run/m.sock ws://[::]:80",
            false,
        ),
    ];
    for (conf, urls, allows_anonymous) in cases {
        let imported = import(conf);
        assert_eq!(imported.urls().join(" "), urls);
        assert_eq!(imported.config.auth.allow_anonymous, Some(allows_anonymous), "{conf}");
    }
}

#[test]
fn logins_stay_with_their_listener_only_where_mosquitto_keeps_them_there() {
    let conf =
        "listener 1 ::1\nallow_anonymous true\nlistener 2 ::1\npassword_file /p\nacl_file /a";
    let Config { auth, listeners, .. } = import(conf).config;
    assert_eq!((auth.allow_anonymous, auth.password_file), (Some(true), Some("/p".into())));
    assert!(listeners.iter().all(|it| it.auth == Default::default()));

    let Config { auth, listeners, .. } =
        import(&format!("per_listener_settings true\n{conf}")).config;
    let [open, closed] = [0, 1].map(|index| listeners[index].auth.clone());
    assert_eq!(
        (auth.allow_anonymous, auth.password_file, auth.acl_file),
        (Some(false), None, None)
    );
    assert_eq!((open.allow_anonymous, open.password_file), (Some(true), None));
    assert_eq!((closed.allow_anonymous, closed.acl_file), (None, Some("/a".into())));
}

#[test]
fn limits_keep_their_meaning() {
    let imported = import(
        "listener 1\nmax_connections 50\nmax_topic_alias 0\nmessage_size_limit 1000\n\
         max_packet_size 9000\nmax_queued_messages 500\nmax_queued_bytes 0\nmax_keepalive 300\n\
         max_inflight_messages 0\npersistent_client_expiration 2m\nsys_interval 0\n\
         log_type warning\nlog_type error",
    );
    assert_eq!(imported.named(), ["message_size_limit", "max_keepalive"]);
    let Config { limits, node, log, .. } = imported.config;
    assert_eq!((limits.max_connections, limits.max_topic_aliases), (Some(50), 0));
    assert_eq!((limits.max_packet_size, limits.max_inflight), (5096, 65_535));
    assert_eq!(limits.max_queue_messages, Some(500));
    assert_eq!(limits.queue_overflow, QueueOverflow::DropNewest);
    assert_eq!(limits.max_keep_alive, Some(Duration::from_secs(300)));
    assert_eq!(limits.max_session_expiry, Some(Duration::from_secs(60 * 86_400)));
    assert_eq!((node.sys_interval, log.level), (Duration::ZERO, LogLevel::Warn));
}

#[test]
fn all_that_is_left_out_is_named_with_its_line_and_without_its_value() {
    let lines = [
        "ciphers HIGH",
        "pid_file /run/m.pid",
        "log_dest file /var/log/m.log",
        "persistence false",
        "memory_limit 5",
        "psk_file /keys",
        "auth_opt_dbPassword hunter2",
    ];
    let imported = import(&format!("{}\nlistener 1\nallow_anonymous true", lines.join("\n")));
    assert_eq!(imported.notes.lines().count(), lines.len());
    for (number, (note, line)) in (1..).zip(imported.notes.lines().zip(lines)) {
        let name = line.split(' ').next().unwrap();
        assert!(
            note.starts_with(&format!("m.conf:{number}: {name}: not carried over: ")),
            "{note}"
        );
        assert!(imported.toml.contains(note));
    }
    assert!(!imported.toml.contains("hunter2"));
    assert_eq!(imported.urls().len(), 1);
}

#[test]
fn a_listener_whose_guard_does_not_carry_over_is_commented_out() {
    let guards = [
        "mount_point $SYS/",
        "psk_hint site",
        "plugin /lib/auth.so",
        "use_subject_as_username true",
        "max_qos 1",
        "max_qos 2\nmaximum_qos 0",
        "accept_protocol_versions 4, 5",
        "require_certificate true",
        "certfile /c\nkeyfile /k\ncapath /ca\nrequire_certificate true",
    ];
    for guard in guards {
        let open =
            "per_listener_settings true\nlistener 1 ::1\nlistener 2 ::\nallow_anonymous true";
        let imported = import(&format!("{open}\n{guard}"));
        assert_eq!(imported.urls(), ["mqtt://[::1]:1"], "{guard}");
        assert!(imported.notes.contains("commented"), "{guard}");
        let (_, held) = imported.toml.split_once("\n# Held back by m.conf:").expect(guard);
        assert!(held.contains("\n#bind = \"[::]:2\""), "{guard}");
    }
}

#[test]
fn writing_out_the_default_of_check_retain_source_is_noted_and_changes_nothing() {
    let conf = "listener 1 ::1\npassword_file /p\nacl_file /a";
    let [silent, explicit] =
        ["", "check_retain_source true"].map(|more| import(&format!("{conf}\n{more}")));
    assert_eq!([silent.urls(), explicit.urls()], [["mqtt://[::1]:1"]; 2]);
    assert!(explicit.notes.contains("check_retain_source"), "{}", explicit.notes);
}

#[test]
fn a_guard_that_is_turned_off_holds_nothing_back() {
    let imported = import(
        "retain_available true\nallow_zero_length_clientid true\ncheck_retain_source true\n\
         listener 1 ::1\nmax_qos 1\nmax_qos 2\naccept_protocol_versions 3,4, 5\n\
         require_certificate true\nrequire_certificate false\nmax_connections -1\n\
         allow_anonymous false",
    );
    assert_eq!((imported.urls(), &*imported.notes), (vec!["mqtt://[::1]:1".into()], ""));
}

#[test]
fn a_guard_of_the_whole_broker_or_an_unknown_directive_holds_every_listener_back() {
    let guards = [
        "plugin /p.so",
        "global_plugin /p.so",
        "plugin /usr/lib/mosquitto_password_file.so",
        "retain_available false",
        "pasword_file /p",
        "plugin_of_tomorrow on",
        "per_listener_settings true\nper_listener_settings false",
    ];
    for guard in guards {
        let imported = import(&format!("listener 1 ::1\nlistener 2 ::1\n{guard}"));
        assert_eq!(imported.urls(), [""; 0], "{guard}");
        assert_eq!(imported.toml.matches("\n# Held back by m.conf:").count(), 2, "{guard}");
    }
}

#[tokio::test]
async fn with_no_listener_left_the_default_one_does_not_open() {
    for listener in ["plugin /p.so", "listener 1\nplugin /p.so"] {
        let setup = Setup::new("");
        let conf = format!("allow_anonymous true\npassword_file /p\n{listener}");
        let Imported { toml, notes, config } = try_import(&setup, conf).unwrap();
        assert!(notes.contains("No listener is left"), "{notes}");
        setup.write("keelmq.toml", &toml);
        let said = String::from_utf8(setup.keelmq(&["check"]).await.stderr).unwrap();
        assert!(said.contains("listeners: must have at least one entry"), "{said}");
        // Nor does it admit anyone if the operator deletes the line that keeps it shut.
        assert_eq!((config.auth.allow_anonymous, config.auth.password_file), (Some(false), None));
    }
}

#[test]
fn a_listener_that_is_held_back_has_its_login_once_it_is_uncommented() {
    let imported = import("password_file /p\nacl_file /a\nlistener 1 ::1\nmax_qos 1");
    let toml = imported.toml.replace("listeners = []", "");
    let lines = toml.lines().filter(|line| !line.starts_with("# "));
    let toml = Vec::from_iter(lines.map(|line| line.trim_start_matches('#'))).join("\n");
    let auth = Config::from_toml(&toml).unwrap().listeners.remove(0).auth;
    assert_eq!((auth.password_file, auth.acl_file), (Some("/p".into()), Some("/a".into())));
    assert_eq!(auth.allow_anonymous, Some(false));
}

#[test]
fn the_main_file_goes_on_with_its_own_listener_and_bridge_after_an_include() {
    let bridge = |name| format!("connection {name}\naddress hub\ntopic {name}\n");
    let conf = format!("listener 1 ::1\n{}include_dir conf.d\ntopic secret/#", bridge("own"));
    let bridges = import_with(&conf, &[&bridge("other")]).unwrap().config.bridges;
    assert_eq!(Vec::from_iter(bridges.iter().map(|bridge| bridge.topics.len())), [2, 1]);
    let said = import_with(&conf, &["topic #"]).err().unwrap();
    assert!(said.contains("0.conf:1: topic: must follow a connection line in the same"), "{said}");

    let conf = "listener 1 ::1\ninclude_dir conf.d\nprotocol websockets";
    let imported = import_with(conf, &["max_qos 0"]).unwrap();
    assert_eq!((imported.urls(), imported.named()), (vec!["ws://[::1]:1".into()], vec!["max_qos"]));
}

#[test]
fn a_setting_whose_listener_is_in_doubt_holds_the_candidates_back() {
    let cases = [
        ("listener 1 ::1\ninclude_dir conf.d", "move it above include_dir"),
        ("include_dir conf.d\nlistener 1 ::1\nport 3", "2.0 and 2.1"),
    ];
    for (conf, advice) in cases {
        let conf = format!("per_listener_settings true\n{conf}\nallow_anonymous true");
        let imported = import_with(&conf, &["listener 2 ::1"]).unwrap();
        assert_eq!(imported.urls(), ["mqtt://[::1]:2"], "{conf}");
        assert!(imported.notes.contains(advice), "{}", imported.notes);
    }
}

#[test]
fn the_last_of_two_ways_to_allow_anonymous_clients_counts() {
    let imported = import(
        "per_listener_settings true\nlistener 1 ::1\nlistener_allow_anonymous true\n\
         allow_anonymous false",
    );
    assert_eq!(imported.config.listeners[0].auth.allow_anonymous, Some(false));
}

#[test]
fn a_bridge_that_would_check_less_is_commented_out() {
    for (line, bridges) in
        [("bridge_require_ocsp true", 0), ("bridge_cafil /ca", 0), ("bridge_require_ocsp false", 1)]
    {
        let imported = import(&format!("connection a\naddress hub\ntopic #\n{line}"));
        assert_eq!(imported.config.bridges.len(), bridges, "{line}");
    }
}

#[test]
fn a_queue_has_a_cap_only_if_the_config_states_one() {
    let newest = "queue_overflow = \"drop-newest\"";
    let cases = [
        ("", vec![]),
        ("max_queued_messages 0\nmax_queued_bytes 0", vec![]),
        ("max_queued_messages 5\nmax_queued_messages 0", vec![]),
        ("max_queued_messages 5\nmax_queued_bytes 0", vec!["max_queue_messages = 5", newest]),
        ("max_queued_bytes 9000", vec!["max_queue_size = 9000", newest]),
    ];
    for (conf, expected) in cases {
        let toml = import(conf).toml;
        assert_eq!(Vec::from_iter(toml.lines().filter(|line| line.contains("queue"))), expected);
    }
}

#[test]
fn the_lowest_of_several_limits_holds() {
    let limits = import(
        "global_max_connections 7\nglobal_max_clients 9\nmax_packet_size 20\nlistener 1\n\
         max_connections 50",
    )
    .config
    .limits;
    assert_eq!((limits.max_connections, limits.max_packet_size), (Some(7), 32));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let (setup, clean) = (Setup::new(""), "listener 1 ::1\npassword_file /p\nsys_interval 9\n");
    let expected = try_import(&setup, clean).unwrap().toml;
    let variants = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
        clean.replace(' ', "\t ").replace('\n', " \n\n  ").into_bytes(),
        [b"  # K\xfcche\n", clean.trim().as_bytes()].concat(),
    ];
    for variant in variants {
        assert_eq!(try_import(&setup, variant).unwrap().toml, expected);
    }
}

#[test]
fn a_bad_line_is_named_and_nothing_is_printed() {
    let cases: [(&[u8], _); 14] = [
        (b"# off:\rallow_anonymous true", "m.conf:1: Mosquitto does not end a line at a lone"),
        (b"acl_file /a\nper_listener_settings true", "must come before acl_file at m.conf:1"),
        (b"listener 1 ::1\nsocket_domain ipv4", "m.conf:2: socket_domain: the listener's address"),
        (b"topic # out", "m.conf:1: topic: must follow a connection line"),
        (b"connection a\naddress b", "m.conf:1: connection: needs an address and a topic"),
        (b"connection a\ntopic # up", "m.conf:2: topic: the direction must be"),
        (b"\nallow_anonymous yes", "m.conf:2: allow_anonymous: must be true or false"),
        (b"listener 70000", "m.conf:1: listener: must be a whole number"),
        (b"password_file", "m.conf:1: password_file: must be a path"),
        (b"listener 1\ncertfile /c", "m.conf:2: certfile: certfile and keyfile must both"),
        (b"include_dir /no/such", "m.conf:1: include_dir: cannot read /no/such"),
        (b"ada:$7$101$c2FsdA==$aGFzaA==", "m.conf:1: expected a directive"),
        (b"\xff\xfel\0i\0", "m.conf:1: this is not UTF-8"),
        (b"listener 1\nlistener 1", "already taken"),
    ];
    for (conf, message) in cases {
        let said = try_import(&Setup::new(""), conf).err().expect(message);
        assert!(said.contains(message), "{said}");
    }
}
