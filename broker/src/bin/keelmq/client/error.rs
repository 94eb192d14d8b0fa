//! Why the MQTT connection of `pub` or `sub` has failed.

use std::io;
use std::path::PathBuf;

use keelmq::tls::FileError;
use keelmq_protocol::{Reason, Version, Violation};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the config's listener takes any free port; give its number with -p")]
    UnknownPort,
    #[error("the config has no plain TCP listener; give --cafile for TLS, or -h and -p")]
    NoPlainListener,
    #[error(transparent)]
    Listener(#[from] keelmq::Error),
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("cannot connect to {address}: {cause}")]
    Connect { address: String, cause: io::Error },
    #[error("the broker does not speak MQTT {0}; choose another version with -V")]
    Version(Version),
    #[error("the broker refused {what}: {why}")]
    Refused { what: String, why: String },
    #[error("the broker ended the connection: {0}")]
    Disconnected(String),
    #[error("the broker closed the connection; its log may say why")]
    Closed,
    #[error("the connection was lost: {0}")]
    Lost(#[from] io::Error),
    #[error("the broker did not answer a ping within the keepalive")]
    PingTimeout,
    #[error("the broker sent something that is not valid MQTT: {0}")]
    Violation(#[from] Violation),
    #[error("the broker sent an unexpected {0}")]
    Unexpected(&'static str),
    #[error("the message does not fit in the broker's largest packet, of {0} bytes")]
    TooLarge(usize),
    #[error("the broker does not support {0}")]
    Unsupported(&'static str),
}

impl Error {
    pub fn refused(what: impl Into<String>, reason: Reason, detail: Option<&str>) -> Self {
        Self::Refused { what: what.into(), why: explain(reason, detail) }
    }

    pub fn disconnected(reason: Reason, detail: Option<&str>) -> Self {
        Self::Disconnected(explain(reason, detail))
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        Self::File { path: error.path, cause: error.cause }
    }
}

/// The broker's reason string is quoted and escaped, so that it cannot control the terminal.
fn explain(reason: Reason, detail: Option<&str>) -> String {
    detail.map_or_else(|| reason.to_string(), |detail| format!("{reason} ({detail:?})"))
}
