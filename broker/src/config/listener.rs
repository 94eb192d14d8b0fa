//! `[[listeners]]`: an address, and what MQTT is wrapped in there.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use ipnet::IpNet;
use toml::Value;

use super::ListenerAuth;
use super::error::Mistakes;
use super::reader::Section;
use super::value::{self, Size};

/// From the smallest record that a TLS client may ask for to the largest that TLS allows.
const RECORD_SIZE: Size = Size(512, 16 << 10);

/// An address that accepts MQTT clients.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Listener {
    /// Port 0 takes any free port.
    pub bind: SocketAddr,
    pub transport: Transport,
    pub tls: Option<Tls>,
    /// If there are any, only they may connect, and each connection starts with a PROXY header.
    pub proxies: Vec<Network>,
    /// The sites whose pages need no more of a login than other clients, as `https://app.example`.
    pub origins: Vec<String>,
    pub auth: ListenerAuth,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    #[default]
    Tcp,
    WebSocket,
}

/// The PEM files of a TLS listener. They are read again when they change.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tls {
    /// The listener's certificate, then any intermediates.
    pub cert: PathBuf,
    pub key: PathBuf,
    /// If set, every client must present a certificate that one of these authorities has issued.
    pub client_ca: Option<PathBuf>,
    /// Revocation lists for client certificates.
    pub crl: Option<PathBuf>,
    /// Makes this name of a client's certificate its user name. Nothing else is then checked.
    pub user_from: Option<CertificateName>,
    /// Makes this name its client id, whatever it asks for.
    pub client_id_from: Option<CertificateName>,
    /// The largest record that is sent, with its header and authentication tag.
    pub max_record_size: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CertificateName {
    /// The subject's common name.
    Common,
    /// The first DNS name, URI or email address among the subject's alternative names.
    Alternative,
}

/// One address, or a range such as `10.0.0.0/8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(IpNet);

impl Listener {
    /// Plain TCP.
    pub fn new(bind: SocketAddr) -> Self {
        let (transport, tls, proxies, origins, auth) = Default::default();
        Self { bind, transport, tls, proxies, origins, auth }
    }

    /// How a client's URL for this listener starts: `mqtt`, `mqtts`, `ws` or `wss`.
    pub fn scheme(&self) -> &'static str {
        match (self.transport, &self.tls) {
            (Transport::Tcp, None) => "mqtt",
            (Transport::Tcp, Some(_)) => "mqtts",
            (Transport::WebSocket, None) => "ws",
            (Transport::WebSocket, Some(_)) => "wss",
        }
    }

    pub(super) fn read(section: &Section) -> Option<Self> {
        let bind = section.require("bind", value::address);
        let transports = [("tcp", Transport::Tcp), ("websocket", Transport::WebSocket)];
        let transport = section.get("transport", value::choice(&transports)).unwrap_or_default();
        let tls = Tls::read(&section.section("tls"));
        let proxies = section.get("proxies", networks).unwrap_or_default();
        let origins = section.get("origins", texts).unwrap_or_default();
        let auth = ListenerAuth::read(&section.section("auth"));
        Some(Self { bind: bind?, transport, tls, proxies, origins, auth })
    }

    pub(super) fn check(&self, index: usize, mistakes: &mut Mistakes) {
        for origin in &self.origins {
            mistakes.check(&format!("listeners[{index}].origins"), check_origin(origin));
        }
        let Some(tls) = &self.tls else { return };
        let key = |name| format!("listeners[{index}].tls.{name}");
        let about_clients = [
            ("crl", tls.crl.is_some()),
            ("user_from", tls.user_from.is_some()),
            ("client_id_from", tls.client_id_from.is_some()),
        ];
        for (name, is_set) in about_clients {
            if is_set && tls.client_ca.is_none() {
                mistakes.add(key(name), "is about client certificates, so it needs client_ca");
            }
        }
        if let Some(size) = tls.max_record_size {
            mistakes.check(&key("max_record_size"), RECORD_SIZE.check(size));
        }
    }

    pub(crate) fn demands_certificate(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }

    pub(crate) fn user_from(&self) -> Option<CertificateName> {
        self.tls.as_ref()?.user_from
    }

    pub(crate) fn client_id_from(&self) -> Option<CertificateName> {
        self.tls.as_ref()?.client_id_from
    }

    /// Whether its clients are all on this machine. Those of a proxy come from anywhere.
    pub(super) fn is_local(&self) -> bool {
        self.bind.ip().to_canonical().is_loopback() && self.proxies.is_empty()
    }
}

impl Tls {
    pub fn new(cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        let (cert, key) = (cert.into(), key.into());
        let (client_ca, crl, user_from, client_id_from, max_record_size) = Default::default();
        Self { cert, key, client_ca, crl, user_from, client_id_from, max_record_size }
    }

    fn read(section: &Section) -> Option<Self> {
        let file = |key| section.require(key, value::path).map(|path| section.resolve(path));
        let own = file("cert").zip(file("key")).map(|(cert, key)| Self::new(cert, key));
        let (client_ca, crl) = (section.path("client_ca"), section.path("crl"));
        let max_record_size = section.get("max_record_size", RECORD_SIZE.parse());
        let names = [("cn", CertificateName::Common), ("san", CertificateName::Alternative)];
        let [user_from, client_id_from] =
            ["user_from", "client_id_from"].map(|key| section.get(key, value::choice(&names)));
        Some(Self { client_ca, crl, user_from, client_id_from, max_record_size, ..own? })
    }
}

impl Network {
    pub(crate) fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl std::str::FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let one = |_| text.parse().map(|address: IpAddr| address.to_canonical().into());
        text.parse()
            .or_else(one)
            .map(Self)
            .map_err(|_| format!("{text:?} is not an IP address or a range such as \"10.0.0.0/8\""))
    }
}

fn networks(value: &Value) -> Result<Vec<Network>, String> {
    texts(value)?.iter().map(|text| text.parse()).collect()
}

/// A list, or text with commas, since a variable holds nothing else.
fn texts(value: &Value) -> Result<Vec<String>, String> {
    let texts = match value {
        Value::Array(list) => list.iter().map(value::text).collect::<Result<_, _>>()?,
        other => vec![value::text(other)?],
    };
    Ok(texts.iter().flat_map(|text| text.split(',')).map(|text| text.trim().into()).collect())
}

/// Anything else would never equal what a browser sends.
fn check_origin(text: &str) -> Result<(), String> {
    match text.split_once("://") {
        Some((scheme, host))
            if !scheme.is_empty() && !host.is_empty() && !host.contains(['/', '*']) =>
        {
            Ok(())
        }
        _ => Err(format!("{text:?} is not a scheme and a host, such as \"https://app.example\"")),
    }
}
