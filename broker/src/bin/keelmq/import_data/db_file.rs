//! Reads a `mosquitto.db`: a header, and then chunks that each begin with their kind and length.
//!
//! All messages come first, and the records after them refer to those in any order. A first pass
//! checks every chunk, and notes where each message is. That index is on disk, since a file may
//! hold many millions.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use keelmq_protocol::MAX_PACKET_SIZE;
use rusqlite::{Connection, OptionalExtension};

use super::chunk::{Chunk, Decoder};
use super::error::{Cause, Place};
use super::progress::Progress;
use super::record::{Message, MessageId, Record};
use super::store::Store;

pub const MAGIC: &[u8] = b"\0\xB5\0mosquitto db";

/// The magic, a checksum that is always 0, and the format.
const FILE_HEADER_BYTES: usize = MAGIC.len() + 8;

const CHUNK_HEADER_BYTES: u64 = 8;

/// The largest packet, and the names of its publisher.
const MAX_CHUNK_BYTES: u64 = MAX_PACKET_SIZE as u64 + (1 << 20);

pub struct DbFile {
    file: File,
    len: u64,
    format: u32,
    index: Connection,
    /// Where the first chunk is that is a record.
    records_start: u64,
    record_count: u64,
    is_final: bool,
    /// A bit for each message, in the file's order, which is set until that message is read.
    unread: RefCell<Vec<u64>>,
}

impl DbFile {
    /// `scratch` names a new file for the index.
    pub fn open(file: File, scratch: &Path, progress: &mut Progress) -> Result<Self, Cause> {
        let (len, index) = (file.metadata()?.len(), Connection::open(scratch)?);
        let format = read_format(&file, len)?;
        index.execute_batch(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -16384;
             CREATE TABLE messages (id INTEGER PRIMARY KEY, number, start, len);
             BEGIN",
        )?;
        let (records_start, record_count, is_final, unread) = (len, 0, false, RefCell::default());
        let mut opened =
            Self { file, len, format, index, records_start, record_count, is_final, unread };
        (opened.records_start, opened.record_count, opened.is_final) = opened.survey(progress)?;
        Ok(opened)
    }

    /// The first pass. Returns where the records start, their number, and whether the file is final.
    fn survey(&self, progress: &mut Progress) -> Result<(u64, u64, bool), Cause> {
        let mut insert =
            self.index.prepare("INSERT OR IGNORE INTO messages VALUES (?, ?, ?, ?)")?;
        let (mut records_start, mut records, mut messages, mut header) = (self.len, 0, 0, None);
        progress.begin("checking", self.len);
        self.walk(FILE_HEADER_BYTES as u64, |start, len, chunk| {
            match chunk {
                Chunk::Header { is_final } => header = Some(is_final),
                Chunk::Message(id, message) => {
                    if insert.execute((id, messages, start as i64, len as i64))? == 0 {
                        return Err(Place::Byte(start).damaged("an earlier message has its id"));
                    }
                    // Mosquitto also stores some of its statistics that nothing refers to.
                    self.set_unread(messages, !message.topic.starts_with("$SYS"));
                    messages += 1;
                }
                Chunk::Record(_) => {
                    (records_start, records) = (records_start.min(start), records + 1)
                }
            }
            Ok(progress.set(start)?)
        })?;
        let missing =
            || Place::Byte(FILE_HEADER_BYTES as u64).damaged("the first record is missing");
        Ok((records_start, records, header.ok_or_else(missing)?))
    }

    /// Shows `visit` each chunk from `start` on, with its start and the length of its body.
    fn walk(
        &self,
        mut start: u64,
        mut visit: impl FnMut(u64, u64, Chunk<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let (mut reader, mut body) = (BufReader::with_capacity(1 << 20, &self.file), Vec::new());
        let mut decoder = Decoder::new(self.format);
        reader.seek(SeekFrom::Start(start))?;
        while start < self.len {
            let (place, mut header) = (Place::Byte(start), [[0; 4]; 2]);
            let cut_short =
                || place.damaged(format!("the file ends inside it, at byte {}", self.len));
            let rest = self.len.checked_sub(start + CHUNK_HEADER_BYTES).ok_or_else(cut_short)?;
            reader.read_exact(header.as_flattened_mut())?;
            let [kind, len] = header.map(u32::from_be_bytes);
            match u64::from(len) {
                MAX_CHUNK_BYTES.. => return Err(place.damaged("it is longer than any message")),
                len if len > rest => return Err(cut_short()),
                len => body.resize(len as usize, 0),
            }
            reader.read_exact(&mut body)?;
            let chunk = decoder.decode(kind, &body).map_err(|it| place.damaged(it))?;
            visit(start, len.into(), chunk)?;
            start += CHUNK_HEADER_BYTES + u64::from(len);
        }
        Ok(())
    }

    fn set_unread(&self, number: i64, is_unread: bool) {
        let (mut unread, word, bit) = (self.unread.borrow_mut(), number as usize / 64, number % 64);
        if word == unread.len() {
            unread.push(0);
        }
        unread[word] = unread[word] & !(1 << bit) | u64::from(is_unread) << bit;
    }
}

impl Store for DbFile {
    fn record_count(&self) -> u64 {
        self.record_count
    }

    fn for_each(
        &self,
        visit: &mut dyn FnMut(Place, Record<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        self.walk(self.records_start, |start, _, chunk| match chunk {
            Chunk::Record(record) => visit(Place::Byte(start), record),
            Chunk::Header { .. } | Chunk::Message(..) => Ok(()),
        })
    }

    fn read_message(
        &self,
        id: MessageId,
        visit: &mut dyn FnMut(Place, Message<'_>) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let mut find =
            self.index.prepare_cached("SELECT number, start, len FROM messages WHERE id = ?")?;
        let found = find.query_row([id], |row| <(i64, i64, u32)>::try_from(row)).optional()?;
        let Some((number, start, len)) = found else { return Ok(()) };
        let (place, mut body) = (Place::Byte(start as u64), vec![0; len as usize]);
        self.file.read_exact_at(&mut body, start as u64 + CHUNK_HEADER_BYTES)?;
        self.set_unread(number, false);
        match Decoder::new(self.format).decode(Decoder::MESSAGE, &body) {
            Ok(Chunk::Message(found, message)) if found == id => visit(place, message),
            _ => Err(place.damaged("it has changed during the import")),
        }
    }

    fn is_final(&self) -> bool {
        self.is_final
    }

    fn is_consistent(&self) -> bool {
        true
    }

    fn unread_messages(&self) -> u64 {
        self.unread.borrow().iter().map(|word| u64::from(word.count_ones())).sum()
    }
}

fn read_format(file: &File, len: u64) -> Result<u32, Cause> {
    let mut header = vec![0; len.min(FILE_HEADER_BYTES as u64) as usize];
    file.read_exact_at(&mut header, 0)?;
    let format = match header.strip_prefix(MAGIC) {
        Some(&[_, _, _, _, a, b, c, d]) => u32::from_be_bytes([a, b, c, d]),
        Some(_) => return Err(Place::Byte(0).damaged(format!("the file ends at byte {len}"))),
        None if header.is_empty() => return Err(Cause::Empty),
        None => return Err(Cause::Foreign),
    };
    match format {
        ..5 => Err(Cause::OlderFormat(format)),
        5 | 6 => Ok(format),
        7.. => Err(Cause::NewerFormat(format.to_string())),
    }
}
