//! `[[listeners]]`: an address, and the transport that carries MQTT there.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use bytesize::KIB;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::auth::ListenerAuth;
use super::error::Mistakes;
use super::value::{Address, FilePath, Size};

/// From the smallest record that a TLS client may ask for to the largest that TLS allows.
type RecordSize = Size<512, { 16 * KIB }>;

/// An address that accepts MQTT clients.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "Listener::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["bind"]))]
#[non_exhaustive]
pub struct Listener {
    /// The address to listen on. Port 0 takes any free port.
    #[serde(with = "Address")]
    pub bind: SocketAddr,
    /// Whether clients speak MQTT directly over TCP, or over WebSocket.
    pub transport: Transport,
    pub tls: Option<Tls>,
    /// If there are any, only they may connect, and each connection starts with a PROXY header.
    pub proxies: Vec<Network>,
    /// Sites, such as `https://app.example`, whose pages may connect without a password or token.
    pub origins: Vec<String>,
    pub auth: ListenerAuth,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    #[default]
    Tcp,
    WebSocket,
}

/// The PEM files of a TLS listener. They are read again when they change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default = "Tls::blank", deny_unknown_fields)]
#[schemars(extend("required" = ["cert", "key"]))]
#[non_exhaustive]
pub struct Tls {
    /// The listener's certificate, then any intermediates.
    #[serde(with = "FilePath")]
    pub cert: PathBuf,
    /// The certificate's private key, unencrypted.
    #[serde(with = "FilePath")]
    pub key: PathBuf,
    /// If set, every client must present a certificate that one of these authorities has issued.
    #[serde(with = "FilePath")]
    pub client_ca: Option<PathBuf>,
    /// Revocation lists for client certificates.
    #[serde(with = "FilePath")]
    pub crl: Option<PathBuf>,
    /// Takes the user name from the client's certificate. The client then needs no password.
    pub user_from: Option<CertificateName>,
    /// Takes the client id from the client's certificate, whichever id the client asks for.
    pub client_id_from: Option<CertificateName>,
    /// The largest TLS record to send, with its header and authentication tag.
    #[serde(with = "RecordSize")]
    pub max_record_size: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum CertificateName {
    /// The subject's common name.
    #[serde(rename = "cn")]
    Common,
    /// The first DNS name, URI or email address among the subject's alternative names.
    #[serde(rename = "san")]
    Alternative,
}

/// One address, or a range such as `10.0.0.0/8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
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

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new(([127, 0, 0, 1], 0).into())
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

    /// What stands for it where an IP address and a port are needed.
    pub(crate) fn address(&self) -> SocketAddr {
        self.bind
    }

    /// Whether it is the same listener as one of an earlier config, whatever else has changed.
    pub(crate) fn has_place_of(&self, other: &Self) -> bool {
        self.bind == other.bind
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

    /// The defaults for serde. The required keys get placeholders, which a file has to replace.
    fn blank() -> Self {
        Self::new("", "")
    }
}

impl CertificateName {
    /// What a client is told if its certificate lacks this name.
    pub(crate) fn absence(self) -> &'static str {
        match self {
            Self::Common => "the client's certificate has no common name",
            Self::Alternative => "the client's certificate has no DNS name, URI or email address",
        }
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

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Network> for String {
    fn from(network: Network) -> Self {
        network.0.to_string()
    }
}

/// A browser's `Origin` header is a scheme and a host, so any other text would never match.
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
