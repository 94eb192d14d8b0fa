//! The recipes of `docs/upstreams.md`, against stand-ins with the limits on connecting, QoS, retain
//! and rates that the page lists. Size limits are only announced.

use std::fs;
use std::sync::Arc;

use keelmq_conformance::wire::{Packet, Property, Version};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::harness::{Authority, Setup, message, messages};
use crate::report::Report;
use crate::site::*;
use crate::stand_in::Verdict::{Code, Disconnect, HangUp, Ignore};
use crate::stand_in::{Meter, Rules, StandIn, connects, is_retained, needs_qos2};

const PAGE: &str = include_str!("../../../docs/upstreams.md");

#[tokio::test]
async fn aws_iot_core() {
    let judge = |packet: &Packet| match packet {
        Packet::Subscribe(it) if it.filters.len() > 8 => Some(HangUp),
        Packet::Publish(it) if it.topic.starts_with('$') => Some(Disconnect(0x90)),
        other => needs_qos2(other).then_some(Ignore),
    };
    let rules = Rules {
        announces: vec![
            Property::MaximumQos(1),
            Property::ReceiveMaximum(100),
            Property::MaximumPacketSize(128 << 10),
            Property::SessionExpiry(3600),
        ],
        limits_connects: true,
        publish_rate: Some((100, Meter::Bucket, Ignore)),
        ..Rules::judging(judge)
    };
    follow("AWS IoT Core", rules, true, 300).await;
}

#[tokio::test]
async fn azure_event_grid() {
    let judge = |packet: &Packet| match packet {
        Packet::Connect(it) if it.username.as_deref() != Some("site7") => Some(Code(0x87)),
        Packet::Connect(it) if it.will.is_some() => Some(Code(0x83)),
        Packet::Connect(it) if !it.properties.user().is_empty() => Some(Code(0x83)),
        Packet::Publish(_) => (is_retained(packet) || needs_qos2(packet)).then_some(HangUp),
        other => other.properties().filter(|it| !it.user().is_empty()).map(|_| HangUp),
    };
    let rules = Rules {
        announces: vec![
            Property::MaximumQos(1),
            Property::RetainAvailable(0),
            Property::MaximumPacketSize(512 << 10),
            Property::SessionExpiry(3600),
        ],
        max_subscribes: Some(5),
        publish_rate: Some((100, Meter::Bucket, Code(0x97))),
        ..Rules::judging(judge)
    };
    follow("Azure Event Grid", rules, true, 300).await;
}

#[tokio::test]
async fn emqx_serverless() {
    let judge = |packet: &Packet| {
        connects(packet, |it| it.password.as_deref() != Some(b"secret")).then_some(Code(0x86))
    };
    let rules = Rules {
        announces: vec![Property::MaximumPacketSize(1_000_000)],
        publish_rate: Some((10, Meter::Bucket, Code(0x97))),
        ..Rules::judging(judge)
    };
    follow("EMQX Serverless", rules, false, 30).await;
}

/// Runs the TOML under `heading` with only its URL changed, and sends `count` messages at once.
async fn follow(heading: &str, rules: Rules, needs_certificate: bool, count: usize) {
    let authority = Authority::new("public");
    let tls = Some(tls_config(&authority, needs_certificate).into());
    let hub = StandIn::start(Rules { tls, ..rules });
    let section = PAGE.split_once(&format!("\n## {heading}")).unwrap().1;
    let toml = section.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
    let url = toml.split('"').find(|it| it.starts_with("mqtts://")).unwrap();
    let mut edge =
        Setup::new(&toml.replace(url, &format!("mqtts://localhost:{}", hub.address.port())));
    edge.launcher = vec![format!("SSL_CERT_FILE={}", authority.cert().display()).into()];
    let own = authority.client("site7");
    edge.write("site7.pem", fs::read(own.cert).unwrap());
    edge.write("site7.key", fs::read(own.key).unwrap());
    edge.write("cloud.password", "secret\n");
    let edge = edge.start().await;

    let mut local = edge.subscriber(watcher(), "commands/#", 1).await;
    edge.publish(messages("sensors/door", 2, 0..count).map(|it| it.retain())).await;
    hub.numbers("site7/sensors/door", count).await;
    let report = edge.bridge_where("cloud", |it| it["queued"] == 0).await;
    assert!(report["dropped"] == 0 && report["problem"].is_null(), "{report}");
    hub.send(message("site7/commands/open", 1, 7).id(1));
    assert_eq!(local.receive().await.unwrap().topic, "commands/open");
    let state = hub.state();
    assert!(state.filters.contains(&("site7/commands/#".into(), 1)));
    assert!(state.links.iter().all(|it| it.version == Version::V5 && !it.clean_start));
    assert!(state.over_rate < count / 2, "{} were over the rate", state.over_rate);
}

fn tls_config(authority: &Authority, needs_certificate: bool) -> Arc<ServerConfig> {
    #[expect(deprecated, reason = "it is the provider that the broker has")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(authority.cert()).unwrap()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let clients = if needs_certificate { clients } else { clients.allow_unauthenticated() };
    let own = authority.server();
    let chain = vec![CertificateDer::from_pem_file(own.cert).unwrap()];
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.unwrap().with_client_cert_verifier(clients.build().unwrap());
    builder.with_single_cert(chain, PrivateKeyDer::from_pem_file(own.key).unwrap()).unwrap().into()
}
