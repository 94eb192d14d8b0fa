//! How to reach another broker: its URL, and whom to trust there.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use hyper::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::Mistakes;
use super::listener::Transport;
use super::value::FilePath;

/// With their transport, whether they have TLS, and their usual port.
const SCHEMES: [(&str, Transport, bool, u16); 4] = [
    ("mqtt", Transport::Tcp, false, 1883),
    ("mqtts", Transport::Tcp, true, 8883),
    ("ws", Transport::WebSocket, false, 80),
    ("wss", Transport::WebSocket, true, 443),
];

/// Such as `mqtts://hub.example.com:8883` or `wss://hub.example.com/mqtt`. Made by `parse`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(description = "A URL that starts with mqtt://, mqtts://, ws:// or wss://.")]
pub struct Url {
    pub(crate) transport: Transport,
    pub(crate) is_tls: bool,
    /// An IPv6 address keeps its brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// With its query. Only WebSocket has one.
    pub(crate) path: String,
}

/// The client's side of TLS. All files are PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClientTls {
    /// The certificate authorities to trust. Without this or `ca_dir`, the system's are trusted.
    #[serde(with = "FilePath")]
    pub ca_file: Option<PathBuf>,
    /// A folder of files like `ca_file`.
    #[serde(with = "FilePath")]
    pub ca_dir: Option<PathBuf>,
    /// Whether to trust the system's authorities as well as `ca_file` and `ca_dir`.
    pub system_roots: bool,
    /// A client certificate, then any intermediates.
    #[serde(with = "FilePath")]
    pub cert: Option<PathBuf>,
    /// The client certificate's private key.
    #[serde(with = "FilePath")]
    pub key: Option<PathBuf>,
    /// Whether the server's certificate has to name its host.
    pub verify_host: bool,
    /// Whether to refuse TLS 1.2.
    pub require_tls13: bool,
    /// The protocol to ask for with ALPN.
    pub alpn: Option<String>,
}

impl Url {
    /// The placeholder in a bridge whose `url` has not been read yet.
    pub(super) const UNSET: Self = Self {
        transport: Transport::Tcp,
        is_tls: false,
        host: String::new(),
        port: 0,
        path: String::new(),
    };
}

/// No error quotes the text, which may hold a password.
impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = "must be a URL such as \"mqtts://hub.example.com:8883\", which starts with \
            mqtt://, mqtts://, ws:// or wss://";
        let uri: Uri = text.trim().parse().map_err(|_| invalid)?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or(invalid)?;
        let known = SCHEMES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(scheme));
        let (_, transport, is_tls, usual_port) = known.ok_or(invalid)?;
        if authority.as_str().contains('@') {
            return Err("must not hold a login; set username and password_file".into());
        }
        let host = Some(authority.host()).filter(|host| !host.is_empty()).ok_or(invalid)?;
        let port = match authority.port_u16() {
            Some(port @ 1..) => port,
            None if authority.as_str() == host => usual_port,
            _ => return Err("must have a port from 1 to 65535".into()),
        };
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let path = format!("/{}{query}", uri.path().strip_prefix('/').unwrap_or_default());
        if transport == Transport::Tcp && path != "/" {
            return Err("can have a path only with ws:// or wss://".into());
        }
        Ok(Self { transport, is_tls, host: host.into(), port, path })
    }
}

/// Leaves out the query, which may hold a token.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_ours = |it: &(_, _, _, _)| (it.1, it.2) == (self.transport, self.is_tls);
        let scheme = SCHEMES.into_iter().find(is_ours).map_or("", |it| it.0);
        let path = self.path.split('?').next().filter(|path| *path != "/");
        write!(f, "{scheme}://{}:{}{}", self.host, self.port, path.unwrap_or_default())
    }
}

impl TryFrom<String> for Url {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Url> for String {
    fn from(url: Url) -> Self {
        url.to_string()
    }
}

impl Default for ClientTls {
    fn default() -> Self {
        let (ca_file, ca_dir, system_roots, cert, key, require_tls13, alpn) = Default::default();
        Self { ca_file, ca_dir, system_roots, cert, key, verify_host: true, require_tls13, alpn }
    }
}

impl ClientTls {
    pub(super) fn check(&self, at: &str, mistakes: &mut Mistakes) {
        if self.cert.is_some() != self.key.is_some() {
            mistakes.add(at, "needs both cert and key, or neither");
        }
        if self.alpn.as_ref().is_some_and(|name| !(1..=255).contains(&name.len())) {
            mistakes.add(format!("{at}.alpn"), "must be 1 to 255 bytes");
        }
    }
}
