use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router};
use keelmq_conformance::wire::Publish;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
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

/// Answers each request with the text of its password, and hangs up. Counts the requests.
async fn parrot() -> (SocketAddr, Arc<AtomicUsize>) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, count) = (socket.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = count.clone();
    tokio::spawn(async move {
        while let Ok((mut tcp, _)) = socket.accept().await {
            let mut request = String::new();
            let login: Value = loop {
                let mut chunk = vec![0; 4096];
                let len = tcp.read(&mut chunk).await.unwrap();
                assert_ne!(len, 0, "the request is cut short");
                request += str::from_utf8(&chunk[..len]).unwrap();
                let body = request.split_once("\r\n\r\n").unwrap_or_default().1;
                if let Ok(login) = serde_json::from_str(body) {
                    break login;
                }
            };
            counter.fetch_add(1, Ordering::Relaxed);
            let response =
                login["password"].as_str().unwrap().replace("PADDING", &" ".repeat(70_000));
            _ = tcp.write_all(response.as_bytes()).await;
        }
    });
    (address, count)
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

#[tokio::test]
async fn https_does_not_trust_what_an_expired_authority_or_a_device_has_signed() {
    let expired = Authority::new("expired");
    expired.redate(-3 * 86_400);
    let device = Authority::with("device", None, &["basicConstraints=CA:FALSE"]);
    for (issuer, cause) in [(expired, "has expired"), (device, "may not sign others")] {
        let address = behind_tls(service().await.0, issuer.server()).await;
        let toml =
            format!("[auth.http]\nurl = 'https://{address}/login'\nca_file = {:?}", issuer.cert());
        let broker = Broker::start(&toml).await;
        assert_eq!(code(&broker, user("200", "")).await, UNAVAILABLE);
        broker.logged(&["auth.http.url", cause]).await;
    }
}

#[tokio::test]
async fn only_a_clear_yes_in_a_200_admits_and_only_that_is_remembered() {
    let yeses = [
        "",
        "ok",
        "OK\n",
        "allow",
        "allow administrator management",
        r#"{"result":"allow"}"#,
        r#"{"result":"allow","is_superuser":false,"client_attrs":{"a":"b"},"acl":null}"#,
        r#"{"result":"ok"}"#,
        r#"{"ok":true}"#,
        r#"{"Ok":true,"Error":""}"#,
    ];
    let noes = [
        "deny",
        r#"{"result":"deny"}"#,
        r#"{"result":"ignore"}"#,
        r#"{"ok":false,"error":"no"}"#,
        r#"{"ok":"true"}"#,
    ];
    let unclear = [
        "<html><form>Sign in to allow access</form></html>",
        "not ok",
        "allow nobody",
        "{}",
        r#"["allow"]"#,
        r#"{"result":"allow""#,
        r#"{"result":"allow"}{"result":"deny"}"#,
        r#"{"result":"deny","result":"allow"}"#,
        r#"{"result":"allow","Result":"allow"}"#,
        r#"{"result":"allow","ok":false}"#,
        r#"{"ok":true,"error":"wrong password"}"#,
        r#"{"ok":true,"authenticated":false}"#,
        r#"{"result":"allow","expire_at":1}"#,
        r#"{"result":"allow","acl":[]}"#,
        "okPADDING",
    ];
    let whole = |body| format!("\r\n{body}");
    let cut_short = [
        "Content-Length: 4\r\n\r\n",
        "Content-Length: 9\r\n\r\nok",
        "Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n",
    ];
    let (address, requests) = parrot().await;
    let broker = asking(address, "").await;
    for (rests, expected) in [
        (&yeses.map(whole)[..], 0),
        (&noes.map(whole), WRONG_PASSWORD),
        (&unclear.map(whole), UNAVAILABLE),
        (&cut_short.map(String::from), UNAVAILABLE),
    ] {
        for rest in rests {
            let connect = anonymous("a")
                .login("ann", format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{rest}"));
            for _ in 0..2 {
                assert_eq!(code(&broker, connect.clone()).await, expected, "{rest}");
            }
            assert_eq!(
                requests.swap(0, Ordering::Relaxed),
                if expected == 0 { 1 } else { 2 },
                "{rest}"
            );
        }
    }
    broker.logged(&["WARN", "auth.http.url", "the field expire_at"]).await;
    assert!(broker.lines_with(&["Sign in"]).is_empty());
}

#[tokio::test]
async fn a_name_that_a_client_has_chosen_cannot_span_the_levels_of_a_pattern() {
    let (address, _) = parrot().await;
    for (acl, expected) in [("pattern home/%u/#", NOT_AUTHORIZED), ("pattern home/%c/#", 0)] {
        let toml = format!("{USERS_AND_ACL}auth.http.url = 'http://{address}'");
        let broker = setup(&toml, acl).start().await;
        let yes = "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n";
        assert_eq!(code(&broker, anonymous("").login("eve", yes)).await, 0);
        assert_eq!(code(&broker, anonymous("").login("ann/safe", yes)).await, expected);
    }
}

#[tokio::test]
async fn the_service_may_name_a_tenant_and_rights() {
    let (address, _) = parrot().await;
    let broker =
        Broker::start(&format!("auth.users = true\nauth.http.url = 'http://{address}'")).await;
    let login = |user: &str, id: &str, mut answer: Value| {
        answer["result"] = "allow".into();
        anonymous(id).login(user, format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{answer}"))
    };
    let terms =
        json!({"tenant": "acme", "publish": ["d/%c/#"], "subscribe": "d/#", "deny": ["d/+/no"]});
    // The second login is answered from the cache.
    for _ in 0..2 {
        let mut client = broker.connect(login("ann", "p", terms.clone())).await;
        assert!(broker.session("$tenant/acme/p").await.is_some());
        for (topic, is_denied) in [("d/p/yes", false), ("d/p/no", true), ("d/q/yes", true)] {
            let answer = client.try_publish(Publish::new(topic, "").qos(1)).await.unwrap();
            assert_eq!(answer == NOT_AUTHORIZED, is_denied, "{topic}");
        }
    }
    for unclear in [
        json!({"tenant": "a/b"}),
        json!({"tenant": 7}),
        json!({"publish": ["#/a"]}),
        json!({"deny": true}),
    ] {
        assert_eq!(code(&broker, login("ann", "p", unclear)).await, UNAVAILABLE);
    }
    // The service has no say on a stored user.
    assert_eq!(broker.request("PUT", "users/bob", Some(&json!({}))).await.0, 200);
    assert_eq!(code(&broker, login("bob", "b", json!({}))).await, WRONG_PASSWORD);
}
