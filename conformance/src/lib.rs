//! Black-box suites and a benchmark for any MQTT broker.
//!
//! Nothing here shares code with the broker, so that one mistake cannot hide another.

pub mod bench;
pub mod client;
pub mod durability;
pub mod overload;
pub mod report;
pub mod statement;
pub mod suite;
pub mod target;
pub mod wire;
