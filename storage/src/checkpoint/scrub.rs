//! Reads a database through while it is in use, as the next start would find it.
//!
//! The open database would answer from its cache, and never reads its manifest or its logs again.
//! So the scrub opens the files a second time, for reading.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use super::column::Column;
use super::errors::rocks_failure;
use super::options::Sizes;
use super::recovery;
use crate::disk::{DiskError, Pace};

/// The files are opened anew after this time, because open ones keep their space when a compaction
/// deletes them.
const LEG_TIME: Duration = Duration::from_secs(10);

/// Files come and go while they are being opened and read, which looks like damage. Real damage is
/// found at every attempt, and at the same key.
const ATTEMPTS: u32 = 8;
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(150);

const PACE_BYTES: u64 = 64 << 10;

/// The first key that has not been read: an index into [`Column::all`], and the key there.
#[derive(Clone, Default, PartialEq)]
struct Cursor(usize, Vec<u8>);

pub(super) fn verify(path: &Path, sizes: Sizes, pace: Pace<'_>) -> Result<(), DiskError> {
    let (mut cursor, mut failures) = (Cursor::default(), 0);
    loop {
        let before = cursor.clone();
        match read_leg(path, sizes, &mut cursor, pace) {
            Ok(ControlFlow::Break(())) => return Ok(()),
            Ok(ControlFlow::Continue(())) => failures = 0,
            Err(_) if cursor != before => failures = 0,
            Err(error) if failures + 1 == ATTEMPTS => return Err(error),
            Err(_) => {
                failures += 1;
                std::thread::sleep(ATTEMPT_INTERVAL);
            }
        }
    }
}

/// Breaks at the end of the database, and when `pace` does.
fn read_leg(
    path: &Path,
    sizes: Sizes,
    cursor: &mut Cursor,
    pace: Pace<'_>,
) -> Result<ControlFlow<()>, DiskError> {
    let tables = recovery::open_checked(path, sizes)?;
    let (end, mut bytes) = (Instant::now() + LEG_TIME, 0);
    for column in Column::all().skip(cursor.0) {
        let mut keys = tables.bulk_cursor(column);
        keys.seek(&cursor.1);
        while let Some((key, value)) = keys.item() {
            bytes += (key.len() + value.len()) as u64;
            if bytes >= PACE_BYTES {
                cursor.1 = [key, &[0]].concat();
                let flow = pace(std::mem::take(&mut bytes));
                if flow.is_break() || end <= Instant::now() {
                    return Ok(flow);
                }
            }
            keys.next();
        }
        keys.status().map_err(rocks_failure(path))?;
        *cursor = Cursor(cursor.0 + 1, Vec::new());
    }
    _ = pace(bytes);
    Ok(ControlFlow::Break(()))
}
