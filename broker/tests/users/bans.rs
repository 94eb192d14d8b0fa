use jsonwebtoken::{EncodingKey, Header, get_current_timestamp};
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Version, Will};
use serde_json::{Value, json};

use crate::harness::{Authority, Broker, Setup, Stop, escape, eventually};
use crate::site::*;

const SECRET: &str = "a secret of at least thirty-two bytes";

pub fn with_tokens(toml: &str) -> Setup {
    let setup = Setup::new(&format!("auth.jwt.secret_file = 'secret'\n{toml}"));
    setup.write("secret", SECRET);
    setup
}

pub fn token(client_id: &str, mut claims: Value) -> Connect {
    claims["exp"] = (get_current_timestamp() + 3600).into();
    let key = EncodingKey::from_secret(SECRET.as_bytes()).unwrap();
    let token = jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap();
    Connect::new(Version::V5, client_id).login("ignored", token)
}

/// Bans a client that is connected, and lets it in again.
async fn ban_and_lift(broker: &Broker, target: &Target, ban: &str, connect: Connect) {
    let mut client =
        knock(target, connect.clone().will(Will::new("will", "x").qos(1).retain())).await;
    assert_eq!(client.connack.reason, 0, "{ban}");
    put(broker, &format!("bans/{ban}"), json!({"reason": "private"})).await;
    let (reason, said) = farewell(&mut client).await;
    assert!(reason == NOT_AUTHORIZED && said.ends_with("is banned"), "{ban}: {reason} {said}");
    assert_eq!(knock(target, connect.clone()).await.connack.reason, BANNED, "{ban}");
    broker.call("DELETE", &format!("bans/{ban}")).await;
    assert_eq!(knock(target, connect).await.connack.reason, 0, "{ban}");
    assert_eq!(broker.status().await.retained, 0, "{ban}");
}

#[tokio::test]
async fn a_ban_holds_whichever_way_the_client_logs_in() {
    let setup =
        with_tokens(&format!("{USERS}auth.password_file = 'passwd'\nauth.allow_anonymous = true"));
    assert!(setup.passwd(&["ann"], "x").status.success());
    let broker = setup.start().await;
    let pump = add_member(&broker, "pump", Some("acme")).await;
    let eve = token("e", json!({"sub": "eve", "jti": "t/1"}));
    let mut bystander = broker.connect(token("other", json!({"sub": "bob", "jti": "t/2"}))).await;
    for (ban, connect) in [
        ("user/ann", Connect::new(Version::V5, "a").login("ann", "x")),
        ("user/eve", eve.clone()),
        ("user/pump", pump.login("p")),
        ("user/$tenant/acme/pump", pump.login("p")),
        ("token_id/t/1", eve),
        ("token_id/77", token("n", json!({"sub": "eve", "jti": 77}))),
        ("client_id/a/b", Connect::new(Version::V5, "a/b")),
        ("client_id/p", pump.login("p")),
        ("client_id/$tenant/acme/other", pump.login("other")),
    ] {
        ban_and_lift(&broker, &broker.target(), ban, connect).await;
    }
    bystander.ping().await.unwrap();
}

#[tokio::test]
async fn an_address_is_banned_by_any_range_that_has_it() {
    let broker = Broker::start("").await;
    for range in ["127.0.0.2", "10.0.0.0/8", "::1", "::/0"] {
        put(&broker, &format!("bans/address/{range}"), json!({})).await;
    }
    for range in ["127.0.0.1", "127.0.0.0/8", "127.9.9.9%2F8", "0.0.0.0/0", "::ffff:127.0.0.1"] {
        let connect = Connect::new(Version::V5, "a");
        ban_and_lift(&broker, &broker.target(), &format!("address/{range}"), connect).await;
    }
    let bans = broker.all_pages("bans?limit=3", "bans").await;
    let values = Vec::from_iter(bans.iter().map(|ban| ban["value"].as_str().unwrap()));
    assert_eq!(values, ["10.0.0.0/8", "127.0.0.2", "::/0", "::1"]);
}

#[tokio::test]
async fn a_name_that_nothing_checks_can_be_banned_too() {
    let broker = Broker::start("").await;
    ban_and_lift(
        &broker,
        &broker.target(),
        "user/ann",
        Connect::new(Version::V5, "a").login("ann", ""),
    )
    .await;
    put(&broker, "bans/user/ann", json!({})).await;
    assert_eq!(code(&broker, Connect::new(Version::V311, "a").login("ann", "")).await, 5);
}

#[tokio::test]
async fn a_certificate_is_banned_by_the_fingerprint_that_openssl_shows() {
    let authority = Authority::new("site");
    let setup = Setup::new(&format!(
        "[[listeners]]\n{}tls.client_ca = 'ca.pem'",
        authority.server().toml()
    ));
    setup.write("ca.pem", std::fs::read(authority.cert()).unwrap());
    let broker = setup.start().await;
    let (stolen, other) = (authority.client("stolen"), authority.client("other"));
    let target =
        |issued| Target::new(&broker.setup.url(0), &authority.options(Some(issued))).unwrap();
    let mut bystander = knock(&target(&other), Connect::new(Version::V5, "b")).await;
    let shown =
        authority.openssl("x509 -noout -fingerprint -sha256 -in", &[stolen.cert.to_str().unwrap()]);
    let ban = format!("certificate/{}", escape(shown.trim()));
    ban_and_lift(&broker, &target(&stolen), &ban, Connect::new(Version::V5, "a")).await;
    bystander.ping().await.unwrap();
}

#[tokio::test]
async fn a_ban_outlasts_a_crash_and_ends_at_its_time() {
    let mut broker = Broker::start("").await;
    put(&broker, "bans/client_id/brief", json!({"seconds": 1})).await;
    put(&broker, "bans/client_id/long", json!({"seconds": 3600})).await;
    assert_eq!(broker.request("PUT", "bans/client_id/always", None).await.0, 200);
    broker.restart(Stop::Kill).await;
    for id in ["long", "always"] {
        assert_eq!(code(&broker, Connect::new(Version::V5, id)).await, BANNED);
    }
    eventually("the ban to end", async || {
        match code(&broker, Connect::new(Version::V5, "brief")).await {
            0 => Ok(()),
            code => Err(code),
        }
    })
    .await;
    assert_eq!(broker.request("GET", "bans/client_id/brief", None).await.0, 404);
    assert_eq!(broker.metric("bans").await, 2);
}
