//! Why a run gave no figure.

use std::io;
use std::process::ExitStatus;
use std::time::Duration;

use crate::wire::{Malformed, Packet};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot connect to {target}: {cause}")]
    Unreachable { target: String, cause: io::Error },
    #[error("the broker did not answer within {0:?} (--timeout)")]
    NoAnswer(Duration),
    #[error("the broker answered {asked} with {answer}")]
    Answer { asked: &'static str, answer: Box<Packet> },
    #[error("the broker closed a connection")]
    Closed,
    #[error("a connection to the broker failed: {0}")]
    Io(io::Error),
    #[error("the broker sent DISCONNECT with reason {0:#04x}")]
    Disconnected(u8),
    #[error("the broker refused a message with reason {0:#04x}")]
    Refused(u8),
    #[error("the broker sent {0}")]
    Protocol(&'static str),
    #[error("the broker sent an invalid packet: {0}")]
    Malformed(#[from] Malformed),
    #[error(
        "the broker stalled: it delivered nothing for {waited:?} (--timeout), \
         and owes {undelivered} deliveries and {unacknowledged} acknowledgements"
    )]
    Stalled { waited: Duration, undelivered: u64, unacknowledged: u64 },
    #[error("nothing was delivered within the {0:?} that were measured (--duration)")]
    NothingMeasured(Duration),
    #[error("the broker ended ({status}); its log ends {log}")]
    Died { status: ExitStatus, log: String },
    #[error("there is no process {0} on this machine")]
    NoProcess(u32),
    #[error("this needs {needed} open files and may have {allowed}; raise `ulimit -Hn`")]
    OpenFiles { needed: u64, allowed: u64 },
    #[error("{0}")]
    Setup(String),
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(super) fn setup(cause: impl ToString) -> Self {
        Self::Setup(cause.to_string())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            _ => Self::Io(error),
        }
    }
}
