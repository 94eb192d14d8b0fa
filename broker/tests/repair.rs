//! `keelmq repair`, run on real files as a user runs it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use keelmq_protocol::QoS;
use keelmq_storage::checkpoint::{DataDir, RocksDisk};
use keelmq_storage::disk::Durability;
use keelmq_storage::drops::DropCause;
use keelmq_storage::ids::ConnectionId;
use keelmq_storage::message::{Message, Parts};
use keelmq_storage::request::{Event, Host, Publish, Receipt, Request};
use keelmq_storage::route::{RouteChange, Targets};
use keelmq_storage::store::{Engine, Machine, Settings};
use keelmq_storage::time::{ClockReading, Timestamp};

const SHARDS: u8 = 16;
const MESSAGES: u64 = 2000;

struct Nobody;

impl Host for Nobody {
    fn notify(&mut self, _: ConnectionId, _: Event) {}

    fn route(&mut self, _: RouteChange<'_>) {}

    fn publish_will(&mut self, _: &Message, _: keelmq_storage::ids::Incarnation) -> Targets {
        Targets::default()
    }

    fn flush(&mut self) {}
}

fn data_dir(folder: &Path) -> DataDir {
    DataDir::open(&folder.join("data"), None, SHARDS).unwrap()
}

fn start(folder: &Path) -> (Engine<Nobody>, ClockReading) {
    let disk = Arc::new(RocksDisk::open(data_dir(folder), None).unwrap());
    let settings =
        Settings { shards: SHARDS, durability: Durability::Os, declaration: Default::default() };
    Engine::open(disk, settings, Nobody, Timestamp(1)).unwrap()
}

/// Leaves retained messages in a table file.
fn fill(folder: &Path) {
    let (mut engine, time) = start(folder);
    for number in 0..MESSAGES {
        let topic = format!("meter/{number}");
        let message = Message::new(Parts {
            qos: QoS::AtLeastOnce,
            retain: true,
            expires_at: None,
            topic: topic.as_bytes(),
            publisher: &[],
            properties: &[],
            payload: &[b'x'; 200],
        });
        let targets = Targets { retain: true, ..Targets::default() };
        let receipt = Receipt { connection: ConnectionId(0), ticket: None, bytes: 0 };
        let publish = Publish { message, targets, claim: None, receipt };
        engine.submit(Request::Publish(publish), time.now).unwrap();
    }
    engine.stop(time).unwrap();
    drop(engine);
    drop(start(folder));
}

/// The exit status, and all that was printed.
fn repair(folder: &Path) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keelmq"));
    let output = command.arg("repair").current_dir(folder).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_damaged_table_is_moved_away_and_what_it_lost_is_counted() {
    let folder = tempfile::tempdir().unwrap();
    fill(folder.path());
    let files = fs::read_dir(folder.path().join("data/db")).unwrap().map(|it| it.unwrap().path());
    let tables = files.filter(|file| file.extension().is_some_and(|it| it == "sst"));
    let table = tables.max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&table).unwrap();
    bytes[100] ^= 0xff;
    fs::write(&table, &bytes).unwrap();

    let (status, output) = repair(folder.path());
    assert_eq!(status, Some(0), "{output}");
    let aside = Path::new("data/damaged-1");
    assert!(output.contains(aside.to_str().unwrap()), "{output}");
    assert_eq!(
        fs::read(folder.path().join(aside).join(table.file_name().unwrap())).unwrap(),
        bytes
    );
    let lost = output.lines().find_map(|line| line.trim().strip_prefix("retained messages lost"));
    let lost: u64 = lost.expect(&output).trim().parse().unwrap();
    assert!((1..MESSAGES / 2).contains(&lost), "{output}");
    println!("{output}");

    let (mut engine, time) = start(folder.path());
    let (reply, mut totals) = futures_channel::oneshot::channel();
    engine.submit(Request::ReadTotals(reply), time.now).unwrap();
    let totals = totals.try_recv().unwrap().unwrap();
    assert_eq!(totals.retained, MESSAGES - lost);
    assert_eq!(totals.drops.iter().collect::<Vec<_>>(), [(DropCause::Damaged, lost)]);
}

#[test]
fn healthy_data_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    fill(folder.path());
    let (status, output) = repair(folder.path());
    assert_eq!(status, Some(0), "{output}");
    assert!(output.contains("No damage") && output.contains("none was changed"), "{output}");
    assert!(!folder.path().join("data/damaged-1").exists());
}

#[test]
fn a_folder_that_is_missing_or_in_use_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (status, output) = repair(folder.path());
    assert!(status == Some(1) && output.contains("no KeelMQ data"), "{output}");
    assert!(!folder.path().join("data").exists());

    let _held = data_dir(folder.path());
    let (status, output) = repair(folder.path());
    assert!(status == Some(1) && output.contains("in use"), "{output}");
}
