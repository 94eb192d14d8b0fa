//! A certificate for the length of one comparison.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;
use tokio::process::Command;

use crate::bench::Error;

const REQUEST: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 \
                       -subj /CN=localhost -out cert.pem -keyout key.pem";

pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
    _folder: TempDir,
}

impl Identity {
    pub async fn make() -> Result<Self, Error> {
        let failed = |cause: &str| Error::Setup(format!("cannot run openssl (--tls): {cause}"));
        let folder = TempDir::new().map_err(Error::setup)?;
        let made = Command::new("openssl").args(REQUEST.split(' ')).current_dir(&folder).output();
        let made = made.await.map_err(|error| failed(&error.to_string()))?;
        if !made.status.success() {
            return Err(failed(String::from_utf8_lossy(&made.stderr).trim()));
        }
        let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name));
        // Started by root, Mosquitto reads them as another user.
        for (path, mode) in [(folder.path(), 0o755), (&key, 0o644)] {
            fs::set_permissions(path, Permissions::from_mode(mode)).map_err(Error::setup)?;
        }
        Ok(Self { cert, key, _folder: folder })
    }
}
