//! The codec and the topics, through the crate's public interface.

mod accepted;
mod cross_check;
mod generate;
mod memory;
mod refused;
mod round_trip;
mod tenants;
mod topics;

use keelmq_protocol::{Packet, PacketId, Version};
use proptest::test_runner::{Config, RngSeed};

const ALL: &[Version] = &[Version::V31, Version::V311, Version::V5];
const V3: &[Version] = &[Version::V31, Version::V311];
const SINCE_311: &[Version] = &[Version::V311, Version::V5];
const V31: &[Version] = &[Version::V31];
const V311: &[Version] = &[Version::V311];
const V5: &[Version] = &[Version::V5];

const ID: PacketId = PacketId::new(0x0107).unwrap();

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> Config {
    let mut config = Config { cases, failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1883);
    }
    config
}

/// Bytes from words: `0a1b` is hex, `'text` is a string after its length, and `[ ... ]` is its
/// content after a one-byte length.
fn wire(words: &str) -> Vec<u8> {
    let (mut bytes, mut open) = (Vec::new(), Vec::new());
    for word in words.split_whitespace() {
        if word == "[" {
            open.push(bytes.len());
        } else if word == "]" {
            let start = open.pop().unwrap();
            bytes.insert(start, i8::try_from(bytes.len() - start).unwrap() as u8);
        } else if let Some(text) = word.strip_prefix('\'') {
            bytes.extend(u16::try_from(text.len()).unwrap().to_be_bytes());
            bytes.extend(text.bytes());
        } else {
            bytes.extend(hex::decode(word).unwrap());
        }
    }
    assert!(open.is_empty(), "unbalanced: {words}");
    bytes
}

fn encoded(packet: &Packet, version: Version) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(version, &mut bytes);
    bytes
}
