use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use keelmq_storage::folder::DataDir;
use tempfile::tempdir;

use crate::store::{data_dir, messages, open, put, snapshot, write};

/// The error, after checking that it left the folder as it was.
fn refusal(folder: &Path, shards: u8) -> String {
    let before = snapshot(folder);
    let error = DataDir::open(folder, Some("another"), shards).unwrap_err();
    assert!(snapshot(folder) == before);
    error.to_string()
}

#[test]
fn a_new_folder_is_private_and_named_after_the_host() {
    let parent = tempdir().unwrap();
    let dir = data_dir(&parent.path().join("a/b"));
    assert_eq!(dir.path().metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!(dir.name(), rustix::system::uname().nodename().to_str().unwrap());
    assert_eq!(dir.shards(), 16);
}

#[test]
fn a_name_is_kept_until_another_is_given() {
    let folder = tempdir().unwrap();
    for name in ["edge", "a \"b\"\nformat = 9 é"] {
        assert_eq!(DataDir::open(folder.path(), Some(name), 16).unwrap().name(), name);
        assert_eq!(data_dir(folder.path()).name(), name);
    }
}

#[test]
fn a_second_open_is_told_who_holds_the_folder() {
    let folder = tempdir().unwrap();
    let first = data_dir(folder.path());
    assert!(refusal(folder.path(), 16).contains(&format!("(pid {})", std::process::id())));
    drop(first);
    data_dir(folder.path());
}

#[test]
fn a_manifest_that_does_not_fit_is_refused() {
    let folder = tempdir().unwrap();
    drop(open(folder.path()));
    fs::remove_file(folder.path().join("pid")).unwrap();
    assert!(refusal(folder.path(), 8).contains("16 shards, not 8"));

    let manifest = folder.path().join("manifest.toml");
    let good = fs::read_to_string(&manifest).unwrap();
    for (text, complaint) in [
        (b"format = 3\nshards = [1]".to_vec(), "has format 3"),
        (good.replace("format = 2", "format = 3").into(), "the checksum of format 2"),
        (good.replace("format = 2", "format = 0").into(), "no format 0"),
        (good.replace("xxh3-64", "md5").into(), "\"md5\" is unknown"),
        (good.replace("shards", "shreds").into(), "missing field `shards`"),
        (Vec::new(), "cannot understand"),
        (vec![0xff, 0], "cannot understand"),
    ] {
        fs::write(&manifest, text).unwrap();
        let error = refusal(folder.path(), 16);
        assert!(error.contains(complaint), "{error}");
    }
    fs::remove_file(&manifest).unwrap();
    assert!(refusal(folder.path(), 16).contains("no manifest.toml"));
}

#[test]
fn a_vanished_database_is_not_replaced_by_an_empty_one() {
    let folder = tempdir().unwrap();
    drop(open(folder.path()));
    fs::remove_dir_all(folder.path().join("db")).unwrap();
    assert!(refusal(folder.path(), 16).contains("has vanished"));
}

#[test]
fn a_first_start_that_was_cut_short_is_begun_again() {
    let folder = tempdir().unwrap();
    drop(data_dir(folder.path()));
    fs::write(folder.path().join("db.new/CURRENT"), "MANIF").unwrap();
    write(&open(folder.path()), [put(1, 10)]);
    assert_eq!(messages(&open(folder.path())), [1]);
}

#[test]
fn a_salvage_cut_short_between_its_renames_is_finished() {
    let folder = tempdir().unwrap();
    write(&open(folder.path()), [put(1, 10)]);
    fs::rename(folder.path().join("db"), folder.path().join("db.salvaged")).unwrap();
    assert_eq!(messages(&open(folder.path())), [1]);
}
