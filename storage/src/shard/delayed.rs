//! Messages that wait on disk for their time. Each is then published as a will is, from the outbox.

use serde::{Deserialize, Serialize};

use super::context::ShardContext;
use crate::admin::{DelayedReport, Excerpt, MAX_READ_BYTES};
use crate::disk::{Family, Scan};
use crate::error::StoreError;
use crate::format::{self, decode, encode};
use crate::ids::DelayedId;
use crate::message::{Message, Parts};
use crate::route::Delay;
use crate::session::Will;
use crate::time::Timestamp;

/// What one command has published in format 1.
const FORMAT_1_PER_COMMAND: usize = 512;

/// How many messages one search by topic looks at.
const MESSAGES_PER_SEARCH: usize = 1024;

/// All that is kept of them in memory.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Delayed {
    pub(crate) len: u64,
    pub(crate) last: u64,
    /// A lower bound on the due time and number of the first message.
    pub(crate) first: Option<(Timestamp, u64)>,
}

impl Delayed {
    pub(crate) fn add(&mut self, context: &mut ShardContext, message: &Message, delay: &Delay) {
        let Self { len, last, first } = self;
        (*len, *last) = (*len + 1, *last + 1);
        *first = first.iter().copied().chain([(delay.due, *last)]).min();
        let key = context.tables.key(&[delay.due.0, *last], &[]);
        context.tables.put(Family::Delayed, key, encode(&(delay, message)));
        context.tenants.count_unqueued(message, 1, &mut context.tables);
    }

    /// When the next may be due. They stay on disk while the outbox is not getting through.
    pub(super) fn next_due(&self, context: &ShardContext) -> Option<Timestamp> {
        let outbox = &context.outbox;
        let has_room =
            if context.is_format_1 { !outbox.is_congested() } else { outbox.takes_will() };
        self.first.filter(|_| has_room).map(|(due, _)| due)
    }

    /// Publishes the next few whose time has come.
    pub(super) fn release(&mut self, context: &mut ShardContext) -> Result<(), StoreError> {
        let now = context.now;
        if self.next_due(context).is_none_or(|due| due > now) {
            return Ok(());
        }
        let most =
            if context.is_format_1 { FORMAT_1_PER_COMMAND } else { context.outbox.wills_to_take() };
        let (mut bytes, mut ready) = (0, Vec::new());
        let next = self.scan(context, DelayedId::default(), |id, value| {
            let is_ready = id.due <= now && ready.len() < most && bytes < MAX_READ_BYTES;
            if is_ready {
                bytes += value.len();
                ready.push((id, decode::<(Delay, Message)>(Family::Delayed, value)?));
            }
            Ok(is_ready)
        })?;
        self.first = next.map(|id| (id.due, id.number));
        for (id, (Delay { expiry_secs, author, .. }, message)) in ready {
            self.remove(context, id, &message);
            context.publish_will(Will { message, delay_secs: 0, expiry_secs }, author);
        }
        Ok(())
    }

    pub(super) fn cancel(
        &mut self,
        context: &mut ShardContext,
        id: DelayedId,
    ) -> Result<(), StoreError> {
        let key = context.tables.key(&[id.due.0, id.number], &[]);
        if let Some((_, message)) =
            context.tables.load::<(Delay, Message)>(Family::Delayed, &key)?
        {
            self.remove(context, id, &message);
        }
        Ok(())
    }

    pub(crate) fn report(
        &self,
        context: &ShardContext,
        from: DelayedId,
        limit: usize,
        max_payload: usize,
    ) -> Result<(Vec<DelayedReport>, Option<DelayedId>), StoreError> {
        let (mut bytes, mut found) = (0, Vec::new());
        let next = self.scan(context, from, |id, value| {
            let has_room = found.len() < limit && bytes < MAX_READ_BYTES;
            if has_room {
                let (_, message): (Delay, Message) = decode(Family::Delayed, value)?;
                found.push(DelayedReport { id, excerpt: Excerpt::of(&message, max_payload) });
                bytes += value.len();
            }
            Ok(has_room)
        })?;
        Ok((found, next))
    }

    /// Adds those of the next few whose topics start with `prefix`, each with a hash of its content.
    /// Returns where to go on.
    pub(crate) fn find_under(
        &self,
        context: &ShardContext,
        prefix: &str,
        from: DelayedId,
        found: &mut Vec<(DelayedId, u64)>,
    ) -> Result<Option<DelayedId>, StoreError> {
        let (mut seen, mut bytes) = (0, 0);
        self.scan(context, from, |id, value| {
            if seen >= MESSAGES_PER_SEARCH || bytes >= MAX_READ_BYTES {
                return Ok(false);
            }
            (seen, bytes) = (seen + 1, bytes + value.len());
            let (_, message): (Delay, Message) = decode(Family::Delayed, value)?;
            if message.topic().starts_with(prefix) {
                // Whoever reads the hash may not know the publisher.
                let content = Message::new(Parts { publisher: &[], ..message.parts() });
                found.push((id, xxhash_rust::xxh3::xxh3_64(&content.to_bytes())));
            }
            Ok(true)
        })
    }

    /// Shows `take` the messages from `from` on, and returns the first that it does not take.
    fn scan(
        &self,
        context: &ShardContext,
        from: DelayedId,
        mut take: impl FnMut(DelayedId, &[u8]) -> Result<bool, StoreError>,
    ) -> Result<Option<DelayedId>, StoreError> {
        let (Some(first), shard, mut next) = (self.first, context.tables.shard, None) else {
            return Ok(None);
        };
        let (due, number) = first.max(match shard.cmp(&from.shard) {
            std::cmp::Ordering::Less => (from.due, u64::MAX),
            std::cmp::Ordering::Equal => (from.due, from.number),
            std::cmp::Ordering::Greater => (from.due, 0),
        });
        let (start, end) = (context.tables.key(&[due.0, number], &[]), format::end_of(shard));
        context.tables.scan(Family::Delayed, &start, &end, |key, value| {
            let damage = || StoreError::inconsistent(Family::Delayed, "a key has the wrong length");
            let (due, number) = split_delayed_key(key).ok_or_else(damage)?;
            let id = DelayedId { due, shard, number };
            next = (!take(id, value)?).then_some(id);
            Ok(if next.is_some() { Scan::Stop } else { Scan::Next })
        })?;
        Ok(next)
    }

    fn remove(&mut self, context: &mut ShardContext, id: DelayedId, message: &Message) {
        context.tenants.count_unqueued(message, -1, &mut context.tables);
        self.len = self.len.saturating_sub(1);
        context.tables.delete(Family::Delayed, context.tables.key(&[id.due.0, id.number], &[]));
    }
}

pub(crate) fn split_delayed_key(key: &[u8]) -> Option<(Timestamp, u64)> {
    let (due, number) = format::split_key(Family::Delayed, key).ok()?;
    Some((Timestamp(due), u64::from_be_bytes(number.try_into().ok()?)))
}
