//! Turns Mosquitto's messages into KeelMQ's.

use foldhash::{HashMap, HashSet};
use keelmq_protocol::{Properties, Property, validate_topic};
use keelmq_storage::message::{BodyId, Message, Parts};
use keelmq_storage::time::Timestamp;

use super::bridges::BridgeIds;
use super::error::{Cause, Place};
use super::record::{self, MessageId};
use super::report::Report;
use super::store::Store;

/// How much is kept of the messages that were queued last, since other sessions often have the same.
const MIN_CACHE_BYTES: usize = 16 << 20;

/// The cache grows up to this when large messages are read again, such as the firmware of a fleet.
const MAX_CACHE_BYTES: usize = 256 << 20;
const LARGE_BYTES: usize = 16 << 10;

/// What a message takes in that cache, beyond its own bytes.
const ENTRY_BYTES: usize = 64;

const BAD_PROPERTY: &str = "a message has lost a property that the standard forbids, or on which \
                            client libraries hang up";

pub struct Messages<'a> {
    store: &'a dyn Store,
    bridges: &'a BridgeIds<'a>,
    /// With a message's id, this lets the data folder keep it once for all sessions.
    origin: u64,
    cache: HashMap<MessageId, Message>,
    cached_bytes: usize,
    /// The large messages that have been in the cache, and the size of those that have come again.
    large: HashSet<MessageId>,
    reread_bytes: usize,
}

impl<'a> Messages<'a> {
    pub fn new(store: &'a dyn Store, bridges: &'a BridgeIds<'a>) -> Result<Self, Cause> {
        let origin = getrandom::u64().map_err(std::io::Error::from)?;
        let (cache, cached_bytes, large, reread_bytes) = Default::default();
        Ok(Self { store, bridges, origin, cache, cached_bytes, large, reread_bytes })
    }

    pub fn read(&self, id: MessageId, report: &mut Report) -> Result<Option<Message>, Cause> {
        let mut found = None;
        self.store.read_message(id, &mut |place, message| {
            found = Some(self.convert(place, &message, report)?);
            Ok(())
        })?;
        Ok(found)
    }

    /// For a message that other queues may hold too.
    pub fn read_shared(
        &mut self,
        id: MessageId,
        report: &mut Report,
    ) -> Result<Option<Message>, Cause> {
        if let Some(known) = self.cache.get(&id) {
            return Ok(Some(known.clone()));
        }
        let Some(mut message) = self.read(id, report)? else { return Ok(None) };
        message.share(1, || BodyId { origin: self.origin, number: id.cast_unsigned() });
        let len = message.as_stored().len();
        if len >= LARGE_BYTES && !self.large.insert(id) {
            self.reread_bytes = self.reread_bytes.saturating_add(len);
        }
        if self.cached_bytes
            > MAX_CACHE_BYTES.min(self.reread_bytes.saturating_add(MIN_CACHE_BYTES))
        {
            self.cache.clear();
            self.cached_bytes = 0;
        }
        self.cached_bytes += ENTRY_BYTES + len;
        self.cache.insert(id, message.clone());
        Ok(Some(message))
    }

    pub fn convert(
        &self,
        place: Place,
        message: &record::Message<'_>,
        report: &mut Report,
    ) -> Result<Message, Cause> {
        let record::Message { topic, publisher, qos, retain, expiry, payload, .. } = *message;
        validate_topic(topic).map_err(|why| place.damaged(why.detail))?;
        let is_safe = |property: &Property<'_>| {
            let is_safe = Properties::build([*property]).is_ok_and(|it| it.check(payload).is_ok());
            if !is_safe {
                report.warn(BAD_PROPERTY, format_args!("on the topic {topic:?}"));
            }
            is_safe
        };
        let properties = Properties::build(message.properties.iter().copied().filter(is_safe));
        let properties = properties.map_err(|why| place.damaged(why.detail))?;
        // A bridge knows by this what it has brought itself, and does not send that back.
        let bridge = self.bridges.find(publisher);
        Ok(Message::new(Parts {
            qos,
            retain,
            expires_at: expiry.map(timestamp),
            topic: topic.as_bytes(),
            publisher: bridge.as_ref().map_or(publisher, |it| &it.client_id).as_bytes(),
            properties: properties.as_bytes(),
            payload,
        }))
    }
}

pub fn timestamp(date: u64) -> Timestamp {
    Timestamp(date.saturating_mul(1000))
}
