//! `[admin]`, and what the ways in must agree on.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::error::Mistakes;
use super::reader::Section;
use super::{Config, Tls, value};

/// The HTTP listener for health checks and the API.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Admin {
    pub enabled: bool,
    pub bind: SocketAddr,
    /// Holds the bearer token. `None` is `admin.token`, made in the data folder.
    pub token_file: Option<PathBuf>,
    /// Holds a token that can change nothing. `None` is `read-only.token`, made there too.
    pub read_only_token_file: Option<PathBuf>,
    /// Only its certificate and key may be set.
    pub tls: Option<Tls>,
}

impl Default for Admin {
    fn default() -> Self {
        let bind = ([127, 0, 0, 1], 9883).into();
        Self { enabled: true, bind, token_file: None, read_only_token_file: None, tls: None }
    }
}

impl Admin {
    pub(super) fn read(section: &Section) -> Self {
        let default = Self::default();
        Self {
            enabled: section.get("enabled", value::boolean).unwrap_or(default.enabled),
            bind: section.get("bind", value::address).unwrap_or(default.bind),
            token_file: section.path("token_file"),
            read_only_token_file: section.path("read_only_token_file"),
            tls: Self::read_tls(&section.section("tls")),
        }
    }

    /// The commands need only the certificate, and on another machine have no key to name.
    fn read_tls(section: &Section) -> Option<Tls> {
        let (cert, key) = (section.require("cert", value::path), section.path("key"));
        let cert = section.resolve(cert?);
        Some(Tls::new(&cert, key.as_ref().unwrap_or(&cert)))
    }
}

pub(super) fn check(config: &Config, mistakes: &mut Mistakes) {
    if config.listeners.is_empty() {
        mistakes.add("listeners", "must have at least one entry");
    }
    if config.admin.tls.as_ref().is_some_and(|it| *it != Tls::new(&it.cert, &it.key)) {
        mistakes.add("admin.tls", "takes only cert and key");
    }
    let mut taken = Vec::new();
    if config.admin.enabled {
        taken.push(("admin.bind".to_owned(), config.admin.bind));
    }
    for (index, listener) in config.listeners.iter().enumerate() {
        let (key, bind) = (format!("listeners[{index}].bind"), listener.bind);
        if let Some((owner, other)) = taken.iter().find(|(_, other)| overlap(bind, *other)) {
            mistakes.add(&key, format!("{bind} is already taken by {owner} ({other})"));
        }
        listener.check(index, mistakes);
        taken.push((key, bind));
    }
}

/// Whether the two cannot both be bound.
fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let same_port = a.port() == b.port() && a.port() != 0;
    let wildcard =
        a.is_ipv4() == b.is_ipv4() && (a.ip().is_unspecified() || b.ip().is_unspecified());
    same_port && (a == b || wildcard)
}
