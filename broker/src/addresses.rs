//! Turns each listener's `bind` and `interface` into the IP addresses that this machine has now.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::config::{Bind, Config, overlap};
use crate::error::Error;

impl Config {
    /// The IP addresses of each listener, IPv4 first. A Unix socket has none. This asks the name
    /// server about host names, and fails if two listeners turn out to need the same address.
    pub fn listener_addresses(&self) -> Result<Vec<Vec<SocketAddr>>, Error> {
        let mut all = Vec::new();
        for (index, listener) in self.listeners.iter().enumerate() {
            let failed = |key, cause| Error::bind(index, key, &listener.bind, cause);
            let mut addresses = resolve(&listener.bind).map_err(|cause| failed("bind", cause))?;
            if let Some(name) = &listener.interface {
                addresses = on_interface(name, &addresses).map_err(|it| failed("interface", it))?;
            }
            addresses.sort_unstable();
            addresses.dedup();
            all.push(addresses);
        }
        for (index, listener) in self.listeners.iter().enumerate() {
            if listener.bind.is_localhost() {
                let mut addresses = std::mem::take(&mut all[index]);
                addresses.retain(|it| it.is_ipv4() || owner(&all, *it).is_none());
                all[index] = addresses;
            }
        }
        for (index, addresses) in all.iter().enumerate() {
            if let Some((address, other)) =
                addresses.iter().find_map(|it| Some((it, owner(&all[..index], *it)?)))
            {
                let cause = io::Error::other(format!("it is already taken by listeners[{other}]"));
                return Err(Error::bind(index, "bind", address, cause));
            }
        }
        Ok(all)
    }
}

/// The index of the first listener that needs `address`.
fn owner(listeners: &[Vec<SocketAddr>], address: SocketAddr) -> Option<usize> {
    listeners.iter().position(|it| it.iter().any(|other| overlap(address, *other)))
}

fn resolve(bind: &Bind) -> io::Result<Vec<SocketAddr>> {
    match bind {
        &Bind::Host { port, .. } if bind.is_localhost() => {
            Ok(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()])
        }
        Bind::Host { name, port } => Ok((name.as_str(), *port).to_socket_addrs()?.collect()),
        _ => Ok(bind.known_addresses()),
    }
}

/// The addresses of an interface that `wanted` covers.
///
/// `SO_BINDTODEVICE` would need privileges before Linux 5.7, keep any other listener off the port,
/// and go deaf when a VPN makes its interface again.
fn on_interface(name: &str, wanted: &[SocketAddr]) -> io::Result<Vec<SocketAddr>> {
    let all = if_addrs::get_if_addrs()?;
    let own = Vec::from_iter(all.iter().filter(|it| it.name.eq_ignore_ascii_case(name)));
    if own.is_empty() {
        let mut names = Vec::from_iter(all.iter().map(|it| it.name.as_str()));
        names.sort_unstable();
        names.dedup();
        return Err(io::Error::other(format!(
            "there is no interface {name} with an address; those that have one are {}",
            names.join(", ")
        )));
    }
    let covered = |interface: &&if_addrs::Interface| {
        let ip = interface.ip();
        let covers = |it: &&SocketAddr| {
            it.ip() == ip || (it.ip().is_unspecified() && it.is_ipv4() == ip.is_ipv4())
        };
        let mut address = SocketAddr::new(ip, wanted.iter().find(covers)?.port());
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(interface.index?);
        }
        Some(address)
    };
    let addresses = Vec::from_iter(own.iter().filter_map(covered));
    if addresses.is_empty() {
        let has = Vec::from_iter(own.iter().map(|it| it.ip().to_string())).join(", ");
        return Err(io::Error::other(format!("the interface {name} has only {has}")));
    }
    Ok(addresses)
}
