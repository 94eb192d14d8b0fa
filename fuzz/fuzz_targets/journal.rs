//! No segments make the journal's reader panic or loop, and it gives back what was written.
//!
//! The input is a script. It builds frames with correct checksums around records of any content,
//! and then spoils bytes of the result.

#![no_main]
#![allow(dead_code)]

#[path = "../../storage/src/journal/buffer.rs"]
mod buffer;
#[path = "../../storage/src/journal/files.rs"]
mod files;
#[path = "../../storage/src/journal/frame.rs"]
mod frame;
#[path = "../../storage/src/journal/note.rs"]
mod note;
#[path = "../../storage/src/journal/reader.rs"]
mod reader;
#[path = "../../storage/src/journal/record.rs"]
mod record;
#[path = "../../storage/src/journal/scan.rs"]
mod scan;

use std::io::{self, ErrorKind};
use std::path::Path;

use bytes::Buf;
use files::{FileName, Files};
use frame::{Frame, HEADER_LEN, Header};
use reader::{Layout, Reader};
use record::{Change, EntryHeader};

const SALT: u64 = 7;
const SEGMENT_BYTES: usize = 8 << 10;
const SEGMENTS: u32 = 4;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let (mut stream, mut script) = (Stream::new(), script);
    while stream.step(&mut script).is_some() {}
    stream.flush(true);
    let files = (0..SEGMENTS).map(|number| (number.into(), number)).collect();
    let layout = Layout { salt: SALT, segment_bytes: SEGMENT_BYTES as u64, start: 0, files };
    let mut reader = Reader::new(&stream, &layout);

    for (position, written) in &stream.records {
        match reader.record(*position, 0) {
            Ok(read) => assert!(read == *written || stream.is_spoiled),
            Err(_) => assert!(stream.is_spoiled),
        }
    }
    reader.read_ahead_to = u64::MAX;
    for position in scan::blocks(&reader, 0) {
        let Ok(Ok(write)) = scan::write_at(&mut reader, position, None) else { continue };
        assert!(write.last_frame.end() > position);
        write.changes.iter().for_each(|change| follow(&mut reader, change));
    }
});

/// Reads an entry, and whatever its references point at.
fn follow(reader: &mut Reader, change: &Change) {
    let Change::Entry(_, slot) = change else { return };
    let Ok(record) = reader.record(slot.position, slot.len) else { return };
    let bodies = EntryHeader::decode(&record).and_then(|header| header.bodies(&record));
    for body in bodies.unwrap_or_default() {
        _ = reader.record(body.position, body.len as usize);
    }
}

struct Stream {
    bytes: Vec<u8>,
    frame: Frame,
    records: Vec<(u64, Vec<u8>)>,
    is_spoiled: bool,
}

impl Stream {
    fn new() -> Self {
        let mut frame = Frame::default();
        frame.begin(Header { salt: SALT, ..Header::default() }, SEGMENT_BYTES as u64);
        Self { bytes: Vec::new(), frame, records: Vec::new(), is_spoiled: false }
    }

    fn step(&mut self, script: &mut &[u8]) -> Option<()> {
        let (action, len) = (script.try_get_u8().ok()?, script.try_get_u8().ok()?);
        let (argument, rest) = script.split_at_checked(len.into())?;
        *script = rest;
        match action % 4 {
            0 => self.flush(action & 4 != 0),
            1 => self.spoil(argument, action & 4 != 0)?,
            _ if self.bytes.len() > SEGMENT_BYTES * 2 => return None,
            _ => self.append([argument, &vec![0; usize::from(action / 4).pow(2) * 2]].concat()),
        }
        Some(())
    }

    fn append(&mut self, record: Vec<u8>) {
        let mut rest = &record[..];
        while rest.has_remaining() {
            if self.frame.is_full() {
                self.flush(false);
            }
            let is_first = rest.len() == record.len();
            self.records.extend(is_first.then(|| (self.frame.cursor(), record.clone())));
            self.frame.push(&mut rest, is_first);
        }
    }

    fn flush(&mut self, ends_write: bool) {
        if self.frame.is_empty() {
            return;
        }
        let blocks = self.frame.finish(ends_write);
        let link = frame::crc_of(blocks);
        self.bytes.extend_from_slice(blocks);
        let position = self.bytes.len();
        let header = Header { salt: SALT, position: position as u64, link, ..Header::default() };
        self.frame.begin(header, (SEGMENT_BYTES - position % SEGMENT_BYTES) as u64);
    }

    /// Overwrites bytes, and may give the header of their block a CRC that passes.
    fn spoil(&mut self, mut argument: &[u8], mends_crc: bool) -> Option<()> {
        let at = usize::from(argument.try_get_u16_le().ok()?);
        self.bytes.get_mut(at..at + argument.len())?.copy_from_slice(argument);
        self.is_spoiled = true;
        if mends_crc {
            let header = self.bytes[at / 4096 * 4096..].get_mut(..HEADER_LEN)?;
            let crc = crc32c::crc32c(&header[4..]);
            header[..4].copy_from_slice(&crc.to_le_bytes());
        }
        Some(())
    }
}

impl Files for Stream {
    fn path(&self) -> &Path {
        Path::new("")
    }

    fn read_at(&self, name: FileName, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let FileName::Segment(number) = name else { unreachable!() };
        assert!(offset as usize + buffer.len() <= SEGMENT_BYTES);
        let start = number as usize * SEGMENT_BYTES + offset as usize;
        let bytes = self.bytes.get(start..start + buffer.len());
        buffer.copy_from_slice(bytes.ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn list(&self) -> io::Result<Vec<(FileName, u64)>> {
        unreachable!()
    }

    fn create(&self, _: FileName) -> io::Result<()> {
        unreachable!()
    }

    fn allocate(&self, _: FileName, _: u64) -> io::Result<()> {
        unreachable!()
    }

    fn remove(&self, _: FileName) -> io::Result<()> {
        unreachable!()
    }

    fn write_at(&self, _: FileName, _: u64, _: &[u8]) -> io::Result<()> {
        unreachable!()
    }

    fn sync(&self, _: FileName) -> io::Result<()> {
        unreachable!()
    }

    fn sync_folder(&self) -> io::Result<()> {
        unreachable!()
    }

    fn write_note(&self, _: &[u8; note::NOTE_LEN]) -> io::Result<()> {
        unreachable!()
    }

    fn read_note(&self) -> io::Result<[u8; note::NOTE_LEN]> {
        unreachable!()
    }

    fn created(&self) -> Option<std::time::SystemTime> {
        unreachable!()
    }
}

// What those modules use of their crate.

mod disk {
    pub enum DiskError {
        Unavailable { path: std::path::PathBuf, cause: String },
        Damaged { path: std::path::PathBuf, cause: String },
    }
}

mod ids {
    #[derive(Clone, Copy, Debug)]
    pub struct ShardId(pub u8);
}

mod message {
    #[derive(Clone, Copy, Debug)]
    pub struct BodyId {
        pub origin: u64,
        pub number: u64,
    }
}
