//! The scene, as other versions of Mosquitto have stored it.
//!
//! To record it with a Mosquitto of your own, name the program, the new file and for SQLite the plugin:
//!
//! ```sh
//! MOSQUITTO=/path/to/mosquitto RECORD=2.1.2.sqlite3 PLUGIN=/path/to/mosquitto_persist_sqlite.so \
//!     ./x test -p keelmq --test moving resumes_from_a_live
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use keelmq_conformance::wire::Version;
use rustix::process::Signal;

use crate::harness::{Broker, Cluster, Setup, Stop, each, files, persistent};
use crate::scene;
use crate::source::{STORING, Source, import, write_passwords};

const USERS: &str = "auth.password_file = 'passwd'";

pub fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/moving/recorded").join(name)
}

pub fn setup() -> Setup {
    let setup = Setup::new(USERS);
    write_passwords(&setup.path("passwd"));
    setup
}

#[tokio::test]
async fn every_client_resumes_from_a_live_mosquitto() {
    let variable = |name| std::env::var(name).ok();
    let plugin = variable("PLUGIN")
        .map(|path| format!("persistence false\nglobal_plugin {path}\nplugin_opt_flush_period 1"));
    let mut source = Source::prepare(&format!(
        "{STORING}\n{}\n{}",
        scene::CONFIG,
        plugin.as_deref().unwrap_or("")
    ));
    source.run(variable("MOSQUITTO").as_deref().unwrap_or("mosquitto")).await;
    let _online = scene::play(&source).await;
    let record = variable("RECORD");
    // The plugin commits once a second.
    if record.as_ref().is_some_and(|name| name.starts_with("killed")) {
        scene::outlast_the_brief().await;
        source.signal(Signal::KILL);
    }
    let file = source.stop().await.with_extension(if plugin.is_some() { "sqlite3" } else { "db" });
    for (name, suffix) in record.iter().flat_map(|name| [(name, ""), (name, "-wal")]) {
        _ = fs::copy(format!("{}{suffix}", file.display()), recorded(&format!("{name}{suffix}")));
    }
    scene::outlast_the_brief().await;

    let setup = setup();
    import(&setup, &file, &[]).await.unwrap();
    scene::check(&setup.start().await).await;
}

#[test]
fn every_client_resumes_from_the_file_of_each_version() {
    each(["1.6.9.db", "1.6.15.db", "2.1.2.db", "2.1.2.sqlite3"], async |name| {
        let (setup, before) = (setup(), files(&recorded("")));
        let said = import(&setup, &recorded(name), &[]).await.unwrap();
        assert_eq!(files(&recorded("")), before, "Mosquitto's folder has changed");
        assert_eq!(
            ["sessions", "queued", "retained"].map(|it| said.count(it)),
            [9, 68, 2],
            "{said:?}"
        );
        // Format 5 has no user names.
        assert_eq!(said.warnings.len(), usize::from(name == "1.6.9.db"), "{said:?}");

        let mut broker = setup.start().await;
        broker.restart(Stop::Kill).await;
        scene::check(&broker).await;
        if name.ends_with("sqlite3") {
            scene::check_group(&broker).await;
        }
    });
}

#[tokio::test]
async fn the_log_and_the_wills_of_a_mosquitto_that_was_killed_are_read() {
    let setup = setup();
    for name in ["killed.sqlite3", "killed.sqlite3-wal"] {
        fs::copy(recorded(name), setup.path(name)).unwrap();
    }
    let said = import(&setup, &setup.path("killed.sqlite3"), &[]).await.unwrap();
    assert!(said.warnings[0].starts_with("Mosquitto had not stopped"), "{said:?}");
    scene::check(&setup.start().await).await;
}

/// Mosquitto 1.5.11 has queued one message for `ann`'s client, and 1.6.15 has converted its file.
#[tokio::test]
async fn a_session_from_before_mosquitto_1_6_has_not_expired() {
    let setup = setup();
    let said = import(&setup, &recorded("1.5.11-converted.db"), &[]).await.unwrap();
    assert!(said.warnings[0].starts_with("the owner of a session is unknown"), "{said:?}");
    let broker = setup.start().await;
    let mut device = broker.connect(persistent(Version::V311, "device").login("ann", "ann")).await;
    assert_eq!(device.receive().await.unwrap().text(), "old");
}

#[tokio::test]
async fn an_imported_node_founds_a_cluster_that_does_without_it() {
    let mut cluster = Cluster::prepare(3, &format!("{USERS}\nstorage.shards = 8"));
    cluster.nodes.iter().for_each(|node| write_passwords(&node.setup.path("passwd")));
    let said = import(&cluster.nodes[1].setup, &recorded("2.1.2.sqlite3"), &[]).await.unwrap();
    assert!(said.summary.contains("founds a new cluster"), "{said:?}");
    cluster.nodes.iter_mut().for_each(Broker::spawn);
    cluster.settle(3).await;
    cluster.nodes[1].stop(Stop::Term).await;
    cluster.settle(2).await;
    scene::check(&cluster.nodes[0]).await;
    scene::check_group(&cluster.nodes[2]).await;
}
