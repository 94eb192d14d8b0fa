//! An MQTT broker whose acknowledgement means stored.
//!
//! This crate is the shell around `keelmq_session`, `keelmq_storage` and `keelmq_cluster`: threads,
//! sockets, logins, config and the admin API. Start at `broker`, which puts a node together, and at
//! `listener`, which starts each connection.
//!
//! ```no_run
//! let broker = keelmq::Broker::start(keelmq::Config::default())?;
//! println!("MQTT on {}", broker.listeners()[0]);
//! broker.shutdown()?;
//! # Ok::<(), keelmq::Error>(())
//! ```

mod addresses;
mod admin;
pub mod api;
mod audit;
mod auth;
mod bridge;
mod broker;
mod check;
mod cluster;
pub mod config;
mod declaration;
mod directory_limits;
mod error;
mod listener;
mod machine_memory;
mod node;
mod ports;
mod reload;
mod reload_request;
mod rpc;
mod scrub;
mod socket_file;
mod socket_limit;
mod sys_topics;
mod transport;
#[doc(hidden)]
pub mod user_list;
mod worker;

pub use auth::{PasswordFile, PasswordScheme};
pub use broker::Broker;
pub use config::{Authenticator, Config, ConfigError, Credentials, Verdict};
pub use error::Error;
pub use reload_request::{ReloadRequest, ReloadRequests, Reloaded};

/// A TLS client that checks a server's certificate as the broker's bridges do.
pub mod tls {
    pub use crate::transport::{Connector, FileError};
}
