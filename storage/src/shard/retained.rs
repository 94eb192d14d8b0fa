//! Retained messages. They live on disk, in an order that lets a filter skip whole subtrees.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::Shard;
use super::timers::{Subject, Timer};
use crate::disk::{Family, Scan};
use crate::{Message, ShardId, StoreError, Timestamp, format};

/// Stands for `/` in keys. No topic holds it, and it sorts a level's children right after it.
pub(super) const SEPARATOR: u8 = 0;

/// Where a scan of the retained messages goes on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetainedCursor {
    pub(crate) shard: ShardId,
    pub(crate) from: Box<[u8]>,
}

/// Retained messages being collected for one subscriber, within bounds on memory and time.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Gathered {
    pub messages: Vec<Message>,
    pub(crate) spent: Spent,
}

/// How much of a page is used up, by all shards.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spent {
    messages: usize,
    bytes: usize,
    keys_seen: usize,
}

impl Spent {
    pub(crate) fn is_full(self) -> bool {
        self.messages >= 256 || self.bytes >= 256 << 10 || self.keys_seen >= 2048
    }
}

impl Shard {
    /// Replaces the retained message of a topic, or clears it if the payload is empty.
    pub(super) fn retain(&mut self, message: &Message) -> Result<(), StoreError> {
        let topic = message.topic();
        if let Some(old) = self.retained(topic)? {
            self.clear_retained(&old);
        }
        if message.parts().payload.is_empty() {
            return Ok(());
        }
        self.header.retained += 1;
        self.tables.put(Family::Retained, self.retained_key(topic), message.as_stored().to_vec());
        if let Some(timer) = timer_of(message) {
            self.tables.put(Family::Timers, timer.key(self.id()), Vec::new());
            self.note_timer(timer.at);
        }
        Ok(())
    }

    pub(super) fn expire_retained(&mut self, topic: &str) -> Result<(), StoreError> {
        // The topic may have been given a new message since the timer was read.
        let now = self.header.now;
        if let Some(old) = self.retained(topic)?.filter(|old| old.parts().has_expired(now)) {
            self.clear_retained(&old);
        }
        Ok(())
    }

    /// Adds the messages that match `pattern` to `page`, starting at the key `from`. Returns the
    /// key to go on from if the page fills up.
    pub(crate) fn gather_retained(
        &self,
        pattern: &str,
        from: &[u8],
        now: Timestamp,
        page: &mut Gathered,
    ) -> Result<Option<Box<[u8]>>, StoreError> {
        let mut next = None;
        if self.header.retained == 0 {
            return Ok(next);
        }
        let literal: Vec<&str> =
            pattern.split('/').take_while(|level| !matches!(*level, "+" | "#")).collect();
        let first = self.retained_key(&literal.join("/"));
        let until = match literal.len() {
            0 => format::end_of(self.id()),
            _ => [&first[..], &[SEPARATOR + 1]].concat(),
        };
        self.tables.scan(Family::Retained, from.max(&first), &until, |key, value| {
            if page.spent.is_full() {
                next = Some(key.into());
                return Ok(Scan::Stop);
            }
            page.spent.keys_seen += 1;
            if let Some(skip) = skip(pattern, key) {
                return Ok(skip);
            }
            let message = self.decode_retained(value)?;
            if !message.parts().has_expired(now) {
                page.spent.bytes += value.len();
                page.spent.messages += 1;
                page.messages.push(message);
            }
            Ok(Scan::Next)
        })?;
        Ok(next)
    }

    pub(super) fn retained(&self, topic: &str) -> Result<Option<Message>, StoreError> {
        let stored = self.tables.get(Family::Retained, &self.retained_key(topic))?;
        stored.map(|value| self.decode_retained(&value)).transpose()
    }

    pub(super) fn decode_retained(&self, value: &[u8]) -> Result<Message, StoreError> {
        let damage = || StoreError::inconsistent(Family::Retained, "a message cannot be decoded");
        self.tables.in_use.message(value).ok_or_else(damage)
    }

    fn clear_retained(&mut self, old: &Message) {
        self.header.retained -= 1;
        self.tables.delete(Family::Retained, self.retained_key(old.topic()));
        if let Some(timer) = timer_of(old) {
            self.tables.delete(Family::Timers, timer.key(self.id()));
        }
    }

    pub(super) fn retained_key(&self, topic: &str) -> Vec<u8> {
        let mut key = self.tables.key(&[], topic.as_bytes());
        key[1..].iter_mut().filter(|byte| **byte == b'/').for_each(|byte| *byte = SEPARATOR);
        key
    }
}

pub(super) fn timer_of(message: &Message) -> Option<Timer> {
    let at = message.parts().expires_at?;
    Some(Timer { at, subject: Subject::Retained(message.topic().into()) })
}

/// `None` if `key` matches `pattern`, and otherwise where the next match can be.
fn skip(pattern: &str, key: &[u8]) -> Option<Scan> {
    // MQTT-4.7.2-1
    if pattern.starts_with(['+', '#']) && key.get(1) == Some(&b'$') {
        return Some(Scan::Seek(vec![key[0], b'$' + 1]));
    }
    let mut levels = key[1..].split(|byte| *byte == SEPARATOR);
    let mut start = 1;
    // Past a mismatch, the next candidate is the next sibling of what the last `+` matched.
    let mut last_plus_end = None;
    let next_sibling = |end: Option<usize>| {
        Some(end.map_or(Scan::Stop, |end| Scan::Seek([&key[..end], &[SEPARATOR + 1]].concat())))
    };
    for wanted in pattern.split('/').map(str::as_bytes) {
        if wanted == b"#" {
            return None;
        }
        let Some(level) = levels.next() else { return Some(Scan::Next) };
        match level.cmp(wanted) {
            _ if wanted == b"+" => last_plus_end = Some(start + level.len()),
            Ordering::Less => return Some(Scan::Seek([&key[..start], wanted].concat())),
            Ordering::Greater => return next_sibling(last_plus_end),
            Ordering::Equal => {}
        }
        start += level.len() + 1;
    }
    levels.next().and_then(|_| next_sibling(last_plus_end))
}
