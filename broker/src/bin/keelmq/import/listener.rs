//! One Mosquitto listener: the directives that follow a `listener` line.

use std::net::{IpAddr, SocketAddr};

use super::directive::{self, Directive};
use super::draft::{DisableReason, Keys, Notes};
use super::error::Error;
use super::{restrictions, tls};

pub const DIRECTIVES: &str = "accept_protocol_versions bind_interface cafile capath certfile \
    ciphers ciphers_tls1.3 crlfile dhparamfile disable_client_cert_date_checks \
    enable_proxy_protocol http_dir keyfile listener_allow_anonymous listener_auto_id_prefix \
    max_connections max_qos max_topic_alias max_topic_alias_broker mount_point plugin_use protocol \
    proxy_protocol_v2_require_tls psk_hint require_certificate socket_domain tls_engine \
    tls_engine_kpass_sha1 tls_keyform tls_version use_identity_as_username \
    use_subject_as_username use_username_as_clientid websockets_origin";

/// The highest that the config takes.
const MAX_CONNECTIONS: i64 = 100_000_000;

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

    /// Its login must have been taken out before.
    pub fn convert(&mut self, notes: &mut Notes) -> Result<Keys, Error> {
        directive::drop_replaced(&mut self.directives);
        let mut keys = Keys::default();
        self.address(&mut keys, notes)?;
        if let Some(line) = self.take("max_connections")
            && let limit @ 1.. = line.number::<i64>()?
        {
            keys.set("max_connections", limit.min(MAX_CONNECTIONS));
        }
        if let Some(proxy) = self.take("enable_proxy_protocol") {
            keys.set("proxies", vec!["0.0.0.0/0", "::/0"]);
            notes.differs(proxy, "both versions are taken; narrow proxies to your own addresses");
        }
        self.disabled_by.extend(tls::convert(&mut self.directives, &mut keys, notes)?);
        self.transport(&mut keys, notes)?;
        if directive::take_if_true(&mut self.directives, "use_username_as_clientid")?.is_some() {
            keys.set("auth.client_id_from_user", true);
        }
        for line in std::mem::take(&mut self.directives) {
            match restrictions::unsupported(line)? {
                Some(why) => self.disable(notes, line, why),
                None => leave_out(line, notes)?,
            }
        }
        Ok(keys)
    }

    fn address(&mut self, keys: &mut Keys, notes: &mut Notes) -> Result<(), Error> {
        let port: u16 = self.port.map_or(Ok(1883), Directive::number)?;
        let (domain, interface) = (self.take("socket_domain"), self.take("bind_interface"));
        if let Some(line) = self.port.filter(|_| port == 0) {
            let (_, path) =
                self.host.ok_or_else(|| line.error("port 0 needs the path of a socket"))?;
            keys.set("bind", format!("unix:{}", line.absolute(path)?));
            return Ok(());
        }
        let any = if self.port.is_some() { "*" } else { "localhost" };
        let host = self.host.map_or(any, |(_, host)| host);
        let (host, zone) = host.split_once('%').map_or((host, None), |(ip, zone)| (ip, Some(zone)));
        let host = domain.map_or(Ok(host), |line| self.in_domain(host, line, notes))?;
        let with_ip = host.parse().map(|ip: IpAddr| SocketAddr::from((ip, port)).to_string());
        keys.set("bind", with_ip.unwrap_or_else(|_| format!("{host}:{port}")));
        if let Some(name) = interface.map(Directive::text).transpose()?.or(zone) {
            keys.set("interface", name);
        }
        Ok(())
    }

    /// Narrows `host` to the IP version that a `socket_domain` line names.
    fn in_domain(
        &mut self,
        host: &'a str,
        line: &Directive,
        notes: &mut Notes,
    ) -> Result<&'a str, Error> {
        let (any, loopback) = match line.word() {
            "ipv4" => ("0.0.0.0", "127.0.0.1"),
            "ipv6" => ("::", "::1"),
            _ => return Err(line.error("must be ipv4 or ipv6")),
        };
        match (host, host.parse::<IpAddr>()) {
            ("*", _) => return Ok(any),
            ("localhost", _) => return Ok(loopback),
            (_, Ok(ip)) if ip.is_ipv6() == (line.word() == "ipv6") => {}
            (_, Ok(_)) => {
                return Err(line.error("the listener's address is of the other IP version"));
            }
            (_, Err(_)) => {
                self.disable(notes, line, "a name means all its addresses; put one in bind")
            }
        }
        Ok(host)
    }

    /// The keys for TLS must be set.
    fn transport(&mut self, keys: &mut Keys, notes: &mut Notes) -> Result<(), Error> {
        let origins = self.directives.extract_if(.., |line| line.name == "websockets_origin");
        let origins = origins.map(Directive::text).collect::<Result<Vec<_>, _>>()?;
        let Some(line) = self.take("protocol").filter(|line| line.word() != "mqtt") else {
            return Ok(());
        };
        if line.word() != "websockets" {
            self.disable(notes, line, "a listener serves MQTT; HTTP is under [admin]");
            return Ok(());
        }
        keys.set("transport", "websocket");
        if !origins.is_empty() {
            keys.set("origins", origins);
            keys.set("strict_origins", true);
        } else if keys.get("tls.client_ca").is_some() {
            let how = "a certificate alone does not let in a web page from another site; list such \
                       sites in origins";
            notes.differs(line, how);
        }
        Ok(())
    }

    fn disable(&mut self, notes: &mut Notes, line: &Directive, why: &str) {
        self.disabled_by.push(notes.disable(line, why));
    }
}

/// Notes that a directive which restricts nothing is left out, unless KeelMQ behaves so anyway.
fn leave_out(line: &Directive, notes: &mut Notes) -> Result<(), Error> {
    let why = match &*line.name {
        "disable_client_cert_date_checks" if !line.flag()? => return Ok(()),
        "disable_client_cert_date_checks" => "a certificate that has expired is refused",
        "cafile" | "capath" | "crlfile" | "tls_version" => "it has no effect on this listener",
        "ciphers" | "ciphers_tls1.3" | "dhparamfile" => {
            "the ciphers are fixed: ECDHE with GCM or ChaCha20; docs/transports.md shows a proxy \
             for devices that have none of those"
        }
        "http_dir" => "a listener serves no files",
        "max_topic_alias" => "[limits] has this for all listeners together",
        _ if line.is_among(restrictions::SETTINGS) => return Ok(()),
        _ => "there is no such setting",
    };
    notes.left_out(line, why);
    Ok(())
}
