//! The PROXY header. The broker's log shows which address it believes a client has.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Packet, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::harness::{Broker, PATIENCE, Setup, each};
use crate::site::{Scheme, Site, connect};

const OPEN: &str = "log.level = 'debug'\nauth.allow_anonymous = true\n";
const V1: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 4242 1883\r\n";

fn v2(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    let len = (body.len() as u16).to_be_bytes();
    [b"\r\n\r\n\0\r\nQUIT\n", &[0x20 | command, family][..], &len, body].concat()
}

async fn behind(proxies: &str) -> Broker {
    Broker::start(&format!("{OPEN}[[listeners]]\nproxies = {proxies}")).await
}

#[tokio::test]
async fn each_form_of_header_names_the_client_however_it_is_split() {
    let broker = behind("['10.1.1.1', '127.0.0.0/8']").await;
    let four = [192, 0, 2, 8, 192, 0, 2, 1, 0x10, 0x92, 0x07, 0x5b];
    let six = "2001:db8::9".parse::<std::net::Ipv6Addr>().unwrap().octets();
    let padding = [&[0x04, 0x02, 0x00][..], &[0; 512]].concat();
    let cases = [
        (V1.to_vec(), "192.0.2.7:4242"),
        (b"PROXY TCP6 2001:db8::7 2001:db8::1 4242 1883\r\n".to_vec(), "[2001:db8::7]:4242"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.0.1:"),
        (v2(1, 0x11, &four), "192.0.2.8:4242"),
        (v2(1, 0x11, &[&four[..], &padding].concat()), "192.0.2.8:4242"),
        (v2(1, 0x21, &[&six[..], &six, &four[8..]].concat()), "[2001:db8::9]:4242"),
        (v2(0, 0x00, &[]), "127.0.0.1:"),
    ];
    for (index, (header, peer)) in cases.into_iter().enumerate() {
        for piece in [1, 4096] {
            let id = format!("case-{index}-{piece}.");
            let connect = Packet::from(Connect::new(Version::V5, &id)).encode(Version::V5);
            let mut tcp = TcpStream::connect(broker.setup.address(0)).await.unwrap();
            tcp.set_nodelay(true).unwrap();
            for piece in [&header[..], &connect].concat().chunks(piece) {
                tcp.write_all(piece).await.unwrap();
            }
            let mut client = Client::over(Box::new(tcp), Version::V5);
            client.timeout = PATIENCE;
            assert!(matches!(client.recv().await.unwrap(), Packet::Connack(it) if it.reason == 0));
            assert!(broker.logged(&["connected", &id]).await.has_all(&[peer]), "{id}");
        }
    }
}

#[test]
fn the_header_goes_before_tls_and_websocket() {
    each(Scheme::WRAPPED, async |scheme| {
        let site = Site::start(OPEN, "proxies = ['127.0.0.1']").await;
        let door = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (mut target, address) =
            (site.target(scheme), site.broker.setup.address(scheme as usize));
        target.port = door.local_addr().unwrap().port();
        tokio::spawn(async move {
            let mut client = door.accept().await?.0;
            let mut broker = TcpStream::connect(address).await?;
            broker.write_all(V1).await?;
            copy_bidirectional(&mut client, &mut broker).await
        });
        connect(&target, Connect::new(Version::V5, "a")).await.unwrap().ping().await.unwrap();
        site.broker.logged(&["connected", "192.0.2.7:4242"]).await;
    });
}

#[test]
fn a_header_counts_only_from_a_proxy_and_a_proxy_must_send_one() {
    let cases: [(_, &[u8], _); 4] = [
        ("['10.0.0.0/8']", V1, "not one of this listener's proxies"),
        ("['127.0.0.1']", b"", "does not start with a PROXY header"),
        ("['127.0.0.1']", b"PROXY TCP4 nonsense 1 2 3\r\n", "does not start with a PROXY header"),
        ("[]", V1, "the first packet is not a CONNECT"),
    ];
    each(cases, async |(proxies, header, cause)| {
        let broker = behind(proxies).await;
        let connect = Packet::from(Connect::new(Version::V5, "a")).encode(Version::V5);
        let mut tcp = TcpStream::connect(broker.setup.address(0)).await.unwrap();
        _ = tcp.write_all(&[header, &connect].concat()).await;
        let mut answer = Vec::new();
        _ = timeout(PATIENCE, tcp.read_to_end(&mut answer)).await.unwrap();
        assert_eq!(answer, b"");
        broker.logged(&["WARN", "127.0.0.1:", cause]).await;
    });
}

#[tokio::test]
async fn a_loopback_listener_behind_a_proxy_is_not_open_by_default() {
    let said = Setup::new("[[listeners]]\nproxies = ['127.0.0.1']").refusal().await;
    assert!(said.contains("without a login") && said.contains("proxies"), "{said}");
}
