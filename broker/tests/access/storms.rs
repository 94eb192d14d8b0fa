//! Many logins at once: what is hashed, for whom, and in which order.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::{Json, Router};
use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Packet, Publish, Version};
use rustix::process::Signal;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::harness::{Broker, PATIENCE, Setup, eventually};
use crate::site::*;

const HASHES: &str = "password_hashes_total";
const WAITING: &str = "logins_waiting";
const PINGREQ: [u8; 2] = [0xC0, 0];

/// The broker has at most this many threads that hash.
const MAX_HASHERS: u64 = 4;

/// Sends a CONNECT, and does not wait for the answer.
async fn begin(broker: &Broker, connect: Connect) -> Client {
    let mut client = Client::open(&broker.target(), Version::V5).await.unwrap();
    client.timeout = PATIENCE;
    client.send(connect).await.unwrap();
    client
}

async fn answer(client: &mut Client) -> u8 {
    match client.recv().await.unwrap() {
        Packet::Connack(connack) => connack.reason,
        other => panic!("{other} is no CONNACK"),
    }
}

async fn until(broker: &Broker, metric: &str, wanted: u64) {
    eventually(&format!("{metric} to be {wanted}"), async || match broker.metric(metric).await {
        value if value == wanted => Ok(()),
        value => Err(value),
    })
    .await;
}

/// Adds the user `slow`, whose hash takes an hour.
fn with_endless_hash(setup: Setup) -> Setup {
    let users = fs::read_to_string(setup.path("passwd")).unwrap();
    setup.write("passwd", format!("{users}slow:$7$4000000000$AAAA${}==", "A".repeat(86)));
    setup
}

#[tokio::test]
async fn a_result_serves_the_next_attempt_of_a_client_that_has_given_up() {
    let setup = Setup::new(USERS);
    assert!(setup.passwd(&["ann"], &password("ann")).status.success());
    let broker = setup.start().await;
    let attempts = [
        (anonymous("").login("ann", "wrong"), WRONG_PASSWORD),
        // The decoy for an unknown user is ann's hash.
        (anonymous("").login("stranger", password("ann")), WRONG_PASSWORD),
        (user("ann", ""), 0),
    ];
    for (hashes, (connect, expected)) in (1..).zip(attempts) {
        let impatient = begin(&broker, connect.clone()).await;
        until(&broker, HASHES, hashes).await;
        drop(impatient);
        for _ in 0..2 {
            assert_eq!(code(&broker, connect.clone()).await, expected);
        }
        assert_eq!(broker.metric(HASHES).await, hashes);
    }
}

#[tokio::test]
async fn a_fleet_that_gives_up_and_retries_gets_in_with_one_hash_each() {
    const DEVICES: u64 = 60;
    let setup = Setup::new(USERS);
    assert!(setup.passwd(&["d"], "secret").status.success());
    let line = fs::read_to_string(setup.path("passwd")).unwrap();
    setup.write("passwd", String::from_iter((0..DEVICES).map(|number| format!("{number}{line}"))));
    let broker = setup.start().await;
    let (target, mut fleet) = (Arc::new(broker.target()), JoinSet::new());
    // Three connections share each user.
    for number in (0..3 * DEVICES).map(|it| it % DEVICES) {
        let (target, connect) =
            (target.clone(), anonymous("").login(format!("{number}d"), "secret"));
        fleet.spawn(async move {
            for patience in (1..).map(|round| round * Duration::from_millis(50)) {
                if let Ok(client) = timeout(patience, knock(&target, connect.clone())).await {
                    return assert_eq!(client.connack.reason, 0);
                }
            }
        });
    }
    timeout(2 * PATIENCE, fleet.join_all()).await.unwrap();
    assert_eq!(broker.metric(HASHES).await, DEVICES);
}

#[tokio::test]
async fn nothing_is_hashed_for_clients_that_were_gone_before_they_were_read() {
    let mut broker = setup(&format!("{USERS}log.level = 'debug'"), "").start().await;
    broker.signal(Signal::STOP);
    for number in 0..40 {
        let mut client = begin(&broker, anonymous("gone").login("ann", number.to_string())).await;
        if number % 2 == 0 {
            client.send(PINGREQ.to_vec()).await.unwrap();
        }
    }
    broker.signal(Signal::CONT);
    let ended = async || (broker.lines_with(&["\"gone\""]).len() == 40).then_some(()).ok_or(());
    eventually("their connections to end", ended).await;
    assert_eq!(broker.metric(HASHES).await, 0);
}

#[tokio::test]
async fn a_client_that_hangs_up_leaves_the_line_whatever_it_has_sent() {
    let broker = with_endless_hash(setup(USERS, "")).start().await;
    let mut blockers = Vec::new();
    for number in 0..MAX_HASHERS {
        blockers.push(begin(&broker, anonymous("").login("slow", number.to_string())).await);
    }
    until(&broker, WAITING, MAX_HASHERS).await;
    let extras: [Option<Packet>; 3] =
        [None, Some(PINGREQ.to_vec().into()), Some(Publish::new("a", "").into())];
    for extra in extras {
        let mut client = begin(&broker, anonymous("").login("slow", "other")).await;
        until(&broker, WAITING, MAX_HASHERS + 1).await;
        if let Some(packet) = extra {
            client.send(packet).await.unwrap();
        }
        drop(client);
        until(&broker, WAITING, MAX_HASHERS).await;
    }
}

#[tokio::test]
async fn a_sensor_that_publishes_and_hangs_up_without_reading_is_heard() {
    let broker = setup(USERS, "").start().await;
    let mut watcher = broker.connect(user("root", "")).await;
    watcher.subscribe("#", 0).await.unwrap();
    // On a loaded machine, its first hash may take longer than the broker waits for it.
    eventually("its message", async || {
        let mut sensor = Client::open(&broker.target(), Version::V5).await.unwrap();
        sensor.queue(user("ann", ""));
        sensor.send(Publish::new("reading", "")).await.unwrap();
        drop(sensor);
        watcher.recv_within(Duration::from_secs(1)).await.unwrap().ok_or("none")
    })
    .await;
}

#[tokio::test]
async fn a_login_that_is_not_checked_in_time_is_told_so() {
    let toml = format!("{USERS}limits.connect_timeout = '300ms'");
    let broker = with_endless_hash(setup(&toml, "")).start().await;
    // On a loaded machine, the CONNECT itself may be too late.
    let refusal = eventually("a CONNACK", async || {
        let mut client = Client::open(&broker.target(), Version::V5).await.unwrap();
        client.handshake(user("slow", "")).await
    });
    assert_eq!(refusal.await.reason, 0x88);
    broker.logged(&["was not checked within"]).await;
    assert_eq!(broker.metric(WAITING).await, 0);
}

#[tokio::test]
async fn repeated_failures_are_slowed_and_the_right_password_still_works() {
    let broker = setup(USERS, "").start().await;
    for name in ["ann", "stranger"] {
        let started = Instant::now();
        for _ in 0..8 {
            assert_eq!(code(&broker, anonymous(name).login(name, "wrong")).await, WRONG_PASSWORD);
        }
        assert!(started.elapsed() >= Duration::from_millis(125 + 250 + 500));
    }
    assert_eq!(code(&broker, user("ann", "ann")).await, 0);
    assert_eq!(broker.metric(HASHES).await, 3);
}

#[tokio::test]
async fn a_password_that_was_wrong_works_once_the_file_has_it() {
    let mut broker = setup(USERS, "").start().await;
    let logins = [anonymous("").login("ann", "new"), anonymous("").login("eve", "new")];
    for connect in logins.clone() {
        assert_eq!(code(&broker, connect).await, WRONG_PASSWORD);
    }
    assert_eq!(code(&broker, user("ann", "")).await, 0);
    for name in ["ann", "eve"] {
        assert!(broker.setup.passwd(&[name], "new").status.success());
    }
    reload(&mut broker).await;
    for connect in logins {
        assert_eq!(code(&broker, connect).await, 0);
    }
    assert_eq!(code(&broker, user("ann", "")).await, WRONG_PASSWORD);
}

/// The user of each request to a login service, and the way to answer it.
type Requests = mpsc::UnboundedReceiver<(String, oneshot::Sender<StatusCode>)>;

async fn with_service(toml: &str) -> (Broker, Requests) {
    let (sender, requests) = mpsc::unbounded_channel();
    let ask = async move |Json(body): Json<Value>| {
        let (reply, status) = oneshot::channel();
        _ = sender.send((body["username"].as_str().unwrap().to_owned(), reply));
        status.await.unwrap_or(StatusCode::BAD_GATEWAY)
    };
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", socket.local_addr().unwrap());
    let router = Router::new().route("/", axum::routing::post(ask));
    tokio::spawn(axum::serve(socket, router).into_future());
    let toml = format!("{toml}\nauth.http = {{ url = '{url}', timeout = '1h' }}");
    (Broker::start(&toml).await, requests)
}

async fn next(requests: &mut Requests) -> (String, oneshot::Sender<StatusCode>) {
    timeout(PATIENCE, requests.recv()).await.unwrap().unwrap()
}

#[tokio::test]
async fn the_service_is_asked_once_for_a_client_that_gives_up_and_returns() {
    let (broker, mut requests) = with_service("log.level = 'debug'").await;
    let impatient = begin(&broker, user("ann", "a")).await;
    let (_, reply) = next(&mut requests).await;
    drop(impatient);
    broker.logged(&["disconnected", "\"a\""]).await;
    let mut returned = begin(&broker, user("ann", "a")).await;
    reply.send(StatusCode::NO_CONTENT).unwrap();
    assert_eq!(answer(&mut returned).await, 0);
    assert!(requests.is_empty());
}

#[tokio::test]
async fn a_good_login_passes_those_that_have_failed_behind_its_address() {
    let (broker, mut requests) = with_service("limits.connect_timeout = '1h'").await;
    let mut failed = begin(&broker, user("eve", "")).await;
    next(&mut requests).await.1.send(StatusCode::FORBIDDEN).unwrap();
    assert_eq!(answer(&mut failed).await, WRONG_PASSWORD);
    // These take all 32 requests that may be open.
    let (mut clients, mut open) = (Vec::new(), Vec::new());
    for _ in 0..32 {
        clients.push(begin(&broker, user("eve", "")).await);
        open.push(next(&mut requests).await.1);
    }
    // Ann is neither the oldest nor the newest.
    for name in ["eve", "eve", "ann", "eve", "eve"] {
        clients.push(begin(&broker, user(name, "")).await);
    }
    until(&broker, WAITING, 37).await;
    open.pop().unwrap().send(StatusCode::FORBIDDEN).unwrap();
    assert_eq!(next(&mut requests).await.0, "ann");
}
