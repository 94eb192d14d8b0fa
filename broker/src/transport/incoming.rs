//! A socket that accepts connections, over TCP or from this machine's file system.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::config::Bind;

/// What the kernel may keep of a connection's unsent bytes. By default that is megabytes, which count
/// against a container's limit. What is sent and not yet confirmed is not limited.
#[cfg(target_os = "linux")]
const MAX_KERNEL_UNSENT_BYTES: u32 = 256 << 10;

pub enum Incoming {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A connection that is still registered with the runtime that has accepted it.
pub enum Arrival {
    Tcp(TcpStream, SocketAddr),
    Unix(UnixStream),
}

impl Incoming {
    pub async fn accept(&self) -> io::Result<Arrival> {
        match self {
            Self::Tcp(socket) => socket.accept().await.map(|(tcp, peer)| Arrival::Tcp(tcp, peer)),
            Self::Unix(socket) => socket.accept().await.map(|(unix, _)| Arrival::Unix(unix)),
        }
    }
}

impl Arrival {
    pub fn peer(&self) -> SocketAddr {
        match self {
            Self::Tcp(_, peer) => *peer,
            Self::Unix(_) => Bind::UNIX_PEER,
        }
    }

    /// Frees the connection for another runtime.
    ///
    /// From here on it is only read, written and shut down, which are the same system calls for both
    /// kinds. So one type serves for both, and no read or write has to ask which it is.
    pub fn detach(self) -> io::Result<std::net::TcpStream> {
        match self {
            Self::Tcp(tcp, _) => {
                tcp.set_nodelay(true)?;
                #[cfg(target_os = "linux")]
                socket2::SockRef::from(&tcp).set_tcp_notsent_lowat(MAX_KERNEL_UNSENT_BYTES)?;
                tcp.into_std()
            }
            Self::Unix(unix) => Ok(OwnedFd::from(unix.into_std()?).into()),
        }
    }
}
