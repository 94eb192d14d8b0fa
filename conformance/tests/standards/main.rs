//! The conformance suite itself, against a real Mosquitto.

mod broken_rules;
mod cli;
mod fairness;
#[path = "../workloads/mosquitto.rs"]
pub mod mosquitto;
mod proxy;
mod statements;
