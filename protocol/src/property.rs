//! MQTT 5 properties: the rules common to all packets, and those that travel with a message.

use std::borrow::Cow;
use std::{fmt, iter};

use crate::topic::has_wildcard;
use crate::wire::{MAX_FIELD_LEN, Put, Reader};
use crate::{Fault, Reason, Violation, is_safe_in_property};

pub(crate) mod id {
    pub const PAYLOAD_FORMAT: u8 = 0x01;
    pub const MESSAGE_EXPIRY: u8 = 0x02;
    pub const CONTENT_TYPE: u8 = 0x03;
    pub const RESPONSE_TOPIC: u8 = 0x08;
    pub const CORRELATION_DATA: u8 = 0x09;
    pub const SUBSCRIPTION_ID: u8 = 0x0B;
    pub const SESSION_EXPIRY: u8 = 0x11;
    pub const ASSIGNED_CLIENT_ID: u8 = 0x12;
    pub const SERVER_KEEP_ALIVE: u8 = 0x13;
    pub const AUTH_METHOD: u8 = 0x15;
    pub const AUTH_DATA: u8 = 0x16;
    pub const REQUEST_PROBLEM_INFO: u8 = 0x17;
    pub const WILL_DELAY: u8 = 0x18;
    pub const REQUEST_RESPONSE_INFO: u8 = 0x19;
    pub const RESPONSE_INFO: u8 = 0x1A;
    pub const SERVER_REFERENCE: u8 = 0x1C;
    pub const REASON_STRING: u8 = 0x1F;
    pub const RECEIVE_MAXIMUM: u8 = 0x21;
    pub const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
    pub const TOPIC_ALIAS: u8 = 0x23;
    pub const MAXIMUM_QOS: u8 = 0x24;
    pub const RETAIN_AVAILABLE: u8 = 0x25;
    pub const USER_PROPERTY: u8 = 0x26;
    pub const MAXIMUM_PACKET_SIZE: u8 = 0x27;
    pub const WILDCARDS_AVAILABLE: u8 = 0x28;
    pub const SUBSCRIPTION_IDS_AVAILABLE: u8 = 0x29;
    pub const SHARED_AVAILABLE: u8 = 0x2A;
}

/// The user property by which a bridge and its upstream tell each other who they are.
const BROKER_ID: &str = "keelmq-broker";

pub(crate) const MISPLACED: Violation =
    Violation::malformed("a property is unknown or not allowed in this packet");
pub(crate) const REPEATED: Violation = Violation::protocol("a property appears twice");

/// The properties that a server passes on unchanged and in order, as validated wire bytes.
///
/// ```
/// use keelmq_protocol::{Properties, Property};
///
/// let properties = Properties::build([Property::ContentType("text/csv"), Property::User("site", "7")])?;
/// assert_eq!(properties.iter().last(), Some(Property::User("site", "7")));
/// # Ok::<(), keelmq_protocol::Violation>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Properties<'a>(Cow<'a, [u8]>);

/// One of a message's [`Properties`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property<'a> {
    /// The Payload Format Indicator: whether the payload is UTF-8.
    PayloadIsUtf8(bool),
    ContentType(&'a str),
    ResponseTopic(&'a str),
    CorrelationData(&'a [u8]),
    /// A name and a value. It alone may be repeated.
    User(&'a str, &'a str),
}

impl<'a> Properties<'a> {
    /// Encodes `properties` in order, refusing what a receiver would refuse.
    pub fn build<'p>(
        properties: impl IntoIterator<Item = Property<'p>>,
    ) -> Result<Self, Violation> {
        let mut bytes = Vec::new();
        for property in properties {
            property.encode(&mut bytes)?;
        }
        Properties::from_bytes(&bytes)?;
        Ok(Self(bytes.into()))
    }

    /// Validates and borrows what [`as_bytes`](Self::as_bytes) returned.
    pub fn from_bytes(bytes: &'a [u8]) -> Result<Self, Violation> {
        Self::decode(Reader(bytes), |_, _| Err(MISPLACED)).map_err(|fault| fault.violation)
    }

    /// The properties as they are on the wire, without a length before them.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Property<'_>> {
        let mut reader = Reader(&self.0);
        // The bytes are valid, so the only error is their end.
        iter::from_fn(move || Property::decode(reader.u8().ok()?, &mut reader).ok()?)
    }

    pub fn into_owned(self) -> Properties<'static> {
        Properties(self.0.into_owned().into())
    }

    /// Checks that no subscriber will hang up on the text of a property, or on a payload that is
    /// wrongly said to be UTF-8. The standard leaves this to the receiver (section 5.4.9).
    #[inline]
    pub fn check(&self, payload: &[u8]) -> Result<(), Violation> {
        self.iter().try_for_each(|property| property.check(payload))
    }

    /// Keeps the properties of `block` that travel, and leaves the value of each other to `read_other`.
    pub(crate) fn decode(
        mut block: Reader<'a>,
        mut read_other: impl FnMut(u8, &mut Reader<'a>) -> Result<(), Violation>,
    ) -> Result<Self, Fault<'a>> {
        let all = block.0;
        let mut seen = Seen::default();
        // Adjacent properties that travel form a run. Nothing is copied if there is only one run.
        let (mut earlier_runs, mut run) = (Vec::new(), 0..0);
        while !block.is_empty() {
            let start = all.len() - block.0.len();
            let id = block.u8()?;
            let in_property = |why: Violation| why.in_byte("property", id);
            seen.admit(id).map_err(in_property)?;
            if Property::decode(id, &mut block).map_err(in_property)?.is_none() {
                read_other(id, &mut block).map_err(in_property)?;
                continue;
            }
            if start != run.end {
                earlier_runs.extend_from_slice(&all[run.clone()]);
                run.start = start;
            }
            run.end = all.len() - block.0.len();
        }
        if earlier_runs.is_empty() {
            return Ok(Self(all[run].into()));
        }
        earlier_runs.extend_from_slice(&all[run]);
        Ok(Self(earlier_runs.into()))
    }
}

impl fmt::Debug for Properties<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<'a> Property<'a> {
    fn check(self, payload: &[u8]) -> Result<(), Violation> {
        macro_rules! unsafe_text {
            ($what:literal) => {
                Err(Violation::new(
                    Reason::ImplementationSpecificError,
                    concat!(
                        $what,
                        " contains a control character, a Unicode non-character or U+FEFF"
                    ),
                ))
            };
        }
        match self {
            Self::PayloadIsUtf8(true) if str::from_utf8(payload).is_err() => Err(Violation::new(
                Reason::PayloadFormatInvalid,
                "the payload is marked as UTF-8 but is not",
            )),
            Self::ContentType(text) if !is_safe_in_property(text) => {
                unsafe_text!("the content type")
            }
            Self::ResponseTopic(text) if !is_safe_in_property(text) => {
                unsafe_text!("the response topic")
            }
            Self::User(name, value)
                if !is_safe_in_property(name) || !is_safe_in_property(value) =>
            {
                unsafe_text!("a user property")
            }
            _ => Ok(()),
        }
    }

    /// Reads the value of `id`, if it is a property that travels.
    fn decode(id: u8, reader: &mut Reader<'a>) -> Result<Option<Self>, Violation> {
        Ok(Some(match id {
            id::PAYLOAD_FORMAT => Self::PayloadIsUtf8(reader.bool()?),
            id::CONTENT_TYPE => Self::ContentType(reader.string()?),
            id::RESPONSE_TOPIC => {
                let topic = reader.string()?;
                if topic.is_empty() || has_wildcard(topic) {
                    // [MQTT-3.3.2-14], [MQTT-4.7.3-1]
                    return Err(Violation::protocol(
                        "the response topic is empty or contains a wildcard",
                    ));
                }
                Self::ResponseTopic(topic)
            }
            id::CORRELATION_DATA => Self::CorrelationData(reader.binary()?),
            id::USER_PROPERTY => Self::User(reader.string()?, reader.string()?),
            _ => return Ok(None),
        }))
    }

    fn encode(self, out: &mut Vec<u8>) -> Result<(), Violation> {
        let (id, fields): (_, &[&[u8]]) = match self {
            Self::PayloadIsUtf8(utf8) => {
                put_property(out, id::PAYLOAD_FORMAT, Some(utf8));
                return Ok(());
            }
            Self::ContentType(text) => (id::CONTENT_TYPE, &[text.as_bytes()]),
            Self::ResponseTopic(topic) => (id::RESPONSE_TOPIC, &[topic.as_bytes()]),
            Self::CorrelationData(data) => (id::CORRELATION_DATA, &[data]),
            Self::User(name, value) => (id::USER_PROPERTY, &[name.as_bytes(), value.as_bytes()]),
        };
        if fields.iter().any(|field| field.len() > MAX_FIELD_LEN) {
            return Err(Violation::malformed("a property is longer than 65,535 bytes"));
        }
        out.push(id);
        fields.iter().for_each(|field| field.put(out));
        Ok(())
    }
}

/// The set of property ids met so far in one block.
#[derive(Default)]
struct Seen(u64);

impl Seen {
    fn admit(&mut self, id: u8) -> Result<(), Violation> {
        const REPEATABLE: u64 = 1 << id::USER_PROPERTY | 1 << id::SUBSCRIPTION_ID;
        let bit = 1u64.checked_shl(id.into()).ok_or(MISPLACED)?;
        if self.0 & bit & !REPEATABLE != 0 {
            return Err(REPEATED);
        }
        self.0 |= bit;
        Ok(())
    }
}

impl<'a> Reader<'a> {
    /// Splits off the properties, which follow their length.
    #[inline]
    pub fn property_block(&mut self) -> Result<Self, Fault<'a>> {
        let len = self.varint().map_err(|why| why.in_field("property length"))? as usize;
        self.take(len).map(Reader).map_err(|why| why.in_number("property length", len))
    }

    /// Reads the properties of a packet that carries no message, leaving each value to `read`.
    /// User properties mean nothing there, so they are checked and dropped.
    pub fn properties(
        &mut self,
        read: impl FnMut(u8, &mut Self) -> Result<(), Violation>,
    ) -> Result<(), Fault<'a>> {
        self.properties_and_broker_id(read).map(drop)
    }

    /// Like [`Self::properties`], and returns the value of the user property [`BROKER_ID`].
    pub fn properties_and_broker_id(
        &mut self,
        mut read: impl FnMut(u8, &mut Self) -> Result<(), Violation>,
    ) -> Result<Option<&'a str>, Fault<'a>> {
        let mut block = self.property_block()?;
        let (mut seen, mut broker_id) = (Seen::default(), None);
        let mut read_one = |id: u8, block: &mut Self| {
            seen.admit(id)?;
            if id != id::USER_PROPERTY {
                return read(id, block);
            }
            if let (BROKER_ID, value) = (block.string()?, block.string()?) {
                broker_id = Some(value);
            }
            Ok(())
        };
        while !block.is_empty() {
            let id = block.u8()?;
            read_one(id, &mut block).map_err(|why| why.in_byte("property", id))?;
        }
        Ok(broker_id)
    }

    /// Reads the properties of an acknowledgement, where only a reason string has a meaning.
    pub fn reason_string(&mut self) -> Result<Option<&'a str>, Fault<'a>> {
        let mut text = None;
        self.properties(|id, value| {
            if id != id::REASON_STRING {
                return Err(MISPLACED);
            }
            text = Some(value.string()?);
            Ok(())
        })?;
        Ok(text)
    }
}

#[inline]
pub(crate) fn put_property(out: &mut Vec<u8>, id: u8, value: Option<impl Put>) {
    if let Some(value) = value {
        out.push(id);
        value.put(out);
    }
}

pub(crate) fn put_broker_id(out: &mut Vec<u8>, broker_id: Option<&str>) {
    if let Some(value) = broker_id {
        put_property(out, id::USER_PROPERTY, Some(BROKER_ID));
        value.put(out);
    }
}

/// A reason string may quote what a peer sent, so it is cut to what a string can be.
pub(crate) fn put_reason_string(out: &mut Vec<u8>, text: Option<&str>) {
    let text =
        text.and_then(|text| text[..text.floor_char_boundary(MAX_FIELD_LEN)].split('\0').next());
    put_property(out, id::REASON_STRING, text);
}
