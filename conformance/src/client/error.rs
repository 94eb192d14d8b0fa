//! What a client expected, and what happened instead.

use std::time::Duration;
use std::{fmt, io};

use super::Transcript;
use crate::wire::{Malformed, Packet};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Displays as one line. `Debug` adds the transcript, so that an `unwrap` explains itself.
#[derive(thiserror::Error)]
#[error("expected {expected}, but {kind}")]
pub struct Error {
    pub kind: ErrorKind,
    pub expected: String,
    pub transcript: Transcript,
}

#[derive(Debug, thiserror::Error)]
pub enum ErrorKind {
    #[error("it could not be opened: {0}")]
    Open(io::Error),
    #[error("the connection closed ({0})")]
    Closed(String),
    #[error("that did not happen within {0:?}")]
    Timeout(Duration),
    #[error("the broker sent an invalid packet: {0}")]
    Malformed(Malformed),
    #[error("the broker sent {0}")]
    Unexpected(Box<Packet>),
    #[error("the broker refused with code {0:#04x}")]
    Refused(u8),
}

impl Error {
    pub fn is_closed(&self) -> bool {
        matches!(self.kind, ErrorKind::Closed(_))
    }

    pub fn is_timeout(&self) -> bool {
        matches!(self.kind, ErrorKind::Timeout(_))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}\n{}", self.transcript)
    }
}
