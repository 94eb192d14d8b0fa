//! Files that a power cut has torn, or a disk has damaged.

use std::fs;
use std::path::PathBuf;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Publish, Version};
use rustix::process::Signal;

use crate::harness::{
    Broker, Setup, Stop, Syncs, copy_over, each, eventually, expect_numbers, files, flip_bit,
    message, messages, number, padded, persistent,
};

/// The database's largest file with this extension.
pub fn largest(broker: &Broker, extension: &str) -> PathBuf {
    let mut files = files(&broker.setup.data_dir().join("db"));
    files.retain(|path, _| path.extension().is_some_and(|it| it == extension));
    files.into_iter().max_by_key(|(_, (bytes, _))| *bytes).expect(extension).0
}

fn edit(path: &PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// A broker with 100 messages queued, each in a write of its own.
async fn with_backlog() -> Broker {
    let broker = Broker::start("").await;
    queue_backlog(&broker).await;
    broker
}

async fn queue_backlog(broker: &Broker) {
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    let mut writer = broker.client("writer").await;
    for job in messages("jobs", 1, 0..100) {
        writer.publish(padded(job, 2000)).await.unwrap();
    }
}

/// The journal's only segment, and how much of it is in use.
fn segment(broker: &Broker) -> (PathBuf, usize) {
    let mut files = files(&broker.setup.data_dir().join("journal")).into_keys();
    let path = files.find(|it| it.to_str().unwrap().contains("/segment-")).unwrap();
    let len = fs::read(&path).unwrap().iter().rposition(|byte| *byte != 0).unwrap() + 1;
    (path, len)
}

#[derive(Clone, Copy, Debug)]
enum Tear {
    Zeroed,
    RubbishAfter,
}

#[test]
fn a_torn_end_of_the_journal_costs_at_most_the_last_write() {
    each([Tear::Zeroed, Tear::RubbishAfter], async |tear| {
        let mut broker = Broker::start("").await;
        // A write that is torn has not been recorded in the heads.
        let heads = ["head-0", "head-1"].map(|it| broker.setup.data_dir().join("journal").join(it));
        broker.signal(Signal::STOP);
        let heads = heads.map(|path| (fs::read(&path).unwrap(), path));
        broker.signal(Signal::CONT);
        queue_backlog(&broker).await;
        broker.stop(Stop::Kill).await;
        broker.lose_power();
        heads.into_iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
        let (path, end) = segment(&broker);
        edit(&path, |bytes| match tear {
            Tear::Zeroed => bytes[end - 10..end].fill(0),
            Tear::RubbishAfter => {
                let rubbish = padded(message("", 0, 0), 5000).payload;
                bytes[end.next_multiple_of(4096)..][..5000].copy_from_slice(&rubbish);
            }
        });
        broker.resume().await;
        let kept = broker.session("away").await.unwrap().queued as usize;
        assert!(kept >= if matches!(tear, Tear::RubbishAfter) { 100 } else { 99 }, "{kept}");
        broker.publish(messages("jobs", 1, kept..110)).await;
        broker.restart(Stop::Kill).await;
        expect_numbers(&mut broker.connect(persistent(Version::V5, "away")).await, 0..110).await;
    });
}

fn damage(path: &PathBuf, at: usize) {
    edit(path, |bytes| bytes[at..at + 16].iter_mut().for_each(|byte| *byte ^= 0xFF));
}

/// Runs `keelmq repair`, and shows that the broker then serves what is left, intact and in order.
async fn expect_repair(broker: &mut Broker, at_least: usize) {
    let repair = broker.setup.keelmq(&["repair"]).await;
    assert!(repair.status.success(), "{repair:?}");
    broker.resume().await;
    broker.publish([Publish::new("jobs", "the end").qos(1)]).await;
    let mut away = broker.connect(persistent(Version::V5, "away")).await;
    let mut kept = Vec::new();
    while let job = away.receive().await.unwrap()
        && job.payload != b"the end"
    {
        assert!(job.payload == padded(message("jobs", 1, number(&job)), 2000).payload);
        kept.push(number(&job));
    }
    assert!(kept.len() >= at_least && kept.is_sorted_by(|a, b| a < b), "{kept:?}");
}

#[tokio::test]
async fn damage_inside_the_journal_stops_the_start_and_repair_gets_past_it() {
    let mut broker = with_backlog().await;
    broker.stop(Stop::Kill).await;
    let (path, len) = segment(&broker);
    // Each write begins a block.
    damage(&path, (len / 2).next_multiple_of(4096) + 50);
    let error = broker.setup.refusal().await;
    let name = path.file_name().unwrap().to_str().unwrap();
    assert!(error.contains(name) && error.contains("keelmq repair"), "{error}");
    expect_repair(&mut broker, 30).await;
}

#[tokio::test]
async fn damage_to_a_table_is_reported_when_it_is_read_and_repair_gets_past_it() {
    let mut broker = with_backlog().await;
    // The stop makes a checkpoint, and the start moves it to tables.
    broker.restart(Stop::Term).await;
    broker.stop(Stop::Term).await;
    let table = largest(&broker, "sst");
    damage(&table, table.metadata().unwrap().len() as usize / 2);
    // The start verifies small tables, and a session comes upon the damage in others.
    broker.spawn();
    eventually("the broker to stop", async || {
        if let Ok(mut away) =
            Client::connect(&broker.target(), persistent(Version::V5, "away")).await
        {
            while away.receive().await.is_ok() {}
        }
        broker.exit_status().ok_or("it runs")
    })
    .await;
    assert!(!broker.wait().await.success());
    broker.logged(&[table.file_name().unwrap().to_str().unwrap(), "keelmq repair"]).await;
    expect_repair(&mut broker, 80).await;
}

#[derive(Clone, Copy, Debug)]
enum Loss {
    CutAfterStop,
    LastBitAfterKill,
    ZeroedEndAfterKill,
    OldJournal,
    ShardCount,
}

#[test]
fn a_lone_node_refuses_to_start_without_what_it_has_acknowledged() {
    use Loss::*;
    each(
        [CutAfterStop, LastBitAfterKill, ZeroedEndAfterKill, OldJournal, ShardCount],
        async |loss| {
            let mut broker = Broker::start("storage.shards = 16").await;
            let (data, old) = (broker.setup.data_dir(), broker.setup.path("old"));
            broker.stop(Stop::Term).await;
            copy_over(&data.join("journal"), &old);
            broker.resume().await;
            queue_backlog(&broker).await;
            broker
                .stop(if matches!(loss, CutAfterStop | OldJournal) {
                    Stop::Term
                } else {
                    Stop::Kill
                })
                .await;
            let (path, last) = broker.last_write();
            match loss {
                CutAfterStop => edit(&path, |bytes| bytes.truncate(last as usize)),
                LastBitAfterKill => flip_bit(&path, last + 50),
                ZeroedEndAfterKill => edit(&path, |bytes| bytes[last as usize / 2..].fill(0)),
                OldJournal => copy_over(&old, &data.join("journal")),
                ShardCount => edit(&data.join("manifest.toml"), |bytes| {
                    *bytes =
                        String::from_utf8_lossy(bytes).replace("shards = 16", "shards = 12").into();
                }),
            }
            let expected = match loss {
                OldJournal => ["older than the database", "keelmq repair"],
                ShardCount => ["manifest.toml", "checksum"],
                _ => [path.file_name().unwrap().to_str().unwrap(), "keelmq repair"],
            };
            let error = broker.setup.refusal().await;
            assert!(expected.iter().all(|words| error.contains(words)), "{error}");
            expect_repair(&mut broker, if matches!(loss, ShardCount) { 100 } else { 30 }).await;
        },
    );
}

#[tokio::test]
async fn a_scrub_finds_rot_by_itself_unless_it_is_off_and_the_node_serves_on() {
    let mut broker = Broker::start("storage.scrub_interval = '0s'").await;
    queue_backlog(&broker).await;
    broker.restart(Stop::Term).await;
    let (table, is_sound) = broker.scrub().await;
    assert!(is_sound && table.contains("sound"), "{table}");
    let (path, last) = broker.last_write();
    flip_bit(&path, last / 2 / 4096 * 4096 + 50);
    assert_eq!(broker.call("GET", "scrub").await["nodes"][0]["passes"], 1);

    broker.setup.configure("storage.scrub_interval = '1s'");
    broker.call("POST", "reload").await;
    broker.logged(&["the scrub has found", path.file_name().unwrap().to_str().unwrap()]).await;
    assert!(!broker.scrub().await.1);
    expect_numbers(&mut broker.connect(persistent(Version::V5, "away")).await, 0..100).await;
}

#[tokio::test]
async fn a_lone_node_whose_syncs_hang_is_not_ready_and_acknowledges_nothing() {
    let mut setup = Setup::new("");
    setup.tamper_with_syncs();
    let mut broker = setup.start().await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    let mut writer = broker.client("writer").await;
    broker.setup.set_syncs(Syncs::Hang);
    writer.send(message("jobs", 1, 0).id(1)).await.unwrap();
    broker.until_unready("hangs").await;
    writer.expect_silence(std::time::Duration::from_millis(10)).await.unwrap();
    broker.setup.set_syncs(Syncs::Work);
    writer.expect_puback(1).await.unwrap();
    broker.until_ready().await;
}
