//! Expires stored messages that nobody looks at.
//!
//! The index of expiry times is on disk, and lists a queue entry only once a checkpoint has
//! written it. So it merely suggests a `Tick` command, which names what it removes.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::{Effects, Shard};
use crate::disk::{Family, Scan};
use crate::ids::SessionId;
use crate::{DropCause, ShardId, StoreError, Timestamp, format};

/// The most messages that one command expires, so that other work gets its turn.
pub(crate) const TIMERS_PER_COMMAND: usize = 512;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Timer {
    pub(super) at: Timestamp,
    pub(super) subject: Subject,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Subject {
    Entry(SessionId, Position),
    Retained(Box<str>),
    /// The oldest entries of a stream. The index on disk holds none of these, or of the next.
    Retention(SessionId),
    /// A job that this session has not acknowledged.
    Acknowledgement(SessionId),
}

impl Timer {
    pub(super) fn of_entry(owner: SessionId, entry: &Entry) -> Option<Self> {
        entry.expires_at.map(|at| Self { at, subject: Subject::Entry(owner, entry.position) })
    }

    pub(super) fn key(&self, shard: ShardId) -> Vec<u8> {
        format::key(shard, &[self.at.0], &format::encode(&self.subject))
    }
}

impl Shard {
    /// The next few timers that have run out by `now`.
    pub(crate) fn due_timers(&mut self, now: Timestamp) -> Result<Vec<Timer>, StoreError> {
        let mut due = Vec::new();
        let Some(first) = self.first_timer.filter(|first| *first < now) else { return Ok(due) };
        let mut next = None;
        let (from, until) = (self.tables.key(&[first.0], &[]), format::end_of(self.id()));
        self.tables.scan(Family::Timers, &from, &until, |key, _| {
            let (at, subject) = format::split_key(Family::Timers, key)?;
            let at = Timestamp(at);
            next = next.or(Some(at));
            if at >= now || due.len() == TIMERS_PER_COMMAND {
                return Ok(Scan::Stop);
            }
            due.push(Timer { at, subject: format::decode(Family::Timers, subject)? });
            Ok(Scan::Next)
        })?;
        self.first_timer = next;
        Ok(due)
    }

    /// The limits of groups and streams that have been passed by `now`.
    pub(crate) fn due_limits(&mut self, now: Timestamp) -> Vec<Timer> {
        let overdue = self.overdue(now).into_iter().map(Subject::Acknowledgement);
        let subjects = overdue.chain(self.aged_backlogs(now).map(Subject::Retention));
        subjects.map(|subject| Timer { at: now, subject }).collect()
    }

    pub(super) fn note_timer(&mut self, at: Timestamp) {
        self.first_timer = Some(self.first_timer.map_or(at, |first| first.min(at)));
    }

    pub(super) fn expire(
        &mut self,
        timer: Timer,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let in_backlog = matches!(timer.subject, Subject::Entry(id, _)
            if self.sessions.get(&id).is_some_and(|it| it.record.is_backlog()));
        match timer.subject {
            // It may become a dead letter, so it waits until there is room for that.
            _ if in_backlog && self.outbox().is_congested() => return Ok(()),
            Subject::Entry(..) | Subject::Retained(_) => {
                self.tables.delete(Family::Timers, timer.key(self.id()));
            }
            Subject::Retention(_) | Subject::Acknowledgement(_) => {}
        }
        match timer.subject {
            Subject::Retention(id) => self.stir(id),
            Subject::Acknowledgement(id) => {
                if let Some(session) = self.sessions.get(&id)
                    && session.ack_deadline().is_some_and(|at| at < timer.at)
                    && let Some(holder) = session.record.holder()
                {
                    effects.overdue(holder);
                }
                Ok(())
            }
            Subject::Entry(id, position) if in_backlog => self.expire_in_backlog(id, position),
            Subject::Retained(topic) => self.expire_retained(&topic),
            Subject::Entry(id, position) => self.edit(id, effects, |session, cx| {
                if position >= session.inflight.queue.mark {
                    session.remove(position, Some(DropCause::Expired), cx)?;
                }
                Ok(())
            }),
        }
    }
}
