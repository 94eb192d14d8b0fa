//! Files that are larger than the memory that an import takes.

use std::fs;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use keelmq_conformance::wire::{Connect, Version};
use rustix::process::{Pid, Signal, kill_process};

use crate::damage::chunks;
use crate::harness::{
    MIB, Setup, eventually, expect_numbers, files, message, messages, padded, persistent,
};
use crate::source::{STORING, Source, import};

fn spawn_import(setup: &Setup, file: &Path) -> Child {
    let mut import = setup.command(&["import", "--data", file.to_str().unwrap()]);
    import.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The highest that a figure in one of the process's files under `/proc` is seen to be.
async fn peak(process: &mut Child, file: &str, name: &str) -> u64 {
    let mut peak = 0;
    while process.try_wait().unwrap().is_none() {
        let text = fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap_or_default();
        let figure =
            text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        peak = peak.max(figure.map_or(0, |it| it.parse().unwrap()));
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    peak
}

/// The most memory that the process is seen to have, apart from that of files.
async fn peak_bytes(process: &mut Child) -> u64 {
    peak(process, "status", "RssAnon:").await << 10
}

#[tokio::test]
async fn a_large_file_takes_little_memory_and_an_interrupted_import_leaves_nothing() {
    const COUNT: usize = 24_000;
    let mut source = Source::start(STORING).await;
    source.subscribe_and_leave(persistent(Version::V5, "device"), "t", 1).await;
    let all = messages("t", 1, 0..COUNT).map(|it| padded(it, 16 << 10));
    source.connect(Connect::new(Version::V5, "")).await.publish_all(all).await.unwrap();
    let (file, setup) = (source.stop().await, Setup::new(""));

    for signal in [Signal::INT, Signal::KILL] {
        let import = spawn_import(&setup, &file);
        let scratch = setup.data_dir().join("restoring/scratch");
        eventually("the import to begin", async || fs::metadata(&scratch)).await;
        kill_process(Pid::from_child(&import), signal).unwrap();
        assert!(!import.wait_with_output().unwrap().status.success());
        assert_eq!(setup.data_dir().exists(), signal == Signal::KILL);
    }
    assert!(setup.refusal().await.contains("was cut short"));

    let mut import = spawn_import(&setup, &file);
    let peak = peak_bytes(&mut import).await;
    let output = import.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.starts_with(b"checking: 0%\n"), "{output:?}");
    assert!((MIB..128 * MIB).contains(&peak), "{} MiB", peak / MIB);
    let broker = setup.start().await;
    expect_numbers(&mut broker.connect(persistent(Version::V5, "device")).await, 0..COUNT).await;
}

#[tokio::test]
async fn wide_gaps_between_the_packet_ids_in_flight_take_little_memory() {
    let mut source = Source::start(STORING).await;
    for id in (0..100).map(|number| format!("device-{number:02}")) {
        let mut device = source.connect(persistent(Version::V311, &id)).await;
        device.subscribe(&id, 1).await.unwrap();
        let mut publisher = source.connect(Connect::new(Version::V5, "")).await;
        publisher.publish_all(messages(&id, 1, 0..2)).await.unwrap();
        device.expect_publish().await.unwrap();
        device.hang_up().await.unwrap();
    }
    let (mut file, setup) = (fs::read(source.stop().await).unwrap(), Setup::new(""));
    for (start, _) in chunks(&file).into_iter().filter(|(_, kind)| *kind == 3) {
        file[start + 8 + 8] = if file[start + 8 + 9] == 2 { 0xFF } else { 0 };
    }
    let mut import = spawn_import(&setup, &setup.write("file", file));
    let peak = peak_bytes(&mut import).await;
    assert!(import.wait().unwrap().success() && peak < 128 * MIB, "{} MiB", peak / MIB);
    let broker = setup.start().await;
    let got = broker.connect(persistent(Version::V311, "device-99")).await.receive_many(2).await;
    assert_eq!(Vec::from_iter(got.unwrap().iter().map(|it| it.id)), [1, 0xFF02]);
}

#[tokio::test]
async fn a_backlog_that_many_sessions_share_is_not_read_for_each() {
    let mut source = Source::start(STORING).await;
    for id in (0..50).map(|number| format!("device-{number}")) {
        source.subscribe_and_leave(persistent(Version::V5, &id), "firmware", 1).await;
    }
    let parts = messages("firmware", 1, 0..24).map(|it| padded(it, 1 << 20));
    source.connect(Connect::new(Version::V5, "")).await.publish_all(parts).await.unwrap();
    let (file, setup) = (source.stop().await, Setup::new(""));
    let mut import = spawn_import(&setup, &file);
    let read = peak(&mut import, "io", "rchar:").await;
    assert!(import.wait().unwrap().success() && read < 10 * 24 * MIB, "{} MiB", read / MIB);
}

#[tokio::test]
async fn a_message_for_many_sessions_is_stored_once() {
    let mut source = Source::start(STORING).await;
    let ids = Vec::from_iter((0..100).map(|number| format!("device-{number}")));
    for id in &ids {
        source.subscribe_and_leave(persistent(Version::V5, id), "firmware", 1).await;
    }
    let firmware = padded(message("firmware", 1, 0), 2 << 20);
    source.connect(Connect::new(Version::V5, "")).await.publish(firmware.clone()).await.unwrap();
    let setup = Setup::new("");
    import(&setup, &source.stop().await, &[]).await.unwrap();
    let stored: u64 = files(&setup.data_dir().join("db")).values().map(|(bytes, _)| bytes).sum();
    assert!(stored < 8 * MIB, "{} MiB", stored / MIB);

    let broker = setup.start().await;
    for id in &ids {
        let got = broker.connect(persistent(Version::V5, id)).await.receive().await.unwrap();
        assert!(got.payload == firmware.payload, "{id}");
    }
}
