//! Reads values as they were put, with each pointer replaced by its body.

use bytes::Bytes;
use rocksdb::{ReadOptions, Snapshot};

use super::column::Column;
use super::database::Database;
use super::errors::damaged;
use super::pointer::{self, Pointer};
use crate::bodies::SharedBodies;
use crate::disk::{DiskError, Family, Scan};

/// A larger body shares its block with little else, and would only push others out of the cache.
const MAX_CACHED_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    database: &'a Database,
    in_use: &'a SharedBodies,
    snapshot: Option<&'a Snapshot<'a>>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(database: &'a Database, in_use: &'a SharedBodies) -> Self {
        Self { database, in_use, snapshot: None }
    }

    pub(super) fn at(self, snapshot: &'a Snapshot<'a>) -> Self {
        Self { snapshot: Some(snapshot), ..self }
    }

    pub(super) fn get(self, family: Family, key: &[u8]) -> Result<Option<Bytes>, DiskError> {
        let value = self.database.get_with(&self.options(true), family, key)?;
        let may_point = pointer::FAMILIES.contains(&family);
        let Some(pointer) = value.as_deref().filter(|_| may_point).and_then(Pointer::decode) else {
            return Ok(value);
        };
        match self.body(pointer)? {
            Some(body) => Ok(Some(body)),
            // A write may have come between the two reads.
            None if self.snapshot.is_none() => {
                self.at(&self.database.rocks.snapshot()).get(family, key)
            }
            None => Err(self.missing(family)),
        }
    }

    pub(super) fn scan(
        self,
        fills_cache: bool,
        family: Family,
        (from, until): (&[u8], &[u8]),
        visit: &mut dyn FnMut(&[u8], &[u8]) -> Scan,
    ) -> Result<(), DiskError> {
        if !pointer::FAMILIES.contains(&family) {
            return self.database.scan_with(self.options(fills_cache), family, from, until, visit);
        }
        if self.snapshot.is_none() {
            // It keeps the bodies of the pointers that the scan has yet to reach.
            let snapshot = self.database.rocks.snapshot();
            return self.at(&snapshot).scan(fills_cache, family, (from, until), visit);
        }
        let mut outcome = Ok(());
        let mut resolve = |key: &[u8], value: &[u8]| {
            let Some(pointer) = Pointer::decode(value) else { return visit(key, value) };
            match self.body(pointer).and_then(|body| body.ok_or_else(|| self.missing(family))) {
                Ok(body) => visit(key, &body),
                Err(error) => {
                    outcome = Err(error);
                    Scan::Stop
                }
            }
        };
        self.database.scan_with(self.options(fills_cache), family, from, until, &mut resolve)?;
        outcome
    }

    fn body(self, pointer: Pointer) -> Result<Option<Bytes>, DiskError> {
        if let Some(message) = pointer.id.and_then(|id| self.in_use.get(id)) {
            return Ok(Some(message.to_bytes()));
        }
        let options = self.options(pointer.len <= MAX_CACHED_BYTES);
        self.database.get_with(&options, Column::Bodies, &pointer.number.key())
    }

    fn options(self, fills_cache: bool) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.fill_cache(fills_cache);
        if let Some(snapshot) = self.snapshot {
            options.set_snapshot(snapshot);
        }
        options
    }

    fn missing(self, family: Family) -> DiskError {
        damaged(
            self.database.path(),
            format!("a body that `{}` points to is missing", family.name()),
        )
    }
}
