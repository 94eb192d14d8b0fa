use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::harness::{Authority, Broker, Issued, eventually};
use crate::site::*;

const UNAVAILABLE: u8 = 0x88;

type Requests = Arc<Mutex<Vec<Value>>>;

/// Answers with the status code that is the user's name, and never if that is no number.
async fn service() -> (SocketAddr, Requests) {
    async fn answer(
        State(log): State<Requests>,
        headers: HeaderMap,
        Json(mut body): Json<Value>,
    ) -> StatusCode {
        body["authorization"] = headers.get("authorization").map(|it| it.to_str().unwrap()).into();
        log.lock().unwrap().push(body.clone());
        match body["username"].as_str().unwrap().parse() {
            Ok(status) => status,
            Err(_) => std::future::pending().await,
        }
    }
    let (socket, requests) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Requests::default());
    let address = socket.local_addr().unwrap();
    let router = Router::new().route("/login", axum::routing::post(answer));
    tokio::spawn(axum::serve(socket, router.with_state(requests.clone())).into_future());
    (address, requests)
}

async fn behind_tls(service: SocketAddr, issued: Issued) -> SocketAddr {
    let chain = vec![CertificateDer::from_pem_file(&issued.cert).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&issued.key).unwrap();
    #[expect(deprecated, reason = "ring is the broker's provider")]
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((tcp, _)) = socket.accept().await {
            if let Ok(mut tls) = acceptor.accept(tcp).await {
                let mut plain = TcpStream::connect(service).await.unwrap();
                tokio::spawn(async move { copy_bidirectional(&mut tls, &mut plain).await });
            }
        }
    });
    address
}

async fn asking(address: SocketAddr, more: &str) -> Broker {
    Broker::start(&format!("[auth.http]\nurl = 'http://{address}/login'\n{more}")).await
}

#[tokio::test]
async fn the_service_is_told_who_asks_and_its_status_decides() {
    let (address, requests) = service().await;
    let toml =
        format!("{USERS}auth.http = {{ url = 'http://{address}/login', token_file = 'token' }}");
    let setup = setup(&toml, "");
    setup.write("token", "abc\n");
    let broker = setup.start().await;
    assert_eq!(code(&broker, anonymous("").login("ann", "wrong")).await, WRONG_PASSWORD);
    assert_eq!(code(&broker, anonymous("\"a\"").login("200", "p\n")).await, 0);
    assert_eq!(code(&broker, anonymous("b").login("204", [0xff])).await, 0);
    let (address, authorization) = ("127.0.0.1", "Bearer abc");
    let expected = [
        json!({ "client_id": "\"a\"", "username": "200", "password": "p\n",
                "address": address, "authorization": authorization }),
        json!({ "client_id": "b", "username": "204", "password_base64": "/w==",
                "address": address, "authorization": authorization }),
    ];
    assert_eq!(*requests.lock().unwrap(), expected);
    for (statuses, refusal) in [(["401", "403"], WRONG_PASSWORD), (["302", "500"], UNAVAILABLE)] {
        for status in statuses {
            assert_eq!(code(&broker, user(status, "")).await, refusal);
        }
    }
    assert!(broker.lines_with(&["secret of"]).is_empty());
}

#[tokio::test]
async fn a_service_that_is_silent_or_down_lets_nobody_in() {
    let broker = asking(service().await.0, "timeout = '200ms'").await;
    assert_eq!(code(&broker, user("silence", "")).await, UNAVAILABLE);
    broker.logged(&["auth.http.timeout"]).await;

    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let broker = asking(closed.local_addr().unwrap(), "").await;
    assert_eq!(code(&broker, user("200", "")).await, UNAVAILABLE);
    broker.logged(&["Connection refused"]).await;
}

#[tokio::test]
async fn the_cache_holds_only_acceptances_and_is_bounded_in_size_and_time() {
    let (address, requests) = service().await;
    let asked = || requests.lock().unwrap().len();
    let broker = asking(address, "cache_entries = 2").await;
    for (connect, total) in [
        (user("200", "a"), 1),
        (user("200", "a"), 1),
        (anonymous("a").login("200", "other"), 2),
        (user("401", "a"), 3),
        (user("401", "a"), 4),
        (user("200", "a"), 4),
        (user("200", "b"), 5),
        (user("200", "a"), 6),
    ] {
        code(&broker, connect).await;
        assert_eq!(asked(), total);
    }
    let broker = asking(address, "cache_ttl = '200ms'").await;
    eventually("a second request", async || {
        assert_eq!(code(&broker, user("200", "a")).await, 0);
        (asked() == 8).then_some(()).ok_or("none")
    })
    .await;
}

#[tokio::test]
async fn https_trusts_only_the_given_authority() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let address = behind_tls(service().await.0, ours.server()).await;
    for (authority, expected) in [(ours, 0), (other, UNAVAILABLE)] {
        let toml = format!(
            "[auth.http]\nurl = 'https://{address}/login'\nca_file = {:?}",
            authority.cert()
        );
        assert_eq!(code(&Broker::start(&toml).await, user("200", "")).await, expected);
    }
}
