//! A certificate's names as user name and client id.

use std::fs;

use keelmq_conformance::client::{Client, Error, ErrorKind};
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::Signal;

use crate::harness::{Authority, Broker, Issued, Key, Mosquitto, each, eventually, reserve_port};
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

/// Makes a certificate. With the mask `default`, OpenSSL writes older kinds of text than UTF-8.
fn with_subject(site: &Authority, subject: &str, mask: &str) -> Issued {
    let config = format!(
        "oid_section=oids\n[oids]\nown=1.3.6.1.4.1.32473.1\n[req]\nstring_mask={mask}\n\
         distinguished_name=none\n[none]\n"
    );
    fs::write(site.path("req.cnf"), config).unwrap();
    let issued = site.client("placeholder");
    let [key, cert] = [&issued.key, &issued.cert].map(|it| it.to_str().unwrap());
    let words = "req -new -x509 -utf8 -config req.cnf -CA ca.pem -CAkey ca.key";
    site.openssl(
        words,
        &["-key", key, "-out", cert, "-subj", subject, "-addext", "extendedKeyUsage=clientAuth"],
    );
    issued
}

#[tokio::test]
async fn a_subject_is_the_user_that_it_is_for_mosquitto() {
    let site = Authority::new("site");
    let subjects = [
        (
            "/C=DE/ST=Bayern/L=München/O=Acme, Inc./OU=A/OU=B/CN=pump-7/emailAddress=a@b.test",
            "utf8only",
        ),
        (r#"/O=a\+b "c" <d>; e\\f=g\/h/OU=#1 #2/L= both /CN=#"#, "utf8only"),
        ("/DC=test/DC=plant/UID=7+CN=pump+serialNumber=42/street=Main 1/postalCode=1", "utf8only"),
        ("/GN=a/SN=b/title=c/initials=d/pseudonym=e/dnQualifier=f/jurisdictionC=DE", "utf8only"),
        ("/own=private/O=tab\there\x7f/OU= /CN=泵 🚰", "utf8only"),
        ("/O=Küche/OU=plain/CN=泵", "default"),
    ];
    let issued = subjects.map(|(subject, mask)| with_subject(&site, subject, mask));
    let name = |issued: &Issued| {
        let words = "x509 -noout -subject -nameopt RFC2253 -in";
        let line = site.openssl(words, &[issued.cert.to_str().unwrap()]);
        line.strip_prefix("subject=").unwrap().trim_end_matches('\n').to_owned()
    };
    let rule = |(number, issued)| format!("user {}\ntopic of/{number}\n", name(issued));
    let keys = "tls.user_from = 'subject'\ntls.client_id_from = 'subject'\nauth.acl_file = 'acl'";
    let (setup, server, (_reserved, address)) =
        (mutual(&site, keys), site.server(), reserve_port());
    setup.write("acl", String::from_iter(issued.iter().enumerate().map(rule)));
    let (port, cert, key) = (address.port(), server.cert.display(), server.key.display());
    let config = format!(
        "user root\nlistener {port} 127.0.0.1\ncertfile {cert}\nkeyfile {key}\ncafile ca.pem\n\
         require_certificate true\nuse_subject_as_username true\nacl_file acl\n"
    );
    setup.write("m.conf", config);
    let _mosquitto = Mosquitto::run(&setup.path(""), "m.conf").await.unwrap();
    let broker = setup.start().await;

    for (own, issued) in issued.iter().enumerate() {
        for url in [format!("mqtts://{address}"), broker.setup.url(0)] {
            let target = Target::new(&url, &site.options(Some(issued))).unwrap();
            let mut client = connect(&target, Connect::new(Version::V5, "a")).await.unwrap();
            for number in 0..subjects.len() {
                let code =
                    client.try_publish(Publish::new(format!("of/{number}"), "m").qos(1)).await;
                assert_eq!(code.unwrap() < 0x80, number == own, "{url}: {}", name(issued));
            }
            let is_ours = url == broker.setup.url(0);
            assert!(!is_ours || broker.session(&name(issued)).await.is_some());
        }
    }
}

#[tokio::test]
async fn a_common_name_is_read_from_older_kinds_of_text() {
    let site = Authority::new("site");
    let broker = mutual(&site, "tls.client_id_from = 'cn'").start().await;
    // The first is what an old `openssl req` makes of UTF-8 without `-utf8`.
    for (written, kind, name) in [("KÃ¼che", "T61STRING", "Küche"), ("泵", "BMPSTRING", "泵")]
    {
        let issued = with_subject(&site, &format!("/CN={written}"), "default");
        assert!(site.openssl("asn1parse -in", &[issued.cert.to_str().unwrap()]).contains(kind));
        let _client = enter(&broker, &site.options(Some(&issued))).await.unwrap();
        assert!(broker.session(name).await.is_some(), "{name}");
    }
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
