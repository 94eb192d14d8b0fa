//! The input is read as a `mosquitto.db`. Start from the files in `broker/tests/moving/recorded/`.

#![no_main]
#![allow(dead_code)]

// The error type names one of the store's.
extern crate self as keelmq_storage;

#[path = "../../broker/src/bin/keelmq/import_data/chunk.rs"]
mod chunk;
#[path = "../../broker/src/bin/keelmq/import_data/db_file.rs"]
mod db_file;
#[path = "../../broker/src/bin/keelmq/import_data/deliveries.rs"]
mod deliveries;
#[path = "../../broker/src/bin/keelmq/import_data/error.rs"]
mod error;
#[path = "../../broker/src/bin/keelmq/import_data/record.rs"]
mod record;
#[path = "../../broker/src/bin/keelmq/import_data/store.rs"]
mod store;

pub mod import {
    pub type Error = std::fmt::Error;
}

/// The real one writes to standard error, and catches signals.
mod progress {
    pub struct Progress;

    impl Progress {
        pub fn begin(&mut self, _stage: &str, _total: u64) {}

        pub fn set(&mut self, _done: u64) -> std::io::Result<()> {
            Ok(())
        }
    }
}

use std::fs::{self, File};
use std::path::Path;

use db_file::DbFile;
use deliveries::InFlight;
use error::{Cause, Place};
use record::{Handshake, Record};
use store::Store;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let path = std::env::temp_dir().join(format!("keelmq-fuzz-{}.db", std::process::id()));
    fs::write(&path, data).unwrap();
    let file = File::open(&path).unwrap();
    fs::remove_file(&path).unwrap();
    match DbFile::open(file, Path::new(":memory:"), &mut progress::Progress) {
        Ok(store) => read_all(&store),
        Err(Cause::Damaged(Place::Byte(at), _)) => assert!(at <= data.len() as u64),
        Err(cause) => assert!(!matches!(cause, Cause::Io(_) | Cause::Sqlite(_)), "{cause}"),
    }
});

/// A file that has passed the first look can be read to its end.
fn read_all(store: &DbFile) {
    let (mut count, mut in_flight) = (0, InFlight::default());
    let outcome = store.for_each(&mut |place, record| {
        count += 1;
        let id = match record {
            Record::Delivery(_, delivery) => {
                let id = delivery.message;
                in_flight.add(place, delivery);
                id
            }
            Record::Unreleased(.., id) | Record::Retained(id) => id,
            _ => return Ok(()),
        };
        store.read_message(id, &mut |_, _| Ok(()))
    });
    outcome.unwrap();
    assert_eq!(count, store.record_count());

    // Each delivery in flight keeps its packet id, and no two share one.
    let (mut first, mut last) = (None, None);
    for (_, begun, delivery) in in_flight.into_queue() {
        let Some((position, _)) = begun else { continue };
        let id = position.packet_id();
        assert!([Handshake::Published(id), Handshake::Released(id)].contains(&delivery.handshake));
        assert!(last.replace(position) < Some(position));
        assert!(first.get_or_insert(position).has_ids_up_to(position));
    }
}
