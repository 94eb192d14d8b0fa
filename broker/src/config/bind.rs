//! A listener's `bind`: an IP address, a host name, every address, or a Unix socket.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::value::parse;

const RULE: &str = "an IP address, a host name or * with a port, such as \"127.0.0.1:1883\", \
    \"[::1]:1883\", \"localhost:1883\" or \"*:1883\", or a path, such as \
    \"unix:/run/keelmq/mqtt.sock\"";

/// Where a listener accepts clients.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bind {
    /// An IPv6 address accepts no IPv4 clients.
    Address(SocketAddr),
    /// Every address that the name has at a start or a reload.
    Host { name: String, port: u16 },
    /// Every address of both IP versions, written `*:PORT`.
    All { port: u16 },
    /// A Unix socket, written `unix:PATH`.
    Unix(PathBuf),
}

/// The schema of a [`Bind`].
#[derive(JsonSchema)]
#[schemars(extend("type" = "string", "pattern" = r"^\s*(unix:.+|\S+:[0-9]+)\s*$"))]
pub(super) struct BindText;

impl Bind {
    /// The address of every client of a Unix socket. No client over TCP has port 0.
    pub(crate) const UNIX_PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    /// `None` for a Unix socket.
    pub fn port(&self) -> Option<u16> {
        match self {
            Self::Address(address) => Some(address.port()),
            Self::Host { port, .. } | Self::All { port } => Some(*port),
            Self::Unix(_) => None,
        }
    }

    /// That name always means loopback, whatever a name server says (RFC 6761, section 6.3).
    pub(crate) fn is_localhost(&self) -> bool {
        matches!(self, Self::Host { name, .. } if name.eq_ignore_ascii_case("localhost"))
    }

    /// Whether only this machine can reach it.
    pub(super) fn is_local(&self) -> bool {
        match self {
            Self::Address(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
            Self::Host { .. } | Self::All { .. } => self.is_localhost(),
        }
    }

    /// The addresses that it is known to need without asking a name server. `localhost` can do
    /// without `::1`.
    pub(crate) fn known_addresses(&self) -> Vec<SocketAddr> {
        match *self {
            Self::Address(address) => vec![address],
            Self::All { port } => {
                vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()]
            }
            Self::Host { port, .. } if self.is_localhost() => {
                vec![(Ipv4Addr::LOCALHOST, port).into()]
            }
            Self::Host { .. } | Self::Unix(_) => Vec::new(),
        }
    }

    /// Whether the two are known not to work together.
    pub(super) fn collides_with(&self, other: &Self) -> bool {
        let theirs = other.known_addresses();
        let is_taken = |ours| theirs.iter().any(|theirs| overlap(ours, *theirs));
        (self == other && self.port() != Some(0))
            || self.known_addresses().into_iter().any(is_taken)
    }
}

impl From<SocketAddr> for Bind {
    fn from(address: SocketAddr) -> Self {
        Self::Address(address)
    }
}

impl FromStr for Bind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        read(text).ok_or_else(|| format!("{text:?} is not {RULE}"))
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "{address}"),
            Self::Host { name, port } => write!(f, "{name}:{port}"),
            Self::All { port } => write!(f, "*:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl<'de> Deserialize<'de> for Bind {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        parse(from, RULE, read)
    }
}

impl Serialize for Bind {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// Whether the two cannot both be bound.
pub(crate) fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let same_port = a.port() == b.port() && a.port() != 0;
    let wildcard =
        a.is_ipv4() == b.is_ipv4() && (a.ip().is_unspecified() || b.ip().is_unspecified());
    same_port && (a == b || wildcard)
}

fn read(text: &str) -> Option<Bind> {
    if let Some(path) = text.strip_prefix("unix:") {
        let is_path = !path.is_empty() && !path.starts_with("~/") && !path.contains('\0');
        return is_path.then(|| Bind::Unix(path.into()));
    }
    if let Ok(address) = text.parse() {
        return Some(Bind::Address(address));
    }
    let (host, port) = text.split_once(':')?;
    let port = port.parse().ok()?;
    match host {
        "*" => Some(Bind::All { port }),
        _ => is_host_name(host).then(|| Bind::Host { name: host.to_ascii_lowercase(), port }),
    }
}

/// A name that ends in a number is a mistyped address, which the resolver would take: it reads
/// `10.1` as 10.0.0.1.
fn is_host_name(text: &str) -> bool {
    let labels = Vec::from_iter(text.strip_suffix('.').unwrap_or(text).split('.'));
    let is_label = |label: &&str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    labels.iter().all(is_label) && labels.last().is_some_and(|it| it.parse::<u64>().is_err())
}
