//! Data that a release has written opens whole in every later one.
//!
//! `format-N/` holds what was written in that format: the folder of a lone node, that of a cluster's
//! node, and a backup. A released format's files never change. For a new format, run these tests
//! with `KEELMQ_FIXTURE` as the absolute path of its folder, and add it to [`FORMATS`]. `TMPDIR` on a
//! volume of 64 MiB keeps the journal's files small.

#[path = "../harness/mod.rs"]
pub mod harness;

mod state;

use std::fs;
use std::path::{Path, PathBuf};

use harness::{
    Broker, Cluster, Setup, Stop, each, expect_numbers, files, pairs, persistent, reserve_port,
};
use keelmq_conformance::wire::{Ack, Connect, Packet, Version};

const FORMATS: [&str; 2] = ["format-1", "format-2"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Alone,
    Clustered,
    Backup,
}

const KINDS: [Kind; 3] = [Kind::Alone, Kind::Clustered, Kind::Backup];

#[test]
fn every_format_opens_whole() {
    each(pairs(FORMATS, KINDS), async |(format, kind)| {
        let format = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(format);
        open(&format, kind).await;
    });
}

#[test]
fn what_is_written_today_opens_whole() {
    let scratch = tempfile::tempdir().unwrap();
    let format = std::env::var_os("KEELMQ_FIXTURE").map_or(scratch.path().into(), PathBuf::from);
    each(KINDS, async |kind| {
        write(&format, kind).await;
        open(&format, kind).await;
    });
}

/// `format-1/ended-group` was killed with this in its log: a clean worker of the group `workers`
/// left three jobs, which ended the backlog. Then `worker` joined the group anew and `away`
/// subscribed, and both are owed the jobs 3 to 5. Had the first backlog lived on in the replay, the
/// later sessions would get other ids than those that the log names.
#[tokio::test]
async fn a_log_of_format_1_replays_by_its_own_rules_and_then_loses_its_default_caps() {
    let toml = "storage.shards = 1\n[[queues]]\ngroup = 'workers'\n\
                [[streams]]\nname = 'history'\nfilter = 'jobs'";
    let setup = Setup::new(toml);
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/format-1/ended-group");
    copy(&fixture, &setup.data_dir());
    let broker = setup.start().await;
    assert_eq!(broker.status().await.dropped_by_cause["session_ended"], 3);
    for id in ["worker", "away"] {
        let mut client = broker.connect(persistent(Version::V5, id)).await;
        expect_numbers(&mut client, 3..6).await;
    }
    let stream = broker.call("GET", "streams").await["streams"][0].take();
    assert!(stream["depth"] == 6 && stream["max_bytes"].is_null(), "{stream}");
    let manifest = fs::read_to_string(broker.setup.data_dir().join("manifest.toml")).unwrap();
    assert!(manifest.contains("format = 2"), "an earlier KeelMQ has to refuse it: {manifest}");
}

/// `format-1/blocking-text` has the session `away`, which is owed `a/lamp<TAB>1` at QoS 1,
/// `a/lamp<TAB>2` at QoS 2 and then `a/ok`. The first and the last are also retained.
async fn with_blocking_text() -> Broker {
    let setup = Setup::new("storage.shards = 1");
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats");
    copy(&fixtures.join("format-1/blocking-text"), &setup.data_dir());
    setup.start().await
}

#[tokio::test]
async fn queued_text_on_which_a_client_hangs_up_is_not_sent_to_it_again() {
    let broker = with_blocking_text().await;
    let mut first = broker.connect(persistent(Version::V311, "away")).await;
    let mut ids = Vec::new();
    for topic in ["a/lamp\t1", "a/lamp\t2", "a/ok"] {
        let Packet::Publish(sent) = first.recv().await.unwrap() else { panic!("{topic}") };
        assert_eq!(sent.topic, topic);
        ids.push(sent.id);
    }
    drop(first);

    let mut second = broker.connect(persistent(Version::V311, "away")).await;
    assert_eq!(second.recv().await.unwrap(), Packet::Pubrel(Ack::new(ids[1])));
    second.send(Packet::Pubcomp(Ack::new(ids[1]))).await.unwrap();
    expect_numbers(&mut second, 2..3).await;
    let session = broker.session_where("away", |it| it.queued == 0).await;
    assert_eq!(session.dropped_by_cause, [("refused".into(), 2)].into());
    broker.logged(&["WARN", "would block the client", "away", "a/lamp"]).await;
}

#[tokio::test]
async fn retained_text_on_which_clients_hang_up_is_left_out_until_it_is_deleted() {
    let broker = with_blocking_text().await;
    for _ in 0..3 {
        let mut client = broker.subscriber(Connect::new(Version::V5, ""), "a/#", 1).await;
        expect_numbers(&mut client, 2..3).await;
    }
    let warning = ["WARN", "left out a retained message", "a/lamp"];
    broker.logged(&warning).await;
    assert_eq!(broker.lines_with(&warning).len(), 1);
    let output = broker.setup.keelmq(&["retained", "delete", "a/lamp\t1"]).await;
    assert!(output.status.success(), "{output:?}");
    broker.status_where(|it| it.retained == 1).await;
}

#[test]
fn a_repair_finds_nothing_wrong_with_an_earlier_format() {
    each(FORMATS, async |format| {
        let setup = Setup::new("storage.shards = 2");
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats");
        copy(&Kind::Alone.folder(&fixtures.join(format)), &setup.data_dir());
        let said = String::from_utf8(setup.keelmq(&["repair"]).await.stdout).unwrap();
        assert!(said.contains("agree with each other, and none was changed"), "{said}");
    });
}

/// The first half of the state is in a checkpoint, and the second in the log.
async fn write(format: &Path, kind: Kind) {
    let (_port, nowhere) = reserve_port();
    let mut nodes = prepare(kind, &state::config(nowhere));
    let (broker, folder) = (&mut nodes.nodes[0], kind.folder(format));
    for half in state::HALVES {
        broker.spawn();
        broker.until_ready().await;
        let _connections = state::fill(broker, half).await;
        if half == state::HALVES[0] {
            broker.stop(Stop::Term).await;
        } else if kind == Kind::Backup {
            run(&broker.setup, "backup", &folder).await;
        } else {
            broker.stop(Stop::Kill).await;
            copy(&broker.setup.data_dir(), &folder);
        }
    }
}

async fn open(format: &Path, kind: Kind) {
    let hub = Broker::start("").await;
    let mut upstream = state::listen_upstream(&hub).await;
    let mut nodes = prepare(kind, &state::config(hub.setup.address(0)));
    let broker = &mut nodes.nodes[0];
    match kind {
        Kind::Backup => run(&broker.setup, "restore", &kind.folder(format)).await,
        _ => copy(&kind.folder(format), &broker.setup.data_dir()),
    }
    broker.spawn();
    broker.until_ready().await;
    state::expect(broker, &mut upstream).await;
}

/// One node that has not been started.
fn prepare(kind: Kind, toml: &str) -> Cluster {
    let mut cluster = Cluster::prepare(1, &format!("cluster.replicas = 1\n{toml}"));
    if kind != Kind::Clustered {
        cluster[0].setup.configure(&format!("node.name = 'n0'\n{toml}"));
    }
    cluster
}

impl Kind {
    fn folder(self, format: &Path) -> PathBuf {
        format.join(format!("{self:?}").to_lowercase())
    }
}

async fn run(setup: &Setup, command: &str, folder: &Path) {
    let output = setup.keelmq(&[command, folder.to_str().unwrap()]).await;
    assert!(output.status.success(), "{output:?}");
}

/// Leaves out what a start makes anew, or never reads.
fn copy(from: &Path, to: &Path) {
    for file in files(from).into_keys() {
        let name = file.file_name().unwrap().to_str().unwrap();
        if !["reserve", "pid", ".token", "OPTIONS-"].iter().any(|it| name.contains(it)) {
            let target = to.join(file.strip_prefix(from).unwrap());
            fs::create_dir_all(target.parent().unwrap()).unwrap();
            fs::copy(&file, target).unwrap();
        }
    }
}
