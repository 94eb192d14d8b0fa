//! The flags that `pub` and `sub` share. They are spelled as in Mosquitto's clients.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use clap::{ArgAction, Args};
use keelmq::Config;
use keelmq::config::{Listener, Transport};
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

pub(super) struct Address {
    pub host: String,
    pub port: u16,
    pub is_tls: bool,
}

impl Options {
    pub(super) fn address(&self, config: &Config) -> Result<Address, Error> {
        let is_tls = self.tls.is_given() || self.port == Some(TLS_PORT);
        let fits = |it: &&Listener| {
            it.transport == Transport::Tcp && it.proxies.is_empty() && it.tls.is_some() == is_tls
        };
        let usual = (Ipv4Addr::LOCALHOST, if is_tls { TLS_PORT } else { MQTT_PORT }).into();
        let bind = match config.listeners.iter().find(fits) {
            Some(listener) => listener.bind,
            None if is_tls || self.host.is_some() || self.port.is_some() => usual,
            None => return Err(Error::NoPlainListener),
        };
        let host = self.host.clone().unwrap_or_else(|| match reachable(bind.ip()) {
            // A certificate is likelier to have the name.
            IpAddr::V4(Ipv4Addr::LOCALHOST) if is_tls => "localhost".into(),
            ip => ip.to_string(),
        });
        match self.port.unwrap_or(bind.port()) {
            0 => Err(Error::UnknownPort),
            port => Ok(Address { host: host.trim_matches(['[', ']']).into(), port, is_tls }),
        }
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

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// A listener on every address is reached through loopback.
fn reachable(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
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
