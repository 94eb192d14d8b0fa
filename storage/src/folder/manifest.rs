//! `manifest.toml`: what a data folder holds, and whose it is.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::data_dir::{DataDirError, RESERVE, failed_at, rename};
use crate::format::FORMAT;

pub(super) const MANIFEST: &str = "manifest.toml";

const HASH: &str = "xxh3-64";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) format: u32,
    pub(super) name: String,
    pub(super) shards: u8,
    hash: String,
    /// See [`Disk::member`](crate::disk::Disk::member).
    pub(super) member: Option<String>,
}

/// A flipped bit can turn one valid number of shards into another. Format 1 has no checksum.
#[derive(Serialize, Deserialize)]
struct Checked {
    #[serde(flatten)]
    manifest: Manifest,
    checksum: Option<String>,
}

impl Manifest {
    pub(super) fn new(name: String, shards: u8) -> Self {
        Self { format: FORMAT, name, shards, hash: HASH.into(), member: None }
    }

    pub(super) fn read(folder: &Path) -> Result<Option<Self>, DataDirError> {
        /// All that a later format is sure to share with this one.
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }

        let path = folder.join(MANIFEST);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(failed_at(&path))?,
        };
        let unreadable = |cause: &str| DataDirError::UnreadableManifest {
            path: path.clone(),
            cause: cause.into(),
        };
        let Version { format } = toml::from_slice(&bytes).map_err(|it| unreadable(it.message()))?;
        if format > FORMAT {
            // A flipped bit can raise the number too.
            let was_ours = |Checked { manifest, checksum }| {
                checksum == Some(Self { format: FORMAT, ..manifest }.checksum())
            };
            if (format ^ FORMAT).is_power_of_two() && toml::from_slice(&bytes).is_ok_and(was_ours) {
                let cause = format!(
                    "it names the newer format {format}, but has the checksum of format {FORMAT}"
                );
                return Err(unreadable(&cause));
            }
            return Err(DataDirError::NewerFormat { path: folder.into(), format });
        }
        let Checked { manifest, checksum } =
            toml::from_slice(&bytes).map_err(|it| unreadable(it.message()))?;
        if format == 0 {
            return Err(unreadable(&format!("there is no format {format}")));
        }
        if manifest.hash != HASH {
            return Err(unreadable(&format!("the hash {:?} is unknown", manifest.hash)));
        }
        if checksum.is_some_and(|checksum| checksum != manifest.checksum()) {
            return Err(unreadable("it does not match its checksum"));
        }
        Ok(Some(manifest))
    }

    pub(super) fn write(&self, folder: &Path) -> io::Result<()> {
        let checked = Checked { manifest: self.clone(), checksum: Some(self.checksum()) };
        let text = toml::to_string(&checked).map_err(io::Error::other)?;
        let path = folder.join(MANIFEST);
        match replace_file(&path, &text) {
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                fs::remove_file(folder.join(RESERVE)).map_err(|_| error)?;
                replace_file(&path, &text)
            }
            written => written,
        }
    }

    fn checksum(&self) -> String {
        format!("{:08x}", crc32c::crc32c(&crate::format::encode(self)))
    }
}

fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    rename(&draft, path)
}
