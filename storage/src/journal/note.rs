//! The note: how far the stream is synced, written after every sync and never synced itself.
//!
//! A head knows that only once the journal has been idle for a second. The note costs no wait for
//! the disk, and outlives a crash of the process, so damage to the very last write then shows. A
//! power cut may leave an older note or none, which is still true.
//!
//! It is a CRC-32C (4 bytes), the journal's salt (8) and a position (8).

use bytes::{Buf, BufMut};

use super::files::Files;

pub(super) const NOTE_LEN: usize = 20;

pub(super) fn write(files: &dyn Files, salt: u64, synced: u64) {
    let mut note = [0; NOTE_LEN];
    let (crc, checked) = note.split_at_mut(4);
    let mut rest = &mut *checked;
    rest.put_u64_le(salt);
    rest.put_u64_le(synced);
    crc.copy_from_slice(&crc32c::crc32c(checked).to_le_bytes());
    // A note that is not written leaves an older one.
    _ = files.write_note(&note);
}

/// Zero unless there is an intact note of the journal with this salt.
pub(super) fn read(files: &dyn Files, salt: u64) -> u64 {
    let note = files.read_note().unwrap_or_default();
    let mut rest = &note[..];
    let is_ours = rest.get_u32_le() == crc32c::crc32c(rest) && rest.get_u64_le() == salt;
    if is_ours { rest.get_u64_le() } else { 0 }
}
