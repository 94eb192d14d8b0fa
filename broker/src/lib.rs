//! An MQTT broker whose acknowledgement means stored.
//!
//! ```no_run
//! let broker = keelmq::Broker::start(keelmq::Config::default())?;
//! println!("MQTT on {}", broker.listeners()[0]);
//! broker.shutdown()?;
//! # Ok::<(), keelmq::Error>(())
//! ```

mod admin;
mod auth;
mod bridge;
mod broker;
mod check;
mod cli;
mod cluster;
pub mod config;
mod connection;
mod declaration;
mod error;
mod inquiry;
mod listener;
mod node;
mod outbound;
mod ports;
mod rate;
mod registry;
mod reload;
mod routes;
mod stats;
mod transport;
mod worker;

pub use auth::{Authenticator, Credentials, Verdict};
pub use broker::Broker;
/// Only for the `keelmq` command, and no part of the library's interface.
#[doc(hidden)]
pub use cli::main;
pub use config::{Config, ConfigError};
pub use error::Error;
pub use reload::Reloaded;
