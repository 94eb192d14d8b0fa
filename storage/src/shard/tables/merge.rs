//! Scans a sorted run of changes together with the keys that lie under it.

use std::iter::Peekable;

use crate::disk::{DiskError, Scan};

pub(super) type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> Scan;

/// A key, and its value unless it is deleted.
pub(super) type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// Shows `visit` the keys in `from..until`. `changes_from` gives the changes from a key on, up to
/// `until`, and `scan_below` scans the same range under them.
pub(super) fn scan<'a, I: Iterator<Item = Change<'a>>>(
    (from, until): (&[u8], &[u8]),
    changes_from: impl Fn(&[u8]) -> I,
    scan_below: impl FnOnce(Visit<'_>) -> Result<(), DiskError>,
    visit: Visit<'_>,
) -> Result<(), DiskError> {
    if from >= until {
        return Ok(());
    }
    let mut ahead = changes_from(from).peekable();
    if ahead.peek().is_none() {
        return scan_below(visit);
    }
    let mut merge = Merge { changes_from, ahead, until, visit, has_stopped: false };
    scan_below(&mut |key, value| merge.below(key, value))?;
    while !merge.has_stopped
        && let Some(change) = merge.ahead.next()
    {
        merge.show(change);
    }
    Ok(())
}

struct Merge<'v, F, I: Iterator> {
    changes_from: F,
    ahead: Peekable<I>,
    until: &'v [u8],
    visit: Visit<'v>,
    has_stopped: bool,
}

impl<'a, F: Fn(&[u8]) -> I, I: Iterator<Item = Change<'a>>> Merge<'_, F, I> {
    fn below(&mut self, key: &[u8], value: &[u8]) -> Scan {
        while let Some(change) = self.ahead.next_if(|(changed, _)| *changed <= key) {
            match self.show(change) {
                Scan::Next if change.0 != key => {}
                Scan::Seek(to) if &to[..] <= key => {}
                step => return step,
            }
        }
        self.show((key, Some(value)))
    }

    fn show(&mut self, (key, value): Change<'_>) -> Scan {
        let Some(value) = value else { return Scan::Next };
        match (self.visit)(key, value) {
            Scan::Next => Scan::Next,
            Scan::Seek(to) if &to[..] < self.until => {
                self.ahead = (self.changes_from)(&to).peekable();
                Scan::Seek(to)
            }
            Scan::Seek(_) | Scan::Stop => {
                self.has_stopped = true;
                Scan::Stop
            }
        }
    }
}
