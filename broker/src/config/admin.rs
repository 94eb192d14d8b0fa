//! `[admin]`: the HTTP listener for health checks and the API.

use std::net::SocketAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::listener::Tls;
use super::value::{Address, FilePath};

/// The HTTP listener for health checks and the API.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Admin {
    /// Whether to open this listener.
    pub enabled: bool,
    /// The address to listen on.
    #[serde(with = "Address")]
    pub bind: SocketAddr,
    /// Holds the API's bearer token. Default: `admin.token`, made in the data folder.
    #[serde(with = "FilePath")]
    pub token_file: Option<PathBuf>,
    /// Holds a token that can change nothing. Default: `read-only.token`, made in the data folder.
    #[serde(with = "FilePath")]
    pub read_only_token_file: Option<PathBuf>,
    /// Serves HTTPS instead of HTTP. Only `cert` and `key` may be set.
    #[serde(deserialize_with = "read_tls")]
    #[schemars(with = "AdminTls")]
    pub tls: Option<Tls>,
}

impl Default for Admin {
    fn default() -> Self {
        let bind = ([127, 0, 0, 1], 9883).into();
        Self { enabled: true, bind, token_file: None, read_only_token_file: None, tls: None }
    }
}

/// `[admin.tls]` as it is written. The key is optional, because a command that calls the API from
/// another machine has only the certificate.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("required" = ["cert"]))]
struct AdminTls {
    /// The listener's certificate, then any intermediates, as PEM.
    #[serde(with = "FilePath")]
    cert: PathBuf,
    /// Its private key. Default: the key is looked for in `cert`.
    #[serde(with = "FilePath")]
    key: Option<PathBuf>,
}

fn read_tls<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Tls>, D::Error> {
    let AdminTls { cert, key } = AdminTls::deserialize(from)?;
    Ok(Some(Tls::new(&cert, key.as_ref().unwrap_or(&cert))))
}
