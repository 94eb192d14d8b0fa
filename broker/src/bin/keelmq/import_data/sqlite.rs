//! Reads the file of Mosquitto 2.1's SQLite plugin, in its schemas 1.0 and 1.1.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use keelmq_protocol::Property;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::types::{FromSql, ValueRef};
use rusqlite::{Connection, OpenFlags, Params};
use serde::Deserialize;

use super::error::{Cause, Place};
use super::progress::Progress;
use super::record::{
    self, Client, ClientMessage, Login, Message, MessageId, QUEUED, Record, WillDelay,
};
use super::store::Store;

pub const MAGIC: &[u8] = b"SQLite format 3\0";

/// SQLite turns a text that looks like a number into one, in a column of the type `STRING`.
const MESSAGE_COLUMNS: &str = "CAST(topic AS TEXT), payload, payloadlen, qos, retain, properties";

pub struct Sqlite {
    connection: Connection,
    has_wills: bool,
    record_count: u64,
    is_final: bool,
}

/// A row whose first column is its rowid.
struct Row<'a>(&'a rusqlite::Row<'a>, Place);

#[derive(Deserialize)]
#[serde(tag = "identifier", rename_all = "kebab-case")]
enum JsonProperty {
    PayloadFormatIndicator {
        value: u8,
    },
    ContentType {
        value: String,
    },
    ResponseTopic {
        value: String,
    },
    CorrelationData {
        #[serde(with = "hex")]
        value: Vec<u8>,
    },
    UserProperty {
        name: String,
        value: String,
    },
    /// Mosquitto does not store the value of any other.
    #[serde(other)]
    Other,
}

impl Sqlite {
    pub fn open(path: &Path, progress: &mut Progress) -> Result<Self, Cause> {
        // Mosquitto removes its write-ahead log as it stops. Without one, a file that is opened as
        // immutable needs no other beside it, so its folder stays as it is and may be read-only.
        let path = fs::canonicalize(path)?;
        let log = [path.as_os_str(), "-wal".as_ref()].join("".as_ref());
        let is_final = !fs::metadata(log).is_ok_and(|log| log.len() > 0);
        let path = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
        let uri = format!("file:{path}?immutable={}", u8::from(is_final));
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(uri, flags)?;

        progress.begin("checking", 1);
        connection.execute_batch("BEGIN")?;
        let verdict = connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0));
        match verdict.unwrap_or_else(|error| error.to_string()) {
            verdict if verdict == "ok" => {}
            verdict => {
                return Err(Cause::DamagedPages(verdict.lines().last().unwrap_or_default().into()));
            }
        }
        let has_wills = has_wills(&connection)?;
        let mut record_count = 0;
        for table in ["clients", "client_msgs", "subscriptions", "retains"] {
            let sql = format!("SELECT count(*) FROM {table}");
            record_count += connection.query_row(&sql, [], |row| row.get::<_, i64>(0))? as u64;
        }
        Ok(Self { connection, has_wills, record_count, is_final })
    }

    /// `rest` follows the table's name in the query.
    fn select(
        &self,
        columns: &str,
        (table, rest): (&'static str, &str),
        params: impl Params,
        mut visit: impl FnMut(Row<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let sql = format!("SELECT {table}.rowid, {columns} FROM {table} {rest}");
        let mut statement = self.connection.prepare_cached(&sql)?;
        let mut rows = statement.query(params)?;
        while let Some(row) = rows.next()? {
            visit(Row(row, Place::Row(table, row.get(0)?)))?;
        }
        Ok(())
    }
}

impl Store for Sqlite {
    fn record_count(&self) -> u64 {
        self.record_count
    }

    fn for_each(
        &self,
        visit: &mut dyn FnMut(Place, Record<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let columns =
            "client_id, username, listener_port, session_expiry_interval, session_expiry_time";
        self.select(columns, ("clients", ""), [], |row| visit(row.1, row.client()?))?;

        let columns =
            "client_id, store_id, mid, direction, state, qos, retain, subscription_identifier";
        let order = format!("ORDER BY client_id, state = {QUEUED}, rowid");
        self.select(columns, ("client_msgs", &order), [], |row| {
            visit(row.1, row.client_message()?)
        })?;

        let columns = "client_id, topic, subscription_options, subscription_identifier";
        self.select(columns, ("subscriptions", ""), [], |row| {
            let terms = record::terms(row.get(3)?, row.get(4)?).map_err(|it| row.1.damaged(it))?;
            visit(row.1, Record::Subscription(row.text(1)?, row.text(2)?, terms))
        })?;
        self.select("store_id", ("retains", ""), [], |row| {
            visit(row.1, Record::Retained(row.get(1)?))
        })?;
        // As it stops, Mosquitto publishes the wills, but leaves their rows.
        if !self.has_wills || self.is_final {
            return Ok(());
        }
        let columns = format!("{MESSAGE_COLUMNS}, client_id, will_delay_time, will_delay_interval");
        self.select(&columns, ("wills", "LEFT JOIN clients USING (client_id)"), [], |row| {
            let delay = row.date(8)?.map_or(WillDelay::Secs(row.secs(9)?), WillDelay::Until);
            row.with_message(None, |message| visit(row.1, Record::Will(message, delay)))
        })
    }

    fn read_message(
        &self,
        id: MessageId,
        visit: &mut dyn FnMut(Place, Message<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let columns = format!("{MESSAGE_COLUMNS}, CAST(source_id AS TEXT), expiry_time");
        self.select(&columns, ("base_msgs", "WHERE store_id = ?"), [id], |row| {
            row.with_message(row.date(8)?, |message| visit(row.1, message))
        })
    }

    fn is_final(&self) -> bool {
        self.is_final
    }

    /// The plugin changes one row at a time, and does not always remove those that refer to it.
    fn is_consistent(&self) -> bool {
        false
    }

    /// It also leaves behind messages that nothing refers to.
    fn unread_messages(&self) -> u64 {
        0
    }
}

impl Row<'_> {
    fn client(&self) -> Result<Record<'_>, Cause> {
        let user = Some(self.text(2)?).filter(|user| !user.is_empty());
        let (id, login) = (self.text(1)?, Some(Login { user, port: self.get(3)? }));
        Ok(Record::Client(Client {
            id,
            login,
            expiry_secs: self.secs(4)?,
            expiry_date: self.date(5)?,
        }))
    }

    fn client_message(&self) -> Result<Record<'_>, Cause> {
        let numbers = ClientMessage {
            client_id: self.text(1)?,
            message: self.get(2)?,
            packet_id: self.get(3)?,
            direction: self.get(4)?,
            state: self.get(5)?,
            qos: self.get(6)?,
            retain: self.get(7)?,
            subscription_id: self.get(8)?,
        };
        numbers.into_record().map_err(|problem| self.1.damaged(problem))
    }

    /// For a row of [`MESSAGE_COLUMNS`], and then the publisher.
    fn with_message(
        &self,
        expiry: Option<u64>,
        visit: impl FnOnce(Message<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let (topic, publisher, payload) = (self.text(1)?, self.text(7)?, self.bytes(2)?);
        if payload.len() != self.get::<u32>(3)? as usize {
            return Err(self.1.damaged("its payload is not as long as it says"));
        }
        let (qos, retain) =
            (record::qos(self.get(4)?).map_err(|it| self.1.damaged(it))?, self.get(5)?);
        let json: Vec<JsonProperty> = match self.bytes(6)? {
            [] => Vec::new(),
            json => serde_json::from_slice(json)
                .map_err(|_| self.1.damaged("its properties cannot be read"))?,
        };
        let properties = json.iter().filter_map(JsonProperty::as_property).collect();
        visit(Message { topic, publisher, qos, retain, expiry, properties, payload })
    }

    /// NULL counts as 0.
    fn get<T: FromSql + Default>(&self, column: usize) -> Result<T, Cause> {
        let value = self.0.get::<_, Option<T>>(column).map_err(|error| self.1.damaged(error))?;
        Ok(value.unwrap_or_default())
    }

    /// The plugin stores an unsigned 32-bit number as a signed one.
    fn secs(&self, column: usize) -> Result<u32, Cause> {
        self.get::<i64>(column).map(|secs| secs as u32)
    }

    fn date(&self, column: usize) -> Result<Option<u64>, Cause> {
        Ok(u64::try_from(self.get::<i64>(column)?).ok().filter(|date| *date > 0))
    }

    /// NULL counts as empty.
    fn bytes(&self, column: usize) -> Result<&[u8], Cause> {
        match self.0.get_ref(column)? {
            ValueRef::Null => Ok(&[]),
            value => {
                value.as_bytes().map_err(|_| self.1.damaged("it has a number in place of bytes"))
            }
        }
    }

    fn text(&self, column: usize) -> Result<&str, Cause> {
        record::text(self.bytes(column)?).map_err(|problem| self.1.damaged(problem))
    }
}

impl JsonProperty {
    fn as_property(&self) -> Option<Property<'_>> {
        Some(match self {
            Self::PayloadFormatIndicator { value } => Property::PayloadIsUtf8(*value == 1),
            Self::ContentType { value } => Property::ContentType(value),
            Self::ResponseTopic { value } => Property::ResponseTopic(value),
            Self::CorrelationData { value } => Property::CorrelationData(value),
            Self::UserProperty { name, value } => Property::User(name, value),
            Self::Other => return None,
        })
    }
}

/// Checks the schema's version, and returns whether that is one with wills.
fn has_wills(connection: &Connection) -> Result<bool, Cause> {
    let sql = "SELECT major, minor FROM version_info WHERE component = 'database_schema'";
    match connection
        .query_row(sql, [], |row| <(i64, i64)>::try_from(row))
        .or(Err(Cause::NoTables))?
    {
        (1, minor @ (0 | 1)) => Ok(minor == 1),
        (major, minor) => Err(Cause::NewerFormat(format!("{major}.{minor}"))),
    }
}
