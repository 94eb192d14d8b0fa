//! One Mosquitto listener: the directives that follow a `listener` line.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::directive::{self, Directive};
use super::draft::{DisableReason, Keys, Notes};
use super::error::Error;
use super::restrictions;

pub const DIRECTIVES: &str = "accept_protocol_versions bind_interface cafile capath certfile \
    ciphers ciphers_tls1.3 crlfile dhparamfile disable_client_cert_date_checks \
    enable_proxy_protocol http_dir keyfile listener_allow_anonymous listener_auto_id_prefix \
    max_connections max_qos max_topic_alias max_topic_alias_broker mount_point plugin_use protocol \
    proxy_protocol_v2_require_tls psk_hint require_certificate socket_domain tls_engine \
    tls_engine_kpass_sha1 tls_keyform tls_version use_identity_as_username \
    use_subject_as_username use_username_as_clientid websockets_origin";

#[derive(Default)]
pub struct Listener<'a> {
    /// The `listener` or `port` line.
    pub port: Option<&'a Directive>,
    pub host: Option<(&'a Directive, &'a str)>,
    /// Those that are yet to be converted.
    pub directives: Vec<&'a Directive>,
    /// Why it would let in clients that Mosquitto keeps out, or could not work.
    pub disabled_by: Vec<DisableReason>,
}

impl<'a> Listener<'a> {
    /// Whether a line gives it a port or an address.
    pub fn is_declared(&self) -> bool {
        self.port.is_some() || self.host.is_some()
    }

    pub fn take(&mut self, name: &str) -> Option<&'a Directive> {
        directive::take(&mut self.directives, name)
    }

    /// Returns the keys for each of its addresses. Its login must have been taken out before.
    pub fn convert(&mut self, notes: &mut Notes) -> Result<Vec<Keys>, Error> {
        directive::drop_replaced(&mut self.directives);
        let addresses = self.addresses(notes)?;
        let mut keys = Keys::default();
        keys.set("bind", "");
        if let Some(protocol) = self.take("protocol") {
            match protocol.word() {
                "mqtt" => {}
                "websockets" => keys.set("transport", "websocket"),
                _ => self.disable(notes, protocol, "a listener serves MQTT; HTTP is under [admin]"),
            }
        }
        if let Some(proxy) = self.take("enable_proxy_protocol") {
            keys.set("proxies", vec!["0.0.0.0/0", "::/0"]);
            notes.differs(proxy, "both versions are taken; narrow proxies to your own addresses");
        }
        self.tls(&mut keys, notes)?;
        for line in std::mem::take(&mut self.directives) {
            match restrictions::unsupported(line)? {
                Some(why) => self.disable(notes, line, why),
                None => leave_out(line, notes)?,
            }
        }
        let bound = |address: SocketAddr| {
            keys.set("bind", address.to_string());
            keys.clone()
        };
        Ok(addresses.into_iter().map(bound).collect())
    }

    fn addresses(&mut self, notes: &mut Notes) -> Result<Vec<SocketAddr>, Error> {
        let port = self.port.map_or(Ok(1883), Directive::number)?;
        if let Some(line) = self.port.filter(|_| port == 0) {
            notes.left_out(line, "there are no Unix sockets");
            return Ok(Vec::new());
        }
        let domain = self.take("socket_domain");
        let only_ipv6 = domain.map(|line| match line.word() {
            "ipv4" => Ok(false),
            "ipv6" => Ok(true),
            _ => Err(line.error("must be ipv4 or ipv6")),
        });
        let only_ipv6 = only_ipv6.transpose()?;
        let loopback: IpAddr = match only_ipv6 {
            Some(true) => Ipv6Addr::LOCALHOST.into(),
            _ => Ipv4Addr::LOCALHOST.into(),
        };
        let mut ips: Vec<IpAddr> = match self.host {
            None if self.port.is_some() => {
                vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            }
            None | Some((_, "localhost")) => vec![loopback],
            Some((line, host)) => vec![host.parse().unwrap_or_else(|_| {
                self.disable(notes, line, "bind takes no name; put the host's IP address there");
                loopback
            })],
        };
        ips.retain(|ip| only_ipv6.is_none_or(|only_ipv6| ip.is_ipv6() == only_ipv6));
        if let Some(line) = domain.filter(|_| ips.is_empty()) {
            return Err(line.error("the listener's address is of the other IP version"));
        }
        Ok(ips.into_iter().map(|ip| (ip, port).into()).collect())
    }

    fn tls(&mut self, keys: &mut Keys, notes: &mut Notes) -> Result<(), Error> {
        let (cert, key) = match (self.take("certfile"), self.take("keyfile")) {
            (Some(cert), Some(key)) => (cert, key),
            (Some(half), None) | (None, Some(half)) => {
                return Err(half.error("certfile and keyfile must both be given"));
            }
            (None, None) => return Ok(()),
        };
        keys.set("tls.cert", cert.path()?);
        keys.set("tls.key", key.path()?);
        let Some(required) = self.take_if_true("require_certificate")? else { return Ok(()) };
        let Some(ca) = self.take("cafile") else {
            self.disable(notes, required, "put the authorities in one file, as tls.client_ca");
            return Ok(());
        };
        keys.set("tls.client_ca", ca.path()?);
        if let Some(crl) = self.take("crlfile") {
            keys.set("tls.crl", crl.path()?);
        }
        if self.take_if_true("use_identity_as_username")?.is_some() {
            keys.set("tls.user_from", "cn");
            if self.take_if_true("use_username_as_clientid")?.is_some() {
                keys.set("tls.client_id_from", "cn");
            }
        }
        Ok(())
    }

    fn take_if_true(&mut self, name: &str) -> Result<Option<&'a Directive>, Error> {
        let Some(line) = self.take(name) else { return Ok(None) };
        Ok(line.flag()?.then_some(line))
    }

    fn disable(&mut self, notes: &mut Notes, line: &Directive, why: &str) {
        self.disabled_by.push(notes.disable(line, why));
    }
}

/// Notes that a directive which restricts nothing is left out, unless KeelMQ behaves so anyway.
fn leave_out(line: &Directive, notes: &mut Notes) -> Result<(), Error> {
    let why = match &*line.name {
        "tls_version" if line.word() == "tlsv1.2" => return Ok(()),
        "max_connections" if line.number::<i64>()? <= 0 => return Ok(()),
        "disable_client_cert_date_checks" if !line.flag()? => return Ok(()),
        "cafile" | "crlfile" => {
            "no client certificate is required here; any intermediates belong in tls.cert"
        }
        "capath" => "add its authorities to tls.client_ca",
        "ciphers" | "ciphers_tls1.3" | "dhparamfile" | "tls_version" => {
            "TLS 1.2 and 1.3 are always offered, with ECDHE and GCM or ChaCha20"
        }
        "max_connections" | "max_topic_alias" => "[limits] has this for all listeners together",
        _ if line.is_among(restrictions::SETTINGS) => return Ok(()),
        _ => "there is no such setting",
    };
    notes.left_out(line, why);
    Ok(())
}
