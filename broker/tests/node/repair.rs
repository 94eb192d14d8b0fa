//! `keelmq repair`, run on real files as a user runs it.

use std::fs;

use keelmq_conformance::wire::{Ack, Packet, Version};

use crate::damage::largest;
use crate::harness::{Broker, Setup, Stop, expect_numbers, message, messages, padded, persistent};

const MESSAGES: u64 = 2000;

/// A stopped broker that has retained messages in a table file.
async fn filled() -> Broker {
    let mut broker = Broker::start("").await;
    let readings = messages("", 1, 0..MESSAGES as usize).enumerate().map(|(number, mut it)| {
        (it.topic, it.retain) = (format!("meter/{number}"), true);
        padded(it, 200)
    });
    broker.publish(readings).await;
    // The stop makes a checkpoint, and the start moves it to tables.
    broker.restart(Stop::Term).await;
    broker.stop(Stop::Term).await;
    broker
}

/// The exit status, and all that was printed.
async fn repair(setup: &Setup) -> (Option<i32>, String) {
    let output = setup.keelmq(&["repair"]).await;
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn a_damaged_table_is_moved_away_and_what_it_lost_is_counted() {
    let mut broker = filled().await;
    let table = largest(&broker, "sst");
    let mut bytes = fs::read(&table).unwrap();
    bytes[100] ^= 0xff;
    fs::write(&table, &bytes).unwrap();

    let (status, output) = repair(&broker.setup).await;
    assert_eq!(status, Some(0), "{output}");
    let aside = broker.setup.data_dir().join("damaged-1");
    assert!(output.contains("data/damaged-1"), "{output}");
    assert_eq!(fs::read(aside.join(table.file_name().unwrap())).unwrap(), bytes);
    let lost = output.lines().find_map(|line| line.trim().strip_prefix("retained messages lost"));
    let lost: u64 = lost.expect(&output).trim().parse().unwrap();
    assert!((1..MESSAGES / 2).contains(&lost), "{output}");

    broker.resume().await;
    let status = broker.status().await;
    assert_eq!(status.retained, MESSAGES - lost);
    assert_eq!((status.dropped, status.dropped_by_cause["damaged"]), (lost, lost));
}

#[tokio::test]
async fn a_lost_journal_is_reported_and_takes_no_later_message_with_it() {
    let mut broker = Broker::start("").await;
    let [reader, writer] = ["reader", "writer"].map(|id| persistent(Version::V5, id));
    let with_first_id = |number| message("t", 2, number).id(1);
    broker.subscribe_and_leave(reader.clone(), "t", 2).await;
    let mut client = broker.connect(writer.clone()).await;
    client.send(with_first_id(0)).await.unwrap();
    client.expect_pubrec(1).await.unwrap();
    broker.restart(Stop::Term).await;

    // The checkpoint has the packet id as open, and only the journal has its PUBREL.
    let mut client = broker.connect(writer.clone()).await;
    client.send(Packet::Pubrel(Ack::new(1))).await.unwrap();
    client.expect_pubcomp(1).await.unwrap();
    broker.stop(Stop::Kill).await;
    fs::remove_dir_all(broker.setup.data_dir().join("journal")).unwrap();
    let (status, output) = repair(&broker.setup).await;
    assert!(status == Some(0) && output.contains("cannot be counted"), "{output}");

    broker.resume().await;
    let mut client = broker.connect(writer).await;
    client.send(with_first_id(1)).await.unwrap();
    client.expect_pubrec(1).await.unwrap();
    expect_numbers(&mut broker.connect(reader).await, 0..2).await;
}

#[tokio::test]
async fn healthy_data_is_left_as_it_is() {
    let broker = filled().await;
    let (status, output) = repair(&broker.setup).await;
    assert_eq!(status, Some(0), "{output}");
    assert!(output.contains("No damage") && output.contains("none was changed"), "{output}");
    assert!(!broker.setup.data_dir().join("damaged-1").exists());
}

#[tokio::test]
async fn a_folder_that_is_missing_or_in_use_is_refused() {
    let setup = Setup::new("");
    let (status, output) = repair(&setup).await;
    assert!(status == Some(1) && output.contains("no KeelMQ data"), "{output}");
    assert!(!setup.data_dir().exists());

    let broker = setup.start().await;
    let (status, output) = repair(&broker.setup).await;
    assert!(status == Some(1) && output.contains("in use"), "{output}");
}
