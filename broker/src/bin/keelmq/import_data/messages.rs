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
use super::tenants::{Tenants, is_intruder};

/// How much is kept of the messages that were queued last, since other sessions often have the same.
const MIN_CACHE_BYTES: usize = 16 << 20;

/// The cache grows up to this when large messages are read again, such as the firmware of a fleet.
const MAX_CACHE_BYTES: usize = 256 << 20;
const LARGE_BYTES: usize = 16 << 10;

/// What a message takes in that cache, beyond its own bytes.
const ENTRY_BYTES: usize = 64;

const BAD_PROPERTY: &str = "a message has lost a property that the standard forbids, or on which \
                            client libraries hang up";

/// What becomes of a topic that is under a mount point.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mounted {
    /// For the queue of a client that has subscribed to it from outside.
    Stays,
    MovesToTenant,
}

pub struct Messages<'a> {
    store: &'a dyn Store,
    bridges: &'a BridgeIds<'a>,
    tenants: &'a Tenants,
    /// With a message's id, this lets the data folder keep it once for all sessions.
    origin: u64,
    cache: HashMap<(MessageId, Mounted), Message>,
    cached_bytes: usize,
    /// The large messages that have been in the cache, and the size of those that have come again.
    large: HashSet<MessageId>,
    reread_bytes: usize,
}

impl<'a> Messages<'a> {
    pub fn new(
        store: &'a dyn Store,
        bridges: &'a BridgeIds<'a>,
        tenants: &'a Tenants,
    ) -> Result<Self, Cause> {
        let origin = getrandom::u64().map_err(std::io::Error::from)?;
        let (cache, cached_bytes, large, reread_bytes) = Default::default();
        Ok(Self { store, bridges, tenants, origin, cache, cached_bytes, large, reread_bytes })
    }

    /// For a message that is retained or published. It is `Some(None)` if it is left out.
    pub fn read_public(
        &self,
        id: MessageId,
        report: &mut Report,
    ) -> Result<Option<Option<Message>>, Cause> {
        let mut found = None;
        self.store.read_message(id, &mut |place, message| {
            found = Some(self.convert_public(place, &message, report)?);
            Ok(())
        })?;
        Ok(found)
    }

    fn read(
        &self,
        id: MessageId,
        mounted: Mounted,
        report: &mut Report,
    ) -> Result<Option<Message>, Cause> {
        let mut found = None;
        self.store.read_message(id, &mut |place, message| {
            found = Some(self.convert(place, &message, mounted, report)?);
            Ok(())
        })?;
        Ok(found)
    }

    /// For a message that other queues may hold too.
    pub fn read_shared(
        &mut self,
        id: MessageId,
        mounted: Mounted,
        report: &mut Report,
    ) -> Result<Option<Message>, Cause> {
        if let Some(known) = self.cache.get(&(id, mounted)) {
            return Ok(Some(known.clone()));
        }
        let Some(mut message) = self.read(id, mounted, report)? else { return Ok(None) };
        // A message that has moved has another topic, and so another body.
        let origin = self.origin.wrapping_add(mounted as u64);
        message.share(1, || BodyId { origin, number: id.cast_unsigned() });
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
        self.cache.insert((id, mounted), message.clone());
        Ok(Some(message))
    }

    /// `None` if it is left out.
    pub fn convert_public(
        &self,
        place: Place,
        message: &record::Message<'_>,
        report: &mut Report,
    ) -> Result<Option<Message>, Cause> {
        if is_intruder(self.tenants, message.topic) {
            let kind = "left out a message, since its topic is reserved for tenants, or within one";
            report.warn(kind, format_args!("{:?}", message.topic));
            return Ok(None);
        }
        self.convert(place, message, Mounted::MovesToTenant, report).map(Some)
    }

    fn convert(
        &self,
        place: Place,
        message: &record::Message<'_>,
        mounted: Mounted,
        report: &mut Report,
    ) -> Result<Message, Cause> {
        let record::Message { topic, publisher, qos, retain, expiry, payload, .. } = *message;
        let tenant = self.tenants.of_topic(topic).filter(|_| mounted == Mounted::MovesToTenant);
        let moved = tenant.and_then(|tenant| tenant.topic(topic));
        let topic = moved.as_deref().unwrap_or(topic);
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
        let qualified = tenant.map(|tenant| tenant.namespace.qualify(publisher));
        let publisher = qualified.as_deref().unwrap_or(publisher);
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
