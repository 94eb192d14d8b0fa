//! Questions to a shard.

use keelmq_protocol::{PacketId, Position};
use serde::{Deserialize, Serialize};

use super::{Bookmark, Page, Replica};
use crate::ids::SessionId;
use crate::shard::{Gathered, Share, Spent};
use crate::{Cut, Finding, Host, Inspection, SessionReport, StoreError, Tenure, Timestamp, Totals};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    Session(String),
    Totals,
    Inspect(Box<Inspection>),
    /// A pattern, the key to start at, and how much of the page is used up.
    Retained(Box<str>, Box<[u8]>, Spent),
    QueueEnd(Tenure),
    /// Which sessions are owed this and have no room for it.
    Full(Box<Share>),
    /// Whether a QoS 2 publish with this packet id awaits its PUBREL.
    Received(Tenure, PacketId),
    Snapshot(Cut, Bookmark),
    /// Nothing. The answer follows all the routes that the shard has announced.
    Echo,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Session(Option<SessionReport>),
    Totals(Totals),
    Inspect(Finding),
    /// With the key to go on from, if the page has filled up.
    Retained(Gathered, Option<Box<[u8]>>),
    QueueEnd(Position),
    Full(Vec<SessionId>),
    Received(bool),
    Snapshot(Result<Page, String>),
    Echo,
}

impl Query {
    pub(crate) fn full(share: Share) -> Self {
        Self::Full(Box::new(share))
    }
}

impl Replica {
    pub fn answer(
        &mut self,
        query: Query,
        now: Timestamp,
        host: &mut impl Host,
    ) -> Result<Answer, StoreError> {
        let shard = &mut self.shard;
        Ok(match query {
            Query::Session(client_id) => Answer::Session(shard.report(&client_id, now)?),
            Query::Inspect(inspection) => Answer::Inspect(shard.inspect(*inspection, now)?),
            Query::Totals => {
                let totals = shard.totals();
                Answer::Totals(Totals { large_queues: self.large_queues(), ..totals })
            }
            Query::Retained(pattern, from, spent) => {
                let mut page = Gathered { messages: Vec::new(), spent };
                let rest = shard.gather_retained(&pattern, &from, now, &mut page)?;
                Answer::Retained(page, rest)
            }
            Query::QueueEnd(tenure) => Answer::QueueEnd(shard.queue_end(tenure)),
            Query::Full(mut share) => {
                if host.restricts_reading() {
                    shard.screen(&mut share, host);
                }
                Answer::Full(shard.full_sessions(&share))
            }
            Query::Received(tenure, id) => Answer::Received(shard.has_received(tenure, id)),
            Query::Snapshot(cut, from) => Answer::Snapshot(self.read_snapshot(cut, from, now)),
            Query::Echo => Answer::Echo,
        })
    }
}
