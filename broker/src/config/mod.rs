//! The broker's settings. `docs/configuration.md` describes each key.
//!
//! ```
//! let mut config = keelmq::Config::from_toml("limits.max_packet_size = '1 MiB'")?;
//! config.node.data_dir = "/var/lib/keelmq".into();
//! config.validate()?;
//! # Ok::<(), keelmq::ConfigError>(())
//! ```
//!
//! A new key needs a field, a line in its section's `read`, and a line in `keelmq.example.toml`.

mod access;
mod auth;
mod bridge;
mod bridge_topic;
mod cluster;
mod error;
mod limits;
mod listener;
mod node;
mod queues;
mod reader;
mod remote;
mod secret;
mod source;
mod value;

use std::ffi::OsString;
use std::path::Path;

pub use access::Admin;
pub use auth::{Auth, HttpAuth, Jwt, ListenerAuth, Method};
pub use bridge::{Bridge, Password, ProtocolVersion};
pub use bridge_topic::{BridgeTopic, Direction};
pub use cluster::Cluster;
pub use error::ConfigError;
pub use limits::{Limits, QueueOverflow};
pub use listener::{CertificateName, Listener, Network, Tls, Transport};
pub use node::{Durability, Log, LogFormat, LogLevel, Node, Storage};
pub use queues::{Dispatch, Queue, Stream};
pub use remote::{ClientTls, Url};

use error::Mistakes;
use reader::{Reader, Section};
pub(crate) use secret::read_secret;
use source::Source;
pub(crate) use value::parse_duration;

/// All settings, one field for each section of the file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    pub node: Node,
    pub listeners: Vec<Listener>,
    pub auth: Auth,
    pub storage: Storage,
    pub limits: Limits,
    pub queues: Vec<Queue>,
    pub streams: Vec<Stream>,
    pub admin: Admin,
    pub log: Log,
    /// `None` for a node that is alone.
    pub cluster: Option<Cluster>,
    pub bridges: Vec<Bridge>,
}

impl Config {
    /// Reads the file, if there is one, lays the `KEELMQ_SECTION__KEY` environment variables over
    /// it, and validates the result. Relative paths start at the file's folder.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let source = file.map_or_else(|| Ok(Source::default()), Source::from_file)?;
        Self::from_source(source, std::env::vars_os())
    }

    /// Parses and validates the text of a config file. The environment is not read.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Self::from_source(Source::parse(text, None)?, [])
    }

    /// Checks settings that a program has changed, by the same rules as a file's.
    pub fn validate(&self) -> Result<(), ConfigError> {
        Source::default().locate(self.mistakes())
    }

    fn from_source(
        mut source: Source,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ConfigError> {
        source.overlay(variables)?;
        let reader = Reader::new(&source);
        let config = Self::read(&reader.root());
        source.locate(reader.finish())?;
        source.locate(config.mistakes())?;
        Ok(config)
    }

    fn read(root: &Section) -> Self {
        Self {
            node: Node::read(&root.section("node")),
            listeners: root
                .list("listeners", Listener::read)
                .unwrap_or_else(|| Self::default().listeners),
            auth: Auth::read(&root.section("auth")),
            storage: Storage::read(&root.section("storage")),
            limits: Limits::read(&root.section("limits")),
            queues: root.list("queues", Queue::read).unwrap_or_default(),
            streams: root.list("streams", Stream::read).unwrap_or_default(),
            admin: Admin::read(&root.section("admin")),
            log: Log::read(&root.section("log")),
            cluster: Cluster::read(&root.section("cluster")),
            bridges: root.list("bridges", Bridge::read).unwrap_or_default(),
        }
    }

    fn mistakes(&self) -> Mistakes {
        let mut mistakes = Mistakes::default();
        self.node.check(&mut mistakes);
        access::check(self, &mut mistakes);
        auth::check(self, &mut mistakes);
        self.storage.check(&mut mistakes);
        self.limits.check(&mut mistakes);
        bridge::check(self, &mut mistakes);
        queues::check_queues(&self.queues, &mut mistakes);
        queues::check_streams(&self.streams, &mut mistakes);
        self.cluster.iter().for_each(|cluster| cluster.check(&mut mistakes));
        mistakes
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            node: Node::default(),
            listeners: vec![Listener::new(([127, 0, 0, 1], 1883).into())],
            auth: Auth::default(),
            storage: Storage::default(),
            limits: Limits::default(),
            queues: Vec::new(),
            streams: Vec::new(),
            admin: Admin::default(),
            log: Log::default(),
            cluster: None,
            bridges: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests;
