//! Home-made certificates: a bridge takes those that Mosquitto's bridge takes, and no others.

use std::fs;
use std::path::PathBuf;

use crate::harness::{
    Authority, Broker, Issued as Pair, Key, LOOPBACK_NAMES, Mosquitto, Setup, each, eventually,
    reserve_port,
};
use crate::report::Report;
use crate::site::*;

const CA: &str = "basicConstraints=critical,CA:TRUE";
const NO_CA: &str = "basicConstraints=CA:FALSE";
const BY_NAME: &str = "localhost";
const BY_ADDRESS: &str = "127.0.0.1";

/// How a server's certificate comes about. All have the common name and extensions of their case.
#[derive(Clone, Copy, Debug)]
enum Making {
    /// It is the client's `ca_file`.
    SelfSigned,
    SelfSignedAndExpired,
    /// Another with the same name is the client's `ca_file`.
    SelfSignedByImpostor,
    Issued,
    /// By a trusted certificate with these extensions.
    IssuedBy(&'static [&'static str]),
    /// By an intermediate with these extensions, which the server presents too.
    IssuedThrough(&'static [&'static str]),
    IssuedByImpostor,
    IssuedAndExpired,
}
use Making::*;

type Case = (Making, &'static str, &'static [&'static str], &'static str);

#[test]
fn what_mosquitto_s_bridge_takes_is_taken() {
    let cases: [Case; 13] = [
        (SelfSigned, BY_NAME, &[CA], BY_NAME),
        (SelfSigned, "hub", &[CA, LOOPBACK_NAMES], BY_ADDRESS),
        (SelfSigned, BY_NAME, &[], BY_NAME),
        (SelfSigned, BY_ADDRESS, &[NO_CA], BY_ADDRESS),
        (Issued, BY_NAME, &[], BY_NAME),
        (Issued, BY_ADDRESS, &[], BY_ADDRESS),
        (Issued, "LocalHost", &["extendedKeyUsage=serverAuth"], BY_NAME),
        (Issued, BY_NAME, &[CA], BY_NAME),
        (Issued, BY_NAME, &["subjectAltName=IP:192.0.2.1"], BY_NAME),
        (Issued, "hub", &["subjectAltName=DNS:127.0.0.1"], BY_ADDRESS),
        (Issued, BY_NAME, &["nsCertType=server"], BY_NAME),
        (IssuedBy(&[]), BY_NAME, &[], BY_NAME),
        (IssuedThrough(&[CA]), BY_NAME, &[], BY_NAME),
    ];
    cases.chunks(4).for_each(|some| each(some, async |case| compare(*case, None).await));
}

#[test]
fn what_mosquitto_s_bridge_refuses_is_refused_with_the_cause() {
    const FENCED: &[&str] = &[CA, "nameConstraints=permitted;DNS:.example.com"];
    let (name, stranger) = ("not valid for name", "issuer is not trusted");
    let cases: [(Case, _); 15] = [
        ((SelfSigned, "elsewhere", &[CA], BY_NAME), name),
        ((SelfSigned, BY_NAME, &[CA], BY_ADDRESS), name),
        ((SelfSignedAndExpired, BY_NAME, &[CA], BY_NAME), "has expired"),
        ((SelfSignedByImpostor, BY_NAME, &[CA], BY_NAME), stranger),
        ((Issued, "elsewhere", &[], BY_NAME), name),
        ((Issued, BY_NAME, &["subjectAltName=DNS:elsewhere"], BY_NAME), name),
        ((Issued, BY_NAME, &["extendedKeyUsage=clientAuth"], BY_NAME), "extendedKeyUsage"),
        ((Issued, BY_NAME, &["keyUsage=cRLSign"], BY_NAME), "keyUsage"),
        ((Issued, BY_NAME, &["nsCertType=client"], BY_NAME), "nsCertType"),
        ((Issued, BY_NAME, &[CA, "1.2.3.4=critical,DER:0500"], BY_NAME), "critical extension"),
        ((IssuedAndExpired, BY_NAME, &[], BY_NAME), "has expired"),
        ((IssuedByImpostor, BY_NAME, &[], BY_NAME), stranger),
        ((IssuedBy(&[NO_CA]), BY_NAME, &[], BY_NAME), "may not sign others"),
        ((IssuedThrough(&[NO_CA]), BY_NAME, &[], BY_NAME), "may not sign others"),
        ((IssuedThrough(FENCED), BY_ADDRESS, &[], BY_ADDRESS), "name constraints"),
    ];
    cases
        .chunks(4)
        .for_each(|some| each(some, async |(case, why)| compare(*case, Some(why)).await));
}

/// Mosquitto 2.0 takes such a certificate, and 2.1 does not.
#[tokio::test]
async fn an_address_as_the_common_name_does_not_count_beside_other_addresses() {
    let (_folders, ca, Pair { cert, key }) =
        make(Issued, BY_ADDRESS, &["subjectAltName=IP:192.0.2.1"]);
    let listener = format!("[[listeners]]\ntls.cert = {cert:?}\ntls.key = {key:?}");
    let hub = Broker::start(&listener).await;
    let edge =
        Broker::start(&bridge_at(&hub.setup.url(0), &format!("{OUT}\ntls.ca_file = {ca:?}"))).await;
    edge.logged(&["not valid for name"]).await;
}

#[tokio::test]
async fn a_file_that_is_set_aside_in_ca_dir_vouches_for_nothing() {
    let (authority, other) = (Authority::new("site"), Authority::new("other"));
    let Pair { cert, key } = authority.server();
    let hub =
        Broker::start(&format!("[[listeners]]\ntls.cert = {cert:?}\ntls.key = {key:?}")).await;
    let edge = Setup::new(&bridge_at(&hub.setup.url(0), &format!("{OUT}\ntls.ca_dir = 'ca'")));
    fs::create_dir(edge.path("ca")).unwrap();
    fs::copy(other.cert(), edge.path("ca/other.pem")).unwrap();
    fs::copy(authority.cert(), edge.path("ca/site.pem.disabled")).unwrap();
    let edge = edge.start().await;
    edge.logged(&["issuer is not trusted"]).await;
    fs::copy(authority.cert(), edge.setup.path("ca/site.pem")).unwrap();
    edge.until_state("1").await;
}

/// Has a Mosquitto, a bridge and `keelmq pub` connect to a Mosquitto that has the certificate.
async fn compare((making, name, extensions, host): Case, refusal: Option<&str>) {
    let (_folders, ca, Pair { cert, key }) = make(making, name, extensions);
    let (_port, address) = reserve_port();
    let (port, [ca_file, cert, key]) = (address.port(), [&ca, &cert, &key].map(|it| it.display()));
    let _hub =
        Mosquitto::start(&format!("listener {port} {BY_ADDRESS}\ncertfile {cert}\nkeyfile {key}"))
            .await;

    let more = format!("{OUT}\ntls.ca_file = {ca:?}");
    let edge = Broker::start(&bridge_at(&format!("mqtts://{host}:{port}"), &more)).await;
    let is_expected = |it: &serde_json::Value| match refusal {
        Some(why) => it["problem"].as_str().is_some_and(|problem| problem.contains(why)),
        None => it["state"] == "connected",
    };
    edge.bridge_where("hub", is_expected).await;

    let flags = format!("pub -t t -m m -h {host} -p {port} --cafile {ca_file}");
    let output = edge.setup.keelmq(&Vec::from_iter(flags.split(' '))).await;
    assert_eq!(output.status.success(), refusal.is_none(), "{output:?}");

    let conf = format!(
        "log_type all\nconnection hub\naddress {host}:{port}\nbridge_cafile {ca_file}\n\
         bridge_bind_address {BY_ADDRESS}\nrestart_timeout 1\ntopic t"
    );
    let peer = Mosquitto::start(&conf).await;
    let verdict = if refusal.is_some() { "certificate verify failed" } else { "Received CONNACK" };
    eventually(verdict, async || {
        Some(()).filter(|()| peer.log().contains(verdict)).ok_or(peer.log())
    })
    .await;
}

/// Returns what keeps the files, the client's `ca_file`, and the server's pair.
fn make(making: Making, name: &str, extensions: &[&str]) -> (Vec<Authority>, PathBuf, Pair) {
    let trusted = match making {
        SelfSigned | SelfSignedAndExpired | SelfSignedByImpostor => {
            Authority::with(name, None, extensions)
        }
        IssuedBy(its_extensions) => Authority::with("site", None, its_extensions),
        _ => Authority::new("site"),
    };
    let other = match making {
        SelfSignedByImpostor => Some(Authority::with(name, None, extensions)),
        IssuedAndExpired => Some(Authority::with(name, Some(&trusted), extensions)),
        IssuedThrough(its_extensions) => {
            Some(Authority::with("middle", Some(&trusted), its_extensions))
        }
        IssuedByImpostor => Some(Authority::new("site")),
        _ => None,
    };
    let nearest = other.as_ref().unwrap_or(&trusted);
    if let SelfSignedAndExpired | IssuedAndExpired = making {
        nearest.redate(-3 * 86_400);
    }
    let server = match making {
        SelfSigned | SelfSignedAndExpired | SelfSignedByImpostor | IssuedAndExpired => {
            nearest.own()
        }
        IssuedThrough(_) => nearest.issue(name, Key::EcSec1, extensions).followed_by(&[nearest]),
        _ => nearest.issue(name, Key::EcPkcs8, extensions),
    };
    let ca = trusted.cert();
    ([trusted].into_iter().chain(other).collect(), ca, server)
}
