//! Damage to the files of a data folder.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{Broker, command, files};

/// Flips a bit in place, so that a broker that has the file open sees it.
pub fn flip_bit(path: &Path, at: u64) {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 4], at).unwrap();
}

/// Copies what is in `from` over what is in `to`. Files that exist stay the same files.
pub fn copy_over(from: &Path, to: &Path) {
    assert!(command("cp").arg("-aT").args([from, to]).status().unwrap().success());
}

impl Broker {
    /// The largest file in the data folder with `part` in its name.
    pub fn largest_file(&self, part: &str) -> PathBuf {
        let mut files = files(&self.setup.data_dir());
        files.retain(|path, _| path.file_name().unwrap().to_str().unwrap().contains(part));
        files.into_iter().max_by_key(|(_, (bytes, _))| *bytes).expect(part).0
    }

    /// The journal's only segment, and where the last block that has been written begins.
    pub fn last_write(&self) -> (PathBuf, u64) {
        let path = self.largest_file("segment-");
        let last = fs::read(&path).unwrap().iter().rposition(|byte| *byte != 0).unwrap();
        (path, last as u64 / 4096 * 4096)
    }

    /// Removes what a power cut may take: the note of how far the journal is synced.
    pub fn lose_power(&self) {
        fs::remove_file(self.setup.data_dir().join("journal/synced")).unwrap();
    }

    /// What `keelmq scrub` prints, and whether it has found nothing.
    pub async fn scrub(&self) -> (String, bool) {
        let output = self.setup.keelmq(&["scrub"]).await;
        (String::from_utf8(output.stdout).unwrap(), output.status.success())
    }
}
