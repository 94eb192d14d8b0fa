//! Memory that is aligned for `O_DIRECT`.

use super::files::BLOCK;

#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    /// Where the first aligned byte is.
    start: usize,
}

impl Buffer {
    /// The first `len` bytes. They keep what was written to them, and are zero otherwise.
    #[inline]
    pub(super) fn first(&mut self, len: usize) -> &mut [u8] {
        if self.start + len > self.bytes.len() {
            self.grow(len);
        }
        &mut self.bytes[self.start..][..len]
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        let mut bytes = vec![0; len.next_power_of_two() + BLOCK as usize];
        let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK as usize;
        let kept = &self.bytes[self.start..];
        bytes[start..][..kept.len()].copy_from_slice(kept);
        *self = Self { bytes, start };
    }
}
