//! RocksDB's column families: one for each [`Family`], and two that only this module sees.

use std::borrow::Cow;

use crate::disk::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Column {
    Of(Family),
    /// The values that [pointers](super::pointer) stand for.
    Bodies,
    /// How many pointers each shared body has, and how many bodies there have been.
    Holders,
}

impl Column {
    pub(super) const COUNT: usize = Family::ALL.len() + 2;

    /// In the order of their ids, by which a write-ahead log names them. A database of format 1
    /// gets those that it lacks, so they must come after its own.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let added = [Self::Bodies, Self::Holders, Self::Of(Family::Directory)];
        Family::FORMAT_1.iter().copied().map(Self::Of).chain(added)
    }

    /// Its place in [`Self::all`].
    pub(super) fn index(self) -> usize {
        match self {
            Self::Bodies => Family::FORMAT_1.len(),
            Self::Holders => Family::FORMAT_1.len() + 1,
            Self::Of(Family::Directory) => Family::FORMAT_1.len() + 2,
            Self::Of(family) => family as usize,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Of(family) => family.name(),
            Self::Bodies => "bodies",
            Self::Holders => "holders",
        }
    }
}

impl From<Family> for Column {
    fn from(family: Family) -> Self {
        Self::Of(family)
    }
}

/// A [`Write`](crate::disk::Write) to any column.
pub(super) enum Change<'a> {
    Put { column: Column, key: Cow<'a, [u8]>, value: Cow<'a, [u8]> },
    Delete { column: Column, key: Cow<'a, [u8]> },
    DeleteRange { column: Column, from: &'a [u8], until: &'a [u8] },
}

impl<'a> Change<'a> {
    pub(super) fn put(
        column: impl Into<Column>,
        key: impl Into<Cow<'a, [u8]>>,
        value: impl Into<Cow<'a, [u8]>>,
    ) -> Self {
        Self::Put { column: column.into(), key: key.into(), value: value.into() }
    }

    pub(super) fn delete(column: impl Into<Column>, key: impl Into<Cow<'a, [u8]>>) -> Self {
        Self::Delete { column: column.into(), key: key.into() }
    }

    /// At least what it adds to a batch, and so to the write-ahead log.
    pub(super) fn size_bound(&self) -> usize {
        const FRAMING_BYTES: usize = 24;
        FRAMING_BYTES
            + match self {
                Self::Put { key, value, .. } => key.len() + value.len(),
                Self::Delete { key, .. } => key.len(),
                Self::DeleteRange { from, until, .. } => from.len() + until.len(),
            }
    }
}
