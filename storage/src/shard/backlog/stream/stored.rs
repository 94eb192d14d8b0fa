//! How a checkpoint stores a stream. The order of the fields is part of the stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Stream;
use super::reader::Reader;
use super::readers::Readers;
use crate::log::MemberId;
use crate::policy::Retention;
use crate::shard::backlog::stored::{Part, PartKey};
use crate::time::Timestamp;

/// All of a stream that does not grow with its readers.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredStream {
    pattern: Option<Box<str>>,
    retention: Retention,
    is_configured: bool,
    /// What format 1 has in place of parts. It is empty otherwise.
    inline: BTreeMap<MemberId, Reader>,
    next_reader: Option<MemberId>,
    oldest: Option<Timestamp>,
    skipped: u64,
    /// How many readers its parts hold.
    count: usize,
}

impl StoredStream {
    pub(crate) fn is_inline(&self) -> bool {
        !self.inline.is_empty()
    }

    /// `None` if the parts are not the ones that were stored with it. Readers come first in them.
    pub(crate) fn load(self, parts: Vec<Part>) -> Option<Stream> {
        let Self { pattern, retention, is_configured, inline, next_reader, oldest, skipped, count } =
            self;
        let mut readers = Readers::default();
        for Part { key, value } in parts {
            match key {
                PartKey::Member(id) => {
                    let (mut reader, standing): (Reader, _) = postcard::from_bytes(&value).ok()?;
                    reader.standing = standing;
                    readers.insert(id, reader, false);
                }
                PartKey::Missed(pattern) => readers
                    .load_missed(&pattern, postcard::from_bytes(&value).ok()?)
                    .then_some(())?,
                PartKey::Jobs(_) => return None,
            }
        }
        if readers.len() != count || (count > 0 && !inline.is_empty()) {
            return None;
        }
        inline.into_iter().for_each(|(id, reader)| readers.insert(id, reader, true));
        Some(Stream { pattern, retention, is_configured, readers, next_reader, oldest, skipped })
    }
}

impl Stream {
    /// Shows `write` the parts that have changed, and returns the rest.
    pub(crate) fn save(
        &mut self,
        write: &mut impl FnMut(PartKey, Option<Vec<u8>>),
    ) -> StoredStream {
        self.readers.save(write);
        let Self { retention, is_configured, next_reader, oldest, skipped, .. } = *self;
        let (pattern, inline, count) = (self.pattern.clone(), BTreeMap::new(), self.readers.len());
        StoredStream {
            pattern,
            retention,
            is_configured,
            inline,
            next_reader,
            oldest,
            skipped,
            count,
        }
    }
}
