//! The sockets of the MQTT listeners. A new set can be prepared while the old one still serves.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use rustix::io::Errno;
use socket2::{Domain, SockRef, Type};

use crate::config::{Bind, Config, Listener};
use crate::error::{Cause, Error};
use crate::socket_file::SocketFile;
use crate::socket_limit::OpenSockets;
use crate::transport::{Acceptor, Incoming};

/// The kernel lowers this to its own limit.
pub const BACKLOG: i32 = 65_535;

/// The port that the kernel picks for a listener's first address may be taken on its others.
const PORT_PICKS: usize = 16;

/// In the config's order.
#[derive(Default)]
pub struct Ports(Vec<Port>);

/// One listener.
pub struct Port {
    pub acceptor: Arc<Acceptor>,
    /// Its connections, those from before a reload too.
    pub connections: Arc<OpenSockets>,
    /// One for each of its addresses.
    sockets: Vec<Arc<Socket>>,
}

enum Socket {
    /// With the real port, where the config asks for any.
    Tcp(SocketAddr, TcpListener),
    Unix(SocketFile),
}

/// Each listener, with other handles on its sockets.
pub type Registered<'a> = Vec<(&'a Port, Vec<Incoming>)>;

/// How a listener has come by its IPv6 addresses, which decides what to do if one is unavailable.
#[derive(Clone, Copy, PartialEq)]
enum Ipv6 {
    /// It is an error.
    WrittenOut,
    /// It is left out.
    OfName,
    /// It is bound all the same. The kernel holds a new address back while it looks for duplicates.
    OfInterface,
}

type Bound = Result<Vec<Arc<Socket>>, (Bind, io::Error)>;

impl Ports {
    /// Loads the files of the listeners and binds them, without changing this set. An address that
    /// both sets have keeps its socket, so a client that connects meanwhile is not refused.
    pub fn prepare(&self, config: &Config) -> Result<Self, Error> {
        let (mut spare, mut ports) = (Vec::from_iter(&self.0), Vec::new());
        for (listener, addresses) in config.listeners.iter().zip(config.listener_addresses()?) {
            let index = ports.len();
            let acceptor = Arc::new(Acceptor::load(listener).map_err(|it| Error::tls(index, it))?);
            let same = spare.iter().position(|it| it.is_for(listener)).map(|at| spare.remove(at));
            let sockets = match (&listener.bind, same.and_then(|it| it.file_of(listener))) {
                (_, Some(file)) => Ok(vec![file.clone()]),
                (Bind::Unix(path), None) => SocketFile::bind(path)
                    .map(|file| vec![Socket::Unix(file).into()])
                    .map_err(|cause| (listener.bind.clone(), cause)),
                _ => self.bind_addresses(listener, &addresses, same),
            };
            let sockets = sockets.map_err(|(at, cause)| Error::bind(index, "bind", at, cause))?;
            let connections = same.map(|it| it.connections.clone()).unwrap_or_default();
            ports.push(Port { acceptor, connections, sockets });
        }
        Ok(Self(ports))
    }

    /// The first address of each listener that is not on a Unix socket.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.0.iter().filter_map(Port::address).collect()
    }

    /// Logs each socket that `known` does not have.
    pub fn announce(&self, known: &Self) {
        let is_known =
            |new| known.0.iter().flat_map(|it| &it.sockets).any(|it| Arc::ptr_eq(it, new));
        for Port { acceptor, sockets, .. } in &self.0 {
            for socket in sockets.iter().filter(|it| !is_known(*it)) {
                let address = socket.tcp().map_or(acceptor.listener.bind.clone(), |it| it.0.into());
                tracing::info!(protocol = acceptor.listener.scheme(), %address, "listening");
            }
        }
    }

    /// For the current runtime.
    pub fn register(&self) -> io::Result<Registered<'_>> {
        let register = |socket: &Arc<Socket>| match &**socket {
            Socket::Tcp(_, tcp) => tcp.try_clone()?.try_into().map(Incoming::Tcp),
            Socket::Unix(file) => file.listener.try_clone()?.try_into().map(Incoming::Unix),
        };
        let sockets = |port: &Port| port.sockets.iter().map(register).collect::<io::Result<_>>();
        self.0.iter().map(|port| Ok((port, sockets(port)?))).collect()
    }

    /// `same` is what the listener has in this set.
    fn bind_addresses(
        &self,
        new: &Listener,
        addresses: &[SocketAddr],
        same: Option<&Port>,
    ) -> Bound {
        // Where the kernel has picked the port of another listener, that listener may stay.
        let fixed = self.0.iter().filter(|it| it.acceptor.listener.bind.port() != Some(0));
        let old = Vec::from_iter(fixed.chain(same).flat_map(|it| &it.sockets));
        let port =
            same.and_then(Port::address).map(|it| it.port()).or(new.bind.port()).unwrap_or(0);
        let ipv6 = match new.bind {
            _ if new.interface.is_some() => Ipv6::OfInterface,
            Bind::Address(_) => Ipv6::WrittenOut,
            _ => Ipv6::OfName,
        };
        let mut picks_left = if port == 0 { PORT_PICKS } else { 0 };
        loop {
            match bind_all(addresses, port, ipv6, &old) {
                Err((_, cause)) if cause.kind() == ErrorKind::AddrInUse && picks_left > 0 => {
                    picks_left -= 1;
                }
                bound => return bound,
            }
        }
    }
}

impl Port {
    fn address(&self) -> Option<SocketAddr> {
        Some(self.sockets.first()?.tcp()?.0)
    }

    fn is_for(&self, listener: &Listener) -> bool {
        self.acceptor.listener.has_place_of(listener) || self.file_of(listener).is_some()
    }

    /// Its Unix socket, if the path of `listener` leads to that.
    fn file_of(&self, listener: &Listener) -> Option<&Arc<Socket>> {
        let Bind::Unix(path) = &listener.bind else { return None };
        self.sockets.iter().find(|it| matches!(&***it, Socket::Unix(file) if file.is_at(path)))
    }
}

impl Socket {
    fn tcp(&self) -> Option<(SocketAddr, &TcpListener)> {
        let Self::Tcp(address, listener) = self else { return None };
        Some((*address, listener))
    }
}

/// `key` names the setting that `address` comes from.
pub fn bind(key: String, address: SocketAddr) -> Result<TcpListener, Error> {
    listen(address, Ipv6::WrittenOut, false)
        .map_err(|cause| Error::new(Cause::Bind { key, address: address.to_string(), cause }))
}

/// Gives all of `addresses` one port. It leaves out IPv6 if the machine lacks that, unless nothing
/// would be left.
fn bind_all(addresses: &[SocketAddr], mut port: u16, ipv6: Ipv6, old: &[&Arc<Socket>]) -> Bound {
    let (mut sockets, mut left_out) = (Vec::new(), None);
    for mut address in addresses.iter().copied() {
        address.set_port(port);
        match bind_beside(address, ipv6, old) {
            Ok(socket) => {
                port = socket.tcp().map_or(port, |(bound, _)| bound.port());
                sockets.push(socket);
            }
            Err(cause)
                if address.is_ipv6() && ipv6 != Ipv6::WrittenOut && is_unavailable(&cause) =>
            {
                tracing::info!(%address, %cause, "leaving out an IPv6 address that is unavailable");
                left_out = Some((address.into(), cause));
            }
            Err(cause) => return Err((address.into(), cause)),
        }
    }
    left_out.filter(|_| sockets.is_empty()).map_or(Ok(sockets), Err)
}

/// A kernel without IPv6 makes no socket, and one on which it is disabled has no address.
fn is_unavailable(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::AFNOSUPPORT | Errno::PROTONOSUPPORT | Errno::ADDRNOTAVAIL))
}

/// A port may move between one address and all, whose sockets overlap until the old one closes.
fn bind_beside(address: SocketAddr, ipv6: Ipv6, old: &[&Arc<Socket>]) -> io::Result<Arc<Socket>> {
    if let Some(&same) = old.iter().find(|it| it.tcp().is_some_and(|it| it.0 == address)) {
        return Ok(same.clone());
    }
    let on_port = old.iter().filter_map(|it| it.tcp()).filter(|it| it.0.port() == address.port());
    let on_port = Vec::from_iter(on_port.map(|(_, socket)| SockRef::from(socket)));
    let share = |is_on| on_port.iter().try_for_each(|socket| socket.set_reuse_port(is_on));
    let bound = share(true).and_then(|()| listen(address, ipv6, !on_port.is_empty()));
    let listener = share(false).and(bound)?;
    Ok(Socket::Tcp(listener.local_addr()?, listener).into())
}

fn listen(address: SocketAddr, ipv6: Ipv6, shares_port: bool) -> io::Result<TcpListener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
        if ipv6 == Ipv6::OfInterface {
            #[cfg(target_os = "linux")]
            socket.set_freebind_v6(true)?;
        }
    }
    socket.set_nonblocking(true)?;
    socket.set_reuse_port(shares_port)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    // Left on, it would let another process take a share of the clients.
    socket.set_reuse_port(false)?;
    Ok(socket.into())
}
