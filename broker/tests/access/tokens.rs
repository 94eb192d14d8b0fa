use std::fs;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp as now};
use keelmq_conformance::wire::{Connect, Publish};
use serde_json::{Value, json};

use crate::harness::{Authority, Key, Setup, Stop, command, pairs};
use crate::site::*;

const SECRET: &str = "a secret of at least thirty-two bytes";

fn with_secret(more: &str, acl: &str) -> Setup {
    let setup = setup(&format!("{USERS_AND_ACL}[auth.jwt]\nsecret_file = 'secret'\n{more}"), acl);
    setup.write("secret", format!("{SECRET}\n"));
    setup
}

/// For the user eve and an hour, with `changes`. A null removes its claim.
fn claims(changes: Value) -> Value {
    let mut claims = json!({ "sub": "eve", "exp": now() + 3600 }).as_object().unwrap().clone();
    claims.extend(changes.as_object().unwrap().clone());
    claims.retain(|_, value| !value.is_null());
    claims.into()
}

fn signed(header: Header, changes: Value, key: &EncodingKey) -> Connect {
    anonymous("e").login("ignored", jsonwebtoken::encode(&header, &claims(changes), key).unwrap())
}

fn token(changes: Value) -> Connect {
    signed(Header::default(), changes, &EncodingKey::from_secret(SECRET.as_bytes()).unwrap())
}

/// Has OpenSSL write `public.pem`, and returns its private half.
fn key_pair(setup: &Setup, algorithm: Algorithm) -> EncodingKey {
    let (kind, read): (_, fn(&[u8]) -> _) = match algorithm {
        Algorithm::ES256 => ("EC -pkeyopt ec_paramgen_curve:P-256", EncodingKey::from_ec_pem),
        Algorithm::ES384 => ("EC -pkeyopt ec_paramgen_curve:P-384", EncodingKey::from_ec_pem),
        Algorithm::EdDSA => ("ED25519", EncodingKey::from_ed_pem),
        _ => ("RSA", EncodingKey::from_rsa_pem),
    };
    let generate = format!("genpkey -algorithm {kind} -out private.pem");
    for words in [&generate, "pkey -in private.pem -pubout -out public.pem"] {
        let output = command("openssl").args(words.split(' ')).current_dir(setup.path("")).output();
        assert!(output.unwrap().status.success());
    }
    read(&fs::read(setup.path("private.pem")).unwrap()).unwrap()
}

#[tokio::test]
async fn a_token_is_held_to_its_times_audience_and_issuer() {
    let broker = with_secret("audience = 'mqtt'\nissuer = 'us'", "").start().await;
    for (changes, complaint) in [
        (json!({}), None),
        (json!({ "aud": ["web", "mqtt"], "exp": u64::MAX }), None),
        (json!({ "exp": now() - 60 }), Some("has expired")),
        (json!({ "exp": null }), Some("has no exp")),
        (json!({ "nbf": now() + 600 }), Some("not valid yet")),
        (json!({ "aud": "web" }), Some("auth.jwt.audience")),
        (json!({ "aud": null }), Some("has no aud")),
        (json!({ "iss": "them" }), Some("auth.jwt.issuer")),
        (json!({ "iss": null }), Some("has no iss")),
        (json!({ "sub": null }), Some("names no user")),
        (json!({ "publish": ["a/#/b"] }), Some("not a list of topic filters")),
    ] {
        let mut all = json!({ "aud": "mqtt", "iss": "us" });
        all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let connack = knock(&broker.target(), token(all)).await.connack.clone();
        assert_eq!(connack.reason, complaint.map_or(0, |_| WRONG_PASSWORD), "{changes}");
        let said = connack.properties.reason_string().unwrap_or_default();
        assert!(said.contains(complaint.unwrap_or_default()), "{changes}: {said}");
    }
    assert_eq!(code(&broker, user("ann", "")).await, 0);
    assert!(broker.lines_with(&["eyJ"]).is_empty());
}

#[tokio::test]
async fn a_public_key_verifies_only_what_its_private_half_has_signed() {
    for algorithm in
        [Algorithm::RS256, Algorithm::PS512, Algorithm::ES256, Algorithm::ES384, Algorithm::EdDSA]
    {
        let setup = Setup::new("auth.jwt.key_file = 'public.pem'");
        let (other, key) = (key_pair(&setup, algorithm), key_pair(&setup, algorithm));
        let as_secret =
            EncodingKey::from_secret(&fs::read(setup.path("public.pem")).unwrap()).unwrap();
        let parts = [json!({ "alg": "none" }), claims(json!({}))];
        let [header, body] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        let broker = setup.start().await;
        for (connect, expected) in [
            (signed(Header::new(algorithm), json!({}), &key), 0),
            (signed(Header::new(algorithm), json!({}), &other), WRONG_PASSWORD),
            (signed(Header::default(), json!({}), &as_secret), WRONG_PASSWORD),
            (anonymous("").login("eve", format!("{header}.{body}.")), WRONG_PASSWORD),
        ] {
            assert_eq!(code(&broker, connect).await, expected, "{algorithm:?}");
        }
    }
}

#[tokio::test]
async fn a_key_that_leaves_the_set_takes_its_clients_with_it() {
    let setup = Setup::new("auth.jwt.jwks_file = 'jwks'");
    let (mut keys, mut connects) = (vec![json!({ "kty": "unknown" })], Vec::new());
    for (id, algorithm) in [("new", Algorithm::RS256), ("old", Algorithm::ES256)] {
        let key = key_pair(&setup, algorithm);
        keys.push(json!(Jwk::from_encoding_key(&key, algorithm).unwrap()));
        keys.last_mut().unwrap()["kid"] = id.into();
        let header = Header { kid: Some(id.into()), ..Header::new(algorithm) };
        connects.push(Connect { client_id: id.into(), ..signed(header, json!({}), &key) });
    }
    setup.write("jwks", json!({ "keys": keys }).to_string());
    let mut broker = setup.start().await;
    let mut new = broker.connect(connects[0].clone()).await;
    let mut old = broker.connect(connects[1].clone()).await;

    broker.setup.write("jwks", json!({ "keys": keys[..2] }).to_string());
    reload(&mut broker).await;
    assert!(farewell(&mut old).await.1.contains("no longer trusted"));
    assert_eq!(code(&broker, connects[1].clone()).await, WRONG_PASSWORD);
    new.ping().await.unwrap();
}

#[tokio::test]
async fn claims_take_the_place_of_the_acl_also_while_the_session_is_away() {
    let mut broker = with_secret("", "user eve\ntopic listed").start().await;
    let connect =
        token(json!({ "publish": "up/+", "subscribe": ["down/#", "end"] })).persistent(600);
    for (connect, permitted) in [(token(json!({})), "listed"), (connect.clone(), "up/1")] {
        let mut eve = broker.connect(connect).await;
        for topic in ["listed", "up/1", "down/1"] {
            let code = eve.try_publish(Publish::new(topic, "").qos(1)).await.unwrap();
            assert_eq!(code != NOT_AUTHORIZED, topic == permitted, "{topic}");
        }
        eve.subscribe("#", 1).await.unwrap();
    }
    broker.restart(Stop::Kill).await;
    publish(&broker, &["listed", "up/1", "down/1", "end"]).await;
    assert_eq!(broker.session("e").await.unwrap().queued, 2);
    assert_eq!(topics_before(&mut broker.connect(connect).await, "end").await, ["down/1"]);
}

#[tokio::test]
async fn a_subscriber_is_disconnected_when_its_token_expires() {
    let broker = with_secret("leeway = 0", "").start().await;
    let expiry = now() + 6;
    let mut eve = broker.connect(token(json!({ "exp": expiry }))).await;
    eve.subscribe("#", 1).await.unwrap();
    assert_eq!(farewell(&mut eve).await, (0xA0, "the token has expired".into()));
    assert!(now() >= expiry);
}

#[tokio::test]
async fn a_key_that_cannot_serve_stops_the_start() {
    for (key, file, complaint) in [
        ("secret_file", "short", "at least 32 bytes"),
        ("secret_file", "public.pem", "belongs in auth.jwt.key_file"),
        ("key_file", "private.pem", "not an RSA, EC or Ed25519 public key"),
        ("jwks_file", "short", "not a JSON Web Key Set"),
        ("issuer", "us", "needs secret_file, key_file or jwks_file"),
    ] {
        let setup = Setup::new(&format!("auth.jwt.{key} = '{file}'"));
        setup.write("short", "\"hunter2\"");
        key_pair(&setup, Algorithm::ES256);
        let said = setup.refusal().await;
        assert!(said.contains(complaint) && !said.contains("hunter2"), "{said}");
    }
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn with(mut key: Value, name: &str, value: impl Into<Value>) -> Value {
    key[name] = value.into();
    key
}

fn hmac_jwk(secret: &str) -> Value {
    json!({ "kty": "oct", "k": base64(secret) })
}

#[tokio::test]
async fn a_weak_or_damaged_key_in_a_set_stops_the_start_by_name() {
    let setup = Setup::new("auth.jwt.jwks_file = 'jwks'");
    let ed25519 = |x: &[u8]| json!({ "kty": "OKP", "crv": "Ed25519", "x": base64(x) });
    let rsa = |n: &[u8], e: &[u8]| json!({ "kty": "RSA", "n": base64(n), "e": base64(e) });
    let ec = json!(
        Jwk::from_encoding_key(&key_pair(&setup, Algorithm::ES256), Algorithm::ES256).unwrap()
    );
    for (key, complaint) in [
        (ed25519(&[9; 31]), "32 bytes, and this has 31"),
        (ed25519(&[9; 33]), "32 bytes, and this has 33"),
        (ed25519(&[0; 32]), "anyone can sign"),
        (hmac_jwk("x"), "at least 32 bytes"),
        (hmac_jwk(""), "empty"),
        (with(hmac_jwk(SECRET), "alg", "HS512"), "at least 64 bytes"),
        (with(hmac_jwk(SECRET), "alg", "RS256"), "another kind of key"),
        (rsa(&[0xff; 128], &[1, 0, 1]), "this has 1024"),
        (rsa(&[[0; 128], [0xff; 128]].concat(), &[1, 0, 1]), "this has 1024"),
        (rsa(&[0xff; 256], &[1]), "exponent"),
        (rsa(&[], &[]), "2048"),
        (with(ec.clone(), "y", base64([1; 32])), "a point on P-256"),
        (with(ec, "alg", "ES384"), "its curve"),
    ] {
        setup.write(
            "jwks",
            json!({ "keys": [hmac_jwk(SECRET), with(key, "kid", "odd")] }).to_string(),
        );
        let said = setup.refusal().await;
        assert!(
            said.contains("auth.jwt.jwks_file")
                && said.contains("\"odd\"")
                && said.contains(complaint),
            "{said}"
        );
    }
}

#[tokio::test]
async fn a_key_for_encryption_is_refused_by_name_and_verifies_nothing() {
    for (name, value) in [
        ("use", json!("enc")),
        ("key_ops", json!(["encrypt", "decrypt"])),
        ("alg", json!("A256GCM")),
        ("alg", json!("RSA-OAEP")),
    ] {
        let setup = Setup::new("auth.jwt.jwks_file = 'jwks'");
        let (key, complaint) =
            (with(hmac_jwk(SECRET), name, value), format!("key number 1 is refused: its {name}"));
        setup.write("jwks", json!({ "keys": [key] }).to_string());
        assert!(setup.refusal().await.contains(&complaint), "{key}");

        setup.write("jwks", json!({ "keys": [key, hmac_jwk(&SECRET.to_uppercase())] }).to_string());
        let broker = setup.start().await;
        broker.logged(&["WARN", &complaint]).await;
        assert_eq!(code(&broker, token(json!({}))).await, WRONG_PASSWORD);
    }
}

#[tokio::test]
async fn a_key_in_a_file_of_its_own_is_held_to_the_same_rules() {
    let tools = Authority::new("tools");
    for words in [
        "genrsa -out short.key 1024",
        "pkey -in short.key -pubout -out short.pem",
        "ecparam -genkey -name secp521r1 -out p521.key",
        "pkey -in p521.key -pubout -out p521.pem",
    ] {
        tools.openssl(words, &[]);
    }
    let der = [&b"\x30\x29\x30\x05\x06\x03\x2b\x65\x70\x03\x20\x00"[..], &[9; 31]].concat();
    let cut = format!(
        "-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----\n",
        BASE64_STANDARD.encode(der)
    );
    let read = |path| fs::read_to_string(path).unwrap();
    let for_encryption = tools.issue("seal", Key::RsaPkcs8, &["keyUsage=keyEncipherment"]);
    for (key, text, complaint) in [
        ("key_file", read(tools.path("short.pem")), "this has 1024"),
        ("key_file", read(tools.path("p521.pem")), "P-256 or P-384"),
        ("key_file", cut.clone(), "this has 31"),
        ("key_file", read(for_encryption.cert), "does not allow signatures"),
        ("secret_file", format!("Our key:\n{cut}"), "belongs in auth.jwt.key_file"),
        ("secret_file", hmac_jwk(SECRET).to_string(), "belongs in auth.jwt.jwks_file"),
    ] {
        let setup = Setup::new(&format!("auth.jwt.{key} = 'file'"));
        let place = format!("auth.jwt.{key}: {}", setup.write("file", text).display());
        let said = setup.refusal().await;
        assert!(said.contains(&place) && said.contains(complaint), "{said}");
    }
}

#[tokio::test]
async fn a_token_with_any_algorithm_and_any_length_of_signature_is_only_refused() {
    let setup = Setup::new("auth.jwt.jwks_file = 'jwks'");
    let mut keys = vec![hmac_jwk(SECRET)];
    for algorithm in [Algorithm::RS256, Algorithm::ES256, Algorithm::ES384, Algorithm::EdDSA] {
        let key = Jwk::from_encoding_key(&key_pair(&setup, algorithm), algorithm).unwrap();
        keys.push(with(json!(key), "alg", Value::Null));
    }
    setup.write("jwks", json!({ "keys": keys }).to_string());
    let broker = setup.start().await;
    let algorithms = ["HS256", "HS512", "RS256", "PS256", "PS512", "ES256", "ES384", "EdDSA", "x"];
    let signatures = pairs([0, 0xff], [0, 1, 63, 64, 96, 255, 256, 257, 20_000]);
    for (algorithm, (byte, len)) in pairs(algorithms, signatures) {
        let [header, body] =
            [json!({ "alg": algorithm }), claims(json!({}))].map(|it| base64(it.to_string()));
        let token = format!("{header}.{body}.{}", base64(vec![byte; len]));
        assert_eq!(code(&broker, anonymous("").login("eve", token)).await, WRONG_PASSWORD);
    }
    assert_eq!(code(&broker, token(json!({ "exp": 1e19, "nbf": 0 }))).await, 0);
}

#[tokio::test]
async fn a_subject_cannot_span_the_levels_of_a_pattern() {
    let broker = with_secret("", "pattern home/%u/#").start().await;
    assert_eq!(code(&broker, token(json!({ "sub": "ann/safe" }))).await, NOT_AUTHORIZED);
    assert_eq!(code(&broker, token(json!({ "sub": "ann/safe", "publish": "a" }))).await, 0);
}

#[tokio::test]
async fn a_client_does_not_outlast_the_issuer_of_its_token() {
    let mut broker = with_secret("issuer = 'old'", "").start().await;
    let mut eve = broker.connect(token(json!({ "iss": "old" }))).await;
    reload(&mut broker).await;
    eve.ping().await.unwrap();
    broker.setup.configure("[auth.jwt]\nsecret_file = 'secret'\nissuer = 'new'");
    reload(&mut broker).await;
    assert!(farewell(&mut eve).await.1.contains("no longer trusted"));
}
