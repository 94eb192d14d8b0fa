//! What a web page from another site can do through its visitor's browser.

use keelmq_conformance::target::{Options, Stream, Target};
use keelmq_conformance::wire::{Connect, Packet, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::harness::{Authority, Broker, PATIENCE, Setup};
use crate::site::{enter, mutual, reload};
use crate::websocket::{BINARY, frame};

const NOT_AUTHORIZED: u8 = 5;
const LISTENER: &str = "transport = 'websocket'\norigins = ['https://App.example']\n";

/// Asks for a WebSocket as a page from `origin` that has reached the broker as `mqtt.example`. Also
/// returns the head of the response.
async fn upgrade(broker: &Broker, options: &Options, origin: &str) -> (Stream, String) {
    let target = Target::new(&broker.setup.url(0), options).unwrap();
    let request = format!(
        "GET / HTTP/1.1\r\nHost: mqtt.example:8080\r\nOrigin: {origin}\r\nUpgrade: websocket\r\n\
         Connection: Upgrade\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
         Sec-WebSocket-Version: 13\r\n\r\n"
    );
    let (mut stream, mut head) = (target.open_socket().await.unwrap(), String::new());
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
    while !head.ends_with("\r\n\r\n") {
        head.push(timeout(PATIENCE, stream.read_u8()).await.unwrap().unwrap().into());
    }
    (stream, head)
}

/// Returns the code of the CONNACK.
async fn log_in(stream: &mut Stream, connect: Connect) -> u8 {
    stream.write_all(&frame(BINARY, &Packet::from(connect).encode(Version::V311))).await.unwrap();
    stream.flush().await.unwrap();
    let mut connack = [0; 6];
    timeout(PATIENCE, stream.read_exact(&mut connack)).await.unwrap().unwrap();
    connack[5]
}

async fn code(broker: &Broker, options: &Options, origin: &str, connect: Connect) -> u8 {
    log_in(&mut upgrade(broker, options, origin).await.0, connect).await
}

fn anonymous() -> Connect {
    Connect::new(Version::V311, "")
}

#[tokio::test]
async fn loopback_admits_only_local_and_listed_pages_without_a_login() {
    let broker = Broker::start(&format!("[[listeners]]\n{LISTENER}")).await;
    for (origin, expected) in [
        ("http://localhost:3000", 0),
        ("https://127.0.0.1:8080", 0),
        ("http://[::1]", 0),
        ("https://app.example", 0),
        ("https://app.example:8443", NOT_AUTHORIZED),
        ("https://localhost.example", NOT_AUTHORIZED),
        ("http://mqtt.example:8080", NOT_AUTHORIZED),
        ("null", NOT_AUTHORIZED),
    ] {
        assert_eq!(
            code(&broker, &Options::default(), origin, anonymous()).await,
            expected,
            "{origin}"
        );
    }
    broker.logged(&["WARN", "origins", "https://localhost.example"]).await;
}

#[tokio::test]
async fn any_page_gets_in_with_a_password_or_where_the_operator_admits_anyone() {
    for (auth, connect) in [
        ("allow_anonymous = true", anonymous()),
        ("password_file = 'passwd'", anonymous().login("ann", "secret")),
    ] {
        let setup = Setup::new(&format!("auth.{auth}\n[[listeners]]\n{LISTENER}"));
        assert!(setup.passwd(&["ann"], "secret").status.success());
        let broker = setup.start().await;
        assert_eq!(code(&broker, &Options::default(), "https://other.example", connect).await, 0);
    }
}

#[tokio::test]
async fn a_page_from_another_site_cannot_borrow_the_browsers_certificate() {
    let site = Authority::new("site");
    let options = site.options(Some(&site.client("ann")));
    for keys in ["tls.user_from = 'cn'", "auth.allow_anonymous = true"] {
        let broker = mutual(&site, &format!("{LISTENER}{keys}")).start().await;
        for (origin, expected) in [
            ("https://mqtt.example", 0),
            ("https://app.example", 0),
            ("https://other.example", NOT_AUTHORIZED),
        ] {
            assert_eq!(code(&broker, &options, origin, anonymous()).await, expected, "{origin}");
        }
    }
}

#[tokio::test]
async fn strict_origins_refuse_the_upgrade_of_any_page_that_is_not_listed() {
    let listener = format!("[[listeners]]\n{LISTENER}strict_origins = true");
    let broker = Broker::start(&format!("auth.allow_anonymous = true\n{listener}")).await;
    let options = Options::default();
    assert_eq!(code(&broker, &options, "https://app.example", anonymous()).await, 0);
    for origin in ["https://other.example", "https://app.exam", "http://localhost", "null"] {
        let (_, head) = upgrade(&broker, &options, origin).await;
        assert!(head.starts_with("HTTP/1.1 403 "), "{origin}: {head}");
        broker.logged(&["WARN", origin, "strict_origins"]).await;
    }
    // It sends no origin.
    enter(&broker, &options).await.unwrap();
}

#[tokio::test]
async fn a_reload_disconnects_the_pages_that_strict_origins_no_longer_admit() {
    let config = |keys| format!("auth.allow_anonymous = true\n[[listeners]]\n{keys}");
    let (strict, other) = ("transport = 'websocket'\nstrict_origins = true", "http://localhost");
    for (before, cause) in [
        (LISTENER.to_owned(), "has strict_origins now"),
        (format!("{strict}\norigins = ['{other}']"), "has left origins"),
    ] {
        let mut broker = Broker::start(&config(before)).await;
        let (mut page, _) = upgrade(&broker, &Options::default(), other).await;
        assert_eq!(log_in(&mut page, anonymous()).await, 0);
        broker.setup.configure(&config(strict.to_owned()));
        reload(&mut broker).await;
        _ = timeout(PATIENCE, page.read_to_end(&mut Vec::new())).await.unwrap();
        broker.logged(&["WARN", cause]).await;
    }
}

#[tokio::test]
async fn an_origin_that_no_browser_sends_stops_the_start() {
    for origin in ["app.example", "https://app.example/", "https://*.example"] {
        let said = Setup::new(&format!("[[listeners]]\norigins = ['{origin}']")).refusal().await;
        assert!(said.contains("origins") && said.contains(origin), "{said}");
    }
}
