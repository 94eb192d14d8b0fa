//! Finds what would stop a start or shut every client out. It changes nothing and binds nothing.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{self, Path};

use rustix::fs::{Access, access};

use crate::auth::AuthPolicy;
use crate::bridge::LoadedBridge;
use crate::config::{Bind, Config};
use crate::error::{Cause, Error};
use crate::socket_file::SocketFile;
use crate::transport::{Acceptor, check_client_ca};
use crate::{admin, cluster};

impl Config {
    /// Like [`validate`](Self::validate), and also tries the files, folders, hosts and
    /// interfaces that are named.
    pub fn check(&self) -> Result<(), Error> {
        self.validate()?;
        AuthPolicy::load(self.clone().into(), None)?;
        for (index, listener) in self.listeners.iter().enumerate() {
            Acceptor::load(listener).map_err(|cause| Error::tls(index, cause))?;
            if let Bind::Unix(path) = &listener.bind {
                SocketFile::check(path)
                    .map_err(|it| Error::bind(index, "bind", &listener.bind, it))?;
            }
        }
        self.listener_addresses()?;
        LoadedBridge::load_all(self)?;
        self.cluster.as_ref().map(cluster::read_cluster_secret).transpose()?;
        let (key, path) = ("node.data_dir", self.node.data_dir.clone());
        check_folder(&path).map_err(|cause| Error::new(Cause::File { key, path, cause }))?;
        if self.admin.enabled {
            admin::Access::check(self)?;
        }
        self.check_client_authorities()
    }

    /// A start only warns of these.
    fn check_client_authorities(&self) -> Result<(), Error> {
        for (index, listener) in self.listeners.iter().enumerate() {
            let checked = listener.tls.iter().try_for_each(check_client_ca);
            checked.map_err(|cause| Error::tls(index, cause))?;
        }
        let mut admin_tls = self.admin.tls.iter().filter(|_| self.admin.enabled);
        admin_tls.try_for_each(check_client_ca).map_err(|it| Error::new(Cause::AdminTls(it)))
    }
}

/// A folder passes if it can be written to, or made.
fn check_folder(folder: &Path) -> io::Result<()> {
    for ancestor in path::absolute(folder)?.ancestors() {
        match fs::metadata(ancestor) {
            Ok(found) if found.is_dir() => {
                return Ok(access(ancestor, Access::WRITE_OK | Access::EXEC_OK)?);
            }
            Ok(_) => return Err(ErrorKind::NotADirectory.into()),
            Err(error) if error.kind() == ErrorKind::NotFound && !ancestor.is_symlink() => {}
            Err(error) => return Err(error),
        }
    }
    Err(ErrorKind::NotFound.into())
}
