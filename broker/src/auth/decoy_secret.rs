//! The secret behind the decoys, which outlasts restarts and is shared by a cluster's nodes.
//!
//! It does not depend on the password file: decoys that changed with it would stand out.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::num::NonZeroU32;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::pbkdf2;

use super::fingerprint::fingerprint;
use crate::config::{Config, read_secret};

const FILE: &str = "decoy.secret";

/// Anyone can ask for a decoy, and could test guesses at a short cluster secret against it.
const STRETCH_ITERATIONS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();

/// A failure does not stop the broker, which has to start on a full volume too.
pub fn load(config: &Config) -> Vec<u8> {
    let own = config.node.data_dir.join(FILE);
    let (file, secret) = match &config.cluster {
        Some(cluster) => (&cluster.secret_file, derive(&cluster.secret_file)),
        None => (&own, read_or_create(&own).map(String::into_bytes)),
    };
    secret.unwrap_or_else(|cause| {
        tracing::warn!(?file, %cause, "SCRAM's salts for unknown users last only until a restart");
        fingerprint(&[FILE.as_bytes()]).into()
    })
}

fn derive(cluster_secret: &Path) -> io::Result<Vec<u8>> {
    let (secret, mut key) = (read_secret(cluster_secret)?, vec![0; 32]);
    let (algorithm, salt) = (pbkdf2::PBKDF2_HMAC_SHA256, b"keelmq decoys");
    pbkdf2::derive(algorithm, STRETCH_ITERATIONS, salt, secret.as_bytes(), &mut key);
    Ok(key)
}

fn read_or_create(path: &Path) -> io::Result<String> {
    match read_secret(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        read => return read,
    }
    let mut random = [0; 32];
    getrandom::fill(&mut random)?;
    let secret = BASE64_STANDARD.encode(random);
    // A crash must not leave an empty file under the real name.
    let draft = path.with_extension("draft");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{secret}")?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.with_file_name("."))?.sync_all()?;
    Ok(secret)
}
