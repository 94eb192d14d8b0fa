//! The flags that `pub` and `sub` share. They are spelled as in Mosquitto's clients.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use clap::{ArgAction, Args};
use keelmq::Config;
use keelmq_protocol::{Connect, QoS, Version};

use super::Error;

const NEVER_EXPIRES: u32 = u32::MAX;

#[derive(Args)]
#[group(id = "connection")]
pub struct Options {
    /// The broker's host [default: that of the config's first listener]
    #[arg(short, long)]
    host: Option<String>,

    /// The broker's port [default: that of the config's first listener]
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
}

impl Options {
    pub(super) fn address(&self, config: &Config) -> Result<String, Error> {
        let listener = config.listeners[0].bind;
        let port = self.port.unwrap_or(listener.port());
        let host = self.host.clone().unwrap_or_else(|| reachable(listener.ip()).to_string());
        match host.parse::<Ipv6Addr>() {
            _ if port == 0 => Err(Error::UnknownPort),
            Ok(ip) => Ok(format!("[{ip}]:{port}")),
            Err(_) => Ok(format!("{host}:{port}")),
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
