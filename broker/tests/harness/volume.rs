//! A small file system that a test can fill.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use tempfile::TempDir;

use super::command;

/// A tmpfs in the mount namespace of a child process, reached through `/proc`. It needs no root,
/// and goes when the child does.
pub struct Volume {
    holder: Child,
    mount_point: TempDir,
}

impl Volume {
    pub fn new(bytes: u64) -> Self {
        let mount_point = tempfile::tempdir().unwrap();
        let script =
            format!("mount -t tmpfs -o size={bytes} none \"$0\" && echo mounted && read _");
        let mut unshare = command("unshare");
        unshare.args(["-Urm", "sh", "-c", &script]).arg(mount_point.path());
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let volume = Self { holder, mount_point };
        assert!(said.is_some(), "a small volume needs `unshare -Urm` to be allowed");
        volume
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.id(), self.mount_point.path().display())
            .into()
    }

    /// Takes every free byte for a file that is not the broker's.
    pub fn fill(&self) {
        let mut file = File::options().create(true).append(true).open(self.path("filler")).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut file).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    /// Gives back what [`Volume::fill`] took.
    pub fn free(&self) {
        fs::remove_file(self.path("filler")).unwrap();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        _ = self.holder.kill();
        _ = self.holder.wait();
    }
}
