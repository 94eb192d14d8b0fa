//! TLS, WebSocket and the PROXY header, against the real binary and other people's clients.

#[path = "../harness/mod.rs"]
pub mod harness;

mod clients;
mod identity;
mod listeners;
mod origins;
mod proxy;
mod renewal;
mod site;
mod tls;
mod trust;
mod websocket;
