//! Logins, topic rights, rate limits and reloads, against the real binary.

#[path = "../harness/mod.rs"]
pub mod harness;

mod acl;
mod embedded;
mod http;
mod mosquitto;
mod passwords;
mod poison;
mod rates;
mod reload;
mod scram;
mod site;
mod storms;
mod takeover;
mod tokens;
