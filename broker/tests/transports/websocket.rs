//! WebSocket, frame by frame.

use keelmq_conformance::target::Stream;
use keelmq_conformance::wire::{Connect, Packet, Publish, Subscribe, Version, frame_length};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::harness::{PATIENCE, each};
use crate::site::{Scheme, Site};

pub const BINARY: u8 = 0x82;
const CLOSE: u8 = 0x88;
const PING: u8 = 0x89;
const PONG: u8 = 0x8A;
const CONNACK: [u8; 4] = [0x20, 2, 0, 0];
const PINGREQ: [u8; 2] = [0xC0, 0];
const PINGRESP: [u8; 2] = [0xD0, 0];

/// The key and its answer are the example of RFC 6455.
const REQUEST: &str = "GET /any/path?x=1 HTTP/1.1\r\nHost: a\r\nUpgrade: WebSocket\r\n\
    Connection: keep-alive, Upgrade\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
    Sec-WebSocket-Version: 13\r\n";
const ACCEPT: &str = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";

struct Frames(Stream);

impl Frames {
    /// Returns the head of the response too.
    async fn request(site: &Site, scheme: Scheme, request: &str) -> (Self, String) {
        let mut stream = site.target(scheme).open_socket().await.unwrap();
        stream.write_all(format!("{request}\r\n").as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(timeout(PATIENCE, stream.read_u8()).await.unwrap().unwrap().into());
        }
        (Self(stream), head)
    }

    async fn open(site: &Site, scheme: Scheme) -> Self {
        Self::request(site, scheme, &format!("{REQUEST}Sec-WebSocket-Protocol: mqtt\r\n")).await.0
    }

    async fn connect(site: &Site, scheme: Scheme) -> Self {
        let mut frames = Self::open(site, scheme).await;
        frames.send(BINARY, &encode(Connect::new(Version::V311, ""))).await;
        assert_eq!(frames.next().await, (BINARY, CONNACK.into()));
        frames
    }

    async fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).await.unwrap();
        self.0.flush().await.unwrap();
    }

    async fn send(&mut self, first: u8, payload: &[u8]) {
        self.write(&frame(first, payload)).await;
    }

    async fn next(&mut self) -> (u8, Vec<u8>) {
        let read = async {
            let first = self.0.read_u8().await?;
            let len = match self.0.read_u8().await? {
                126 => self.0.read_u16().await?.into(),
                127 => self.0.read_u64().await?,
                short => short.into(),
            };
            let mut payload = vec![0; len as usize];
            self.0.read_exact(&mut payload).await.map(|_| (first, payload))
        };
        timeout(PATIENCE, read).await.unwrap().unwrap()
    }

    async fn packets(&mut self, count: usize) -> Vec<Packet> {
        let mut packets = Vec::new();
        while packets.len() < count {
            packets.extend(whole_packets(self.next().await));
        }
        packets
    }
}

fn whole_packets((first, payload): (u8, Vec<u8>)) -> Vec<Packet> {
    assert_eq!(first, BINARY);
    let (mut rest, mut packets) = (&payload[..], Vec::new());
    while !rest.is_empty() {
        let packet = frame_length(rest).unwrap().and_then(|len| rest.split_off(..len));
        let packet = packet.expect("a frame ends within a packet");
        packets.push(Packet::decode(packet, Version::V311).unwrap());
    }
    packets
}

pub fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let mask = [0x37, 0xfa, 0x21, 0x3d];
    assert!(payload.len() < 126);
    let masked = payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
    [first, 0x80 | payload.len() as u8].into_iter().chain(mask).chain(masked).collect()
}

fn encode(packet: impl Into<Packet>) -> Vec<u8> {
    packet.into().encode(Version::V311)
}

#[test]
fn packets_need_not_align_with_frames() {
    each([Scheme::Ws, Scheme::Wss], async |scheme| {
        let site = Site::start("", "").await;
        let three = [
            encode(Connect::new(Version::V311, "")),
            encode(Subscribe::new("t", 0).id(1)),
            encode(Publish::new("t", "hello")),
        ];
        for bytes_per_frame in [1, 5, 125] {
            let mut frames = Frames::open(&site, scheme).await;
            for piece in three.concat().chunks(bytes_per_frame) {
                frames.send(BINARY, piece).await;
            }
            let packets = frames.packets(3).await;
            assert!(matches!(&packets[2], Packet::Publish(it) if it.text() == "hello"));
        }
    });
}

#[test]
fn our_frames_end_where_packets_do_even_for_a_client_that_lags_and_pings() {
    each([Scheme::Ws, Scheme::Wss], async |scheme| {
        let site = Site::start("", "").await;
        let mut frames = Frames::connect(&site, scheme).await;
        frames.send(BINARY, &encode(Subscribe::new("t", 0).id(1))).await;
        frames.packets(1).await;
        let message = |number: usize| Publish::new("t", vec![7; number * 7919 % 70_000]).qos(1);
        let mut source = site.connect(Scheme::Mqtt, "source").await;
        source.publish_all((0..300).map(message)).await.unwrap();
        frames.send(PING, b"behind the backlog").await;

        let (mut packets, mut pong) = (0, None);
        while packets < 300 || pong.is_none() {
            match frames.next().await {
                (PONG, payload) => pong = Some(payload),
                frame => packets += whole_packets(frame).len(),
            }
        }
        assert_eq!(pong.unwrap(), b"behind the backlog");
    });
}

#[tokio::test]
async fn the_subprotocol_is_chosen_from_what_is_offered() {
    let site = Site::start("", "").await;
    let cases = [
        (&["mqtt"][..], Some("mqtt")),
        (&["mqttv3.1"], Some("mqttv3.1")),
        (&["chat,mqttv3.1 , mqtt"], Some("mqtt")),
        (&["chat", "mqttv3.1"], Some("mqttv3.1")),
        (&[], None),
    ];
    for (offers, chosen) in cases {
        let offers = offers.iter().map(|offer| format!("Sec-WebSocket-Protocol: {offer}\r\n"));
        let request = format!("{REQUEST}{}", offers.collect::<String>());
        let (mut frames, head) = Frames::request(&site, Scheme::Ws, &request).await;
        assert!(head.starts_with("HTTP/1.1 101") && head.contains(ACCEPT), "{head}");
        let head = head.to_lowercase();
        let answer = head.lines().find_map(|line| line.strip_prefix("sec-websocket-protocol: "));
        assert_eq!(answer, chosen);
        frames.send(BINARY, &encode(Connect::new(Version::V31, "old"))).await;
        assert_eq!(frames.next().await, (BINARY, CONNACK.into()));
    }
}

#[tokio::test]
async fn a_request_for_anything_else_gets_a_400() {
    let site = Site::start("", "").await;
    // The blank line that would end it is the first thing past the limit.
    let long = format!("{:x<32766}\r\n", "GET / HTTP/1.1\r\nCookie: ");
    let cases = [
        ("GET / HTTP/1.1\r\nHost: a\r\n".into(), "has not asked"),
        (REQUEST.replace("13", "8"), "Sec-WebSocket-Version"),
        (format!("{REQUEST}Sec-WebSocket-Protocol: chat\r\n"), "mqtt is not offered"),
        (long, "exceeds 32 KiB"),
    ];
    for (request, cause) in cases {
        let (_, head) = Frames::request(&site, Scheme::Ws, &request).await;
        assert!(head.starts_with("HTTP/1.1 400"), "{head}");
        site.broker.logged(&["WARN", cause]).await;
    }
}

#[tokio::test]
async fn control_frames_are_answered_even_within_a_message() {
    let site = Site::start("", "").await;
    let mut frames = Frames::open(&site, Scheme::Ws).await;
    let connect = encode(Connect::new(Version::V311, ""));
    frames.send(0x02, &connect[..3]).await;
    frames.send(PING, b"there?").await;
    assert_eq!(frames.next().await, (PONG, b"there?".into()));
    frames
        .write(&[frame(0x00, &[]), frame(PONG, b"unasked"), frame(0x80, &connect[3..])].concat())
        .await;
    assert_eq!(frames.next().await, (BINARY, CONNACK.into()));
    frames.send(CLOSE, &1001_u16.to_be_bytes()).await;
    assert_eq!(frames.next().await, (CLOSE, 1000_u16.to_be_bytes().into()));
    assert_eq!(frames.0.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_bad_frame_closes_the_connection_after_what_came_before_it() {
    let site = Site::start("", "").await;
    let cases = [
        (frame(0x81, &PINGREQ), 1003_u16, "this one is text"),
        (vec![BINARY, 2, 0xC0, 0], 1002, "not masked"),
        (frame(0xC2, &PINGREQ), 1002, "reserved bit"),
        (frame(0x83, &PINGREQ), 1002, "unknown opcode"),
        (frame(0x80, &PINGREQ), 1002, "out of order"),
        (vec![PING, 0xFE, 1, 0, 0, 0, 0, 0], 1002, "too long"),
    ];
    for (bad, code, cause) in cases {
        let mut frames = Frames::connect(&site, Scheme::Ws).await;
        frames.write(&[frame(BINARY, &PINGREQ), bad].concat()).await;
        assert_eq!(frames.next().await, (BINARY, PINGRESP.into()), "{cause}");
        assert_eq!(frames.next().await, (CLOSE, code.to_be_bytes().into()), "{cause}");
        site.broker.logged(&["WARN", "WebSocket", cause]).await;
    }
}

#[tokio::test]
async fn a_frame_of_any_declared_length_is_served_as_it_arrives() {
    let site = Site::start("", "").await;
    let mut frames = Frames::connect(&site, Scheme::Ws).await;
    frames.write(&[&[BINARY, 0xFF][..], &i64::MAX.to_be_bytes(), &[0; 4], &PINGREQ].concat()).await;
    assert_eq!(frames.next().await, (BINARY, PINGRESP.into()));
}
