//! The ways in which a connection ends.

use std::borrow::Cow;
use std::io;
use std::net::SocketAddr;

use keelmq_protocol::{Reason, Violation};
use tokio::sync::oneshot::error::RecvError;

use crate::worker::DRAINING;

#[derive(Debug)]
pub enum End {
    /// The client has sent DISCONNECT.
    Goodbye {
        discard_will: bool,
        expiry_secs: Option<u32>,
    },
    Lost(io::Error),
    /// The broker closes it, and tells an MQTT 5 client why.
    Dismissed(Reason, Cow<'static, str>),
}

impl End {
    #[cold]
    pub fn dismissed(reason: Reason, detail: impl Into<Cow<'static, str>>) -> Self {
        Self::Dismissed(reason, detail.into())
    }

    #[cold]
    pub fn too_large(size: usize, limit: usize) -> Self {
        let detail =
            format!("a packet of {size} bytes exceeds limits.max_packet_size ({limit} bytes)");
        Self::dismissed(Reason::PacketTooLarge, detail)
    }

    /// Whether this node ends it by choice, and has time to finish what was begun.
    pub fn is_orderly(&self) -> bool {
        let Self::Dismissed(reason, detail) = self else { return false };
        *reason == Reason::ServerShuttingDown || detail == DRAINING.detail
    }

    /// Writes the connection's one log line. `client` is `None` until it has sent a valid CONNECT.
    pub fn log(&self, client: Option<&str>, peer: SocketAddr) {
        if let Self::Lost(error) = self
            && error.kind() == io::ErrorKind::InvalidData
        {
            let detail = error.to_string();
            return tracing::warn!(client, %peer, detail, "closed: the transport failed");
        }
        let Self::Dismissed(reason, detail) = self else {
            let cause = if let Self::Lost(error) = self { Some(error.to_string()) } else { None };
            return tracing::debug!(client, %peer, cause, "disconnected");
        };
        let (code, detail) = (format_args!("0x{:02X}", reason.code()), &**detail);
        match reason {
            Reason::ServerShuttingDown => tracing::debug!(client, %peer, "closed: {reason}"),
            Reason::SessionTakenOver | Reason::KeepAliveTimeout | Reason::UseAnotherServer => {
                tracing::info!(client, %peer, %code, "closed: {reason}");
            }
            _ => tracing::warn!(client, %peer, %code, detail, "closed: {reason}"),
        }
    }
}

impl From<Violation> for End {
    #[cold]
    fn from(violation: Violation) -> Self {
        Self::dismissed(violation.reason, violation.detail)
    }
}

impl From<io::Error> for End {
    fn from(error: io::Error) -> Self {
        Self::Lost(error)
    }
}

/// The store drops its replies when it stops, and in a cluster when it cannot reach a shard.
impl From<RecvError> for End {
    fn from(_: RecvError) -> Self {
        Self::dismissed(Reason::ServerShuttingDown, "the store cannot be reached")
    }
}
