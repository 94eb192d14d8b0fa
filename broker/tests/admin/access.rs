//! Who gets in: the open health checks, the two tokens and TLS.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use keelmq_conformance::wire::Version;
use serde_json::{Value, json};

use crate::harness::{Authority, Broker, Setup, Stop, command, eventually, messages, persistent};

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
    for path in ["/metrics", "/api/v1/openapi.json", "/api/v1/sessions/known", "/api/v1/none"] {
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
async fn a_token_that_is_damaged_in_the_data_folder_is_replaced() {
    let mut broker = Broker::start("").await;
    for damaged in [&b""[..], &[0; 49], &[0xff; 49]] {
        broker.stop(Stop::Term).await;
        fs::write(broker.setup.data_dir().join("admin.token"), damaged).unwrap();
        broker.resume().await;
        broker.logged(&["admin.token is damaged"]).await;
        assert!(broker.setup.keelmq(&["status"]).await.status.success());
    }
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
async fn a_reload_revokes_tokens_that_were_replaced_or_deleted() {
    let setup = Setup::new("admin.read_only_token_file = 'viewer'");
    setup.write("viewer", "old");
    let mut broker = setup.start().await;
    let leaked = format!("Bearer {}", broker.token());
    broker.setup.write("viewer", "");
    assert_eq!(broker.request("POST", "reload", None).await.0, 409);
    assert_eq!(broker.http_get("/metrics", Some("Bearer old")).await.0, 200);

    broker.setup.write("viewer", "new");
    fs::remove_file(broker.setup.token_file()).unwrap();
    broker.signal(rustix::process::Signal::HUP);
    broker.logged(&["reloaded the config"]).await;
    let fresh = format!("Bearer {}", broker.token());
    for (bearer, code) in [("Bearer old", 401), (&leaked, 401), ("Bearer new", 200), (&fresh, 200)]
    {
        assert_eq!(broker.http_get("/metrics", Some(bearer)).await.0, code, "{bearer}");
    }
}

#[tokio::test]
async fn the_admin_listener_can_be_turned_off() {
    let broker = Broker::start("admin.enabled = false").await;
    broker.client("served").await;
    assert!(TcpStream::connect(broker.setup.admin_address()).is_err());
}

#[tokio::test]
async fn the_read_only_token_reads_all_and_changes_nothing() {
    let broker = Broker::start("").await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    broker.publish(messages("jobs", 1, 0..3).map(|job| job.retain())).await;
    let token = fs::read_to_string(broker.setup.data_dir().join("read-only.token")).unwrap();
    let bearer = format!("Bearer {}", token.trim());
    assert_eq!(broker.http_get("/metrics", Some(&bearer)).await.0, 200);
    let (_, status) = broker.http_get("/api/v1/status", Some(&bearer)).await;
    assert_eq!(serde_json::from_str::<Value>(&status).unwrap()["read_only"], true);
    assert_eq!(broker.call("GET", "status").await["read_only"], false);

    let (document, mut changes) = (broker.call("GET", "openapi.json").await, 0);
    for (path, item) in document["paths"].as_object().unwrap() {
        let path = format!("/api/v1{}?filter=jobs", path.replace("{client_id}", "away"));
        let path = path.replace(['{', '}'], "");
        for method in item.as_object().unwrap().keys().map(|it| it.to_uppercase()) {
            let body = json!({ "topic": "jobs" });
            let body = (method == "POST").then_some(&body);
            let code = broker.http(&method, &path, Some(&bearer), body).await.status().as_u16();
            assert_eq!(code == 403, method != "GET", "{method} {path} gave {code}");
            assert_ne!(code, 401, "{method} {path}");
            changes += usize::from(method != "GET");
        }
    }
    assert!(changes >= 8, "{changes}");
    let status = broker.status().await;
    assert_eq!((status.sessions, status.queued, status.retained), (1, 3, 1));
    broker.logged(&["admin request", "DELETE", "/backlog/away", "403", "127.0.0.1"]).await;
}

#[tokio::test]
async fn the_two_tokens_must_differ() {
    let setup = Setup::new("admin.token_file = 'token'\nadmin.read_only_token_file = 'token'");
    setup.write("token", "one and the same");
    assert!(setup.refusal().await.contains("admin.read_only_token_file"));
    assert_eq!(setup.keelmq(&["check"]).await.status.code(), Some(1));
}

#[tokio::test]
async fn with_tls_it_speaks_only_https_and_takes_up_a_new_certificate() {
    let (first, second) = (Authority::new("first"), Authority::new("second"));
    let setup = Setup::new("admin.tls = { cert = 'cert.pem', key = 'key.pem' }");
    assert!(setup.refusal().await.contains("admin.tls.cert"));
    let install = |setup: &Setup, authority: &Authority| {
        let issued = authority.server();
        setup.write("cert.pem", fs::read(issued.cert).unwrap());
        setup.write("key.pem", fs::read(issued.key).unwrap());
    };
    install(&setup, &first);
    let keyless = Setup::new(&format!("admin.tls.cert = {:?}", setup.path("cert.pem")));
    assert!(keyless.refusal().await.contains("admin.tls.key"));
    let broker = setup.start().await;
    let curl = |scheme: &str, authority: &Authority| {
        let url = format!("{scheme}://{}/healthz", broker.setup.admin_address());
        let mut curl = command("curl");
        curl.args(["--silent", "--noproxy", "*", &url, "--cacert"]).arg(authority.cert());
        curl.output().unwrap().stdout == b"ok\n"
    };
    assert!(curl("https", &first) && !curl("https", &second) && !curl("http", &first));
    assert!(broker.setup.keelmq(&["status"]).await.status.success());

    install(&broker.setup, &second);
    eventually("the new certificate", async || curl("https", &second).then_some(()).ok_or(()))
        .await;
    // On another machine there is no config, and no key.
    let status_trusting = |cert| {
        let mut status = command(env!("CARGO_BIN_EXE_keelmq"));
        status.env("KEELMQ_ADMIN__BIND", broker.setup.admin_address().to_string());
        status.env("KEELMQ_ADMIN__TOKEN_FILE", broker.setup.token_file());
        status.env("KEELMQ_ADMIN__TLS__CERT", cert).arg("status").output().unwrap()
    };
    assert!(status_trusting(broker.setup.path("cert.pem")).status.success());
    let refused = status_trusting(first.server().cert);
    let complaint = String::from_utf8_lossy(&refused.stderr);
    assert!(complaint.contains("not the configured certificate"), "{refused:?}");
}
