use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Property, Publish, Version, Will};
use serde_json::json;

use crate::harness::{Authority, Broker, Setup, Stop, VERSIONS};
use crate::site::*;

fn login(name: &str, password: &str, client_id: &str) -> Connect {
    Connect::new(Version::V5, client_id).login(name, password)
}

#[tokio::test]
async fn a_stored_user_logs_in_with_its_password_and_outlasts_a_crash() {
    let mut broker = Broker::start(USERS).await;
    let answer = put(&broker, "users/ann", json!({"password": "open sesame"})).await;
    assert_eq!(answer["scheme"], "argon2id");
    assert!(!answer.to_string().contains("sesame") && !answer.to_string().contains("$argon2"));
    let pump = add_user(&broker, "pump/7", json!({})).await;
    broker.restart(Stop::Kill).await;

    for version in VERSIONS {
        broker.connect(Connect::new(version, "a").login("ann", "open sesame")).await;
    }
    assert_eq!(code(&broker, pump.login("p")).await, 0);
    for (name, password) in
        [("ann", "wrong"), ("ann", &*pump.password), ("nobody", "open sesame"), ("pump/7", "")]
    {
        assert_eq!(code(&broker, login(name, password, "a")).await, WRONG_PASSWORD, "{name}");
    }
    assert_eq!(code(&broker, Connect::new(Version::V5, "a")).await, NOT_AUTHORIZED);
}

#[tokio::test]
async fn a_generated_password_takes_no_slow_hash() {
    let broker = Broker::start(USERS).await;
    let pump = add_user(&broker, "pump", json!({})).await;
    assert!(pump.password.len() >= 40);
    assert_eq!(code(&broker, pump.login("p")).await, 0);
    assert_eq!(broker.metric("password_hashes_total").await, 0);
}

#[tokio::test]
async fn stored_users_log_in_only_where_they_are_turned_on() {
    let listeners =
        "[[listeners]]\n[[listeners]]\nauth = { users = false, password_file = 'passwd' }";
    let setup = Setup::new(&format!("{USERS}{listeners}"));
    assert!(setup.passwd(&["root"], "x").status.success());
    let broker = setup.start().await;
    let pump = add_user(&broker, "pump", json!({})).await;
    let other = broker.setup.url(1).parse().unwrap();
    assert_eq!(knock(&other, pump.login("p")).await.connack.reason, WRONG_PASSWORD);
    assert_eq!(code(&broker, pump.login("p")).await, 0);
}

#[tokio::test]
async fn the_password_file_goes_first_and_its_acl_gives_stored_users_nothing() {
    let setup = Setup::new(&format!("{USERS}auth.password_file = 'passwd'\nauth.acl_file = 'acl'"));
    assert!(setup.passwd(&["ann"], "of the file").status.success());
    setup.write("acl", "pattern #");
    let broker = setup.start().await;
    let (ann, bob) =
        (add_user(&broker, "ann", json!({})).await, add_user(&broker, "bob", json!({})).await);
    assert_eq!(code(&broker, ann.login("a")).await, WRONG_PASSWORD);
    publish(&mut broker.connect(login("ann", "of the file", "a")).await, &["t"]).await;
    let denied =
        broker.connect(bob.login("b")).await.try_publish(Publish::new("t", "").qos(1)).await;
    assert_eq!(denied.unwrap(), NOT_AUTHORIZED);

    let decision = broker.call("GET", "rights?user=ann&action=publish&topic=t").await;
    assert_eq!((&decision["allowed"], &decision["rule"]), (&json!(true), &json!("#")));
    assert!(decision["reason"].as_str().unwrap().contains("password file"));

    broker.setup.write("users.csv", "name,disabled\nann,\nbob,\n");
    send(&broker, "PATCH", "users/bob", json!({"disabled": true})).await;
    let file = broker.setup.path("users.csv");
    let said = broker.setup.keelmq(&["users", "import", file.to_str().unwrap(), "--replace"]).await;
    let said = String::from_utf8([said.stdout, said.stderr].concat()).unwrap();
    assert!(said.contains("take them out of it: 1."), "{said}");
    assert_eq!(broker.call("GET", "users/bob").await["disabled"], true);

    for (method, body, outcome) in [
        ("PATCH", Some(json!({"generate_password": true})), "nothing has changed"),
        ("PATCH", Some(json!({"disabled": true})), "is disabled"),
        ("DELETE", None, "is deleted"),
    ] {
        let (status, refusal) = broker.request(method, "users/ann", body.as_ref()).await;
        assert!(status == 409 && refusal.to_string().contains(outcome), "{refusal}");
    }
    assert_eq!(broker.request("GET", "users/ann", None).await.0, 404);
}

#[tokio::test]
async fn a_user_who_is_revoked_is_closed_without_its_will_and_stays_out() {
    let broker = Broker::start(USERS).await;
    let root = add_member(&broker, "root", None).await;
    let mut watcher = broker.connect(root.login("watcher")).await;
    watcher.subscribe("#", 1).await.unwrap();
    for (method, body, words, refusal) in [
        ("DELETE", json!({}), "deleted", WRONG_PASSWORD),
        ("PATCH", json!({"disabled": true}), "disabled", NOT_AUTHORIZED),
        ("PATCH", json!({"tenant": "acme"}), "tenant", 0),
    ] {
        let pump = add_user(&broker, words, json!({"roles": ["all"]})).await;
        let mut client =
            broker.connect(pump.login(words).will(Will::new("will", "x").qos(1))).await;
        send(&broker, method, &format!("users/{words}"), body).await;
        let (reason, said) = farewell(&mut client).await;
        assert!(reason == NOT_AUTHORIZED && said.contains(words), "{reason} {said}");
        assert_eq!(code(&broker, pump.login(words)).await, refusal);
    }
    // A device that only has to connect again has still lost its connection.
    let pump = add_member(&broker, "pump", None).await;
    let mut client = broker.connect(pump.login("p").will(Will::new("last", "x").qos(1))).await;
    send(&broker, "PATCH", "users/pump", json!({"generate_password": true})).await;
    assert_eq!(farewell(&mut client).await.1, "the password has changed");
    assert_eq!(topics_before(&mut watcher, "last").await, [""; 0]);
}

#[tokio::test]
async fn the_waiting_will_of_a_deleted_user_is_not_published() {
    let broker = Broker::start(USERS).await;
    let (root, pump) =
        (add_member(&broker, "root", None).await, add_member(&broker, "pump", None).await);
    let mut watcher = broker.connect(root.login("watcher")).await;
    watcher.subscribe("#", 1).await.unwrap();
    // The will has no time of its own: it is due when the session is deleted.
    let will = Will::new("late", "x").qos(1).with(Property::WillDelay(3600));
    broker.connect(pump.login("p").persistent(3600).will(will)).await.hang_up().await.unwrap();
    broker.session_where("p", |it| !it.connected).await;
    broker.call("DELETE", "users/pump").await;
    broker.call("DELETE", "sessions/p").await;
    broker.status_where(|it| it.dropped_by_cause.get("not_authorized") == Some(&1)).await;
    publish(&mut watcher, &["last"]).await;
    assert_eq!(topics_before(&mut watcher, "last").await, [""; 0]);
}

#[tokio::test]
async fn a_tied_user_has_one_client_id() {
    let broker = Broker::start(USERS).await;
    let pump = add_user(&broker, "pump", json!({"client_id": "p7", "tenant": "acme"})).await;
    for other in ["p8", ""] {
        assert_eq!(code(&broker, pump.login(other)).await, NOT_AUTHORIZED);
    }
    let mut client = broker.connect(pump.login("p7")).await;
    send(&broker, "PATCH", "users/pump", json!({"client_id": "p8"})).await;
    assert!(farewell(&mut client).await.1.contains("another client id"));
    send(&broker, "PATCH", "users/pump", json!({"client_id": null})).await;
    assert_eq!(code(&broker, pump.login("any")).await, 0);
}

#[tokio::test]
async fn both_passwords_count_during_an_overlap_and_then_only_the_new() {
    let broker = Broker::start(USERS).await;
    put(&broker, "users/ann", json!({"password": "old"})).await;
    let mut before = broker.connect(login("ann", "old", "before")).await;
    let user = put(&broker, "users/ann", json!({"password": "new", "overlap_seconds": 3600})).await;
    assert!(user["overlap_seconds"].as_f64().unwrap() > 3000.0);
    let mut late = broker.connect(login("ann", "old", "late")).await;
    let mut moved = broker.connect(login("ann", "new", "moved")).await;
    // The same settings again change nothing.
    put(&broker, "users/ann", json!({"password": "new"})).await;
    before.ping().await.unwrap();

    send(&broker, "PATCH", "users/ann", json!({"overlap_seconds": 0})).await;
    for client in [&mut before, &mut late] {
        assert_eq!(farewell(client).await, (NOT_AUTHORIZED, "the password has changed".into()));
    }
    moved.ping().await.unwrap();
    assert_eq!(code(&broker, login("ann", "old", "x")).await, WRONG_PASSWORD);

    let rotation = json!({"generate_password": true, "overlap_seconds": 1});
    let newest = send(&broker, "PATCH", "users/ann", rotation).await;
    assert_eq!(farewell(&mut moved).await.0, NOT_AUTHORIZED);
    assert_eq!(
        code(&broker, login("ann", newest["generated_password"].as_str().unwrap(), "x")).await,
        0
    );
}

#[tokio::test]
async fn a_certificate_can_name_a_stored_user() {
    let authority = Authority::new("site");
    let keys = "tls.client_ca = 'ca.pem'\ntls.user_from = 'cn'\ntls.stored_users = true";
    let setup = Setup::new(&format!("{USERS}[[listeners]]\n{}{keys}", authority.server().toml()));
    setup.write("ca.pem", std::fs::read(authority.cert()).unwrap());
    let broker = setup.start().await;
    let target =
        Target::new(&broker.setup.url(0), &authority.options(Some(&authority.client("pump"))))
            .unwrap();
    let enter = async || knock(&target, Connect::new(Version::V5, "p")).await;
    assert_eq!(enter().await.connack.reason, NOT_AUTHORIZED);

    put(&broker, "roles/device", json!({"publish": ["data/%u"]})).await;
    put(&broker, "users/pump", json!({"tenant": "acme", "roles": ["device"]})).await;
    let mut client = enter().await;
    publish(&mut client, &["data/pump"]).await;
    assert_eq!(client.try_publish(Publish::new("other", "").qos(1)).await.unwrap(), NOT_AUTHORIZED);
    assert!(broker.session("$tenant/acme/p").await.is_some());
    broker.call("DELETE", "users/pump").await;
    assert_eq!(farewell(&mut client).await.0, NOT_AUTHORIZED);
    assert_eq!(enter().await.connack.reason, NOT_AUTHORIZED);
}

#[tokio::test]
async fn bad_settings_are_named_and_change_nothing() {
    let broker = Broker::start(USERS).await;
    let costly = format!("$7$4000000000$c2FsdA==${}==", "A".repeat(86));
    for (path, body, words) in [
        ("users/a", json!({"pasword": "hunter2"}), "pasword"),
        ("users/a", json!({"password": 31337}), "string"),
        ("users/a", json!({"password": ""}), "from 1 to"),
        ("users/a", json!({"password": "hunter2", "generate_password": true}), "only one"),
        ("users/a", json!({"password_hash": "hunter2"}), "not a known hash"),
        ("users/a", json!({"password_hash": costly}), "too long"),
        ("users/a", json!({"overlap_seconds": 5}), "needs a new password"),
        ("users/a", json!({"roles": ["typo"]}), "no role \\\"typo\\\""),
        ("users/a", json!({"tenant": "a/b"}), "a tenant's name"),
        ("users/a%0Ab", json!({}), "control character"),
        ("roles/r", json!({"publish": ["a/#/b"]}), "a/#/b"),
        ("roles/r", json!({"read": []}), "read"),
        ("tenants/+", json!({}), "a tenant's name"),
        ("tenants/t", json!({"max_connections": -1}), "-1"),
        ("tenants/t", json!({"max_message_rate": 0}), "at least 1"),
        ("bans/device/x", json!({}), "client_id"),
        ("bans/address/10.0.0.0/33", json!({}), "not an IP address"),
        ("bans/certificate/abcd", json!({}), "SHA-256"),
        ("bans/user/a", json!({"seconds": u64::MAX}), "100 years"),
    ] {
        let (status, answer) = broker.request("PUT", path, Some(&body)).await;
        let answer = answer.to_string();
        assert!(status == 400 && answer.contains(words), "{path} {body}: {status} {answer}");
        assert!(!answer.contains("hunter2") && !answer.contains("31337"), "{answer}");
    }
    assert_eq!(broker.call("GET", "audit").await["entries"], json!([]));
    for path in ["users/a", "roles/r", "tenants/t", "bans/user/a"] {
        for method in ["GET", "DELETE"] {
            assert_eq!(broker.request(method, path, None).await.0, 404, "{method} {path}");
        }
    }
}
