//! The flags that `pub` and `sub` share. They are spelled as in Mosquitto's clients.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use clap::{ArgAction, Args};
use keelmq::Config;
use keelmq::config::{Bind, Listener, Transport};
use keelmq_protocol::{Connect, QoS, Version};

use super::error::Error;
use super::tls;

const NEVER_EXPIRES: u32 = u32::MAX;
const MQTT_PORT: u16 = 1883;
const TLS_PORT: u16 = 8883;

#[derive(Args)]
#[group(id = "connection")]
pub struct Options {
    /// The broker's host [default: that of the config's first listener that fits]
    #[arg(short, long)]
    host: Option<String>,

    /// The broker's port [default: that of the same listener, or else 1883, or 8883 with TLS]
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,

    /// The broker's Unix socket, instead of a host and a port
    #[arg(long, value_name = "PATH", conflicts_with_all = ["host", "port"])]
    unix: Option<PathBuf>,

    /// 0, 1 or 2
    #[arg(short, long, default_value = "0", value_parser = qos)]
    pub qos: QoS,

    /// The client id [default: a random one]
    #[arg(short, long, value_parser = field)]
    id: Option<String>,

    /// The user to log in as
    #[arg(short, long, value_parser = field)]
    username: Option<String>,

    /// That user's password
    #[arg(short = 'P', long = "pw", requires = "username", value_parser = field)]
    #[arg(allow_hyphen_values = true)]
    password: Option<String>,

    /// 5, 311 or 31
    #[arg(short = 'V', long = "protocol-version", default_value = "5", value_parser = version)]
    #[arg(value_name = "VERSION")]
    protocol: Version,

    /// Ping after this long without sending; 0 never pings
    #[arg(short, long, default_value_t = 60, value_name = "SECONDS")]
    keepalive: u16,

    /// Print help
    #[arg(long, action = ArgAction::Help, display_order = 101)]
    help: (),

    #[command(flatten)]
    pub(super) tls: tls::Options,
}

pub(super) enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Options {
    pub(super) fn is_tls(&self) -> bool {
        self.tls.is_given() || self.port == Some(TLS_PORT)
    }

    pub(super) fn address(&self, config: &Config) -> Result<Address, Error> {
        if let Some(path) = &self.unix {
            return Ok(Address::Unix(path.clone()));
        }
        let (is_tls, wants_tcp) = (self.is_tls(), self.host.is_some() || self.port.is_some());
        let fits = |it: &Listener| {
            let is_direct = it.transport == Transport::Tcp && it.proxies.is_empty();
            is_direct && it.tls.is_some() == is_tls && (it.bind.port().is_some() || !wants_tcp)
        };
        let bind = match config.listeners.iter().position(fits) {
            Some(index) if config.listeners[index].interface.is_some() && self.host.is_none() => {
                let first = config.listener_addresses()?[index].first().copied();
                first.ok_or(Error::NoPlainListener)?.into()
            }
            Some(index) => config.listeners[index].bind.clone(),
            None if is_tls => Bind::All { port: TLS_PORT },
            None if wants_tcp => Bind::All { port: MQTT_PORT },
            None => return Err(Error::NoPlainListener),
        };
        if let Bind::Unix(path) = bind {
            return Ok(Address::Unix(path));
        }
        let host = self.host.clone().unwrap_or_else(|| host_of(&bind, is_tls));
        let port = self.port.or(bind.port()).filter(|port| *port != 0).ok_or(Error::UnknownPort)?;
        Ok(Address::Tcp { host: host.trim_matches(['[', ']']).into(), port })
    }

    /// A made-up id has at most 23 letters and digits, which every broker takes [MQTT-3.1.3-5].
    pub(super) fn client_id(&self) -> String {
        self.id.clone().unwrap_or_else(|| format!("keelmq{:016x}", RandomState::new().hash_one(())))
    }

    pub(super) fn connect<'a>(&'a self, client_id: &'a str, persistent: bool) -> Connect<'a> {
        Connect {
            version: self.protocol,
            clean_start: !persistent,
            session_expiry_secs: persistent.then_some(NEVER_EXPIRES),
            keep_alive_secs: self.keepalive,
            client_id,
            username: self.username.as_deref(),
            password: self.password.as_deref().map(str::as_bytes),
            ..Connect::default()
        }
    }
}

impl Address {
    /// The name that the broker's certificate must have.
    pub fn host(&self) -> &str {
        match self {
            Self::Tcp { host, .. } => host,
            Self::Unix(_) => "localhost",
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// A listener on every address is reached through loopback.
fn host_of(bind: &Bind, is_tls: bool) -> String {
    let ip = match bind {
        Bind::Host { name, .. } => return name.clone(),
        Bind::Address(address) => address.ip(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    match ip {
        // A certificate is likelier to have the name.
        IpAddr::V4(Ipv4Addr::UNSPECIFIED | Ipv4Addr::LOCALHOST) if is_tls => "localhost".into(),
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.to_string(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.to_string(),
        ip => ip.to_string(),
    }
}

fn qos(text: &str) -> Result<QoS, &'static str> {
    text.parse().ok().and_then(QoS::from_u8).ok_or("must be 0, 1 or 2")
}

fn version(text: &str) -> Result<Version, &'static str> {
    match text.trim_start_matches("mqttv") {
        "5" | "5.0" => Ok(Version::V5),
        "311" | "3.1.1" => Ok(Version::V311),
        "31" | "3.1" => Ok(Version::V31),
        _ => Err("must be 5, 311 or 31"),
    }
}

fn field(text: &str) -> Result<String, &'static str> {
    u16::try_from(text.len()).map(|_| text.into()).map_err(|_| "is longer than 65,535 bytes")
}
