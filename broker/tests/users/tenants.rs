use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Property, Publish, Subscribe, Version, Will};
use serde_json::{Value, json};

use crate::bans::{token, with_tokens};
use crate::harness::{Broker, Stop};
use crate::site::*;

/// The listeners are for no tenant, for `acme` and for `zeta`.
const LISTENERS: &str =
    "[[listeners]]\n[[listeners]]\ntenant = 'acme'\n[[listeners]]\ntenant = 'zeta'\n";

async fn enter(broker: &Broker, listener: usize, connect: Connect) -> Client {
    let client = knock(&broker.setup.url(listener).parse().unwrap(), connect).await;
    assert_eq!(client.connack.reason, 0);
    client
}

fn named(client_id: &str) -> Connect {
    Connect::new(Version::V5, client_id)
}

async fn suback(client: &mut Client, filter: &str) -> u8 {
    client.subscribe_with(Subscribe::new(filter, 1)).await.unwrap().reasons[0]
}

async fn expect(client: &mut Client, topic: &str, payload: &str) {
    let message = client.receive().await.unwrap();
    assert_eq!((&*message.topic, &*message.text()), (topic, payload));
}

#[tokio::test]
async fn each_tenant_has_its_own_ids_sessions_retained_messages_groups_wills_and_delays() {
    let mut broker = Broker::start(LISTENERS).await;
    let mut devices = Vec::new();
    for listener in 0..3 {
        let will = Will::new("will", listener.to_string()).qos(1);
        let mut reader = enter(&broker, listener, named("reader").persistent(3600)).await;
        for filter in ["will", "later", "$share/g/job"] {
            assert_eq!(reader.subscribe(filter, 1).await.unwrap(), 1);
        }
        reader.disconnect().await.unwrap();
        devices.push(enter(&broker, listener, named("device").will(will)).await);
    }
    for (listener, device) in devices.iter_mut().enumerate() {
        let message = |topic| Publish::new(topic, listener.to_string()).qos(1);
        device.publish(message("state").retain()).await.unwrap();
        device.publish(message("job")).await.unwrap();
        device.publish(message("$delayed/1/later")).await.unwrap();
    }
    broker.restart(Stop::Kill).await;

    for listener in 0..3 {
        let mut reader = enter(&broker, listener, named("reader").persistent(3600)).await;
        let messages = reader.receive_many(3).await.unwrap();
        let mut got =
            Vec::from_iter(messages.iter().map(|it| format!("{} {}", it.topic, it.text())));
        got.sort();
        assert_eq!(got, ["job", "later", "will"].map(|topic| format!("{topic} {listener}")));
        reader.subscribe("#", 1).await.unwrap();
        expect(&mut reader, "state", &listener.to_string()).await;
        publish(&mut reader, &["last"]).await;
        assert_eq!(topics_before(&mut reader, "last").await, [""; 0]);
        assert_eq!(reader.unsubscribe("$share/g/job").await.unwrap().reasons, [0]);
    }
}

#[tokio::test]
async fn a_tenant_has_its_own_events_and_no_wildcard_shows_them() {
    let broker = Broker::start(LISTENERS).await;
    let mut watchers = Vec::new();
    for listener in 0..3 {
        let mut watcher = enter(&broker, listener, named("watcher")).await;
        watcher.subscribe("$SYS/events/connected", 0).await.unwrap();
        watchers.push(watcher);
    }
    let mut all = enter(&broker, 1, named("all")).await;
    all.subscribe("#", 0).await.unwrap();
    all.subscribe("$SYS/broker/#", 0).await.unwrap();
    let event = async |watcher: &mut Client| {
        let message = watcher.receive().await.unwrap();
        assert_eq!(message.topic, "$SYS/events/connected");
        serde_json::from_slice::<Value>(&message.payload).unwrap()["client_id"].clone()
    };
    assert_eq!(event(&mut watchers[1]).await, "all");
    for (listener, watcher) in watchers.iter_mut().enumerate().rev() {
        let assigned =
            enter(&broker, listener, named("")).await.connack.properties.assigned_client_id();
        assert_eq!(event(watcher).await, assigned.filter(|id| id.starts_with("keelmq")).unwrap());
    }
    let forged = all.try_publish(Publish::new("$SYS/events/connected", "").qos(1)).await;
    assert_eq!(forged.unwrap(), NOT_AUTHORIZED);
    all.publish(Publish::new("$own/x", "x").qos(1).retain()).await.unwrap();
    all.subscribe("+/x", 0).await.unwrap();
    publish(&mut all, &["last"]).await;
    assert_eq!(topics_before(&mut all, "last").await, [""; 0]);
    all.subscribe("$own/#", 0).await.unwrap();
    expect(&mut all, "$own/x", "x").await;
}

#[tokio::test]
async fn nobody_names_a_tenant_without_a_rule() {
    let streams = "[[streams]]\nname = 'log'\nfilter = '#'\ntenant = 'acme'";
    let broker = Broker::start(&format!("{LISTENERS}{streams}")).await;
    let mut inside = enter(&broker, 1, named("inside")).await;
    inside.subscribe("#", 1).await.unwrap();
    for listener in [0, 2] {
        let will = Will::new("$tenant/acme/will", "x").qos(1).retain();
        let mut other = enter(&broker, listener, named("other").will(will)).await;
        for topic in
            ["$tenant/acme/x", "$delayed/0/$tenant/acme/x", "$tenant/acme", "$tenant/acme/"]
        {
            let refusal = other.try_publish(Publish::new(topic, "x").qos(1)).await;
            assert_eq!(refusal.unwrap(), NOT_AUTHORIZED, "{topic}");
        }
        for prefix in ["", "$share/g/", "$queue/", "$replay/earliest/"] {
            for pattern in ["$tenant/#", "$tenant/acme/#", "$tenant/+/x", "$tenant/none/#"] {
                let refusal = suback(&mut other, &format!("{prefix}{pattern}")).await;
                assert_eq!(refusal, NOT_AUTHORIZED, "{prefix}{pattern}");
            }
        }
        assert_eq!(suback(&mut other, "$share/$tenant:acme:g/#").await, 0x8F);
        assert_eq!(suback(&mut other, "$replay/earliest/#").await, 0x8F);
        let target = broker.setup.url(listener).parse().unwrap();
        assert_eq!(knock(&target, named("$tenant/acme/inside")).await.connack.reason, 0x85);
        enter(&broker, listener, named("other")).await;
    }
    publish(&mut inside, &["last"]).await;
    assert_eq!(topics_before(&mut inside, "last").await, [""; 0]);
    assert_eq!(inside.subscribe("$replay/earliest/#", 1).await.unwrap(), 1);
    expect(&mut inside, "last", "x").await;
}

#[tokio::test]
async fn an_explicit_rule_reaches_into_a_tenant() {
    let broker = Broker::start(USERS).await;
    let rules = json!({"publish": ["$tenant/acme/cmd/#"], "subscribe": ["#", "$tenant/+/data/#"]});
    put(&broker, "roles/backend", rules).await;
    let backend = add_user(&broker, "backend", json!({"roles": ["backend"]})).await;
    let mut backend = broker.connect(backend.login("b").persistent(60)).await;
    assert_eq!(backend.subscribe("$tenant/#", 1).await.unwrap(), 1);
    let mut pump = broker.connect(add_member(&broker, "pump", Some("acme")).await.login("p")).await;
    pump.subscribe("cmd/#", 1).await.unwrap();

    publish(&mut pump, &["private", "data/1"]).await;
    expect(&mut backend, "$tenant/acme/data/1", "x").await;
    publish(&mut backend, &["$tenant/acme/cmd/stop"]).await;
    expect(&mut pump, "cmd/stop", "x").await;

    // The same role within a tenant reaches into none.
    let inner = add_user(&broker, "inner", json!({"roles": ["backend"], "tenant": "zeta"})).await;
    let mut inner = broker.connect(inner.login("i")).await;
    assert_eq!(suback(&mut inner, "$tenant/acme/data/#").await, NOT_AUTHORIZED);
    let refusal = inner.try_publish(Publish::new("$tenant/acme/cmd/stop", "").qos(1)).await;
    assert_eq!(refusal.unwrap(), NOT_AUTHORIZED);
}

#[tokio::test]
async fn a_denial_that_names_a_tenant_covers_its_dollar_topics_too() {
    let broker = Broker::start(USERS).await;
    let rules = json!({"publish": ["$tenant/+/$private/#"], "deny": ["$tenant/acme/#"]});
    put(&broker, "roles/backend", rules).await;
    let backend = add_user(&broker, "backend", json!({"roles": ["backend"]})).await;
    let mut backend = broker.connect(backend.login("b")).await;
    publish(&mut backend, &["$tenant/zeta/$private/1"]).await;
    let refusal = backend.try_publish(Publish::new("$tenant/acme/$private/1", "").qos(1)).await;
    assert_eq!(refusal.unwrap(), NOT_AUTHORIZED);
}

#[tokio::test]
async fn without_stored_users_a_tokens_tenant_counts_only_if_the_config_says_so() {
    for (toml, id) in [("", "pump"), ("auth.jwt.tenant_claim = 'tenant'\n", "$tenant/acme/pump")] {
        let broker = with_tokens(toml).start().await;
        let _client = broker.connect(token("pump", json!({"sub": "eve", "tenant": "acme"}))).await;
        assert_eq!(broker.call("GET", "sessions").await["sessions"][0]["client_id"], id);
    }
}

#[tokio::test]
async fn a_tenant_follows_from_a_token_and_must_agree_with_the_listener() {
    let setup = with_tokens(&format!("{USERS}auth.acl_file = 'acl'\n{LISTENERS}"));
    setup.write("acl", "pattern data/%c");
    let broker = setup.start().await;
    let of = |tenant: Value| token("pump", json!({"sub": "eve", "tenant": tenant}));
    let mut client = enter(&broker, 0, of(json!("acme"))).await;
    client.publish(Publish::new("data/pump", "x").qos(1).retain()).await.unwrap();
    assert_eq!(client.try_publish(Publish::new("other", "").qos(1)).await.unwrap(), NOT_AUTHORIZED);
    let mut same = enter(&broker, 1, of(json!(null))).await;
    same.subscribe("#", 1).await.unwrap();
    expect(&mut same, "data/pump", "x").await;

    let (zeta, stored) =
        (broker.setup.url(2).parse().unwrap(), add_member(&broker, "ann", Some("acme")).await);
    for connect in [of(json!("acme")), stored.login("a")] {
        assert_eq!(knock(&zeta, connect).await.connack.reason, NOT_AUTHORIZED);
    }
    for invalid in [json!("a/b"), json!(""), json!(7), json!(["acme"])] {
        assert_eq!(code(&broker, of(invalid)).await, WRONG_PASSWORD);
    }
}

#[tokio::test]
async fn a_tenants_dead_letters_stay_in_it_under_its_own_names() {
    let queue = "[[queues]]\ntenant = 'acme'\ngroup = 'g'\nfilter = 'jobs/#'\ndead_letter = 'dead'";
    let broker = Broker::start(&format!("{LISTENERS}{queue}")).await;
    let mut outside = enter(&broker, 0, named("w")).await;
    outside.subscribe("#", 1).await.unwrap();
    let mut inside = enter(&broker, 1, named("w")).await;
    inside.subscribe("dead/#", 1).await.unwrap();
    inside
        .publish(Publish::new("jobs/1", "x").qos(1).with(Property::MessageExpiry(1)))
        .await
        .unwrap();

    let dead = inside.receive().await.unwrap();
    assert_eq!(dead.topic, "dead/jobs/1");
    assert!(dead.properties.0.contains(&Property::User("dead-letter-group".into(), "g".into())));
    publish(&mut outside, &["last"]).await;
    assert_eq!(topics_before(&mut outside, "last").await, [""; 0]);
}

#[tokio::test]
async fn a_name_that_is_too_long_with_its_tenant_is_refused() {
    let broker = Broker::start(LISTENERS).await;
    let (longest, target) = ("x".repeat(65_535), broker.setup.url(1).parse().unwrap());
    assert_eq!(knock(&target, named(&longest)).await.connack.reason, 0x85);
    assert_eq!(knock(&target, named("a").will(Will::new(&longest, ""))).await.connack.reason, 0x90);
    let mut client = enter(&broker, 1, named("a")).await;
    assert_eq!(
        client.try_publish(Publish::new(&longest, "x").qos(1).retain()).await.unwrap(),
        0x90
    );
    assert_eq!(suback(&mut client, &longest).await, 0x8F);
    let fitting = &longest["$tenant/acme/".len()..];
    client.subscribe(fitting, 1).await.unwrap();
    publish(&mut client, &[fitting]).await;
    expect(&mut client, fitting, "x").await;
}
