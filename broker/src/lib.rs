//! An MQTT broker whose acknowledgement means stored.

pub mod config;

pub use config::{Config, ConfigError};
