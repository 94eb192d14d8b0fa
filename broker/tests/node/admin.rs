//! The admin listener: health, its token, and what it says of sessions.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use keelmq_conformance::wire::{Connect, Property, Version};

use crate::harness::{Broker, Setup, Stop, expect_numbers, messages, persistent};

#[tokio::test]
async fn health_is_open_and_the_api_needs_the_token() {
    let broker = Broker::start("").await;
    for path in ["/healthz", "/readyz"] {
        assert_eq!(broker.http_get(path, None).await.0, 200);
    }
    let _client = broker.client("known").await;
    let token = broker.token();
    let wrong = [
        "Bearer".into(),
        format!("Bearer {}", &token[..token.len() - 1]),
        format!("Bearer {token}0"),
        format!("Basic {token}"),
        token.clone(),
    ];
    for path in ["/api/v1/status", "/api/v1/sessions/known", "/api/v1/sessions/unknown"] {
        assert_eq!(broker.http_get(path, None).await.0, 401);
        for header in &wrong {
            assert_eq!(broker.http_get(path, Some(header)).await.0, 401, "for {header}");
        }
    }
    assert!(broker.session("known").await.is_some());
    assert!(broker.session("unknown").await.is_none());
}

#[tokio::test]
async fn the_token_is_private_random_and_kept() {
    let mut broker = Broker::start("").await;
    let token = broker.token();
    let mode = fs::metadata(broker.setup.token_file()).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert!(token.len() >= 32 && token != Broker::start("").await.token());
    broker.restart(Stop::Kill).await;
    assert_eq!(broker.token(), token);
}

#[tokio::test]
async fn a_token_file_is_trimmed_and_must_hold_something() {
    let setup = Setup::new("admin.token_file = 'token'");
    assert!(setup.refusal().await.contains("token"));
    setup.write("token", " \n");
    assert!(setup.refusal().await.contains("token"));
    let file = setup.write("token", " chosen\r\n");
    fs::set_permissions(file, fs::Permissions::from_mode(0o644)).unwrap();
    let broker = setup.start().await;
    assert_eq!(broker.http_get("/api/v1/status", Some("Bearer chosen")).await.0, 200);
    broker.logged(&["WARN", "token"]).await;
}

#[tokio::test]
async fn the_admin_listener_can_be_turned_off() {
    let broker = Broker::start("admin.enabled = false").await;
    broker.client("served").await;
    assert!(TcpStream::connect(broker.setup.admin_address()).is_err());
}

#[tokio::test]
async fn a_session_s_figures_follow_its_queue() {
    const ID: &str = "plant 7/pump?#%\"<温>";
    let broker = Broker::start("").await;
    let connect = persistent(Version::V5, ID).with(Property::ReceiveMaximum(2));
    broker.subscribe_and_leave(connect.clone(), "jobs", 1).await;
    broker.publish(messages("jobs", 1, 0..5)).await;
    let away = broker.session_where(ID, |it| it.oldest_age_seconds >= Some(1.0)).await;
    assert_eq!((&*away.client_id, away.connected, away.persistent), (ID, false, true));
    assert_eq!((away.subscriptions, away.queued, away.queued_bytes), (1, 5, 50));
    assert_eq!((away.inflight, away.dropped), (0, 0));

    let mut client = broker.connect(connect).await;
    let back = broker.session_where(ID, |session| session.inflight >= 2).await;
    assert_eq!((back.connected, back.queued), (true, 5));
    expect_numbers(&mut client, 0..5).await;
    let done = broker.session_where(ID, |session| session.queued == 0).await;
    assert_eq!((done.queued_bytes, done.inflight, done.oldest_age_seconds), (0, 0, None));
}

#[tokio::test]
async fn the_status_sums_clean_and_persistent_sessions() {
    let broker = Broker::start("node.name = 'edge-1'").await;
    broker.subscribe_and_leave(persistent(Version::V311, "away"), "jobs", 1).await;
    let _here = broker.subscriber(persistent(Version::V5, "here"), "other", 1).await;
    let mut clean = broker.subscriber(Connect::new(Version::V5, "clean"), "other", 1).await;
    clean.publish_all(messages("jobs", 1, 0..3).map(|job| job.retain())).await.unwrap();
    let status = broker.status_where(|status| status.connections == 2).await;
    assert_eq!((&*status.node, &*status.version), ("edge-1", env!("CARGO_PKG_VERSION")));
    assert_eq!((status.sessions, status.subscriptions, status.retained), (3, 3, 1));
    assert_eq!((status.queued, status.queued_bytes, status.dropped), (3, 30, 0));

    let session = broker.session("clean").await.unwrap();
    assert_eq!((session.connected, session.persistent, session.subscriptions), (true, false, 1));
    clean.disconnect().await.unwrap();
    broker.status_where(|it| (it.connections, it.sessions, it.subscriptions) == (1, 2, 2)).await;
    assert!(broker.session("clean").await.is_none());
}
