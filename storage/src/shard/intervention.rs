//! What an operator does to a session. The order of the variants is part of the stored format.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::{Effects, Resend, Shard};
use crate::ids::SessionId;
use crate::{DropCause, StoreError};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Intervention {
    /// Drops up to [`Self::PURGE_STEP`] of the messages before this position. Those that may have
    /// been sent stay, so that their handshakes end and their packet ids are not reused.
    Purge(Position),
    /// Ends the session as soon as it has no connection. Ending it sooner would let its client id
    /// connect on another node while that connection is still live. A bridge's dead letters go at once.
    End,
    /// Sends the dead letters from one position up to another back to their group.
    Retry(Position, Position),
    /// Takes one dead letter off its list.
    Discard(Position),
    /// Tries these dead letters of a bridge again. The caller keeps them few.
    Resend(Vec<Resend>),
}

impl Intervention {
    /// The most messages that one command drops, so that other work gets its turn.
    pub const PURGE_STEP: u64 = 1024;
}

impl Shard {
    pub(super) fn intervene(
        &mut self,
        id: SessionId,
        intervention: Intervention,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let is_backlog = self.sessions.get(&id).is_some_and(|it| it.record.is_backlog());
        match intervention {
            Intervention::Retry(from, until) => self.unlist(id, (from, until), true),
            Intervention::Discard(at) => self.unlist(id, (at, at.next()), false),
            Intervention::Resend(letters) => {
                letters.into_iter().try_for_each(|letter| self.resend(id, letter, effects))
            }
            Intervention::Purge(until) if is_backlog => self.purge_backlog(id, until),
            Intervention::Purge(until) => self.edit(id, effects, |session, cx| {
                let (queue, mut entries, mut seen) = (&session.inflight.queue, Vec::new(), 0);
                queue.read((queue.mark, until), cx.tables, &mut entries, |_| {
                    seen += 1;
                    seen <= Intervention::PURGE_STEP
                })?;
                for entry in entries {
                    // As in an eviction, the mark passes over the holes before it.
                    session.inflight.queue.mark = entry.position;
                    session.remove_entry(&entry, Some(DropCause::Purged), cx)?;
                }
                Ok(())
            }),
            Intervention::End => {
                let session = self.sessions.get(&id);
                if let Some(list) = session.and_then(|it| self.set_aside_list(&it.record.client_id))
                {
                    self.end(list, effects)?;
                }
                self.edit_record(id, |record| record.expiry_secs = 0);
                self.meet_deadlines(effects)
            }
        }
    }
}
