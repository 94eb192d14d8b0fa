//! Decodes the chunks of a `mosquitto.db`, in its formats 5 and 6.
//!
//! A chunk starts with a C struct as it was in memory, whose lengths and packet ids are big-endian.
//! Its dates and message ids have the byte order of the machine, and its padding follows that
//! machine's alignment.

use keelmq_protocol::Property;

use super::record::{self, Client, ClientMessage, Login, Message, MessageId, Problem, Record};

/// The first format in which a client has its user name.
const FORMAT_WITH_USERS: u32 = 6;

const SHORT: Problem = "its fields are longer than it is";

#[derive(Debug)]
pub enum Chunk<'a> {
    Header { is_final: bool },
    Message(MessageId, Message<'a>),
    Record(Record<'a>),
}

/// Decodes the chunks of one file, in their order.
pub struct Decoder {
    format: u32,
    /// The last client's port and the length of its user name, as they were stored.
    last_port: u16,
    last_user_len: u16,
    /// The last user name that was a client's own, with the NUL that follows it in Mosquitto's memory.
    last_user: Vec<u8>,
}

/// The part of a chunk that has not been read yet.
struct Fields<'a>(&'a [u8]);

impl Decoder {
    pub const MESSAGE: u32 = 2;

    pub fn new(format: u32) -> Self {
        Self { format, last_port: 0, last_user_len: 0, last_user: Vec::new() }
    }

    pub fn decode<'a>(&mut self, kind: u32, body: &'a [u8]) -> Result<Chunk<'a>, Problem> {
        let fields = &mut Fields(body);
        let chunk = match kind {
            1 => header(fields)?,
            Self::MESSAGE => Chunk::Message(fields.id()?, message(fields)?),
            3 => Chunk::Record(client_message(fields)?),
            4 => Chunk::Record(Record::Retained(fields.id()?)),
            5 => Chunk::Record(subscription(fields)?),
            6 => Chunk::Record(Record::Client(self.client(fields)?)),
            _ => return Err("it is of no known kind"),
        };
        fields.0.is_empty().then_some(chunk).ok_or("it is longer than its fields")
    }

    fn client<'a>(&mut self, fields: &mut Fields<'a>) -> Result<Client<'a>, Problem> {
        let (expiry_date, expiry_secs) = (fields.date()?, fields.u32()?);
        let (_last_packet_id, id_len) = (fields.u16()?, fields.u16()?);
        if self.format < FORMAT_WITH_USERS {
            return Ok(Client { id: fields.text(id_len)?, login: None, expiry_secs, expiry_date });
        }
        let (port, user_len) = (fields.u16()?, fields.u16()?);
        fields.skip_padding(usize::from(id_len) + usize::from(user_len), [0, 4])?;
        let (id, user) = (fields.text(id_len)?, fields.take(user_len.into())?);
        Ok(Client { id, login: self.login(user, port)?, expiry_secs, expiry_date })
    }

    /// For a client that has no user name or no listener, Mosquitto up to 2.0.15 stores the last
    /// client's length or port again, with its two bytes swapped. It then writes that many bytes from
    /// where the last name is in its memory.
    ///
    /// A second such client in a row gets the last name exactly, so the result is `None` if a name may
    /// be stale or not.
    fn login<'a>(&mut self, user: &'a [u8], port: u16) -> Result<Option<Login<'a>>, Problem> {
        let len = user.len() as u16;
        let is_swapped = |last: &mut u16, next: u16| {
            std::mem::replace(last, next) == next.swap_bytes() && next != next.swap_bytes()
        };
        let port = if is_swapped(&mut self.last_port, port) { 0 } else { port };
        if is_swapped(&mut self.last_user_len, len)
            && user.iter().zip(&self.last_user).all(|(stored, last)| stored == last)
        {
            return Ok(user.contains(&0).then_some(Login { user: None, port }));
        }
        self.last_user = [user, b"\0"].concat();
        Ok(Some(Login { user: Some(record::text(user)?).filter(|it| !it.is_empty()), port }))
    }
}

fn header<'a>(fields: &mut Fields<'a>) -> Result<Chunk<'a>, Problem> {
    let (_last_id, [is_final, id_bytes]) = (fields.id()?, fields.array()?);
    fields.skip_padding(0, [2, 6])?;
    if usize::from(id_bytes) != size_of::<MessageId>() {
        return Err("its message ids do not have 8 bytes");
    }
    Ok(Chunk::Header { is_final: is_final != 0 })
}

fn message<'a>(fields: &mut Fields<'a>) -> Result<Message<'a>, Problem> {
    let (expiry, payload_len, _packet_id) = (fields.date()?, fields.u32()?, fields.u16()?);
    let (publisher_len, user_len, topic_len) = (fields.u16()?, fields.u16()?, fields.u16()?);
    let (_port, [qos, retain]) = (fields.u16()?, fields.array()?);
    let (publisher, _user) = (fields.text(publisher_len)?, fields.take(user_len.into())?);
    let (topic, payload) = (fields.text(topic_len)?, fields.take(payload_len as usize)?);
    let (properties, _) = fields.properties()?;
    let (qos, retain) = (record::qos(qos)?, retain != 0);
    Ok(Message { topic, publisher, qos, retain, expiry, properties, payload })
}

fn client_message<'a>(fields: &mut Fields<'a>) -> Result<Record<'a>, Problem> {
    let (message, packet_id, id_len) = (fields.id()?, fields.u16()?, fields.u16()?);
    let [qos, state, retain_and_dup, direction] = fields.array()?;
    let (client_id, (_, subscription_id)) = (fields.text(id_len)?, fields.properties()?);
    let retain = retain_and_dup >> 4 != 0;
    ClientMessage { client_id, message, packet_id, direction, state, qos, retain, subscription_id }
        .into_record()
}

fn subscription<'a>(fields: &mut Fields<'a>) -> Result<Record<'a>, Problem> {
    let (id, id_len, filter_len) = (fields.u32()?, fields.u16()?, fields.u16()?);
    let [qos, options, _, _] = fields.array()?;
    let (client_id, filter) = (fields.text(id_len)?, fields.text(filter_len)?);
    Ok(Record::Subscription(client_id, filter, record::terms(qos | options, id)?))
}

impl<'a> Fields<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Problem> {
        self.0.split_off(..len).ok_or(SHORT)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        self.take(N)?.try_into().or(Err(SHORT))
    }

    fn u16(&mut self) -> Result<u16, Problem> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32, Problem> {
        self.array().map(u32::from_be_bytes)
    }

    /// Ids are only compared, so their byte order does not matter.
    fn id(&mut self) -> Result<MessageId, Problem> {
        self.array().map(MessageId::from_le_bytes)
    }

    /// Many routers are big-endian. In the wrong byte order, a date is centuries later or more.
    fn date(&mut self) -> Result<Option<u64>, Problem> {
        let bytes = self.array()?;
        // On a 32-bit machine, a date after 2038 has become negative.
        let unsigned = |date: i64| i32::try_from(date).map_or(date as u64, |it| (it as u32).into());
        let date = unsigned(i64::from_le_bytes(bytes)).min(unsigned(i64::from_be_bytes(bytes)));
        (date < 1 << 34).then_some(Some(date).filter(|it| *it > 0)).ok_or("a date is out of range")
    }

    fn text(&mut self, len: u16) -> Result<&'a str, Problem> {
        record::text(self.take(len.into())?)
    }

    /// Skips all but the last `rest_len` bytes. That must be one of the `usual` amounts.
    fn skip_padding(&mut self, rest_len: usize, usual: [usize; 2]) -> Result<(), Problem> {
        let len = self.0.len().checked_sub(rest_len).filter(|len| usual.contains(len));
        self.take(len.ok_or("its length does not fit its fields")?).map(drop)
    }

    fn varint(&mut self) -> Result<u32, Problem> {
        let len = 1 + self.0.iter().take(3).take_while(|byte| **byte >= 0x80).count();
        Ok(self.take(len)?.iter().rfold(0, |value, byte| value << 7 | u32::from(byte & 0x7F)))
    }

    fn binary(&mut self) -> Result<&'a [u8], Problem> {
        let len = self.u16()?;
        self.take(len.into())
    }

    fn string(&mut self) -> Result<&'a str, Problem> {
        record::text(self.binary()?)
    }

    /// Reads the properties at the end of a chunk, if it has any: those that travel with a message,
    /// and a subscription identifier or 0. Mosquitto stores values that the codec would refuse.
    fn properties(&mut self) -> Result<(Vec<Property<'a>>, u32), Problem> {
        let (mut properties, mut subscription_id) = (Vec::new(), 0);
        if !self.0.is_empty() && self.varint()? as usize != self.0.len() {
            return Err("the length of its properties is wrong");
        }
        while let Ok([id]) = self.array() {
            match id {
                0x01 => properties.push(Property::PayloadIsUtf8(self.array()? == [1])),
                0x03 => properties.push(Property::ContentType(self.string()?)),
                0x08 => properties.push(Property::ResponseTopic(self.string()?)),
                0x09 => properties.push(Property::CorrelationData(self.binary()?)),
                0x0B => subscription_id = self.varint()?,
                0x26 => properties.push(Property::User(self.string()?, self.string()?)),
                _ => return Err("it has an unknown property"),
            }
        }
        Ok((properties, subscription_id))
    }
}
