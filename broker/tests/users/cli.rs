//! `keelmq users`, `roles`, `tenants`, `bans` and `audit`, judged by what clients can then do.

use std::fs::File;

use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};
use serde_json::{Value, json};

use crate::harness::{Authority, Broker, PATIENCE};
use crate::site::{
    Account, BANNED, NOT_AUTHORIZED, QUOTA_EXCEEDED, USERS, WRONG_PASSWORD, add_member, add_user,
    code, farewell, knock, put,
};

/// Someone at a shell. In a command line, each space ends an argument.
struct Shell<'a> {
    broker: &'a Broker,
    variables: Vec<(&'static str, String)>,
}

#[derive(Debug)]
struct Printed {
    status: Option<i32>,
    out: String,
    err: String,
}

impl<'a> Shell<'a> {
    fn at(broker: &'a Broker) -> Self {
        Self { broker, variables: vec![("SUDO_USER", String::new()), ("USER", "ann".into())] }
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    async fn run(&self, line: &str, input: &str) -> Printed {
        let setup = &self.broker.setup;
        let mut command = setup.command(&Vec::from_iter(line.split(' ')));
        command.envs(self.variables.clone()).current_dir(setup.path(""));
        command.stdin(File::open(setup.write("input", input)).unwrap());
        let output = tokio::process::Command::from(command).kill_on_drop(true).output();
        let output = tokio::time::timeout(PATIENCE, output).await.expect(line).unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Printed { status: output.status.code(), out, err }
    }

    async fn feed(&self, line: &str, input: &str) -> Printed {
        let printed = self.run(line, input).await;
        assert_eq!(printed.status, Some(0), "{line}: {printed:?}");
        printed
    }

    async fn ok(&self, line: &str) -> Printed {
        self.feed(line, "").await
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json")).await.out).unwrap()
    }

    async fn fails(&self, line: &str, words: &str) {
        let printed = self.run(line, "").await;
        let is_refused = matches!(printed.status, Some(1 | 2)) && printed.out.is_empty();
        assert!(is_refused && printed.err.contains(words), "{line}: {printed:?}");
    }
}

impl Printed {
    /// The user and the generated password that it shows.
    fn account(&self) -> Account {
        let field = |name| {
            let rest = self.out.lines().find_map(|line| line.strip_prefix(name)).expect(name);
            rest.split_whitespace().next().unwrap().to_owned()
        };
        Account { name: field("User"), password: field("Password") }
    }

    /// The lines of a table below its headings, with one space between cells.
    fn rows(&self) -> Vec<String> {
        self.out.lines().skip(1).map(|it| Vec::from_iter(it.split_whitespace()).join(" ")).collect()
    }
}

fn message(topic: &str) -> Publish {
    Publish::new(topic, "x").qos(1)
}

#[tokio::test]
async fn an_added_user_logs_in_with_the_printed_password_and_has_its_role() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    shell.ok("roles set device --publish data/%c/# --subscribe cmd/%c --deny data/+/config").await;
    let added = shell.ok("users add pump --role device --client-id p1").await;
    assert_eq!(added.err, "");
    let pump = added.account();

    shell.fails("users add pump", "exists already").await;
    shell.fails("users add other --role devise", "no role \"devise\"").await;
    assert_eq!(code(&broker, pump.login("p2")).await, NOT_AUTHORIZED);
    let mut client = broker.connect(pump.login("p1")).await;
    for (topic, reason, verdict) in [
        (
            "data/p1/level",
            None,
            "allowed: the role \"device\" grants \"data/%c/#\", where %c is \"p1\"\n",
        ),
        ("data/p1/config", Some(NOT_AUTHORIZED), "denied: the role \"device\" denies"),
        ("data/p2/level", Some(NOT_AUTHORIZED), "denied: no rule grants it"),
    ] {
        let ack = client.try_publish(message(topic)).await.unwrap();
        assert_eq!(Some(ack).filter(|it| *it >= 0x80), reason, "{topic}");
        let printed = shell.ok(&format!("users check pump publish {topic}")).await;
        assert!(printed.out.starts_with(verdict), "{printed:?}");
    }
    assert_eq!(shell.json("users check pump subscribe cmd/p1").await["rule"], "cmd/%c");
    let as_other = shell.json("users check pump subscribe cmd/p2 --client-id p2").await;
    assert_eq!(as_other["reason"], "the user is tied to another client id");
    shell.fails("users check pump publish a --listener 1", "no such listener").await;
    shell.fails("users check nobody publish a", "no user \"nobody\"").await;

    for line in ["users show pump", "users show pump --json", "users", "audit --json"] {
        assert!(!shell.ok(line).await.out.contains(&pump.password), "{line}");
    }
}

#[tokio::test]
async fn the_check_says_when_a_listener_takes_no_stored_users() {
    let broker = Broker::start("[[listeners]]\n[[listeners]]\nauth.users = true").await;
    add_member(&broker, "pump", None).await;
    for (flags, is_shut_out) in [("", false), (" --listener 0", true), (" --listener 1", false)] {
        let out = Shell::at(&broker).ok(&format!("users check pump publish a{flags}")).await.out;
        assert_eq!(out.contains("cannot log in there"), is_shut_out, "{flags}: {out}");
    }
}

#[tokio::test]
async fn a_chosen_password_is_read_from_standard_input() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    for (name, flag) in [("argon2id", "--password-stdin"), ("scram", "--scram")] {
        shell.fails(&format!("users add {name} {flag}"), "it is empty").await;
        let added = shell.feed(&format!("users add {name} {flag}"), " two words\r\nmore").await;
        assert!(added.out.contains(&format!("stored as {name}")), "{added:?}");
        let account = Account { name: name.into(), password: " two words".into() };
        assert_eq!(code(&broker, account.login(name)).await, 0);
    }
    shell.fails("users rotate scram", "Add --scram, or else --no-scram").await;
    let rotated = shell.ok("users rotate scram --no-scram").await.account();
    assert_eq!(code(&broker, rotated.login("a")).await, 0);
}

#[tokio::test]
async fn likely_slips_are_warned_of_on_standard_error() {
    let broker = Broker::start("").await;
    let shell = Shell::at(&broker);
    let added = shell.ok("users add a --tenant acme --json").await;
    for words in ["auth.users = true", "has no role", "the tenant \"acme\" is new"] {
        assert!(added.err.contains(words), "{added:?}");
    }
    assert!(serde_json::from_str::<Value>(&added.out).unwrap()["generated_password"].is_string());
    assert!(!shell.ok("users add b --tenant acme").await.err.contains("is new"));
    assert!(shell.ok("users set b --tenant acne").await.err.contains("\"acne\" is new"));
}

#[tokio::test]
async fn the_old_password_works_until_its_overlap_is_ended() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    let first = add_member(&broker, "pump", None).await;
    let mut old_client = broker.connect(first.login("old")).await;
    let second = shell.ok("users rotate pump --overlap 7d").await.account();
    let left = shell.json("users show pump").await["overlap_seconds"].as_f64().unwrap();
    assert!((6.0..=7.0).contains(&(left / 86_400.0)), "{left}");
    old_client.ping().await.unwrap();
    assert_eq!(code(&broker, first.login("a")).await, 0);
    let mut new_client = broker.connect(second.login("new")).await;

    shell.ok("users end-overlap pump").await;
    assert_eq!(farewell(&mut old_client).await.1, "the password has changed");
    assert_eq!(code(&broker, first.login("b")).await, WRONG_PASSWORD);
    new_client.ping().await.unwrap();

    let third = shell.ok("users rotate pump").await.account();
    assert_eq!(farewell(&mut new_client).await.1, "the password has changed");
    assert_eq!(code(&broker, third.login("c")).await, 0);
    assert_eq!(shell.ok("users rotate pump --overlap 1h").await.err, "");
    assert!(shell.ok("users rotate pump --overlap 1h").await.err.contains("an earlier overlap"));
    shell.fails("users rotate nobody", "no user").await;
}

#[tokio::test]
async fn a_disabled_or_deleted_user_is_disconnected_and_kept_out() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    let pump = add_member(&broker, "site/7?a#%41", None).await;
    let mut client = broker.connect(pump.login("p")).await;
    shell.ok("users disable site/7?a#%41").await;
    assert_eq!(farewell(&mut client).await.1, "the user is disabled");
    assert_eq!(code(&broker, pump.login("p")).await, NOT_AUTHORIZED);

    shell.ok("users enable site/7?a#%41").await;
    let mut client = broker.connect(pump.login("p")).await;
    client.publish(message("a")).await.unwrap();
    shell.ok("users delete site/7?a#%41").await;
    assert_eq!(farewell(&mut client).await.1, "the user has been deleted");
    assert_eq!(code(&broker, pump.login("p")).await, WRONG_PASSWORD);
    shell.fails("users enable site/7?a#%41", "no user").await;
}

#[tokio::test]
async fn setting_a_user_changes_only_what_is_named() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    let pump = add_member(&broker, "pump", Some("acme")).await;
    shell.ok("roles set extra").await;
    for (flags, expected) in [
        ("--client-id p", json!(["acme", ["all"], "p"])),
        ("--role extra --role all", json!(["acme", ["extra", "all"], "p"])),
        ("--no-tenant", json!([null, ["extra", "all"], "p"])),
        ("--no-roles --any-client-id", json!([null, [], null])),
    ] {
        let user = shell.json(&format!("users set pump {flags}")).await;
        assert_eq!(json!([user["tenant"], user["roles"], user["client_id"]]), expected, "{flags}");
    }
    assert_eq!(code(&broker, pump.login("any")).await, 0);
    shell.fails("users set pump", "required").await;
}

#[tokio::test]
async fn the_list_of_users_is_searched_and_says_when_there_are_more() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    add_member(&broker, "a&1", Some("acme")).await;
    add_user(&broker, "a2", json!({"tenant": "acme", "disabled": true})).await;
    add_member(&broker, "b", None).await;
    let rows = ["a&1 acme - no - all", "a2 acme - yes - -", "b - - no - all"];
    for (line, expected, has_more) in [
        ("users", &[0, 1, 2][..], false),
        ("users --limit 2", &[0, 1], true),
        ("users --limit 3", &[0, 1, 2], false),
        ("users list --prefix a&", &[0], false),
        ("users --tenant acme --limit 2", &[0, 1], false),
        ("users --role all --all", &[0, 2], false),
    ] {
        let printed = shell.ok(line).await;
        assert_eq!(printed.rows(), Vec::from_iter(expected.iter().map(|at| rows[*at])), "{line}");
        assert_eq!(printed.err.contains("There are more"), has_more, "{line}");
    }
    assert_eq!(broker.all_pages("users?limit=1", "users").await.len(), 3);
    shell.fails("users --tenant acme delete b", "go after `list`").await;
}

#[tokio::test]
async fn setting_a_role_keeps_the_lists_that_are_not_named() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    shell.ok("roles set r --publish a --subscribe s1 s2 s3 s4 --deny b/secret").await;
    let pump = add_user(&broker, "pump", json!({"roles": ["r"]})).await;
    let mut client = broker.connect(pump.login("p")).await;

    shell.ok("roles set r --publish b/# --publish c").await;
    shell.fails("roles set r --deny a/#/b", "# is not the last level").await;
    assert_eq!(shell.ok("roles").await.rows(), ["r - 1 b/#, c s1, s2, s3 and 1 more b/secret"]);
    assert!(shell.ok("roles show r").await.out.ends_with("subscribe  s4\n"));
    client.publish(message("b/open")).await.unwrap();
    for topic in ["a", "b/secret"] {
        assert_eq!(client.try_publish(message(topic)).await.unwrap(), NOT_AUTHORIZED, "{topic}");
    }
    shell.ok("roles set r --no-deny").await;
    client.publish(message("b/secret")).await.unwrap();

    shell.ok("roles set r --deny d").await;
    let deleted = shell.ok("roles delete r").await;
    assert_eq!(deleted.out, "Deleted. Users that had it: 1.\n");
    assert_eq!(deleted.err, "warning: its users are no longer denied d\n");
    assert_eq!(client.try_publish(message("c")).await.unwrap(), NOT_AUTHORIZED);
}

#[tokio::test]
async fn a_quota_is_set_and_lifted_without_touching_the_others() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    let pump = add_member(&broker, "pump", Some("acme")).await;
    shell.ok("tenants set acme --max-connections 1 --max-stored-bytes 1GiB --max-users 5").await;
    shell.ok("tenants set acme --max-sessions 7 --max-message-rate 100").await;
    let _first = broker.connect(pump.login("a")).await;
    assert_eq!(code(&broker, pump.login("b")).await, QUOTA_EXCEEDED);
    let row = "acme 1 of 5 1 of 1 0 of 7 0 B of 1.0 GiB 100/s no";
    assert_eq!(shell.ok("tenants").await.rows(), [row]);

    shell.fails("tenants set acme --max-connections none", "write `unlimited`").await;
    shell.ok("tenants set acme --max-connections unlimited").await;
    assert_eq!(code(&broker, pump.login("b")).await, 0);
    assert_eq!(shell.json("tenants show acme").await["max_stored_bytes"], 1 << 30);
}

#[tokio::test]
async fn a_tenant_is_deleted_only_when_that_is_confirmed() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    let pump = add_member(&broker, "pump", Some("acme")).await;
    let mut client = broker.connect(pump.login("p")).await;
    client.publish(message("kept").retain()).await.unwrap();
    shell.ok("roles set own --tenant acme").await;
    shell.fails("tenants delete acme --yes", "still has users").await;
    shell.ok("users delete pump").await;
    shell.fails("tenants delete acme", "add --yes").await;
    shell.ok("roles show own").await;
    assert_eq!(shell.ok("retained $tenant/acme/#").await.rows().len(), 1);

    shell.ok("tenants delete acme --yes").await;
    assert_eq!(shell.ok("retained $tenant/acme/#").await.rows(), [""; 0]);
    shell.fails("roles show own", "no role").await;
    shell.fails("tenants show acme", "no tenant").await;
}

#[tokio::test]
async fn with_a_tenants_token_the_commands_see_only_that_tenant() {
    let broker = Broker::start(USERS).await;
    let operator = Shell::at(&broker);
    add_member(&broker, "stranger", Some("other")).await;
    let token = broker.setup.write("acme.token", operator.ok("tenants token acme").await.out);
    let shell = Shell::at(&broker).with("KEELMQ_ADMIN__TOKEN_FILE", token.to_str().unwrap());

    shell.ok("roles set all@acme --publish #").await;
    let added = shell.ok("users add pump@acme --role all@acme --tenant acme").await;
    assert_eq!(added.err, "");
    let pump = shell.ok("users rotate pump@acme").await.account();
    broker.connect(pump.login("p")).await.publish(message("a")).await.unwrap();
    assert_eq!(shell.json("users check pump@acme publish a").await["allowed"], true);
    for list in ["users", "roles", "tenants", "audit"] {
        let out = shell.ok(list).await.out;
        assert!(
            out.contains("acme") && !out.contains("other") && !out.contains("stranger"),
            "{out}"
        );
    }
    shell.fails("users add pump", "must end in @acme").await;
    shell.fails("users delete stranger", "no user").await;
    for line in ["bans", "tenants set acme --max-users 9", "tenants token acme"] {
        shell.fails(line, "a tenant's token cannot do this").await;
    }

    let renewed = operator.ok("tenants token acme").await;
    assert!(renewed.err.contains("previous token has stopped working"), "{renewed:?}");
    shell.fails("users", "token").await;
    broker.setup.write("acme.token", renewed.out);
    shell.ok("users").await;
    operator.ok("tenants token acme --revoke").await;
    shell.fails("users", "token").await;
}

#[tokio::test]
async fn a_ban_disconnects_and_keeps_out_until_it_is_removed() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    let pump = add_member(&broker, "pump", Some("acme")).await;
    for (subject, listed) in [
        ("user pump", "user pump"),
        ("client_id p/1 --tenant acme", "client_id $tenant/acme/p/1"),
        ("address 127.0.0.9/8", "address 127.0.0.0/8"),
    ] {
        let mut client = broker.connect(pump.login("p/1")).await;
        let added = shell.ok(&format!("bans add {subject} --reason stolen")).await;
        assert_eq!(added.out, format!("Banned for good: {listed}\n"));
        assert!(farewell(&mut client).await.1.ends_with("is banned"));
        assert_eq!(code(&broker, pump.login("p/1")).await, BANNED);
        assert_eq!(shell.ok("bans").await.rows(), [format!("{listed} never stolen")]);
        shell.ok(&format!("bans remove {subject}")).await;
    }
    shell.ok("bans add user pump --tenant other").await;
    assert_eq!(code(&broker, pump.login("p/1")).await, 0);
    assert_eq!(shell.ok("bans add token_id t --for 1h").await.out, "Banned for 1h: token_id t\n");
    shell.fails("bans add address 10.0.0.1 --tenant acme", "only for a user").await;
    shell.fails("bans add user pump --for 60", "unit").await;
    shell.fails("bans remove user pump", "no ban").await;
}

#[tokio::test]
async fn a_certificate_logs_in_without_a_password_and_is_banned_by_its_file() {
    let site = Authority::new("site");
    let (server, ca) = (site.server().toml(), site.cert());
    let keys = format!("tls.client_ca = {ca:?}\ntls.user_from = 'cn'\ntls.stored_users = true");
    let broker = Broker::start(&format!("{USERS}[[listeners]]\n{server}{keys}")).await;
    let shell = Shell::at(&broker);
    let issued = site.client("pump").followed_by(&[&site]);
    let target = Target::new(&broker.setup.url(0), &site.options(Some(&issued))).unwrap();
    let connect = async || knock(&target, Connect::new(Version::V5, "p")).await;
    assert!(connect().await.connack.reason >= 0x80);
    assert_eq!(shell.json("users add pump --no-password").await["scheme"], Value::Null);
    let mut client = connect().await;

    std::fs::copy(&issued.cert, broker.setup.path("pump.pem")).unwrap();
    std::fs::copy(&issued.key, broker.setup.path("pump.key")).unwrap();
    shell.fails("bans add certificate pump.key", "pump.key: it holds no certificate").await;
    shell.fails("bans add certificate lost.pem", "cannot read lost.pem").await;
    shell.ok("bans add certificate pump.pem").await;
    assert_eq!(farewell(&mut client).await.1, "the certificate is banned");
    assert_eq!(connect().await.connack.reason, BANNED);

    let file = issued.cert.to_str().unwrap();
    let printed = site.openssl("x509 -noout -fingerprint -sha256 -in", &[file]);
    shell
        .ok(&format!("bans remove certificate {}", printed.trim().split_once('=').unwrap().1))
        .await;
    assert_eq!(connect().await.connack.reason, 0);
}

#[tokio::test]
async fn the_audit_trail_names_the_person_at_the_shell() {
    let broker = Broker::start(USERS).await;
    let shell = Shell::at(&broker);
    shell.ok("users add a --tenant acme").await;
    Shell::at(&broker).with("SUDO_USER", "zoë%41\r\n").ok("users add b").await;
    Shell::at(&broker).with("USER", "").ok("users add c").await;

    let trail = shell.json("audit --limit 3").await;
    let actors = Vec::from_iter(trail["entries"].as_array().unwrap().iter().map(|it| &it["actor"]));
    assert_eq!(json!(actors), json!([null, "zoë%41", "ann"]));
    let rows = shell.ok("audit --tenant acme").await.rows();
    assert_eq!(rows.len(), 1);
    assert!(rows[0].contains("Z operator (ann) 127.0.0.1 user.create a tenant: acme"), "{rows:?}");
}

#[tokio::test]
async fn stored_text_cannot_control_the_terminal() {
    let broker = Broker::start(USERS).await;
    put(&broker, "bans/client_id/%1B%5B2J", json!({"reason": "one\ntwo\u{9b}"})).await;
    for line in ["bans", "audit --limit 1"] {
        let rows = Shell::at(&broker).ok(line).await.rows();
        assert_eq!(rows.len(), 1);
        assert!(rows[0].contains(r"\u{1b}[2J") && rows[0].contains(r"one\ntwo\u{9b}"), "{rows:?}");
    }
}
