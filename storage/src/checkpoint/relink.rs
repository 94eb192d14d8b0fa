//! The part of salvage that makes pointers, bodies and their counts agree again.
//!
//! A body never changes, so it may be taken from any file that still has it.

use std::collections::{BTreeMap, BTreeSet};

use super::column::{Change, Column};
use super::database::Database;
use super::errors::rocks_failure;
use super::pointer::{self, BodyNumber, Holders, NUMBERED_KEY, Pointer, holders_key};
use crate::disk::{DiskError, Durability};

pub(super) struct Links<'a> {
    database: &'a Database,
    /// The bodies that it points to but lacks, with their lengths.
    missing: BTreeMap<BodyNumber, u32>,
    /// The bodies that it has but does not point to.
    unused: BTreeSet<BodyNumber>,
}

impl<'a> Links<'a> {
    pub(super) fn read(database: &'a Database) -> Result<Self, DiskError> {
        let (mut missing, mut unused) = (BTreeMap::new(), BTreeSet::new());
        each_pointer(database, |_, _, pointer| {
            missing.insert(pointer.number, pointer.len);
            Ok(())
        })?;
        each(database, Column::Bodies, |key, _| {
            unused.extend(BodyNumber::from_key(key).filter(|it| missing.remove(it).is_none()));
            Ok(())
        })?;
        Ok(Self { database, missing, unused })
    }

    pub(super) fn are_whole(&self) -> bool {
        self.missing.is_empty()
    }

    /// Copies the missing bodies that can be read from `source`.
    pub(super) fn fetch(&mut self, source: &Database) -> Result<(), DiskError> {
        if !source.has_column(Column::Bodies) {
            return Ok(());
        }
        for (number, len) in std::mem::take(&mut self.missing) {
            match source.get(Column::Bodies, &number.key()) {
                Ok(Some(body)) if body.len() == len as usize => {
                    self.write(Change::put(Column::Bodies, &number.key(), &body[..]))?;
                }
                _ => _ = self.missing.insert(number, len),
            }
        }
        Ok(())
    }

    /// Deletes the pointers whose body is still missing and the bodies without a pointer, and
    /// counts the rest. Returns how many bodies were lost.
    pub(super) fn settle(self) -> Result<usize, DiskError> {
        for number in &self.unused {
            self.write(Change::delete(Column::Bodies, &number.key()))?;
        }
        let mut numbered = self.unused.iter().map(|it| it.numbered()).max().unwrap_or(0);
        let mut shared = BTreeMap::new();
        each_pointer(self.database, |column, key, pointer| {
            numbered = numbered.max(pointer.number.numbered());
            if self.missing.contains_key(&pointer.number) {
                return self.write(Change::delete(column, key));
            }
            let Some(id) = pointer.id else { return Ok(()) };
            let holders = shared.entry(id).or_insert(Holders { number: pointer.number, count: 0 });
            if holders.number == pointer.number {
                holders.count += 1;
                return Ok(());
            }
            // The message was deleted and stored again, and an old pointer has come back.
            let (number, len) = (holders.number, pointer.len);
            holders.count += 1;
            self.write(Change::delete(Column::Bodies, &pointer.number.key()))?;
            self.write(Change::put(column, key, Pointer { number, len, id: Some(id) }.encode()))
        })?;
        each(self.database, Column::Holders, |key, _| {
            self.write(Change::delete(Column::Holders, key))
        })?;
        for (id, holders) in shared {
            self.write(Change::put(Column::Holders, holders_key(id), holders.encode()))?;
        }
        self.write(Change::put(Column::Holders, NUMBERED_KEY, &numbered.to_be_bytes()))?;
        Ok(self.missing.len())
    }

    fn write(&self, change: Change<'_>) -> Result<(), DiskError> {
        self.database.write(&[change], Durability::Os).map(drop)
    }
}

fn each_pointer(
    database: &Database,
    mut visit: impl FnMut(Column, &[u8], Pointer) -> Result<(), DiskError>,
) -> Result<(), DiskError> {
    pointer::FAMILIES.into_iter().map(Column::Of).try_for_each(|column| {
        each(database, column, |key, value| {
            Pointer::decode(value).map_or(Ok(()), |pointer| visit(column, key, pointer))
        })
    })
}

fn each(
    database: &Database,
    column: Column,
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), DiskError>,
) -> Result<(), DiskError> {
    let mut cursor = database.bulk_cursor(column);
    cursor.seek_to_first();
    while let Some((key, value)) = cursor.item() {
        visit(key, value)?;
        cursor.next();
    }
    cursor.status().map_err(rocks_failure(database.path()))
}
