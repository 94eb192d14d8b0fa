//! Bridges to a real Mosquitto, to a cluster and to a scripted upstream, over a bad link.

#[path = "../harness/mod.rs"]
pub mod harness;

mod admin;
mod cluster;
mod exactly_once;
mod field;
mod link;
mod refusals;
mod reload;
mod script;
mod site;
