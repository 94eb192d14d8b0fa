//! One Mosquitto bridge: the directives that follow a `connection` line.

use toml::{Table, Value};

use super::directive::Directive;
use super::draft::{DisableReason, Keys, Notes, Section};
use super::error::Error;
use super::mount::Mount;
use super::restrictions;

/// Besides those that start with `bridge_`, `local_` or `remote_`.
const DIRECTIVES: &str = "address addresses cleansession clientid idle_timeout keepalive_interval \
    notification_topic notifications notifications_local_only password restart_timeout \
    round_robin start_type threshold topic try_private username";

const STATE_TOPIC: &str = "$SYS/broker/connection/%c/state";

const MAX_NAME_LEN: usize = 64;

/// Mosquitto raises a shorter one to this.
const MIN_KEEP_ALIVE_SECS: i64 = 5;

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
    has_no_state: bool,
    has_only_local_state: bool,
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

    pub fn convert(
        &self,
        queues_qos0: bool,
        mounts: &[Mount],
        notes: &mut Notes,
    ) -> Result<Section, Error> {
        let mut settings = Settings::default();
        settings.keys.set("name", self.name());
        settings.keys.set("url", "");
        // Left to itself, a new bridge may try a clean session, and wipe the one that Mosquitto had.
        settings.keys.set("clean_session", false);
        for line in &self.directives {
            match &*line.name {
                "topic" => settings.take_topic(line, mounts, notes)?,
                _ => settings.take(line, notes)?,
            }
        }
        if settings.addresses.is_empty() || settings.topics.is_empty() {
            return Err(self.connection.error("needs an address and a topic"));
        }
        if queues_qos0 {
            settings.keys.set("queue_qos0", true);
        }
        self.note_sessions(notes)?;
        self.note_connecting(&settings, notes)?;
        Ok(settings.finish())
    }

    /// The name that it has in the new config.
    pub fn name(&self) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' };
        self.connection.word().chars().map(plain).take(MAX_NAME_LEN).collect()
    }

    /// What differs in the two sessions, which depends on several lines.
    fn note_sessions(&self, notes: &mut Notes) -> Result<(), Error> {
        if let Some(line) = self.last("local_cleansession").or(self.last("cleansession"))
            && line.flag()?
        {
            let how = "messages for the upstream are queued on disk while the link is down, where \
                       Mosquitto dropped them";
            notes.differs(line, how);
        }
        if let Some(line) = self.last("bridge_session_expiry_interval") {
            let is_clean = self.last("cleansession").map_or(Ok(false), Directive::flag)?;
            match (is_clean, line.number::<u32>()?) {
                (true, 0) | (false, u32::MAX) => {}
                (true, _) => notes.differs(line, "a clean session ends with its link"),
                (false, _) => {
                    notes.differs(line, "the upstream is asked to keep the session for ever")
                }
            }
        }
        if let Some(line) = self.last("local_clientid") {
            let flag = format!("{}={}", self.name(), line.text()?);
            notes.left_out(
                line,
                &format!("to keep its queue, give `import --data` --bridge {flag:?}"),
            );
        }
        if self.name() != self.connection.word() && self.last("remote_clientid clientid").is_none()
        {
            let how = "the name has other characters here, and so has the default client id; set \
                       client_id to HOST.NAME to keep the session at the upstream";
            notes.differs(self.connection, how);
        }
        Ok(())
    }

    /// What differs in when and where it connects.
    fn note_connecting(&self, settings: &Settings, notes: &mut Notes) -> Result<(), Error> {
        if let Some(addresses) = self.last("address addresses")
            && settings.addresses.len() > 1
        {
            match self.last("round_robin") {
                Some(line) if line.flag()? => {
                    notes.differs(line, "after a link has ended, the first address is tried first");
                }
                _ => notes.differs(addresses, "a later address is used until its link ends"),
            }
        }
        let Some(line) = self.last("start_type") else { return Ok(()) };
        match line.word() {
            "automatic" => {}
            "lazy" => notes.left_out(line, "a bridge stays connected, even while it is idle"),
            "once" => notes.left_out(line, "a bridge connects again after its link has ended"),
            _ => return Err(line.error("must be automatic, lazy or once")),
        }
        Ok(())
    }

    fn last(&self, names: &str) -> Option<&'a Directive> {
        self.directives.iter().copied().rfind(|line| line.is_among(names))
    }
}

impl Settings {
    fn take(&mut self, line: &Directive, notes: &mut Notes) -> Result<(), Error> {
        let keys = &mut self.keys;
        match &*line.name {
            "address" | "addresses" => self.addresses.extend(line.words().map(address)),

            "remote_clientid" | "clientid" => keys.set("client_id", line.text()?),
            "remote_username" | "username" => keys.set("username", line.text()?),
            "remote_password" | "password" => keys.set("password", line.text()?),
            "cleansession" => keys.set("clean_session", line.flag()?),
            "bridge_outgoing_retain" => keys.set("forward_retain", line.flag()?),
            "keepalive_interval" => {
                let secs = line.number::<i64>()?.clamp(MIN_KEEP_ALIVE_SECS, u16::MAX.into());
                keys.set("keep_alive", format!("{secs}s"));
            }
            "restart_timeout" => set_retry_delays(keys, line, notes)?,
            "bridge_protocol_version" => match line.word() {
                "mqttv50" => keys.set("protocol_version", "5"),
                "mqttv311" => keys.set("protocol_version", "3.1.1"),
                "mqttv31" => notes.left_out(line, "a bridge speaks MQTT 5 or 3.1.1"),
                _ => return Err(line.error("must be mqttv31, mqttv311 or mqttv50")),
            },
            "bridge_max_packet_size" => {
                if let bytes @ 1.. = line.number::<i64>()? {
                    keys.set("max_packet_size", bytes.clamp(32, 256 << 20));
                }
            }
            "notifications" => self.has_no_state = !line.flag()?,
            "notifications_local_only" => self.has_only_local_state = line.flag()?,
            "notification_topic" => self.state_topic = Some(line.text()?.into()),
            _ => return self.take_tls(line, notes),
        }
        Ok(())
    }

    fn take_topic(
        &mut self,
        line: &Directive,
        mounts: &[Mount],
        notes: &mut Notes,
    ) -> Result<(), Error> {
        let mut topic = topic(line)?;
        let text = |key| topic.get(key).and_then(Value::as_str).unwrap_or_default();
        let is_shared = |prefix| [text(prefix), text("filter")].concat().starts_with("$share/");
        if is_shared("local_prefix") || is_shared("remote_prefix") {
            self.disabled_by
                .push(notes.disable(line, "a bridge cannot join a shared subscription"));
        }
        mounts.iter().for_each(|mount| mount.redirect(&mut topic, line, notes));
        self.topics.push(topic.into());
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
            "bridge_tls_version" => match line.word() {
                "tlsv1.2" | "tlsv1.3" => keys.set("tls.require_tls13", line.word() == "tlsv1.3"),
                _ => notes.differs(line, "the upstream must speak TLS 1.2 or 1.3"),
            },
            "bridge_psk" | "bridge_identity" => {
                self.disabled_by.push(notes.disable(line, "there is no TLS-PSK; use certificates"));
            }
            "bridge_require_ocsp" if line.flag()? => {
                let why = "OCSP is not checked; trust only the upstream's own authority instead";
                self.disabled_by.push(notes.disable(line, why));
            }
            _ if leave_out(line, notes)? => {}
            _ => self.disabled_by.push(notes.disable(line, restrictions::UNKNOWN)),
        }
        let trusts = ["tls.ca_file", "tls.ca_dir", "tls.system_roots"];
        self.is_tls = trusts.into_iter().any(|key| keys.get(key).is_some());
        Ok(())
    }

    fn finish(self) -> Section {
        let Self { mut keys, addresses, is_tls, .. } = self;
        let scheme = if is_tls { "mqtts" } else { "mqtt" };
        let mut urls = addresses.iter().map(|address| format!("{scheme}://{address}"));
        keys.set("url", urls.next().unwrap_or_default());
        if urls.len() > 0 {
            keys.set("fallback_urls", Vec::from_iter(urls));
        }
        let state_topic = self.state_topic.as_deref().unwrap_or(STATE_TOPIC);
        if !self.has_no_state {
            keys.set("local_state_topic", state_topic);
        }
        if !self.has_no_state && !self.has_only_local_state {
            keys.set("remote_state_topic", state_topic);
        }
        keys.set("topics", self.topics);
        // Mosquitto ignores the other TLS settings unless it is told whom to trust.
        keys.retain(|key| is_tls || !key.starts_with("tls."));
        Section { keys, disabled_by: self.disabled_by }
    }
}

/// `BASE [CAP [STABLE_TIME]]`, in seconds.
fn set_retry_delays(keys: &mut Keys, line: &Directive, notes: &mut Notes) -> Result<(), Error> {
    let base = line.number::<i64>()?.clamp(1, 3600);
    let cap = line.words().nth(1).and_then(|cap| cap.parse().ok()).unwrap_or(base);
    keys.set("min_retry_delay", format!("{base}s"));
    keys.set("max_retry_delay", format!("{}s", cap.clamp(base, 7200)));
    if line.words().nth(2).is_some() {
        notes.differs(line, "the delays start afresh after a link that has lasted 10 s");
    }
    Ok(())
}

/// Returns whether the directive is known. Says nothing if it asks for what a bridge does anyway.
fn leave_out(line: &Directive, notes: &mut Notes) -> Result<bool, Error> {
    let why = match &*line.name {
        // These are noted together with other lines, or matter only with those.
        "local_cleansession" | "round_robin" | "start_type" | "idle_timeout" | "threshold" => None,
        "bridge_session_expiry_interval" | "local_clientid" => None,
        "bridge_require_ocsp" | "bridge_tls_use_os_certs" => None,
        "try_private" | "bridge_attempt_unsubscribe" if line.flag()? => None,
        "bridge_reload_type" if line.word() == "immediate" => None,
        "try_private" => Some("the bridge bit is tried, and given up if the upstream refuses it"),
        "bridge_attempt_unsubscribe" => {
            Some("a bridge unsubscribes only from what it has subscribed to and no longer lists")
        }
        "bridge_reload_type" => Some("a reload that changes a bridge makes a new link at once"),
        "bridge_bind_address" => Some("the system's routes choose the address to connect from"),
        "bridge_ciphers" | "bridge_ciphers_tls1.3" => {
            Some("a bridge offers only ECDHE, with AES-GCM or ChaCha20")
        }
        "bridge_max_topic_alias" => Some("limits.max_topic_aliases applies to bridges too"),
        "bridge_receive_maximum" => Some("limits.receive_maximum applies to bridges too"),
        "bridge_tcp_keepalive" | "bridge_tcp_user_timeout" => {
            Some("a dead link is noticed after one and a half times keep_alive")
        }
        "local_username" | "local_password" => {
            Some("a bridge needs no login here, and no ACL applies")
        }
        _ => return Ok(false),
    };
    why.into_iter().for_each(|why| notes.left_out(line, why));
    Ok(true)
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
fn topic(line: &Directive) -> Result<Table, Error> {
    let text = line.text()?;
    let quoted = text.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    let (filter, rest) = quoted.or(text.split_once(char::is_whitespace)).unwrap_or((text, ""));
    let mut words = rest.split_whitespace().take_while(|word| !word.starts_with('#'));
    let direction = words.next().unwrap_or("out").to_lowercase();
    if !["out", "in", "both"].contains(&&*direction) {
        return Err(line.error("the direction must be out, in or both"));
    }
    // Mosquitto reads the digits at the start of the word, and none as 0.
    let digits = words.next().and_then(|word| word.split(|c: char| !c.is_ascii_digit()).next());
    let qos = format!("0{}", digits.unwrap_or_default()).parse::<u8>().ok().filter(|qos| *qos <= 2);
    let mut topic = Table::new();
    topic.insert("filter".into(), filter.into());
    topic.insert("direction".into(), direction.into());
    topic.insert("qos".into(), qos.ok_or_else(|| line.error("the QoS must be 0, 1 or 2"))?.into());
    for (key, prefix) in ["local_prefix", "remote_prefix"].into_iter().zip(words) {
        topic.extend((prefix != "\"\"").then(|| (key.into(), prefix.into())));
    }
    Ok(topic)
}
