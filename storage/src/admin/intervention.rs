//! What an operator does to a session. The order of the variants is part of the stored format.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use crate::bridge::Resend;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Intervention {
    /// Drops up to [`Self::PURGE_STEP`] of the messages before this position. Those that may have
    /// been sent stay, so that their handshakes end and their packet ids are not reused.
    Purge(Position),
    /// Ends the session as soon as it has no connection. Ending it sooner would let its client id
    /// connect on another node while that connection is still live. A bridge's dead letters go at
    /// once.
    End,
    /// Sends the dead letters from one position up to another back to their group.
    Retry(Position, Position),
    /// Takes one dead letter off its list.
    Discard(Position),
    /// Tries these dead letters of a bridge again. The caller keeps them few.
    Resend(Vec<Resend>),
    /// Like [`Self::End`], but the session's will is not published.
    Erase,
}

impl Intervention {
    /// The most messages that one command drops, so that other work gets its turn.
    pub const PURGE_STEP: u64 = 1024;
}
