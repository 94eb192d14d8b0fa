//! A Unix socket that listens, and its file.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{self, Path, PathBuf};

use rustix::fs::{Access, access};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::ports::BACKLOG;

/// The broker's user and group may connect, whatever the umask. Mosquitto's socket is the same.
const MODE: u32 = 0o770;

/// Dropping it removes the file.
pub struct SocketFile {
    pub listener: UnixListener,
    /// Absolute, since an embedding program may change its working folder.
    path: PathBuf,
    /// The device and the inode, which no other file can get while the socket is open.
    id: (u64, u64),
}

impl SocketFile {
    /// Replaces a socket that a crash has left at `path`, and nothing else.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let address = address(path)?;
        if holds_socket(path)? {
            // Only a refusal shows that nothing listens. A full backlog gives another error.
            match new_socket()?.connect(&address) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?;
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
                _ => return Err(io::Error::other("another listener is using that socket")),
            }
        }
        let socket = new_socket()?;
        socket.bind(&address)?;
        let file = Self { listener: socket.into(), id: id(path)?, path: path::absolute(path)? };
        // Nobody can connect before `listen`, so the mode that the umask gave lets nobody in.
        fs::set_permissions(path, Permissions::from_mode(MODE))?;
        socket2::SockRef::from(&file.listener).listen(BACKLOG)?;
        Ok(file)
    }

    /// Finds what would stop [`Self::bind`]. A live socket passes, since it may be this broker's.
    pub fn check(path: &Path) -> io::Result<()> {
        address(path)?;
        holds_socket(path)?;
        let path = path::absolute(path)?;
        access(path.parent().unwrap_or(&path), Access::WRITE_OK | Access::EXEC_OK)?;
        Ok(())
    }

    /// Whether `path` leads to this socket. Somebody may have removed or replaced its file.
    pub fn is_at(&self, path: &Path) -> bool {
        id(path).is_ok_and(|id| id == self.id)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_at(&self.path) {
            // If this fails, the next start replaces the file.
            _ = fs::remove_file(&self.path);
        }
    }
}

fn new_socket() -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn address(path: &Path) -> io::Result<SockAddr> {
    SockAddr::unix(path).map_err(|_| {
        let len = path.as_os_str().len();
        io::Error::other(format!("the path has {len} bytes, and Linux allows a socket 107"))
    })
}

/// `false` if nothing is there. Any other file is an error.
fn holds_socket(path: &Path) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.file_type().is_socket() => Ok(true),
        Ok(_) => Err(io::Error::other("a file that is not a socket is in the way")),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        Err(_) => match path.parent().filter(|it| !it.as_os_str().is_empty() && !it.exists()) {
            Some(folder) => {
                Err(io::Error::other(format!("there is no folder {}", folder.display())))
            }
            None => Ok(false),
        },
    }
}

fn id(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|it| (it.dev(), it.ino()))
}
