//! The two readers of framed bytes: a WebSocket from a client, and RocksDB's log after a crash.

#![no_main]

#[path = "../../broker/src/transport/websocket/decoder.rs"]
mod decoder;
#[path = "../../storage/src/checkpoint/wal_format.rs"]
mod wal_format;

use decoder::{Decoder, End};
use wal_format::{Condition, Contents};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&knob, bytes)) = data.split_first() else { return };
    // A WebSocket means the same however it is cut into reads.
    assert_eq!(unframe(bytes, usize::from(knob) + 1), unframe(bytes, usize::MAX));
    for contents in [Contents::Batches, Contents::Edits] {
        read_log(bytes, contents);
        check_log(bytes, knob, contents);
    }
});

fn unframe(bytes: &[u8], read_len: usize) -> (Vec<u8>, Option<Vec<u8>>, Option<End>) {
    let (mut decoder, mut output) = (Decoder::default(), Vec::new());
    for chunk in bytes.to_vec().chunks_mut(read_len) {
        let len = decoder.decode(chunk);
        output.extend_from_slice(&chunk[..len]);
    }
    assert!(decoder.ping.as_ref().is_none_or(|ping| ping.len() <= 125));
    (output, decoder.ping, decoder.end)
}

fn read_log(file: &[u8], contents: Contents) -> (Vec<Vec<u8>>, Condition) {
    let mut found = Vec::new();
    let condition = wal_format::read(file, contents, |record| found.push(record.to_vec()));
    for record in &found {
        let Some(sequences) = wal_format::sequences(record) else { continue };
        assert_eq!(Some(sequences.start), wal_format::sequence(record));
    }
    if let Condition::Torn { intact_bytes } | Condition::Damaged { intact_bytes } = condition {
        // Cutting a log at its first fault must leave a whole one.
        assert_eq!(wal_format::read(&file[..intact_bytes], contents, |_| {}), Condition::Intact);
    }
    (found, condition)
}

/// Mutations rarely hit a checksum, so the input is also written as a log, which is then spoilt.
fn check_log(bytes: &[u8], knob: u8, contents: Contents) {
    let mut written: Vec<Vec<u8>> = bytes.split(|&byte| byte == 0xFF).map(Vec::from).collect();
    if knob == 0xFF {
        // Brings the end of a block within reach of a short input.
        written.insert(0, vec![0; BLOCK_BYTES - 64]);
    }
    let (mut file, mut ends) = (Vec::new(), Vec::new());
    for record in &written {
        append(&mut file, record);
        ends.push(file.len());
    }
    assert_eq!(read_log(&file, contents), (written.clone(), Condition::Intact));

    let at = file.len() - 1 - usize::from(knob) % file.len();
    let before = &written[..ends.partition_point(|&end| end <= at)];
    assert!(read_log(&file[..at], contents).0.starts_with(before));
    file[at] ^= 1;
    assert!(read_log(&file, contents).0.starts_with(before));
}

const BLOCK_BYTES: usize = 32 << 10;
const HEADER_BYTES: usize = 7;

fn append(file: &mut Vec<u8>, mut record: &[u8]) {
    for is_first in std::iter::successors(Some(true), |_| Some(false)) {
        if BLOCK_BYTES - file.len() % BLOCK_BYTES < HEADER_BYTES {
            file.resize(file.len().next_multiple_of(BLOCK_BYTES), 0);
        }
        let room = BLOCK_BYTES - file.len() % BLOCK_BYTES - HEADER_BYTES;
        let (payload, rest) = record.split_at(record.len().min(room));
        let kind = match (is_first, rest.is_empty()) {
            (true, true) => 1,
            (true, false) => 2,
            (false, false) => 3,
            (false, true) => 4,
        };
        let covered = [&[kind], payload].concat();
        let checksum = crc32c::crc32c(&covered).rotate_right(15).wrapping_add(0xa282_ead8);
        file.extend(checksum.to_le_bytes());
        file.extend((payload.len() as u16).to_le_bytes());
        file.extend(covered);
        record = rest;
        if record.is_empty() {
            return;
        }
    }
}
