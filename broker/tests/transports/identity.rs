//! A certificate's names as user name and client id.

use keelmq_conformance::client::{Client, Error, ErrorKind};
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::Signal;

use crate::harness::{Authority, Broker, Issued, Key, each, eventually};
use crate::site::{connect, enter, mutual};

const NOT_AUTHORIZED: u8 = 0x87;

async fn present(
    broker: &Broker,
    authority: &Authority,
    issued: &Issued,
    packet: Connect,
) -> Result<Client, Error> {
    let target = Target::new(&broker.setup.url(0), &authority.options(Some(issued))).unwrap();
    connect(&target, packet).await
}

fn is_refused(outcome: Result<Client, Error>) -> bool {
    matches!(outcome, Err(Error { kind: ErrorKind::Refused(NOT_AUTHORIZED), .. }))
}

#[test]
fn the_acl_goes_by_the_certificate_and_not_by_the_connect() {
    let cases = [
        ("cn", "DNS:other.test", "Küche 7"),
        ("san", "IP:192.0.2.1,DNS:first.test,DNS:second.test", "first.test"),
        ("san", "URI:urn:device:7", "urn:device:7"),
        ("san", "email:seven@example.test", "seven@example.test"),
    ];
    each(cases, async |(source, alt_names, user)| {
        let authority = Authority::new("site");
        let auth = "[auth]\nallow_anonymous = false\npassword_file = 'passwd'\nacl_file = 'acl'";
        let setup = mutual(&authority, &format!("tls.user_from = '{source}'\n{auth}"));
        setup.write("passwd", "");
        setup.write("acl", "pattern write of/%u");
        let broker = setup.start().await;
        let issued =
            authority.issue("Küche 7", Key::EcPkcs8, &[&format!("subjectAltName={alt_names}")]);
        let packet = Connect::new(Version::V5, "a").login("admin", "guess");
        let mut client = present(&broker, &authority, &issued, packet).await.unwrap();
        let mut write = async |user| {
            client.try_publish(Publish::new(format!("of/{user}"), "m").qos(1)).await.unwrap()
        };
        assert!(write(user).await < 0x80);
        assert_eq!(write("admin").await, NOT_AUTHORIZED);
    });
}

#[tokio::test]
async fn a_device_cannot_choose_the_client_id_of_another() {
    let authority = Authority::new("site");
    let broker = mutual(&authority, "tls.client_id_from = 'cn'").start().await;
    let (one, two) = (authority.client("one"), authority.client("two"));
    let asking = |id| Connect::new(Version::V5, id);
    let mut first = present(&broker, &authority, &one, asking("")).await.unwrap();
    let _second = present(&broker, &authority, &two, asking("one")).await.unwrap();
    first.ping().await.unwrap();
    assert!(broker.session("one").await.is_some() && broker.session("two").await.is_some());

    present(&broker, &authority, &one, asking("anything")).await.unwrap();
    assert_eq!(first.expect_closed().await.unwrap().unwrap().code, 0x8E);
}

#[test]
fn a_certificate_without_the_name_is_refused() {
    each(["user_from", "client_id_from"], async |key| {
        let authority = Authority::new("site");
        let broker = mutual(&authority, &format!("tls.{key} = 'san'")).start().await;
        assert!(is_refused(enter(&broker, &authority.options(Some(&authority.client("a")))).await));
        broker.logged(&["WARN", "has no DNS name"]).await;
    });
}

#[tokio::test]
async fn without_user_from_a_certificate_does_not_replace_the_password() {
    let authority = Authority::new("site");
    let setup = mutual(&authority, "auth.password_file = 'passwd'");
    setup.write("passwd", "");
    let options = authority.options(Some(&authority.client("a")));
    assert!(is_refused(enter(&setup.start().await, &options).await));
}

#[tokio::test]
async fn a_reload_that_changes_the_source_of_names_ends_the_connections_named_otherwise() {
    let authority = Authority::new("site");
    let listener = format!(
        "[[listeners]]\n{}tls.client_ca = {:?}\n",
        authority.server().toml(),
        authority.cert()
    );
    let mut broker = Broker::start(&listener).await;
    let options = authority.options(Some(&authority.client("device")));
    let mut unnamed = enter(&broker, &options).await.unwrap();
    broker.setup.configure(&format!("{listener}tls.client_id_from = 'cn'"));
    broker.signal(Signal::HUP);
    assert_eq!(unnamed.expect_closed().await.unwrap().unwrap().code, 0x89);
    let _named = eventually("the new listener", async || enter(&broker, &options).await).await;
    assert!(broker.session("device").await.is_some());
}
