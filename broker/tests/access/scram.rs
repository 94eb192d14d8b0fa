use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelmq_conformance::client::Client;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Packet, Property, Publish, Reason, Version};
use ring::{digest, hmac, pbkdf2};

use crate::harness::{Authority, Broker, Cluster, PATIENCE, Stop};
use crate::site::*;

const METHOD: &str = "SCRAM-SHA-256";
const CONTINUE: u8 = 0x18;
const AGAIN: u8 = 0x19;

async fn start() -> Broker {
    let setup = setup(USERS_AND_ACL, "pattern %u");
    for name in ["eve", "a,b=c"] {
        assert!(setup.passwd(&[name, "--scram"], &password(name)).status.success());
    }
    setup.start().await
}

fn first(name: &str) -> String {
    format!("n,,n={},r=nonce", name.replace('=', "=3D").replace(',', "=2C"))
}

fn connect(method: &str, data: &str) -> Connect {
    anonymous("").with(Property::AuthMethod(method.into())).with(Property::AuthData(data.into()))
}

fn auth(code: u8, data: &str) -> Packet {
    let method = Property::AuthMethod(METHOD.into());
    Packet::Auth(Reason::new(code).with(method).with(Property::AuthData(data.into())))
}

fn data(packet: &Packet) -> String {
    let properties = packet.properties().unwrap();
    assert_eq!(properties.auth_method().as_deref(), Some(METHOD), "{packet}");
    String::from_utf8(properties.auth_data().unwrap()).unwrap()
}

/// The client's last message, and what a server that knows the password answers.
fn prove(name: &str, password: &str, challenge: &Packet) -> (String, String) {
    assert!(matches!(challenge, Packet::Auth(reason) if reason.code == CONTINUE), "{challenge}");
    let challenge = data(challenge);
    let fields = Vec::from_iter(challenge.split(',').map(|field| &field[2..]));
    let (salt, mut salted) = (BASE64_STANDARD.decode(fields[1]).unwrap(), [0; 32]);
    let (sha256, iterations) = (pbkdf2::PBKDF2_HMAC_SHA256, fields[2].parse().unwrap());
    pbkdf2::derive(sha256, iterations, &salt, password.as_bytes(), &mut salted);
    let sign = |key: &[u8], text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().to_vec()
    };
    let (client_key, body) = (sign(&salted, "Client Key"), format!("c=biws,r={}", fields[0]));
    let all = format!("{},{challenge},{body}", &first(name)[3..]);
    let signature = sign(digest::digest(&digest::SHA256, &client_key).as_ref(), &all);
    let proof = Vec::from_iter(client_key.iter().zip(signature).map(|(a, b)| a ^ b));
    let theirs = BASE64_STANDARD.encode(sign(&sign(&salted, "Server Key"), &all));
    (format!("{body},p={}", BASE64_STANDARD.encode(proof)), format!("v={theirs}"))
}

async fn begin(target: &Target, name: &str) -> (Client, Packet) {
    let mut client = Client::open(target, Version::V5).await.unwrap();
    client.timeout = PATIENCE;
    client.send(connect(METHOD, &first(name))).await.unwrap();
    let challenge = client.recv().await.unwrap();
    (client, challenge)
}

/// Returns the code of the broker's last packet. With a success it must have proved itself too.
async fn finish(client: &mut Client, (proof, expected): (String, String)) -> u8 {
    client.send(auth(CONTINUE, &proof)).await.unwrap();
    let answer = client.recv().await.unwrap();
    let code = match &answer {
        Packet::Connack(connack) => connack.reason,
        Packet::Auth(reason) | Packet::Disconnect(reason) => reason.code,
        other => panic!("{other}"),
    };
    assert!(code != 0 || data(&answer) == expected, "{answer}");
    code
}

#[tokio::test]
async fn both_sides_prove_that_they_know_the_password() {
    let broker = start().await;
    for name in ["eve", "a,b=c"] {
        let (mut client, challenge) = begin(&broker.target(), name).await;
        let proof = prove(name, &password(name), &challenge);
        assert_eq!(finish(&mut client, proof.clone()).await, 0);
        client.publish(Publish::new(name, "").qos(1)).await.unwrap();
        let denied = client.try_publish(Publish::new("other", "").qos(1)).await;
        assert_eq!(denied.unwrap(), NOT_AUTHORIZED);
        let (mut repeater, _) = begin(&broker.target(), name).await;
        assert_eq!(finish(&mut repeater, proof).await, NOT_AUTHORIZED);
    }
    // Neither a stranger nor a user with another kind of hash stands out before the end.
    for (name, password) in [("eve", "wrong"), ("nobody", "x"), ("ann", &password("ann"))] {
        let (mut client, challenge) = begin(&broker.target(), name).await;
        assert_eq!(finish(&mut client, prove(name, password, &challenge)).await, WRONG_PASSWORD);
    }
}

#[tokio::test]
async fn the_exchange_also_runs_over_a_secure_websocket() {
    let authority = Authority::new("site");
    let tls = authority.server().toml();
    let setup = setup(&format!("{USERS}[[listeners]]\ntransport = 'websocket'\n{tls}"), "");
    assert!(setup.passwd(&["eve", "--scram"], "x").status.success());
    let target = Target::new(&setup.url(0), &authority.options(None)).unwrap();
    let _broker = setup.start().await;
    let (mut client, challenge) = begin(&target, "eve").await;
    assert_eq!(finish(&mut client, prove("eve", "x", &challenge)).await, 0);
}

#[tokio::test]
async fn a_client_authenticates_again_while_its_messages_flow() {
    let broker = start().await;
    for (name, secret, expected) in [
        ("eve", password("eve"), 0),
        ("eve", "wrong".into(), NOT_AUTHORIZED),
        ("a,b=c", password("a,b=c"), NOT_AUTHORIZED),
    ] {
        let (mut client, challenge) = begin(&broker.target(), "eve").await;
        assert_eq!(finish(&mut client, prove("eve", &password("eve"), &challenge)).await, 0);
        client.send(auth(AGAIN, &first(name))).await.unwrap();
        let challenge = client.recv().await.unwrap();
        client.publish(Publish::new("eve", "").qos(1)).await.unwrap();
        assert_eq!(finish(&mut client, prove(name, &secret, &challenge)).await, expected);
        assert_eq!(client.ping().await.is_ok(), expected == 0);
    }
}

#[tokio::test]
async fn an_exchange_out_of_order_is_refused() {
    let broker = start().await;
    assert_eq!(code(&broker, connect("SCRAM-SHA-1", &first("eve"))).await, 0x8C);
    assert_eq!(code(&Broker::start("").await, connect(METHOD, &first("eve"))).await, 0x8C);
    let long = first("eve") + &"x".repeat(65_500);
    for data in
        ["", "n,,", "p=tls-unique,,n=eve,r=x", "n,a=root,n=eve,r=x", "n,,m=x,n=eve,r=x", &long]
    {
        assert_eq!(code(&broker, connect(METHOD, data)).await, NOT_AUTHORIZED);
    }
    for packet in [Publish::new("eve", "").into(), auth(AGAIN, "")] {
        let (mut client, _) = begin(&broker.target(), "eve").await;
        client.send(packet).await.unwrap();
        assert!(matches!(client.recv().await.unwrap(), Packet::Connack(it) if it.reason == 0x82));
    }
    let mut plain = broker.connect(user("eve", "")).await;
    plain.send(auth(AGAIN, &first("eve"))).await.unwrap();
    assert_eq!(farewell(&mut plain).await.0, 0x82);
}

/// The salt and the iteration count that `name` is shown.
async fn salting(broker: &Broker, name: &str) -> (Vec<u8>, u32) {
    let challenge = data(&begin(&broker.target(), name).await.1);
    let fields = Vec::from_iter(challenge.split(',').map(|field| &field[2..]));
    (BASE64_STANDARD.decode(fields[1]).unwrap(), fields[2].parse().unwrap())
}

#[tokio::test]
async fn a_strangers_salt_outlasts_restarts_and_new_users_and_is_this_brokers_own() {
    let mut broker = start().await;
    let shown = salting(&broker, "nobody").await;
    assert_ne!(salting(&broker, "somebody").await, shown);
    assert!(broker.setup.passwd(&["new", "--scram"], "x").status.success());
    assert!(broker.setup.passwd(&["eve", "--scram"], "changed").status.success());
    reload(&mut broker).await;
    assert_eq!(salting(&broker, "nobody").await, shown);
    broker.restart(Stop::Kill).await;
    assert_eq!(salting(&broker, "nobody").await, shown);
    assert_ne!(salting(&start().await, "nobody").await, shown);
}

#[tokio::test]
async fn every_node_of_a_cluster_shows_a_stranger_the_same_salt() {
    let mut cluster = Cluster::prepare(2, USERS);
    let mut shown = Vec::new();
    for node in &mut cluster.nodes {
        assert!(node.setup.passwd(&["eve", "--scram"], "x").status.success());
        node.spawn();
    }
    for node in &mut cluster.nodes {
        node.until_listening().await;
        shown.push(salting(node, "nobody").await);
    }
    assert_eq!(shown[0], shown[1]);
}

#[tokio::test]
async fn strangers_have_the_salt_lengths_and_iteration_counts_of_real_users() {
    let entry = |name, iterations, len| {
        let [salt, key] = [len, 32].map(|len| BASE64_STANDARD.encode(vec![7; len]));
        format!("{name}:{METHOD}${iterations}:{salt}${key}:{key}\n")
    };
    let setup = setup(USERS, "");
    setup.write("passwd", entry("ann", 4096, 12) + &entry("bob", 10_000, 40));
    let mut broker = setup.start().await;
    let survey = async |broker: &Broker| {
        let mut all = Vec::new();
        for number in 0..40 {
            all.push(salting(broker, &format!("stranger{number}")).await);
        }
        all
    };
    let shown = survey(&broker).await;
    let styles = BTreeSet::from_iter(shown.iter().map(|(salt, count)| (*count, salt.len())));
    assert_eq!(styles, [(4096, 12), (10_000, 40)].into());
    broker.restart(Stop::Term).await;
    assert_eq!(survey(&broker).await, shown);
}

#[tokio::test]
async fn a_stored_user_proves_its_password_too() {
    let broker = Broker::start("auth.users = true").await;
    let settings = serde_json::json!({"password": "pencil", "scram": true, "tenant": "acme"});
    assert_eq!(broker.request("PUT", "users/eve", Some(&settings)).await.0, 200);
    for (name, password) in [("eve", "wrong"), ("nobody", "pencil")] {
        let (mut client, challenge) = begin(&broker.target(), name).await;
        assert_eq!(finish(&mut client, prove(name, password, &challenge)).await, WRONG_PASSWORD);
    }
    let (mut client, challenge) = begin(&broker.target(), "eve").await;
    assert_eq!(finish(&mut client, prove("eve", "pencil", &challenge)).await, 0);
    let denied = client.try_publish(Publish::new("t", "").qos(1)).await;
    assert_eq!(denied.unwrap(), NOT_AUTHORIZED);
    client.send(auth(AGAIN, &first("eve"))).await.unwrap();
    let challenge = client.recv().await.unwrap();
    assert_eq!(finish(&mut client, prove("eve", "pencil", &challenge)).await, 0);
    broker.call("DELETE", "users/eve").await;
    assert_eq!(farewell(&mut client).await.1, "the user has been deleted");
}
