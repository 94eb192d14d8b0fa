//! Copies the intact writes of a damaged journal into a new one in the same folder.
//!
//! The new journal has its own salt and its own segments, and writes its heads last. A salvage that
//! is cut short therefore leaves the damaged journal as it was.

use std::collections::BTreeMap;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::buffer::Buffer;
use super::files::{BLOCK, FileName, Files, MAX_IO_BYTES, folder_failure};
use super::frame::Header;
use super::head::{Head, Heads, Tail};
use super::index::Index;
use super::reader::{Layout, Reader};
use super::stream::Stream;
use super::{Ending, Journal, Options, Record, entries, note, recovery, scan, segments};
use crate::disk::DiskError;

pub(super) fn rebuild(
    files: Arc<dyn Files>,
    options: Options,
    cause: &str,
) -> Result<(Journal, Vec<String>), DiskError> {
    let mut findings = vec![format!("The journal was damaged: {cause}.")];
    let listing = files.list().map_err(folder_failure(&*files))?;
    let (heads, stored) = Heads::read(&*files, &listing)?;
    if stored.is_none() {
        findings.push("Values that only the heads held, such as a node's id, are lost.".into());
    }
    let old = survey(&*files, &listing, stored, &options);
    let index = Index::new(Arc::clone(&old.layout), old.values.clone());
    let mut reader = Reader::new(&*files, &old.layout);
    replay(&mut reader, &old, note::read(&*files, old.layout.salt), &index, &mut findings);

    // The listing sets this salt apart from that of an attempt that was cut short.
    let salt = xxh3_64_with_seed(format!("{listing:?}").as_bytes(), old.layout.salt ^ options.seed);
    let new = Head { sequence: old.sequence, ..Head::new(salt, options.capacity_bytes) };
    let empty = Index::new(Arc::clone(&new.layout), index.values());
    let stream =
        Stream::new(Arc::clone(&files), &options, &listing, (heads, &new), empty, Tail::default());
    let journal = Journal::new(stream, Arc::clone(&files), options, Ending::Salvaged);
    copy_entries(&mut reader, &index, &journal, &mut findings)?;
    journal.writer().stream.take_over(&[])?;
    // They are not kept as spares, since they may lie on bad sectors.
    segments::numbers(&listing).for_each(|(number, _)| _ = files.remove(FileName::Segment(number)));
    Ok((journal, findings))
}

/// Makes a head that lists the generations which the files really hold.
fn survey(
    files: &dyn Files,
    listing: &[(FileName, u64)],
    stored: Option<Head>,
    options: &Options,
) -> Head {
    let mut salt = stored.as_ref().map(|head| head.layout.salt);
    let mut found = Vec::new();
    for (number, len) in segments::numbers(listing) {
        if let Some(header) = find_header(files, number, len, salt) {
            salt = Some(header.salt);
            found.push((header.position, number, len / BLOCK * BLOCK));
        }
    }
    let mut head = stored.unwrap_or_else(|| {
        let mut head = Head::new(salt.unwrap_or(0), options.capacity_bytes);
        let layout = Arc::make_mut(&mut head.layout);
        layout.segment_bytes = found.iter().map(|it| it.2).max().unwrap_or(layout.segment_bytes);
        head
    });
    let layout = Arc::make_mut(&mut head.layout);
    let live = found.into_iter().filter(|&(position, ..)| position >= layout.start);
    let live: BTreeMap<_, _> =
        live.map(|(position, number, _)| (layout.generation(position), number)).collect();
    layout.files.extend(live);
    head
}

/// The first intact header in a file.
fn find_header(files: &dyn Files, number: u32, len: u64, salt: Option<u64>) -> Option<Header> {
    let mut buffer = Buffer::default();
    (0..len / BLOCK).find_map(|block| {
        let bytes = buffer.first(BLOCK as usize);
        files.read_at(FileName::Segment(number), block * BLOCK, bytes).ok()?;
        Header::decode(bytes).filter(|header| salt.is_none_or(|salt| salt == header.salt))
    })
}

/// Applies every write that is intact, and steps over the rest. `noted` is what the note says.
fn replay(reader: &mut Reader, head: &Head, noted: u64, index: &Index, findings: &mut Vec<String>) {
    let (layout, synced) = (&*head.layout, head.synced.position);
    let first = scan::blocks(reader, layout.start).next().unwrap_or(layout.start);
    let (mut end, mut run) = (first, 0);
    reader.read_ahead_to = u64::MAX;
    for position in scan::blocks(reader, first) {
        if position < end {
            continue;
        }
        // A frame of an earlier run is left over from a write that was dropped as torn.
        let min_run = if position < synced { run } else { run.max(head.run) };
        let starts_write =
            |it: Header| it.run >= min_run && (it.part.is_first || position == first);
        if !reader.header(position).is_ok_and(|header| header.is_some_and(starts_write)) {
            continue;
        }
        let Ok(Ok(write)) = scan::write_at(reader, position, None) else { continue };
        findings.extend(loss(layout, end, position));
        (end, run) = (write.last_frame.end(), write.last_frame.run);
        recovery::apply(index, write, synced);
    }
    findings.extend(loss(layout, end, synced.max(noted)));
    index.trim_released();
}

fn loss(layout: &Layout, from: u64, until: u64) -> Option<String> {
    let (bytes, place) = (until.saturating_sub(from), layout.describe(from));
    (bytes > 0).then(|| format!("The writes in {bytes} bytes are lost, starting at {place}."))
}

fn copy_entries(
    reader: &mut Reader,
    index: &Index,
    journal: &Journal,
    findings: &mut Vec<String>,
) -> Result<(), DiskError> {
    let (mut records, mut bytes) = (Vec::new(), 0);
    for shard in index.shards() {
        let mut lost = 0;
        let runs = index.runs(shard).into_iter();
        for slot in runs.flat_map(|run| index.slots(shard, run, usize::MAX).0) {
            reader.read_ahead_to = 0;
            let Ok((term, entry)) = entries::read_slot(reader, &journal.options.bodies, &slot)
            else {
                lost += 1;
                continue;
            };
            bytes += entries::len_of(&entry);
            records.push(Record::Entry { shard, index: slot.index, term, entry });
            if bytes >= MAX_IO_BYTES as usize {
                journal.write(&std::mem::take(&mut records))?;
                bytes = 0;
            }
        }
        if lost > 0 {
            let shard = shard.0;
            findings
                .push(format!("Shard {shard} lost {lost} entries whose messages are unreadable."));
        }
    }
    journal.write(&records)
}
