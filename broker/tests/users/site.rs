//! A broker with stored users, and what tests do as one of them or as their operator.

use keelmq_conformance::client::Client;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};
use serde_json::{Value, json};

use crate::harness::{Broker, PATIENCE, escape};

pub const USERS: &str = "auth.users = true\n";

pub const WRONG_PASSWORD: u8 = 0x86;
pub const NOT_AUTHORIZED: u8 = 0x87;
pub const BANNED: u8 = 0x8A;
pub const QUOTA_EXCEEDED: u8 = 0x97;

/// A stored user with a generated password, which takes no slow hash.
#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub password: String,
}

impl Account {
    pub fn login(&self, client_id: &str) -> Connect {
        Connect::new(Version::V5, client_id).login(&self.name, self.password.clone())
    }
}

/// A request that must succeed.
pub async fn send(broker: &Broker, method: &str, path: &str, body: Value) -> Value {
    let (code, answer) = broker.request(method, path, Some(&body)).await;
    assert_eq!(code, 200, "{method} {path} gave {answer}");
    answer
}

pub async fn put(broker: &Broker, path: &str, body: Value) -> Value {
    send(broker, "PUT", path, body).await
}

/// The status code and JSON of a request with another token than the operator's.
pub async fn request_as(
    broker: &Broker,
    token: &str,
    method: &str,
    path: &str,
    body: Option<Value>,
) -> (u16, Value) {
    let (path, bearer) = (format!("/api/v1/{path}"), format!("Bearer {token}"));
    let mut response = broker.http(method, &path, Some(&bearer), body.as_ref()).await;
    let read = move || (response.status().as_u16(), response.body_mut().read_to_string().unwrap());
    let (code, text) = tokio::task::spawn_blocking(read).await.unwrap();
    (code, serde_json::from_str(&text).unwrap_or(text.into()))
}

pub async fn add_user(broker: &Broker, name: &str, mut settings: Value) -> Account {
    settings["generate_password"] = true.into();
    let user = put(broker, &format!("users/{}", escape(name)), settings).await;
    Account { name: name.into(), password: user["generated_password"].as_str().unwrap().into() }
}

/// A user that may use all topics and events of its tenant, or all those outside the tenants.
pub async fn add_member(broker: &Broker, name: &str, tenant: Option<&str>) -> Account {
    put(broker, "roles/all", json!({"publish": ["#"], "subscribe": ["#", "$SYS/#"]})).await;
    add_user(broker, name, json!({"tenant": tenant, "roles": ["all"]})).await
}

pub async fn make_token(broker: &Broker, tenant: &str) -> String {
    let made = broker.call("POST", &format!("tenants/{tenant}/token")).await;
    made["token"].as_str().unwrap().into()
}

/// The client has the CONNACK, whatever that says.
pub async fn knock(target: &Target, connect: Connect) -> Client {
    let mut client = Client::open(target, connect.version).await.unwrap();
    client.timeout = PATIENCE;
    client.handshake(connect).await.unwrap();
    client
}

/// The code of the first listener's CONNACK.
pub async fn code(broker: &Broker, connect: Connect) -> u8 {
    knock(&broker.target(), connect).await.connack.reason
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

/// Publishes each at QoS 1, which must succeed.
pub async fn publish(client: &mut Client, topics: &[&str]) {
    for topic in topics {
        client.publish(Publish::new(*topic, "x").qos(1)).await.unwrap();
    }
}

/// The code and the words with which the broker closes the connection.
pub async fn farewell(client: &mut Client) -> (u8, String) {
    let reason = client.expect_closed().await.unwrap().expect("a DISCONNECT");
    (reason.code, reason.properties.reason_string().unwrap())
}
