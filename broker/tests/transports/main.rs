//! Addresses, TLS, WebSocket and the PROXY header, against the real binary and other people's clients.

#[path = "../harness/mod.rs"]
pub mod harness;

mod addresses;
mod chains;
mod clients;
mod identity;
mod listeners;
mod old_devices;
mod origins;
mod proxy;
mod renewal;
mod site;
mod tls;
mod trust;
mod unix;
mod websocket;
