//! Health checks answer whatever other HTTP clients do.

use std::fs;
use std::net::SocketAddr;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::harness::{Authority, Broker, MIB, PATIENCE, Setup, command, each};

/// Were they served 64 at a time until each timed out, a health check would wait for five minutes.
const CROWD: usize = 2000;

/// Opens connections that send `bytes`, and read nothing.
async fn crowd(address: SocketAddr, count: usize, bytes: &[u8]) -> Vec<TcpStream> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut sockets = Vec::new();
    for _ in 0..count {
        let mut socket = TcpStream::connect(address).await.unwrap();
        // The broker may have closed it already.
        _ = socket.write_all(bytes).await;
        sockets.push(socket);
    }
    sockets
}

async fn expect_ok(broker: &Broker, paths: &[&str], authorization: Option<&str>) {
    for path in paths {
        let answer = timeout(PATIENCE, broker.http_get(path, authorization)).await;
        assert_eq!(answer.expect(path).0, 200, "{path}");
    }
}

#[tokio::test]
async fn a_crowd_without_a_token_keeps_nobody_out_and_holds_little() {
    let broker = Broker::start("").await;
    let (bearer, before) = (format!("Bearer {}", broker.token()), broker.rss_bytes());
    let tail = format!("GET /api/v1/tail?filter=a HTTP/1.1\r\nAuthorization: {bearer}\r\n\r\n");
    let mut tail = crowd(broker.setup.admin_address(), 1, tail.as_bytes()).await.remove(0);
    tail.read_u8().await.unwrap();
    for habit in [
        String::new(),
        format!("GET / HTTP/1.1\r\nCookie: {}", "x".repeat(60_000)),
        "POST /api/v1/publish HTTP/1.1\r\nContent-Length: 9999\r\n\r\n{".into(),
        "GET / HTTP/1.1\r\n\r\n".repeat(500),
    ] {
        let _crowd = crowd(broker.setup.admin_address(), CROWD, habit.as_bytes()).await;
        expect_ok(&broker, &["/healthz", "/readyz"], None).await;
        expect_ok(&broker, &["/metrics"], Some(&bearer)).await;
        let files = fs::read_dir(format!("/proc/{}/fd", broker.pid())).unwrap().count();
        assert!(files < 500, "{files} open files");
    }
    let growth = broker.peak_rss_bytes() - before;
    assert!(growth < 80 * MIB, "{} MiB", growth / MIB);

    broker.request("POST", "publish", Some(&json!({ "topic": "a", "payload": "alive" }))).await;
    let mut seen = Vec::new();
    while !seen.ends_with(b"alive") {
        seen.push(timeout(PATIENCE, tail.read_u8()).await.unwrap().expect("the tail goes on"));
    }
}

#[tokio::test]
async fn requests_with_a_token_that_never_end_keep_no_health_check_out() {
    let broker = Broker::start("").await;
    let bearer = format!("Bearer {}", broker.token());
    let upload = format!(
        "POST /api/v1/publish HTTP/1.1\r\nAuthorization: {bearer}\r\n\
         Content-Type: application/json\r\nContent-Length: 9999\r\n\r\n{{"
    );
    let stalled = crowd(broker.setup.admin_address(), CROWD, upload.as_bytes()).await;
    for authorization in [None, Some(&*bearer)] {
        expect_ok(&broker, &["/healthz", "/readyz"], authorization).await;
    }
    drop(stalled);
    expect_ok(&broker, &["/metrics"], Some(&bearer)).await;
}

#[tokio::test]
async fn large_uploads_take_turns_and_small_ones_pass_them() {
    let broker = Broker::start("").await;
    let head = format!(
        "POST /api/v1/publish HTTP/1.1\r\nAuthorization: Bearer {}\r\nExpect: 100-continue\r\n\
         Content-Type: application/json\r\nContent-Length: 30000000\r\n\r\n",
        broker.token()
    );
    // The broker answers `100 Continue` when it begins to read a body.
    let mut first = crowd(broker.setup.admin_address(), 2, head.as_bytes()).await;
    for upload in &mut first {
        timeout(PATIENCE, upload.read_u8()).await.unwrap().unwrap();
    }
    let mut third = crowd(broker.setup.admin_address(), 1, head.as_bytes()).await.remove(0);
    assert_eq!(broker.request("POST", "publish", Some(&json!({ "topic": "a" }))).await.0, 200);
    assert!(third.try_read(&mut [0]).is_err());
    drop(first);
    timeout(PATIENCE, third.read_u8()).await.unwrap().unwrap();
}

#[test]
fn unfinished_tls_handshakes_keep_no_health_check_out() {
    each([&[][..], &[0x16, 3, 1, 2, 0, 1]], async |start| {
        let authority = Authority::new("site");
        let issued = authority.server();
        let toml = format!("admin.tls = {{ cert = {:?}, key = {:?} }}", issued.cert, issued.key);
        let broker = Setup::new(&toml).start().await;
        let _crowd = crowd(broker.setup.admin_address(), CROWD, start).await;
        let url = format!("https://{}/readyz", broker.setup.admin_address());
        let mut curl = command("curl");
        curl.args(["--silent", "--max-time", "60", "--noproxy", "*", &url, "--cacert"]);
        assert_eq!(curl.arg(authority.cert()).output().unwrap().stdout, b"ready\n");
    });
}
