//! Folders of format 1 move their logs and the node's own keys to the journal.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use keelmq_storage::disk::{Disk, DiskError, Durability, Family};
use keelmq_storage::folder::{self, DataDir, Error, Opened};
use keelmq_storage::ids::ShardId;
use keelmq_storage::journal::Record;
use rocksdb::{DB, IteratorMode, Options};
use tempfile::tempdir;

use crate::full_volume::{fill, on_volume};
use crate::store::{MIB, files, snapshot, value};

const NODE_KEYS: [&[u8]; 4] = [b"\xffclock", b"\xffcluster", b"\xffnode", b"\xffroster"];

type Keys = BTreeMap<Vec<u8>, Vec<u8>>;

fn lay_out(files: &BTreeMap<PathBuf, Vec<u8>>, path: &Path) {
    for (name, bytes) in files {
        fs::create_dir_all(path.join(name).parent().unwrap()).unwrap();
        fs::write(path.join(name), bytes).unwrap();
    }
}

fn copy_fixture(name: &str, path: &Path) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../broker/tests/formats/format-1");
    lay_out(&snapshot(&fixtures.join(name)), path);
}

fn data_dir(path: &Path) -> DataDir {
    DataDir::open(path, None, 2).unwrap()
}

fn try_open(path: &Path) -> Result<Opened, Error> {
    folder::open(data_dir(path), None, Durability::Fsync)
}

/// Opens the database as the old release does, which fails if it has gained a column.
fn old_release(path: &Path) -> DB {
    DB::open_cf(&Options::default(), path.join("db"), Family::FORMAT_1.iter().map(|it| it.name()))
        .unwrap()
}

fn stored(path: &Path, family: Family) -> Keys {
    let scratch = tempdir().unwrap();
    lay_out(&snapshot(&path.join("db")), scratch.path());
    let name = family.name();
    let rocks = DB::open_cf_for_read_only(&Options::default(), scratch.path(), [name], false);
    let rocks = rocks.unwrap();
    let keys = rocks.iterator_cf(rocks.cf_handle(name).unwrap(), IteratorMode::Start);
    keys.map(Result::unwrap).map(|(key, value)| (key.into(), value.into())).collect()
}

/// Adds entries of 100 kB to shard 1.
fn lengthen_log(path: &Path, count: u64) {
    let rocks = old_release(path);
    for index in 1000..1000 + count {
        let key = [&[1][..], &index.to_be_bytes()].concat();
        rocks.put_cf(rocks.cf_handle("log").unwrap(), key, value(index, 100_000)).unwrap();
    }
    rocks.flush_cf(rocks.cf_handle("log").unwrap()).unwrap();
    rocks.put(b"", b"").unwrap();
}

/// The journal's entries, under their keys of format 1.
fn entries(opened: &Opened) -> Keys {
    let mut keys = Keys::new();
    for shard in ShardId::all(0xff) {
        for run in opened.journal.indexes(shard) {
            let entries = opened.journal.read(shard, run.clone(), usize::MAX).unwrap();
            let key = |index: u64| [&[shard.0][..], &index.to_be_bytes()].concat();
            keys.extend(run.zip(entries).map(|(index, entry)| (key(index), entry.bytes.into())));
        }
    }
    keys
}

/// Opens the folder twice, and checks that `log` and `meta` have gone where they belong.
#[track_caller]
fn assert_upgraded(path: &Path, log: &Keys, meta: &Keys) {
    for _ in 0..2 {
        let opened = try_open(path).unwrap();
        assert!(entries(&opened) == *log);
        for (key, value) in meta {
            let has_moved = NODE_KEYS.contains(&&key[..]);
            let is_in_journal = has_moved || key[1..] == [1];
            assert_eq!(opened.journal.value(key).as_deref(), is_in_journal.then_some(&value[..]));
            let in_database = opened.disk.get(Family::Meta, key).unwrap();
            assert_eq!(in_database.as_deref(), (!has_moved).then_some(&value[..]));
        }
    }
    assert_eq!(stored(path, Family::Log).len(), 0);
    assert!(fs::read_to_string(path.join("manifest.toml")).unwrap().contains("format = 2"));
}

fn log_and_meta(path: &Path) -> (Keys, Keys) {
    (stored(path, Family::Log), stored(path, Family::Meta))
}

#[test]
fn every_entry_and_value_arrives_unchanged() {
    for name in ["alone", "clustered"] {
        let folder = tempdir().unwrap();
        copy_fixture(name, folder.path());
        let (log, meta) = log_and_meta(folder.path());
        assert!(!log.is_empty() && meta.contains_key(NODE_KEYS[0]));
        let keys_of_a_cluster = [&[0, 1], &[0xfe, 1], NODE_KEYS[2], NODE_KEYS[3]];
        assert!(name == "alone" || keys_of_a_cluster.iter().all(|&key| meta.contains_key(key)));
        assert_upgraded(folder.path(), &log, &meta);
    }
}

#[test]
fn the_old_manifest_put_back_after_the_upgrade_costs_nothing() {
    let folder = tempdir().unwrap();
    copy_fixture("alone", folder.path());
    let (manifest, (log, meta)) =
        (folder.path().join("manifest.toml"), log_and_meta(folder.path()));
    let old = fs::read(&manifest).unwrap();
    try_open(folder.path()).unwrap();
    fs::write(manifest, old).unwrap();
    assert_upgraded(folder.path(), &log, &meta);
}

#[test]
fn a_write_that_a_crash_tore_is_left_out() {
    let folder = tempdir().unwrap();
    copy_fixture("clustered", folder.path());
    let wal = File::options().write(true).open(&files(folder.path(), ".log")[0]).unwrap();
    wal.set_len(wal.metadata().unwrap().len() - 3).unwrap();
    let (log, meta) = log_and_meta(folder.path());
    assert_upgraded(folder.path(), &log, &meta);
}

#[test]
fn after_a_kill_at_any_step_the_next_start_finishes() {
    let done = tempdir().unwrap();
    copy_fixture("clustered", done.path());
    let (log, meta) = log_and_meta(done.path());
    drop(try_open(done.path()).unwrap());
    let done = snapshot(done.path());

    let steps: [&[&str]; 4] = [
        &["journal/head-0"],
        &["journal/segment-0000"],
        &["journal"],
        &["journal", "manifest.toml"],
    ];
    for written in steps {
        let folder = tempdir().unwrap();
        copy_fixture("clustered", folder.path());
        let mut files = done.clone();
        files.retain(|name, _| written.iter().any(|it| name.starts_with(it)));
        lay_out(&files, folder.path());
        assert_upgraded(folder.path(), &log, &meta);
    }
}

#[test]
fn until_the_manifest_changes_the_old_release_may_go_on() {
    let folder = tempdir().unwrap();
    copy_fixture("alone", folder.path());
    let before = snapshot(&folder.path().join("db"));
    // The draft of the manifest cannot be made, which stops the upgrade just before its second step.
    fs::create_dir(folder.path().join("manifest.new")).unwrap();
    assert!(try_open(folder.path()).is_err() && folder.path().join("journal/head-0").exists());
    assert!(snapshot(&folder.path().join("db")) == before);
    fs::remove_dir(folder.path().join("manifest.new")).unwrap();

    lengthen_log(folder.path(), 25);
    let (log, meta) = log_and_meta(folder.path());
    assert_upgraded(folder.path(), &log, &meta);
}

#[test]
fn a_first_start_of_the_old_release_that_was_cut_short_begins_again() {
    let folder = tempdir().unwrap();
    copy_fixture("alone", folder.path());
    fs::remove_dir_all(folder.path().join("db")).unwrap();
    fs::create_dir(folder.path().join("db.new")).unwrap();
    try_open(folder.path()).unwrap().journal.write(&[Record::Clear(ShardId(0))]).unwrap();
    assert_upgraded(folder.path(), &Keys::new(), &Keys::new());
}

#[test]
fn a_damaged_folder_is_refused_unchanged_and_can_be_salvaged() {
    let folder = tempdir().unwrap();
    copy_fixture("alone", folder.path());
    let (log, meta) = log_and_meta(folder.path());
    fs::remove_file(folder.path().join("db/CURRENT")).unwrap();
    let before = snapshot(folder.path());
    assert!(matches!(try_open(folder.path()), Err(Error::Disk(DiskError::Damaged { .. }))));
    assert!(snapshot(folder.path()) == before);

    let (_, account) = folder::salvage(data_dir(folder.path()), None).unwrap();
    assert!(account.contains("CURRENT is missing"), "{account}");
    assert_upgraded(folder.path(), &log, &meta);
}

#[test]
fn too_little_room_is_refused_with_the_amount_that_is_missing() {
    on_volume(32, |folder| {
        copy_fixture("alone", folder);
        lengthen_log(folder, 60);
        let (log, meta) = log_and_meta(folder);
        fs::write(folder.join("reserve"), vec![0; 4 * MIB as usize]).unwrap();
        let filler = File::options().write(true).open(fill(folder)).unwrap();
        let before = snapshot(folder);
        let Err(Error::Folder(refusal)) = try_open(folder) else { panic!("it was not refused") };
        assert!(refusal.to_string().contains("more free space"), "{refusal}");
        assert!(snapshot(folder) == before && folder.join("reserve").exists());

        let folder::DataDirError::NoRoomToUpgrade { missing_bytes, .. } = refusal else { panic!() };
        assert!((6 * MIB..7 * MIB).contains(&missing_bytes), "the reserve is no room for the log");
        filler.set_len(filler.metadata().unwrap().len() - missing_bytes).unwrap();
        assert!(entries(&try_open(folder).unwrap()) == log);
        filler.set_len(0).unwrap();
        assert_upgraded(folder, &log, &meta);
    });
}
