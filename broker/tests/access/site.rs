//! A broker with users, and what tests do as one of them.

use std::path::Path;

use keelmq_conformance::client::Client;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::Signal;

use crate::harness::{Broker, Line, PATIENCE, Setup, command, eventually};

pub const USERS: &str = "auth.password_file = 'passwd'\n";
pub const USERS_AND_ACL: &str = "auth.password_file = 'passwd'\nauth.acl_file = 'acl'\n";

pub const WRONG_PASSWORD: u8 = 0x86;
pub const NOT_AUTHORIZED: u8 = 0x87;

/// Has the files `acl`, and `passwd` with ann, bob and root.
pub fn setup(toml: &str, acl: &str) -> Setup {
    let setup = Setup::new(toml);
    write_users(&setup.path("passwd"), &["ann", "bob", "root"]);
    setup.write("acl", format!("{acl}\nuser root\ntopic #\n"));
    setup
}

pub fn password(user: &str) -> String {
    format!("secret of {user}")
}

/// Has Mosquitto's tool hash their passwords.
pub fn write_users(file: &Path, users: &[impl AsRef<str>]) {
    let line = |user: &str| format!("{user}:{}\n", password(user));
    std::fs::write(file, String::from_iter(users.iter().map(|it| line(it.as_ref())))).unwrap();
    assert!(command("mosquitto_passwd").arg("-U").arg(file).status().unwrap().success());
}

pub fn user(name: &str, client_id: &str) -> Connect {
    anonymous(client_id).login(name, password(name))
}

pub fn anonymous(client_id: &str) -> Connect {
    Connect::new(Version::V5, client_id)
}

/// The client has the CONNACK, whatever that says.
pub async fn knock(target: &Target, connect: Connect) -> Client {
    let mut client = Client::open(target, connect.version).await.unwrap();
    client.timeout = PATIENCE;
    client.handshake(connect).await.unwrap();
    client
}

pub fn listener(broker: &Broker, index: usize) -> Target {
    broker.setup.url(index).parse().unwrap()
}

/// The code of the first listener's CONNACK.
pub async fn code(broker: &Broker, connect: Connect) -> u8 {
    knock(&broker.target(), connect).await.connack.reason
}

/// Publishes as root at QoS 1.
pub async fn publish(broker: &Broker, topics: &[&str]) {
    let mut root = broker.connect(user("root", "")).await;
    for topic in topics {
        root.publish(Publish::new(*topic, "x").qos(1)).await.unwrap();
    }
}

/// The topics that arrive before `last` does.
pub async fn topics_before(client: &mut Client, last: &str) -> Vec<String> {
    let mut topics = Vec::new();
    loop {
        match client.receive().await.unwrap().topic {
            topic if topic == last => return topics,
            topic => topics.push(topic),
        }
    }
}

/// The code and the words with which the broker closes the connection.
pub async fn farewell(client: &mut Client) -> (u8, String) {
    let reason = client.expect_closed().await.unwrap().expect("a DISCONNECT");
    (reason.code, reason.properties.reason_string().unwrap())
}

pub async fn await_denied(broker: &Broker, count: u64) {
    broker.status_where(|it| it.dropped_by_cause.get("not_authorized") == Some(&count)).await;
}

/// Sends SIGHUP, and returns the line that says how it went.
pub async fn try_reload(broker: &mut Broker) -> Line {
    let outcomes = |broker: &Broker| {
        let is_outcome =
            |line: &Line| line.has_all(&["reloaded the config"]) || line.has_all(&["not reloaded"]);
        broker.log().into_iter().filter(is_outcome)
    };
    let earlier = outcomes(broker).count();
    broker.signal(Signal::HUP);
    eventually("a reload", async || outcomes(broker).nth(earlier).ok_or("none")).await
}

pub async fn reload(broker: &mut Broker) {
    let outcome = try_reload(broker).await;
    assert!(outcome.has_all(&["reloaded the config"]), "{outcome:?}");
}
