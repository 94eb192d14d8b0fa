use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use keelmq_conformance::client::Client;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Publish, Version};

use crate::harness::{Authority, Broker, PATIENCE, eventually};
use crate::site::*;

#[tokio::test]
async fn a_user_who_is_deleted_or_has_a_new_password_is_disconnected_and_told_why() {
    let mut broker = setup(&format!("{USERS}auth.allow_anonymous = true"), "").start().await;
    let mut clients = Vec::new();
    for connect in [user("ann", ""), user("bob", ""), anonymous(""), user("root", "")] {
        clients.push(broker.connect(connect).await);
        clients.last_mut().unwrap().subscribe("#", 1).await.unwrap();
    }
    assert!(broker.setup.passwd(&["ann", "--delete"], "").status.success());
    assert!(broker.setup.passwd(&["bob"], "new").status.success());
    broker.setup.configure(USERS);
    reload(&mut broker).await;
    for (client, words) in
        clients.iter_mut().zip(["deleted", "password has changed", "needs a login"])
    {
        let (code, said) = farewell(client).await;
        assert!(code == NOT_AUTHORIZED && said.contains(words), "{code} {said}");
    }
    clients[3].ping().await.unwrap();
    assert_eq!(code(&broker, user("ann", "")).await, WRONG_PASSWORD);
    assert_eq!(code(&broker, user("bob", "")).await, WRONG_PASSWORD);
    assert_eq!(code(&broker, anonymous("").login("bob", "new")).await, 0);
}

#[tokio::test]
async fn a_new_acl_applies_to_those_who_are_connected_and_to_those_who_are_away() {
    let mut broker = setup(USERS, "pattern read %u\npattern read end").start().await;
    let mut ann = broker.connect(user("ann", "a")).await;
    let mut bob = broker.connect(user("bob", "b").persistent(600)).await;
    for client in [&mut ann, &mut bob] {
        client.subscribe("#", 1).await.unwrap();
    }
    bob.disconnect().await.unwrap();
    for (toml, readable, queued) in [(USERS_AND_ACL, &["ann"][..], 2), (USERS, &["ann", "bob"], 5)]
    {
        broker.setup.configure(toml);
        reload(&mut broker).await;
        publish(&broker, &["ann", "bob", "end"]).await;
        assert_eq!(topics_before(&mut ann, "end").await, readable);
        assert_eq!(broker.session("b").await.unwrap().queued, queued);
    }
}

#[tokio::test]
async fn a_file_that_has_come_out_empty_allows_nothing_and_gets_a_warning() {
    let mut broker = setup(USERS, "").start().await;
    broker.setup.write("passwd", "# exported\n");
    reload(&mut broker).await;
    broker.logged(&["WARN", "auth.password_file has no entries"]).await;
    assert_eq!(code(&broker, user("ann", "")).await, WRONG_PASSWORD);
}

#[tokio::test]
async fn a_bad_config_changes_nothing_and_says_why() {
    let mut broker = setup(USERS, "topic raed a").start().await;
    let mut ann = broker.connect(user("ann", "")).await;
    write_users(&broker.setup.path("passwd"), &["eve"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let listeners = "[[listeners]]\n[[listeners]]\n[[listeners]]\n";
    for (mistake, cause) in [
        ("limits.max_inflihgt = 1".into(), "did you mean limits.max_inflight"),
        ("auth.acl_file = 'acl'".into(), "acl:1:"),
        ("auth.jwt.key_file = 'missing'".into(), "auth.jwt.key_file"),
        (format!("{listeners}tls = {{ cert = 'acl', key = 'acl' }}"), "listeners[2].tls"),
        (format!("{listeners}bind = '{}'", taken.local_addr().unwrap()), "listeners[2].bind"),
    ] {
        broker.setup.configure(&format!("{USERS}log.level = 'debug'\n{mistake}"));
        let outcome = try_reload(&mut broker).await;
        assert!(outcome.has_all(&["not reloaded", cause]), "{outcome:?}");
        ann.ping().await.unwrap();
        assert_eq!(code(&broker, user("eve", "")).await, WRONG_PASSWORD);
    }
    assert!(Client::open(&listener(&broker, 1), Version::V5).await.is_err());
    assert!(broker.lines_with(&["DEBUG"]).is_empty());
}

#[tokio::test]
async fn limits_and_the_log_level_change_and_fixed_keys_are_named() {
    let mut broker = setup(USERS, "").start().await;
    let mut ann = broker.connect(user("ann", "a").persistent(600)).await;
    ann.subscribe("#", 1).await.unwrap();
    ann.disconnect().await.unwrap();
    let limits = "limits = { max_queue_messages = 1, max_packet_size = 1000 }";
    let fixed = "storage.durability = 'os'\nnode.workers = 7";
    broker.setup.configure(&format!("{USERS}{limits}\n{fixed}\nlog.level = 'debug'"));
    reload(&mut broker).await;

    let warning = broker.logged(&["need a restart"]).await;
    assert_eq!(warning.fields["keys"], "node.workers, storage.durability");
    let bob = broker.connect(user("bob", "b")).await;
    assert_eq!(bob.connack.properties.maximum_packet_size(), Some(1000));
    broker.logged(&["DEBUG", "connected"]).await;
    publish(&broker, &["1", "2"]).await;
    assert_eq!(broker.session("a").await.unwrap().queued, 1);
}

#[tokio::test]
async fn listeners_open_and_close_while_those_that_stay_keep_their_clients() {
    let mut broker = Broker::start("").await;
    let mut stayer = broker.connect(anonymous("")).await;
    broker.setup.configure("[[listeners]]\n[[listeners]]\ntransport = 'websocket'");
    reload(&mut broker).await;
    let added = listener(&broker, 1);
    let mut visitor = knock(&added, anonymous("")).await;
    visitor.publish(Publish::new("a", "").qos(1)).await.unwrap();

    broker.setup.configure("");
    reload(&mut broker).await;
    assert_eq!(farewell(&mut visitor).await, (0x8B, "the listener has been removed".into()));
    let is_closed = async || Client::open(&added, Version::V5).await.err().ok_or("it is open");
    eventually("the port to close", is_closed).await;
    stayer.ping().await.unwrap();
    assert_eq!(code(&broker, anonymous("")).await, 0);
}

#[tokio::test]
async fn a_port_moves_between_one_address_and_all() {
    let mut broker = setup(USERS, "").start().await;
    let (port, local) = (broker.setup.address(0).port(), broker.target());
    let other: Target = format!("mqtt://127.0.0.2:{port}").parse().unwrap();
    for (host, takes_other) in [("0.0.0.0", true), ("127.0.0.1", false), ("0.0.0.0", true)] {
        broker.setup.configure(&format!("{USERS}[[listeners]]\nbind = '{host}:{port}'"));
        reload(&mut broker).await;
        eventually("the old socket to close", async || {
            let is_open = Client::open(&other, Version::V5).await.is_ok();
            (is_open == takes_other).then_some(()).ok_or("it has not")
        })
        .await;
        eventually("the new socket", async || Client::connect(&local, user("ann", "")).await).await;
    }
}

#[tokio::test]
async fn a_listener_takes_up_another_certificate_and_then_demands_one() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let mut broker = Broker::start(&format!("[[listeners]]\n{}", old.server().toml())).await;
    let url = broker.setup.url(0);
    let trusting = |authority: &Authority| Target::new(&url, &authority.options(None)).unwrap();
    let mut stayer = knock(&trusting(&old), anonymous("")).await;

    let renewed = format!("[[listeners]]\n{}", new.server().toml());
    broker.setup.configure(&renewed);
    reload(&mut broker).await;
    eventually("the new certificate", async || {
        Client::connect(&trusting(&new), anonymous("")).await
    })
    .await;
    stayer.ping().await.unwrap();

    fs::copy(new.cert(), broker.setup.path("ca.pem")).unwrap();
    broker.setup.configure(&format!("{renewed}tls.client_ca = 'ca.pem'"));
    reload(&mut broker).await;
    assert!(farewell(&mut stayer).await.1.contains("needs a client certificate"));
}

#[tokio::test]
async fn reloads_do_not_put_off_the_expiry_of_a_session() {
    let mut broker = setup(USERS_AND_ACL, "").start().await;
    let ann = broker.connect(user("ann", "a").persistent(3)).await;
    let left = Instant::now();
    ann.disconnect().await.unwrap();
    while broker.session("a").await.is_some() {
        assert!(left.elapsed() < PATIENCE, "it has not expired");
        reload(&mut broker).await;
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    assert!(left.elapsed() >= Duration::from_millis(2900));
}
