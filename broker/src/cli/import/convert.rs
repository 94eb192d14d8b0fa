//! Deals Mosquitto's directives out to its listeners and bridges, and converts those of the whole broker.
//!
//! Where a check on who may connect cannot be carried over, the listeners that rely on it are
//! written as comments.

use toml::Value;

use super::Error;
use super::bridge::{self, Bridge};
use super::directive::Directive;
use super::draft::Draft;
use super::listener::{self, HELD, Listener};
use crate::Config;

const MAX_PACKET_BYTES: i64 = 256 << 20;

/// What a packet may have besides its payload, when a limit on one becomes a limit on the other.
const ENVELOPE_BYTES: i64 = 4 << 10;

/// From the quietest.
const LOG_LEVELS: [&str; 4] = ["error", "warn", "info", "debug"];

#[derive(Default)]
struct Converter<'a> {
    draft: Draft,
    /// The first is Mosquitto's default listener, which has what precedes any `listener` line.
    listeners: Vec<Listener<'a>>,
    bridges: Vec<Bridge<'a>>,
    is_per_listener: bool,
    /// Whether a check that guards all listeners is missing.
    holds_all: bool,
}

pub fn convert(directives: &[Directive]) -> Result<Draft, Error> {
    let mut converter = Converter { listeners: vec![Listener::default()], ..Converter::default() };
    for directive in directives {
        converter.deal(directive)?;
    }
    converter.finish(directives)
}

impl<'a> Converter<'a> {
    fn deal(&mut self, line: &'a Directive) -> Result<(), Error> {
        let (name, current) = (&*line.name, self.listeners.len() - 1);
        match name {
            "listener" => {
                let host = line.words().nth(1).map(|host| (line, host));
                self.listeners.push(Listener { port: Some(line), host, ..Listener::default() });
            }
            "port" => self.listeners[0].port = Some(line),
            "bind_address" => self.listeners[0].host = Some((line, line.word())),
            "per_listener_settings" => self.is_per_listener |= line.flag()?,
            "allow_anonymous" | "password_file" | "acl_file" if self.is_per_listener => {
                self.listeners[current].directives.push(line);
            }
            "allow_anonymous" => self.draft.auth.set("allow_anonymous", line.flag()?),
            "password_file" => self.draft.auth.set("password_file", line.path()?),
            "acl_file" => self.draft.auth.set("acl_file", line.path()?),
            "plugin" | "auth_plugin" | "psk_file" | "global_plugin" | "clientid_prefixes" => {
                self.draft.notes.left_out(line, &format!("there is no such check; {HELD}"));
                match name {
                    "global_plugin" | "clientid_prefixes" => self.holds_all = true,
                    _ if self.is_per_listener => self.listeners[current].is_held = true,
                    // It counts only together with a listener's psk_hint.
                    "psk_file" => {}
                    _ => self.holds_all = true,
                }
            }
            _ if is_among(name, listener::DIRECTIVES) => {
                self.listeners[current].directives.push(line)
            }
            "connection" => self.bridges.push(Bridge::new(line)),
            _ if bridge::is_directive(name) => match self.bridges.last_mut() {
                Some(bridge) => bridge.directives.push(line),
                None => return Err(line.error("must follow a connection line")),
            },
            _ => self.convert_shared(line)?,
        }
        Ok(())
    }

    fn convert_shared(&mut self, line: &Directive) -> Result<(), Error> {
        // Where Mosquitto has 0 or -1 for no limit.
        let limit = || line.number().map(|number: i64| Some(number).filter(|&it| it > 0));
        match &*line.name {
            "max_packet_size" => self.limit_packets(line, limit()?.unwrap_or(MAX_PACKET_BYTES)),
            "message_size_limit" => {
                let payload = limit()?.unwrap_or(MAX_PACKET_BYTES);
                self.limit_packets(line, payload.saturating_add(ENVELOPE_BYTES));
                let how = "limits.max_packet_size counts whole packets, so it is 4 KiB more";
                self.draft.notes.differs(line, how);
            }
            "max_queued_messages" => self.limit_queue(line, "max_queue_messages", limit()?),
            "max_queued_bytes" => {
                self.limit_queue(line, "max_queue_size", limit()?);
                if limit()?.is_none() {
                    self.limit(line, "max_queue_size", Some("1 PiB"));
                }
            }
            "max_inflight_messages" => {
                self.limit(line, "max_inflight", limit()?.or(Some(u16::MAX.into())));
            }
            "global_max_connections" => self.limit(line, "max_connections", limit()?),
            "max_keepalive" => self.limit(line, "max_keep_alive", limit()?),
            "persistent_client_expiration" => {
                self.limit(line, "max_session_expiry", Some(expiration(line)?));
            }
            "sys_interval" => {
                self.draft.node.set("sys_interval", format!("{}s", line.number::<u16>()?));
            }
            "log_type" => self.log_type(line),
            _ => self.leave_out(line)?,
        }
        Ok(())
    }

    /// Says nothing of a directive that asks for what the broker does anyway.
    fn leave_out(&mut self, line: &Directive) -> Result<(), Error> {
        let name = &*line.name;
        let why = match name {
            "persistence"
            | "retain_available"
            | "allow_zero_length_clientid"
            | "log_timestamp"
            | "set_tcp_nodelay" => match line.flag()? {
                true => return Ok(()),
                false => "this is always on",
            },
            "queue_qos0_messages" if line.flag()? => "only a bridge queues QoS 0",
            "allow_duplicate_messages" | "queue_qos0_messages" | "upgrade_outgoing_qos" => {
                match line.flag()? {
                    true => "this is always off",
                    false => return Ok(()),
                }
            }
            "max_qos" | "maximum_qos" if line.word() == "2" => return Ok(()),
            "log_dest" if line.word() == "stderr" => return Ok(()),
            "log_dest" | "log_facility" => "logs go to standard error",
            "connection_messages" => "log.level = \"debug\" shows each connection",
            "persistence_location" | "persistence_file" => {
                "set node.data_dir; Mosquitto's stored sessions and messages are not read"
            }
            "autosave_interval" | "autosave_on_changes" => {
                "all is stored before it is acknowledged"
            }
            "pid_file" | "user" => "leave this to the service manager",
            "include_dir" => "only the main file may include others",
            _ if name.starts_with("plugin_") || name.starts_with("auth_") => "there are no plugins",
            _ => "there is no such setting",
        };
        self.draft.notes.left_out(line, why);
        Ok(())
    }

    /// Sets a key of `[limits]`, if there is a value and the key's range has it.
    fn limit(&mut self, line: &Directive, key: &'static str, value: Option<impl Into<Value>>) {
        let Some(value) = value.map(Into::into) else { return };
        match Config::from_toml(&format!("limits.{key} = {value}")) {
            Ok(_) => self.draft.limits.set(key, value),
            Err(_) => self.draft.notes.left_out(line, &format!("out of range for limits.{key}")),
        }
    }

    /// Two directives lead to this key, and the lower limit holds.
    fn limit_packets(&mut self, line: &Directive, bytes: i64) {
        let known = self.draft.limits.get("max_packet_size").and_then(Value::as_integer);
        self.limit(line, "max_packet_size", Some(bytes.min(known.unwrap_or(MAX_PACKET_BYTES))));
    }

    fn limit_queue(&mut self, line: &Directive, key: &'static str, value: Option<i64>) {
        self.limit(line, key, value);
        self.limit(line, "queue_overflow", value.and(Some("drop-newest")));
    }

    /// The most talkative of the types sets the level.
    fn log_type(&mut self, line: &Directive) {
        let rank = match line.word() {
            "none" | "error" => 0,
            "warning" => 1,
            "notice" | "information" => 2,
            "debug" | "all" => 3,
            _ => return self.draft.notes.left_out(line, "log.level has no such type"),
        };
        let known = self.draft.log.get("level").and_then(Value::as_str);
        let known = LOG_LEVELS.iter().position(|&level| Some(level) == known);
        self.draft.log.set("level", LOG_LEVELS[rank.max(known.unwrap_or(0))]);
    }

    fn finish(mut self, all: &[Directive]) -> Result<Draft, Error> {
        let mut listeners = std::mem::take(&mut self.listeners);
        let has_default = listeners[0].port.is_some() || listeners[0].host.is_some();
        let is_local_only = !has_default && listeners.len() == 1;
        if !has_default && !is_local_only {
            for line in listeners.remove(0).directives {
                self.draft.notes.left_out(line, "it comes before the first listener");
            }
        }
        if let [only] = &mut listeners[..] {
            if let Some(line) = only.take("max_connections") {
                self.limit(
                    line,
                    "max_connections",
                    Some(line.number::<i64>()?).filter(|&it| it >= 0),
                );
            }
            if let Some(line) = only.take("max_topic_alias") {
                self.limit(line, "max_topic_aliases", Some(line.number::<i64>()?));
            }
        }
        let Self { mut draft, bridges, holds_all, .. } = self;
        let queues_qos0 = all.iter().rfind(|line| line.name == "queue_qos0_messages");
        let queues_qos0 = queues_qos0.map_or(Ok(false), Directive::flag)?;
        for bridge in bridges {
            draft.bridges.push(bridge.convert(queues_qos0, &mut draft.notes)?);
        }
        for mut listener in listeners {
            let sections = listener.convert(&mut draft.notes)?;
            let is_held = holds_all || listener.is_held;
            draft.listeners.extend(sections.into_iter().map(|keys| (keys, is_held)));
        }
        // With no listener left, the default one on loopback must not take anyone in their place.
        if draft.listeners.iter().all(|(_, is_held)| *is_held) {
            draft.auth.set("allow_anonymous", false);
        } else if draft.auth.get("allow_anonymous").is_none() {
            draft.auth.set("allow_anonymous", is_local_only);
        }
        warn_of_unverified_names(all, &mut draft);
        Ok(draft)
    }
}

/// Without passwords, Mosquitto's ACL believes the name that a client gives.
fn warn_of_unverified_names(all: &[Directive], draft: &mut Draft) {
    let named = |name| all.iter().filter(move |line| line.name == name);
    if named("password_file").chain(named("use_identity_as_username")).next().is_none() {
        let how = "with no password_file, every client is anonymous whatever name it gives";
        named("acl_file").for_each(|line| draft.notes.differs(line, how));
    }
}

fn expiration(line: &Directive) -> Result<String, Error> {
    let units = [
        ('s', 1, "s"),
        ('h', 1, "h"),
        ('d', 1, "d"),
        ('w', 7, "d"),
        ('m', 30, "d"),
        ('y', 365, "d"),
    ];
    let convert = |(suffix, factor, unit): (char, u64, &str)| {
        let count: u32 = line.word().strip_suffix(suffix)?.parse().ok()?;
        Some(format!("{}{unit}", u64::from(count) * factor))
    };
    units.into_iter().find_map(convert).ok_or_else(|| line.error("must be a time such as 14d"))
}

fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
