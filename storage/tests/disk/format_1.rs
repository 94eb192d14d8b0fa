//! A database of format 1 has a column family for each `Family`, and no others.

use std::fs;
use std::path::Path;

use keelmq_storage::checkpoint::RocksDisk;
use keelmq_storage::disk::Family;
use rocksdb::{DB, Options};
use tempfile::tempdir;

use crate::store::{data_dir, files, get, key, messages, open, put_value, shared, sync, value};

/// Leaves message 0 in a table, and message 1 in the log.
fn create(folder: &Path) {
    drop(open(folder));
    fs::remove_dir_all(folder.join("db")).unwrap();
    let mut options = Options::default();
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    let rocks =
        DB::open_cf(&options, folder.join("db"), Family::FORMAT_1.iter().map(|it| it.name()))
            .unwrap();
    let family = rocks.cf_handle("messages").unwrap();
    rocks.put_cf(family, key(0), value(0, 4096)).unwrap();
    rocks.flush_cf(family).unwrap();
    rocks.put_cf(family, key(1), value(1, 4096)).unwrap();
}

#[test]
fn it_opens_and_then_takes_shared_messages() {
    let folder = tempdir().unwrap();
    create(folder.path());
    let disk = open(folder.path());
    assert_eq!(messages(&disk), [0, 1]);
    let image = shared(0, 4096);
    sync(&disk, [1, 2].map(|it| put_value(it, &image)));
    drop(disk);

    // Salvage replays this log into a new database, whose columns must have the same ids.
    fs::remove_file(folder.path().join("db/CURRENT")).unwrap();
    let (disk, _) = RocksDisk::salvage(data_dir(folder.path()), None).unwrap();
    assert!([0, 1, 2].map(|it| get(&disk, it).unwrap()) == [&value(0, 4096)[..], &image, &image]);
}

#[test]
fn it_is_salvaged() {
    let faults: [(&str, &[u64]); 2] = [("MANIFEST", &[0, 1]), (".sst", &[1])];
    for (lost, kept) in faults {
        let folder = tempdir().unwrap();
        create(folder.path());
        files(folder.path(), lost).iter().for_each(|file| fs::remove_file(file).unwrap());
        let (disk, _) = RocksDisk::salvage(data_dir(folder.path()), None).unwrap();
        assert_eq!(messages(&disk), kept);
    }
}
