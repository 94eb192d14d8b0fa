//! Black-box suites and a benchmark for any MQTT broker.
//!
//! Nothing here shares code with the broker, so that one mistake cannot hide another.

pub mod client;
pub mod target;
pub mod wire;
