//! One Mosquitto listener: the directives that follow a `listener` line.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::Error;
use super::directive::Directive;
use super::draft::{Keys, Notes};

pub const DIRECTIVES: &str = "accept_protocol_versions auto_id_prefix bind_interface cafile capath \
    certfile ciphers ciphers_tls1.3 crlfile dhparamfile disable_client_cert_date_checks \
    enable_proxy_protocol http_dir keyfile listener_allow_anonymous listener_auto_id_prefix \
    max_connections max_topic_alias mount_point plugin_use protocol proxy_protocol_v2_require_tls \
    psk_hint require_certificate socket_domain tls_engine tls_engine_kpass_sha1 tls_keyform \
    tls_version use_identity_as_username use_subject_as_username use_username_as_clientid \
    websockets_origin";

pub const HELD: &str = "each listener that relies on it is commented out";

#[derive(Default)]
pub struct Listener<'a> {
    /// The `listener` or `port` line.
    pub port: Option<&'a Directive>,
    pub host: Option<(&'a Directive, &'a str)>,
    /// Those that are yet to be converted.
    pub directives: Vec<&'a Directive>,
    /// Whether it would let in clients that Mosquitto keeps out, or could not work.
    pub is_held: bool,
}

impl<'a> Listener<'a> {
    /// Takes all the lines with this name, and returns the last, which is the one that counts.
    pub fn take(&mut self, name: &str) -> Option<&'a Directive> {
        self.directives.extract_if(.., |directive| directive.name == name).last()
    }

    /// Returns a section for each of its addresses.
    pub fn convert(&mut self, notes: &mut Notes) -> Result<Vec<Keys>, Error> {
        let addresses = self.addresses(notes)?;
        let mut keys = Keys::default();
        keys.set("bind", "");
        if let Some(protocol) = self.take("protocol") {
            match protocol.word() {
                "mqtt" => {}
                "websockets" => keys.set("transport", "websocket"),
                _ => self.hold(notes, protocol, "only MQTT and WebSocket are served"),
            }
        }
        if let Some(proxy) = self.take("enable_proxy_protocol") {
            keys.set("proxies", vec!["0.0.0.0/0", "::/0"]);
            notes.differs(proxy, "both versions are taken; narrow proxies to your own addresses");
        }
        self.tls(&mut keys, notes)?;
        self.auth(&mut keys)?;
        for directive in std::mem::take(&mut self.directives) {
            self.leave_out(directive, notes)?;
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
        let mut ips: Vec<IpAddr> = match self.host {
            None if self.port.is_some() => {
                vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]
            }
            None | Some((_, "localhost")) => vec![Ipv4Addr::LOCALHOST.into()],
            Some((line, host)) => vec![host.parse().unwrap_or_else(|_| {
                self.hold(notes, line, "bind takes an IP address, and not a name");
                Ipv4Addr::LOCALHOST.into()
            })],
        };
        match self.take("socket_domain").map(|line| (line, line.word())) {
            Some((_, "ipv4")) if ips.len() > 1 => ips.retain(IpAddr::is_ipv4),
            Some((_, "ipv6")) if ips.len() > 1 => ips.retain(IpAddr::is_ipv6),
            Some((_, "ipv4" | "ipv6")) | None => {}
            Some((line, _)) => return Err(line.error("must be ipv4 or ipv6")),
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
            self.hold(notes, required, "put the authorities in one file, as tls.client_ca");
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

    fn auth(&mut self, keys: &mut Keys) -> Result<(), Error> {
        let shared = self.take("allow_anonymous");
        if let Some(line) = self.take("listener_allow_anonymous").or(shared) {
            keys.set("auth.allow_anonymous", line.flag()?);
        }
        for (name, key) in [("password_file", "auth.password_file"), ("acl_file", "auth.acl_file")]
        {
            if let Some(line) = self.take(name) {
                keys.set(key, line.path()?);
            }
        }
        Ok(())
    }

    fn leave_out(&mut self, line: &Directive, notes: &mut Notes) -> Result<(), Error> {
        let is_switch = line.name.starts_with("use_") || line.name.contains("require_");
        match &*line.name {
            _ if is_switch && !line.flag()? => {}
            "tls_version" if line.word() == "tlsv1.2" => {}
            "tls_keyform" if line.word() == "pem" => {}
            "max_connections" if line.word() == "-1" => {}
            "require_certificate" => self.hold(notes, line, "it needs certfile and keyfile"),
            "use_identity_as_username" => self.hold(notes, line, "it needs client certificates"),
            "use_subject_as_username" => self.hold(notes, line, "tls.user_from takes cn or san"),
            "use_username_as_clientid" => {
                self.hold(notes, line, "only a certificate can set the client id");
            }
            "bind_interface" => self.hold(notes, line, "put that interface's address in bind"),
            "mount_point" => self.hold(notes, line, "topics get no prefix; an ACL can part them"),
            "psk_hint" => self.hold(notes, line, "there is no TLS-PSK"),
            "tls_engine" | "tls_keyform" => self.hold(notes, line, "a key must be a PEM file"),
            "plugin_use" | "proxy_protocol_v2_require_tls" | "websockets_origin" => {
                self.hold(notes, line, "there is no such check");
            }
            "cafile" | "crlfile" => notes.left_out(
                line,
                "no client certificate is required here; any intermediates belong in tls.cert",
            ),
            "capath" => notes.left_out(line, "add its authorities to tls.client_ca"),
            "ciphers" | "ciphers_tls1.3" | "dhparamfile" | "tls_version" => notes.left_out(
                line,
                "TLS 1.2 and 1.3 are always offered, with ECDHE and GCM or ChaCha20",
            ),
            "max_connections" | "max_topic_alias" => {
                notes.left_out(line, "[limits] has this for all listeners together");
            }
            _ => notes.left_out(line, "there is no such setting"),
        }
        Ok(())
    }

    fn take_if_true(&mut self, name: &str) -> Result<Option<&'a Directive>, Error> {
        let Some(line) = self.take(name) else { return Ok(None) };
        Ok(line.flag()?.then_some(line))
    }

    fn hold(&mut self, notes: &mut Notes, line: &Directive, why: &str) {
        notes.left_out(line, &format!("{why}; {HELD}"));
        self.is_held = true;
    }
}
