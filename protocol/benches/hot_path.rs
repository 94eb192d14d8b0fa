//! What one message costs in this crate: `cargo bench -p keelmq-protocol`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use keelmq_protocol::{Ack, Packet, PacketId, Publish, QoS, TopicTree, Version};

fn main() {
    let (topic, id) = ("site/7/dev/12/temp", PacketId::MIN);
    let publish = Publish {
        qos: QoS::AtLeastOnce,
        id: Some(id),
        topic,
        payload: &[0; 64],
        ..Publish::default()
    };
    for packet in [Packet::Publish(publish), Packet::PubAck(Ack::new(id))] {
        let mut frame = Vec::new();
        time(&format!("encode {}", packet.name()), || {
            frame.clear();
            black_box(&packet).encode(black_box(Version::V5), &mut frame);
        });
        time(&format!("decode {}", packet.name()), || {
            black_box(&Packet::decode(black_box(&frame), black_box(Version::V5)));
        });
    }

    let mut tree = TopicTree::<u32>::default();
    for n in 0..1_000_000 {
        *tree.get_or_default(&format!("site/{}/dev/{}/temp", n / 1000, n % 1000)) = n;
    }
    time("match one topic against a million patterns", || {
        tree.for_each_match(black_box(topic), |value| _ = black_box(value));
    });
}

/// Prints the best of many short rounds, which other load on the machine disturbs least.
fn time(name: &str, mut work: impl FnMut()) {
    const ROUND: u32 = 10_000;
    let (start, mut best) = (Instant::now(), Duration::MAX);
    while start.elapsed() < Duration::from_millis(300) {
        let round = Instant::now();
        (0..ROUND).for_each(|_| work());
        best = best.min(round.elapsed());
    }
    println!("{:6.1} ns  {name}", best.as_nanos() as f64 / f64::from(ROUND));
}
