//! What is refused, and what is left after a failure.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use keelmq_conformance::wire::Version;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{
    Broker, MIB, Setup, Stop, Volume, eventually, expect_numbers, files, persistent,
};
use crate::{ARCHIVE, Paused, back_up, fill, restored, run};

async fn refusal(setup: &Setup, command: &str, folder: &Path, words: &str) {
    let error = run(setup, command, folder).await.unwrap_err();
    assert!(error.contains(words), "{error}");
}

#[tokio::test]
async fn a_bad_backup_is_named_and_leaves_no_data_folder() {
    let broker = Broker::start("").await;
    fill(&broker, 30).await;
    let whole = fs::read(back_up(&broker).await.join(ARCHIVE)).unwrap();
    let flipped = |index: usize| [&whole[..index], &[!whole[index]], &whole[index + 1..]].concat();
    // The format 3, and its checksum.
    let newer =
        [&whole[..14], &[3, 0, 0, 0], &0x2A45_C2FE_u32.to_le_bytes(), &whole[22..]].concat();
    let cases = [
        (flipped(whole.len() / 2), "damaged"),
        (flipped(whole.len() - 1), "damaged"),
        (whole[..whole.len() - 13].into(), "breaks off"),
        (Vec::new(), "breaks off"),
        (b"{\"error\": \"this token is read-only\"}".into(), "not a KeelMQ backup"),
        (newer, "format 3"),
    ];
    let setup = Setup::new("node.data_dir = 'deep/data'");
    refusal(&setup, "restore", &setup.path(""), ARCHIVE).await;
    for (archive, words) in cases {
        setup.write(ARCHIVE, archive);
        refusal(&setup, "restore", &setup.path(""), words).await;
        assert!(!setup.path("deep").exists(), "{words}");
    }
}

#[tokio::test]
async fn a_restore_takes_only_an_empty_folder_and_the_same_number_of_shards() {
    let mut broker = Broker::start("storage.shards = 3").await;
    fill(&broker, 1).await;
    let folder = back_up(&broker).await;
    refusal(&broker.setup, "restore", &folder, "in use").await;
    broker.stop(Stop::Term).await;
    let before = files(&broker.setup.data_dir());
    refusal(&broker.setup, "restore", &folder, "is not empty").await;
    assert_eq!(files(&broker.setup.data_dir()), before);

    let mut setup = Setup::new("storage.shards = 16");
    refusal(&setup, "restore", &folder, "Set `storage.shards` to 3").await;
    // The default gives way to the backup's number, and then to the folder's.
    setup.configure("");
    fs::create_dir_all(setup.data_dir().join("lost+found")).unwrap();
    run(&setup, "restore", &folder).await.unwrap();
    assert_eq!(setup.start().await.status().await.queued, 1);
}

#[tokio::test]
async fn a_restore_that_is_stopped_midway_leaves_nothing_to_start_from() {
    let broker = Broker::start("").await;
    fill(&broker, 30).await;
    let (folder, setup) = (back_up(&broker).await, Setup::new(""));
    let archive = fs::read(folder.join(ARCHIVE)).unwrap();
    // It reads the backup from a pipe, so that the test decides how far it gets.
    std::os::unix::fs::symlink("/dev/stdin", setup.path(ARCHIVE)).unwrap();
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let mut restore = setup.command(&["restore", setup.path("").to_str().unwrap()]);
        let mut restore = restore.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (first, rest) = archive.split_at(archive.len() / 2);
        let mut pipe = restore.stdin.take().unwrap();
        pipe.write_all(first).unwrap();
        kill_process(Pid::from_child(&restore), signal).unwrap();
        _ = pipe.write_all(rest);
        drop(pipe);
        assert!(!restore.wait().unwrap().success());
        assert_eq!(setup.data_dir().exists(), signal == Signal::KILL);
    }
    assert!(setup.refusal().await.contains("cut short"));
    run(&setup, "restore", &folder).await.unwrap();
    assert_eq!(setup.start().await.status().await.queued, 30);
}

#[tokio::test]
async fn a_disk_that_is_too_small_is_left_empty() {
    let (broker, volume) = (Broker::start("").await, Volume::new(16 * MIB));
    fill(&broker, 250).await;
    refusal(&broker.setup, "backup", &volume.path("backup"), "No space").await;
    let setup = Setup::new(&format!("node.data_dir = {:?}", volume.path("data")));
    refusal(&setup, "restore", &back_up(&broker).await, "No space").await;
    assert_eq!(fs::read_dir(volume.path("")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_backup_replaces_no_other_and_needs_a_running_broker_and_the_full_token() {
    let mut broker = Broker::start("").await;
    let folder = back_up(&broker).await;
    let before = files(&folder);
    refusal(&broker.setup, "backup", &folder, "holds a backup already").await;
    assert_eq!(files(&folder), before);
    assert_eq!(restored(&folder).await.status().await.sessions, 0);

    let read_only = fs::read_to_string(broker.setup.data_dir().join("read-only.token")).unwrap();
    for (token, status) in [(read_only.trim(), 403), ("wrong", 401)] {
        let refused = Paused::begin(&broker, token).err();
        assert!(
            matches!(refused, Some(ureq::Error::StatusCode(it)) if it == status),
            "{refused:?}"
        );
    }
    broker.stop(Stop::Term).await;
    refusal(&broker.setup, "backup", &broker.setup.path("second"), "no answer").await;
    assert!(!broker.setup.path("second").exists());
}

#[tokio::test]
async fn a_backup_that_is_abandoned_frees_its_space_and_none_holds_up_a_shutdown() {
    let mut broker = Broker::start("").await;
    fill(&broker, 600).await;
    let abandoned = Paused::begin(&broker, &broker.token()).unwrap();
    expect_numbers(&mut broker.connect(persistent(Version::V5, "away")).await, 0..600).await;
    drop(abandoned);
    eventually("the space to be freed", async || match broker.disk_bytes() {
        bytes if bytes < 20 * MIB => Ok(()),
        bytes => Err(bytes),
    })
    .await;

    fill(&broker, 600).await;
    let paused = Paused::begin(&broker, &broker.token()).unwrap();
    broker.stop(Stop::Term).await;
    assert!(paused.finish(&broker.setup.path("backup")).is_err());
}
