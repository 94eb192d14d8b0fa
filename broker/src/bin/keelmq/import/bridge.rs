//! One Mosquitto bridge: the directives that follow a `connection` line.

use toml::{Table, Value};

use super::directive::Directive;
use super::draft::{DisableReason, Keys, Notes, Section};
use super::error::Error;
use super::restrictions;

/// Besides those that start with `bridge_`, `local_` or `remote_`.
const DIRECTIVES: &str = "address addresses cleansession clientid idle_timeout keepalive_interval \
    notification_topic notifications notifications_local_only password restart_timeout \
    round_robin start_type threshold topic try_private username";

/// Those with such a prefix that a bridge can do without.
const LEFT_OUT: &str = "bridge_attempt_unsubscribe bridge_bind_address bridge_ciphers \
    bridge_ciphers_tls1.3 bridge_max_topic_alias bridge_outgoing_retain bridge_receive_maximum \
    bridge_reload_type bridge_require_ocsp bridge_session_expiry_interval bridge_tcp_keepalive \
    bridge_tcp_user_timeout bridge_tls_use_os_certs local_cleansession local_clientid \
    local_password local_username";

const STATE_TOPIC: &str = "$SYS/broker/connection/%c/state";

pub struct Bridge<'a> {
    connection: &'a Directive,
    pub directives: Vec<&'a Directive>,
}

#[derive(Default)]
struct Settings {
    keys: Keys,
    addresses: Vec<String>,
    topics: Vec<Value>,
    is_tls: bool,
    is_silent: bool,
    state_topic: Option<String>,
    /// Why it could not connect as Mosquitto does, or would check less.
    disabled_by: Vec<DisableReason>,
}

pub fn is_directive(line: &Directive) -> bool {
    line.is_among(DIRECTIVES)
        || ["bridge_", "local_", "remote_"].iter().any(|prefix| line.name.starts_with(prefix))
}

impl<'a> Bridge<'a> {
    pub fn new(connection: &'a Directive) -> Self {
        Self { connection, directives: Vec::new() }
    }

    pub fn convert(&self, queues_qos0: bool, notes: &mut Notes) -> Result<Section, Error> {
        let mut settings = Settings::default();
        let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
        settings.keys.set("name", String::from_iter(self.connection.word().chars().map(plain)));
        settings.keys.set("url", "");
        for line in &self.directives {
            settings.take(line, notes)?;
        }
        let Settings { mut keys, addresses, topics, is_tls, is_silent, state_topic, disabled_by } =
            settings;
        let scheme = if is_tls { "mqtts" } else { "mqtt" };
        let urls = Vec::from_iter(addresses.iter().map(|address| format!("{scheme}://{address}")));
        let Some((url, fallbacks)) = urls.split_first().filter(|_| !topics.is_empty()) else {
            return Err(self.connection.error("needs an address and a topic"));
        };
        keys.set("url", &**url);
        if !fallbacks.is_empty() {
            keys.set("fallback_urls", fallbacks.to_vec());
        }
        if !is_silent {
            keys.set("remote_state_topic", state_topic.as_deref().unwrap_or(STATE_TOPIC));
        }
        if queues_qos0 {
            keys.set("queue_qos0", true);
        }
        keys.set("topics", topics);
        // Mosquitto ignores the other TLS settings unless it is told whom to trust.
        keys.retain(|key| is_tls || !key.starts_with("tls."));
        Ok(Section { keys, disabled_by })
    }
}

impl Settings {
    fn take(&mut self, line: &Directive, notes: &mut Notes) -> Result<(), Error> {
        let keys = &mut self.keys;
        match &*line.name {
            "address" | "addresses" => self.addresses.extend(line.words().map(address)),
            "topic" => self.topics.push(topic(line)?),
            "remote_clientid" | "clientid" => keys.set("client_id", line.text()?),
            "remote_username" | "username" => keys.set("username", line.text()?),
            "remote_password" | "password" => keys.set("password", line.text()?),
            "keepalive_interval" => keys.set("keep_alive", format!("{}s", line.number::<u16>()?)),
            "restart_timeout" => {
                let base = line.number::<u16>()?.max(1);
                let cap = line.words().nth(1).and_then(|cap| cap.parse().ok()).unwrap_or(base);
                keys.set("min_retry_delay", format!("{base}s"));
                keys.set("max_retry_delay", format!("{}s", base.max(cap)));
            }
            "bridge_protocol_version" => match line.word() {
                "mqttv50" => keys.set("protocol_version", "5"),
                "mqttv311" => keys.set("protocol_version", "3.1.1"),
                "mqttv31" => notes.left_out(line, "a bridge speaks MQTT 5 or 3.1.1"),
                _ => return Err(line.error("must be mqttv31, mqttv311 or mqttv50")),
            },
            "bridge_max_packet_size" => {
                if let bytes @ 1.. = line.number::<u32>()? {
                    keys.set("max_packet_size", bytes.clamp(32, 256 << 20));
                }
            }
            "notifications" => self.is_silent |= !line.flag()?,
            "notifications_local_only" => self.is_silent |= line.flag()?,
            "notification_topic" => {
                self.state_topic = Some(line.text()?.into());
                notes.differs(line, "here, the state is on $SYS/broker/connection/NAME/state");
            }
            _ => return self.take_tls(line, notes),
        }
        Ok(())
    }

    fn take_tls(&mut self, line: &Directive, notes: &mut Notes) -> Result<(), Error> {
        let keys = &mut self.keys;
        match &*line.name {
            "bridge_cafile" => keys.set("tls.ca_file", line.path()?),
            "bridge_capath" => keys.set("tls.ca_dir", line.path()?),
            "bridge_tls_use_os_certs" if line.flag()? => keys.set("tls.system_roots", true),
            "bridge_certfile" => keys.set("tls.cert", line.path()?),
            "bridge_keyfile" => keys.set("tls.key", line.path()?),
            "bridge_insecure" => keys.set("tls.verify_host", !line.flag()?),
            "bridge_alpn" => keys.set("tls.alpn", line.text()?),
            "bridge_tls_version" => keys.set("tls.require_tls13", line.word() == "tlsv1.3"),
            "bridge_psk" | "bridge_identity" => {
                self.disabled_by.push(notes.disable(line, "there is no TLS-PSK; use certificates"));
            }
            "bridge_require_ocsp" if line.flag()? => {
                let why = "OCSP is not checked; trust only the upstream's own authority instead";
                self.disabled_by.push(notes.disable(line, why));
            }
            _ if line.is_among(DIRECTIVES) || line.is_among(LEFT_OUT) => leave_out(line, notes)?,
            _ => self.disabled_by.push(notes.disable(line, restrictions::UNKNOWN)),
        }
        let trusts = ["tls.ca_file", "tls.ca_dir", "tls.system_roots"];
        self.is_tls = trusts.into_iter().any(|key| keys.get(key).is_some());
        Ok(())
    }
}

/// Says nothing of a directive that asks for what a bridge does anyway.
fn leave_out(line: &Directive, notes: &mut Notes) -> Result<(), Error> {
    let why = match &*line.name {
        "cleansession"
        | "local_cleansession"
        | "round_robin"
        | "bridge_require_ocsp"
        | "bridge_tls_use_os_certs"
            if !line.flag()? =>
        {
            return Ok(());
        }
        "try_private" | "bridge_attempt_unsubscribe" | "bridge_outgoing_retain"
            if line.flag()? =>
        {
            return Ok(());
        }
        "start_type" if line.word() == "automatic" => return Ok(()),
        "cleansession" | "local_cleansession" => "a bridge's sessions are always persistent",
        "round_robin" => "each attempt begins with the first address",
        "try_private" => "it is tried, and given up if the upstream refuses it",
        "bridge_attempt_unsubscribe" => "topics that are no longer listed are unsubscribed from",
        "bridge_outgoing_retain" => "the flag is cleared only if an MQTT 5 upstream asks for that",
        "start_type" | "idle_timeout" | "threshold" => "a bridge always stays connected",
        name if name.starts_with("local_") => "a bridge needs no login here, and no ACL applies",
        _ => "there is no such setting",
    };
    notes.left_out(line, why);
    Ok(())
}

/// What follows the last colon is the port, also of an IPv6 address.
fn address(text: &str) -> String {
    match text.rsplit_once(':') {
        Some((host, port)) if host.contains(':') && !host.starts_with('[') => {
            format!("[{host}]:{port}")
        }
        Some(_) => text.into(),
        None => format!("{text}:1883"),
    }
}

/// `PATTERN [out|in|both [QOS [LOCAL_PREFIX REMOTE_PREFIX]]]`. Only the pattern may start with `#`.
fn topic(line: &Directive) -> Result<Value, Error> {
    let text = line.text()?;
    let quoted = text.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    let (filter, rest) = quoted.or(text.split_once(char::is_whitespace)).unwrap_or((text, ""));
    let mut words = rest.split_whitespace().take_while(|word| !word.starts_with('#'));
    let direction = words.next().unwrap_or("out").to_lowercase();
    if !["out", "in", "both"].contains(&&*direction) {
        return Err(line.error("the direction must be out, in or both"));
    }
    let qos = words.next().unwrap_or("0").parse::<u8>().ok().filter(|qos| *qos <= 2);
    let mut topic = Table::new();
    topic.insert("filter".into(), filter.into());
    topic.insert("direction".into(), direction.into());
    topic.insert("qos".into(), qos.ok_or_else(|| line.error("the QoS must be 0, 1 or 2"))?.into());
    for (key, prefix) in ["local_prefix", "remote_prefix"].into_iter().zip(words) {
        topic.extend((prefix != "\"\"").then(|| (key.into(), prefix.into())));
    }
    Ok(topic.into())
}
