//! The bearer token that guards the API.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use subtle::ConstantTimeEq;

use crate::config::read_secret;
use crate::error::Cause;
use crate::{Config, Error};

pub struct Token(String);

impl Token {
    /// Reads the configured file, or else the one in the data folder, which is made if need be.
    pub fn load(config: &Config) -> Result<Self, Error> {
        let named = config.admin.token_file.clone();
        let path = named.clone().unwrap_or_else(|| config.node.data_dir.join("admin.token"));
        let token = match read_secret(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => create(&path),
            read => read,
        };
        let key = "admin.token_file";
        token.map(Self).map_err(|cause| Error::new(Cause::File { key, path, cause }))
    }

    /// Whether this is the token in the value of an `Authorization` header.
    pub fn is_in(&self, header: &[u8]) -> bool {
        let Some((scheme, token)) = header.split_at_checked("bearer ".len()) else { return false };
        scheme.eq_ignore_ascii_case(b"bearer ")
            && token.trim_ascii().ct_eq(self.0.as_bytes()).into()
    }
}

fn create(path: &Path) -> io::Result<String> {
    let mut random = [0_u8; 24];
    getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
    let token: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
    // A crash must not leave an empty file under the real name.
    let draft = path.with_extension("draft");
    let mut file =
        OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{token}")?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    Ok(token)
}
