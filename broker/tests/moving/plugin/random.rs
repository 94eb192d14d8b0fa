//! Runs generated files in the real plugin, and what they are converted to in KeelMQ.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use keelmq::user_list::dynamic_security;
use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Subscribe, Version};
use keelmq_storage::directory::Row;
use ring::pbkdf2;
use serde_json::{Value, json};

use super::{FILE, plugin_lines};
use crate::harness::PATIENCE;
use crate::source::{Source, import};

const DEFAULT_SEEDS: u64 = 8;
const USERS: [&str; 6] = ["ann", "bob", "cat", "dan", "eve", "a/b"];
const ROLES: [&str; 4] = ["r0", "r1", "r2", "r3"];
const TOPICS: [&str; 10] =
    ["a", "a/b", "a/b/c", "a/c", "b", "b/b", "b/ann", "b/a/b", "b/%u", "$app/b"];
const FILTERS: [&str; 12] =
    ["#", "#", "a/#", "a/b/#", "a/+", "a/b", "+/b", "+/#", "b/#", "b/%u", "+/+/c", "$app/#"];
const TYPES: [&str; 4] =
    ["publishClientSend", "publishClientReceive", "subscribePattern", "subscribeLiteral"];
/// Everyone may read it, and it is published last.
const END: &str = "end";

/// A user, what it has done, and the topic.
type Right = (&'static str, &'static str, String);

/// `KEELMQ_SEED` picks the first seed and `KEELMQ_SEEDS` how many are run.
#[tokio::test]
async fn generated_files_give_the_rights_of_the_plugin_or_fewer_with_a_note() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("KEELMQ_SEED");
    let seeds = number("KEELMQ_SEEDS").unwrap_or(if first.is_some() { 1 } else { DEFAULT_SEEDS });
    let (mut allowed, mut kept) = (0, 0);
    for seed in (first.unwrap_or(0)..).take(seeds as usize) {
        println!("KEELMQ_SEED={seed}");
        let file = generate(&mut Rng::with_seed(seed)).to_string();
        let mut source = Source::prepare(&plugin_lines());
        fs::write(source.path(FILE), &file).unwrap();
        source.run("mosquitto").await;
        let before = rights(source.address).await;

        let (data, (setup, _)) = (source.stop().await, source.imported_config());
        import(&setup, &data, &["--users", source.path(FILE).to_str().unwrap()]).await.unwrap();
        let _broker = setup.start().await;
        let after = rights(source.address).await;

        let gained = Vec::from_iter(after.difference(&before));
        assert!(gained.is_empty(), "only KeelMQ allows {gained:?}\n{file}");
        for lost in before.difference(&after) {
            assert!(is_noted(&file, lost.0), "no note says that {lost:?} is lost\n{file}");
        }
        (allowed, kept) = (allowed + before.len(), kept + after.len());
    }
    let tried = seeds as usize * USERS.len() * TOPICS.len() * 2;
    println!("of {tried} attempts, Mosquitto has allowed {allowed}, and KeelMQ {kept}");
    if seeds >= DEFAULT_SEEDS {
        assert!(allowed * 5 > tried && allowed * 5 < tried * 4 && kept * 4 > allowed * 3);
    }
}

/// Whether a note says that one of the user's roles is narrowed.
fn is_noted(file: &str, user: &str) -> bool {
    let converted = dynamic_security::read(file.as_bytes()).unwrap();
    let roles = converted.rows.iter().find_map(|row| match row {
        Row::User(name, it) if **name == *user => Some(&it.roles),
        _ => None,
    });
    let parts = roles.unwrap().iter().flat_map(|role| role.split('+').chain([&**role]));
    let names = Vec::from_iter(parts.map(|role| format!("\"{role}")));
    converted.notes.iter().any(|note| {
        names.iter().any(|name| note.contains(name))
            && ["also stops", "no longer reads", "plain text"].iter().any(|it| note.contains(it))
    })
}

fn generate(rng: &mut Rng) -> Value {
    let acl = |kind: &str, topic: &str| json!({"acltype": kind, "topic": topic, "allow": true});
    let mut roles = Vec::from_iter(ROLES.map(|name| json!({"rolename": name, "acls": acls(rng)})));
    roles.push(json!({"rolename": "root", "acls": [acl(TYPES[0], "#"), acl(TYPES[0], "$app/#")]}));
    roles.push(json!({"rolename": END, "acls": [acl(TYPES[1], END), acl(TYPES[3], END)]}));
    let mut clients = vec![client("root", vec![json!({"rolename": "root"})])];
    for user in USERS {
        let mut roles = some(rng, "rolename", &ROLES);
        roles.push(json!({"rolename": END, "priority": 100}));
        clients.push(client(user, roles));
    }
    let groups = ["g1", "g0"].map(|name| {
        let (roles, clients) = (some(rng, "rolename", &ROLES), some(rng, "username", &USERS));
        json!({"groupname": name, "roles": roles, "clients": clients})
    });
    let [send, receive, subscribe] = [25, 70, 25].map(|percent| rng.u8(..100) < percent);
    let defaults =
        json!({"publishClientSend": send, "publishClientReceive": receive, "subscribe": subscribe});
    json!({"defaultACLAccess": defaults, "clients": clients, "groups": groups, "roles": roles})
}

fn acls(rng: &mut Rng) -> Vec<Value> {
    let mut pick = || (rng.choice(TYPES).unwrap(), rng.choice(FILTERS).unwrap());
    let mut kinds = Vec::from_iter(BTreeSet::from_iter((0..6).map(|_| pick())));
    rng.shuffle(&mut kinds);
    let denials = rng.choice([0, 15, 40]).unwrap();
    let acl = |(kind, topic)| {
        let (allow, priority) = (rng.u8(..100) >= denials, rng.i8(-1..2));
        json!({"acltype": kind, "topic": topic, "allow": allow, "priority": priority})
    };
    kinds.into_iter().map(acl).collect()
}

/// Some of the names in any order, with or without a priority.
fn some(rng: &mut Rng, key: &str, names: &[&str]) -> Vec<Value> {
    let mut names = names.to_vec();
    rng.shuffle(&mut names);
    names.truncate(rng.usize(..4));
    let entry = |name| match rng.i8(-2..2) {
        -2 => json!({key: name}),
        priority => json!({key: name, "priority": priority}),
    };
    names.into_iter().map(entry).collect()
}

/// Its password is its name.
fn client(name: &str, roles: Vec<Value>) -> Value {
    let (salt, mut hash) = ([7; 12], [0; 64]);
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA512, NonZeroU32::MIN, &salt, name.as_bytes(), &mut hash);
    let [salt, hash] = [&salt[..], &hash[..]].map(|bytes| BASE64_STANDARD.encode(bytes));
    json!({"username": name, "password": hash, "salt": salt, "iterations": 1, "roles": roles})
}

/// Each user publishes to every topic, and then reads through every filter that it may subscribe to.
async fn rights(address: SocketAddr) -> BTreeSet<Right> {
    let target = format!("mqtt://{address}").parse().unwrap();
    let connect = async |user| {
        let connect = Connect::new(Version::V5, user).login(user, user);
        let mut client = Client::connect(&target, connect).await.unwrap();
        client.timeout = PATIENCE;
        client
    };
    let (mut rights, mut readers) = (BTreeSet::new(), Vec::new());
    for user in USERS {
        let mut client = connect(user).await;
        for topic in TOPICS {
            if client.try_publish(Publish::new(topic, "").qos(1)).await.unwrap() < 0x80 {
                rights.insert((user, "publish", topic.into()));
            }
        }
        readers.push((user, client));
    }
    for (_, client) in &mut readers {
        for filter in TOPICS.into_iter().chain(FILTERS).chain([END]) {
            client.subscribe_with(Subscribe::new(filter, 0)).await.unwrap();
        }
    }
    let mut root = connect("root").await;
    for topic in TOPICS.into_iter().chain([END]) {
        root.publish(Publish::new(topic, "root").qos(1)).await.unwrap();
    }
    for (user, mut client) in readers {
        loop {
            match client.receive().await.unwrap() {
                message if message.topic == END => break,
                message => rights.insert((user, "read", message.topic)),
            };
        }
    }
    rights
}
