//! What backlogs tell an operator.

use std::time::Duration;

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::dead::Epitaph;
use super::group::Group;
use super::stream::Stream;
use super::{Dispatch, Kind, Member, Name, Retention, Role};
use crate::ids::SessionId;
use crate::shard::Shard;
use crate::{DropCause, Drops, Message, Parts, Peek, Queued, SessionKey, StoreError, Timestamp};

/// A report names this many of a backlog's members.
const LISTED_MEMBERS: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Backlogs {
    pub groups: Vec<GroupReport>,
    /// With the name of their group.
    pub dead_letters: Vec<(String, Extent)>,
    pub streams: Vec<StreamReport>,
    pub delayed: u64,
}

/// What a backlog holds, with what is in flight.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub key: SessionKey,
    pub end: Position,
    pub depth: u64,
    pub bytes: u64,
    pub oldest_age: Option<Duration>,
    pub drops: Drops,
}

/// The queue of one `$share/GROUP/FILTER`.
#[derive(Debug, Serialize, Deserialize)]
pub struct GroupReport {
    pub group: String,
    pub pattern: String,
    pub extent: Extent,
    pub dispatch: Dispatch,
    /// If not, its members take turns without a queue.
    pub stores: bool,
    /// Whether some node has a `[[queues]]` section for the group, and one that names this pattern.
    pub is_declared: bool,
    pub is_named: bool,
    pub members: u64,
    pub connected: u64,
    pub listed: Vec<MemberReport>,
    pub inflight: u64,
    /// The jobs that none of the present members can take.
    pub blocked: u64,
    pub redeliveries: u64,
    pub dead_lettered: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StreamReport {
    pub name: String,
    /// `None` if it is no longer configured.
    pub pattern: Option<String>,
    pub extent: Extent,
    pub retention: Retention,
    pub readers: u64,
    pub listed: Vec<MemberReport>,
    pub skipped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberReport {
    pub client_id: String,
    pub connected: bool,
    pub inflight: u64,
    /// For a reader, how many entries of the stream lie ahead of it.
    pub lag: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeadLetter {
    pub cause: DropCause,
    pub deliveries: u32,
    pub queued: Queued,
}

impl Backlogs {
    /// Adds those of another shard.
    pub fn add(&mut self, mut other: Self) {
        self.groups.append(&mut other.groups);
        self.dead_letters.append(&mut other.dead_letters);
        self.streams.append(&mut other.streams);
        self.delayed += other.delayed;
    }
}

impl Shard {
    pub(in crate::shard) fn report_backlogs(&self, now: Timestamp) -> Result<Backlogs, StoreError> {
        let mut all = Backlogs { delayed: self.header.delayed.len, ..Backlogs::default() };
        for (name, id) in &self.backlogs {
            let extent = self.extent(*id, now)?;
            match (self.role(*id), name.kind()) {
                (Some(Role::Group(it)), Kind::Group { group, pattern }) => {
                    all.groups.push(it.describe(group, pattern, extent));
                }
                (Some(Role::Stream(it)), Kind::Stream(name)) => {
                    all.streams.push(it.describe(name, extent))
                }
                (_, Kind::DeadLetters(group)) => all.dead_letters.push((group.into(), extent)),
                _ => {}
            }
        }
        Ok(all)
    }

    pub(in crate::shard) fn report_dead_letters(
        &self,
        peek: &Peek,
        now: Timestamp,
    ) -> Result<(Vec<DeadLetter>, bool), StoreError> {
        let (listed, has_more) =
            self.peek(self.backlogs.get(&Name::dead_letters(&peek.client_id)), peek, now)?;
        let letters = listed.into_iter().map(|mut queued| {
            let message = &mut queued.excerpt.message;
            let Epitaph { cause, deliveries, .. } = Epitaph::of(message)?;
            *message = Message::new(Parts { origin: &[], ..message.parts() });
            Ok(DeadLetter { cause, deliveries, queued })
        });
        Ok((letters.collect::<Result<_, StoreError>>()?, has_more))
    }

    fn extent(&self, id: SessionId, now: Timestamp) -> Result<Extent, StoreError> {
        let inflight = &self.sessions[&id].inflight;
        let queue = &inflight.queue;
        Ok(Extent {
            key: self.key_of(id),
            end: queue.tail,
            depth: queue.all.len,
            bytes: queue.all.bytes,
            oldest_age: queue.first(queue.head, &self.tables)?.map(|it| now.since(it.queued_at)),
            drops: inflight.drops.clone(),
        })
    }
}

impl Group {
    fn describe(&self, group: &str, pattern: &str, extent: Extent) -> GroupReport {
        let listed = self.workers.values().take(LISTED_MEMBERS);
        GroupReport {
            group: group.into(),
            pattern: pattern.into(),
            extent,
            dispatch: self.dispatch(),
            stores: self.stores(),
            is_declared: self.policy.is_some(),
            is_named: self.is_named(),
            members: self.workers.len() as u64,
            connected: self.workers.values().filter_map(|it| it.member.attendance).count() as u64,
            listed: listed.map(|it| it.member.describe(it.lent.len, 0)).collect(),
            inflight: self.lent(),
            blocked: self.blocked().count() as u64,
            redeliveries: self.redeliveries,
            dead_lettered: self.dead_lettered,
        }
    }
}

impl Stream {
    fn describe(&self, name: &str, extent: Extent) -> StreamReport {
        let lag = |cursor: Position| extent.end.0.saturating_sub(cursor.0).min(extent.depth);
        let listed = self.readers.values().take(LISTED_MEMBERS);
        StreamReport {
            name: name.into(),
            pattern: self.pattern().map(String::from),
            retention: self.retention,
            readers: self.readers.len() as u64,
            listed: listed.map(|it| it.member.describe(it.lent.len, lag(it.cursor))).collect(),
            skipped: self.skipped,
            extent,
        }
    }
}

impl Member {
    fn describe(&self, inflight: u64, lag: u64) -> MemberReport {
        let (client_id, connected) = (self.client_id.to_string(), self.attendance.is_some());
        MemberReport { client_id, connected, inflight, lag }
    }
}
