//! The sockets of the MQTT listeners. A new set can be prepared while the old one still serves.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use socket2::{Domain, SockRef, Type};

use crate::config::Listener;
use crate::error::{Cause, Error};
use crate::transport::Acceptor;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// In the config's order.
#[derive(Default)]
pub struct Ports(Vec<Port>);

pub struct Port {
    /// With the real port, where the config asks for any.
    pub address: SocketAddr,
    pub acceptor: Arc<Acceptor>,
    socket: Arc<TcpListener>,
}

pub type Registered = Vec<(tokio::net::TcpListener, Arc<Acceptor>)>;

impl Ports {
    /// Loads the files of `listeners` and binds them, without changing this set. An address that
    /// both sets have keeps its socket, so a client that connects meanwhile is not refused.
    pub fn prepare(&self, listeners: &[Listener]) -> Result<Self, Error> {
        let mut spare: Vec<_> = self.iter().collect();
        let prepare = |(index, listener): (usize, &Listener)| {
            let acceptor = Arc::new(Acceptor::load(listener).map_err(|it| Error::tls(index, it))?);
            let same = spare.iter().position(|it| it.acceptor.listener.bind == listener.bind);
            let socket = match same {
                Some(at) => spare.remove(at).socket.clone(),
                None => self.bind_beside(format!("listeners[{index}].bind"), listener.bind)?.into(),
            };
            Ok(Port { address: socket.local_addr().unwrap_or(listener.bind), acceptor, socket })
        };
        listeners.iter().enumerate().map(prepare).collect::<Result<_, _>>().map(Self)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Port> {
        self.0.iter()
    }

    /// Other handles on the sockets, for the current runtime.
    pub fn register(&self) -> io::Result<Registered> {
        let register =
            |port: &Port| Ok((port.socket.try_clone()?.try_into()?, port.acceptor.clone()));
        self.iter().map(register).collect()
    }

    /// A port may move between one address and all, whose sockets overlap until the old one closes.
    fn bind_beside(&self, key: String, address: SocketAddr) -> Result<TcpListener, Error> {
        // Where the kernel has picked a port, that listener may stay.
        let is_old =
            |it: &&Port| address.port() != 0 && it.acceptor.listener.bind.port() == address.port();
        let old: Vec<_> = self.iter().filter(is_old).map(|it| SockRef::from(&*it.socket)).collect();
        let share = |is_on| old.iter().try_for_each(|socket| socket.set_reuse_port(is_on));
        let bound = share(true).and_then(|()| listen(address, !old.is_empty()));
        share(false).and(bound).map_err(|cause| Error::new(Cause::Bind { key, address, cause }))
    }
}

/// `key` names the setting that `address` comes from.
pub fn bind(key: String, address: SocketAddr) -> Result<TcpListener, Error> {
    Ports::default().bind_beside(key, address)
}

fn listen(address: SocketAddr, shares_port: bool) -> io::Result<TcpListener> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_nonblocking(true)?;
    socket.set_reuse_port(shares_port)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    // Left on, it would let another process take a share of the clients.
    socket.set_reuse_port(false)?;
    Ok(socket.into())
}
